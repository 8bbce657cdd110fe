"""Reductions, scans and sorts. PyTorch lets each treat a scalar as a vector of one element."""

from collections.abc import Callable
from math import inf, prod

from ....ir import Monoid, Node, build, nn
from ....ir.types import BOOL, arithmetic_dtype
from .call import Call, Ints, Lowering, Table, tensor

Dims = Ints | int | None


def _axes(x: Node, dims: Dims) -> tuple[int, ...]:
    """No axes means all of them."""
    named = [dims] if isinstance(dims, int) else dims
    return build.normalize_axes(named if named and x.rank else range(x.rank), x.rank)


def _reduction(function: Callable[[Node, Ints], Node]) -> Lowering:
    def lower(x: Node, dims: Dims = None, keepdim: bool = False, *, call: Call) -> Node:
        axes = _axes(x, dims)
        result = function(build.cast(x, arithmetic_dtype(call.dtype)), axes)
        return result if keepdim else build.squeeze(result, axes)

    return lower


def _by(monoid: Monoid) -> Lowering:
    return _reduction(lambda x, axes: build.reduce(monoid, x, axes))


def any_(x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return build.reduce(Monoid.MAX, build.cast(x, BOOL), _axes(x, dims) if dims != [] else (), keepdims=keepdim)


def variance_and_mean(
    x: Node, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Node]:
    axes = _axes(x, dims)
    moments, count = nn.moments(x, axes), prod(x.shape[axis] for axis in axes)
    freedom = nn.relu(tensor(count, moments.centered.dtype) - (1 if correction is None else correction))
    results = nn.total(moments.centered * moments.centered, axes) / freedom, moments.mean
    return [result if keepdim else build.squeeze(result, axes) for result in results]


def _along_one_axis(function: Callable[..., list[Node]]) -> Lowering:
    def lower(x: Node, *arguments: object, **options: object) -> list[Node]:
        results = function(x if x.rank else build.unsqueeze(x, [0]), *arguments, **options)
        return results if x.rank else [build.reshape(result, ()) for result in results]

    return lower


def _extreme(monoid: Monoid) -> Lowering:
    def lower(x: Node, dim: int, keepdim: bool = False) -> list[Node]:
        results = [build.reduce(monoid, x, [dim]), nn.arg_extreme(monoid, x, dim)]
        return results if keepdim else [build.squeeze(result, [dim]) for result in results]

    return _along_one_axis(lower)


def _position(monoid: Monoid) -> Lowering:
    def lower(x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
        if dim is None:
            return build.reshape(nn.arg_extreme(monoid, build.reshape(x, [x.size]), 0), [1] * x.rank * keepdim)
        position: Node = _extreme(monoid)(x, dim, keepdim)[1]
        return position

    return lower


def _cumulative(monoid: Monoid) -> Lowering:
    return lambda x, dim, *, call: build.scan(monoid, build.cast(x, call.dtype), dim) if x.rank else x


def _running_extreme(monoid: Monoid) -> Lowering:
    """Of equal elements the last counts."""

    def lower(x: Node, dim: int) -> list[Node]:
        values, places = build.scan(monoid, x, dim), nn.positions(x, build.normalize_axis(dim, x.rank))
        return [values, build.scan(Monoid.MAX, build.where(nn.attains(x, values), places, 0), dim)]

    return _along_one_axis(lower)


def top(x: Node, count: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    order = build.argsort(build.cast(x, "u1") if x.dtype == BOOL else x, dim, count, descending=largest)
    return [build.take_along(x, order, dim), order]


def sort(x: Node, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Node]:
    return top(x, x.shape[dim], dim, descending)


def kth_value(x: Node, k: int, dim: int = -1, keepdim: bool = False) -> list[Node]:
    results = [build.slice_axis(result, dim, k - 1, k) for result in top(x, k, dim, largest=False)]
    return results if keepdim else [build.squeeze(result, [dim]) for result in results]


def median(x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    """The lower of two in the middle, unless there is a NaN."""
    middle, greatest = kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim), _extreme(Monoid.MAX)(x, dim, keepdim)
    has_nan = nn.is_nan(greatest[0])
    return [build.where(has_nan, a, build.cast(b, a.dtype)) for a, b in zip(greatest, middle, strict=True)]


def _softmax(function: Callable[[Node, Ints], Node]) -> Lowering:
    return lambda x, dim, half_to_float, *, call: function(build.cast(x, call.dtype), _axes(x, dim))


def safe_softmax(x: Node, dim: int, dtype: object = None, *, call: Call) -> Node:
    """Zeros for a row that is masked out whole."""
    x, axes = nn.widen(build.cast(x, call.dtype)), _axes(x, dim)
    peak = build.reduce(Monoid.MAX, x, axes)
    weights = build.elementwise("exp", x - peak)
    return build.where(build.elementwise("eq", peak, -inf), 0, weights / nn.total(weights, axes))


OPERATORS: Table = {
    "sum": _by(Monoid.SUM),
    "prod": _by(Monoid.PRODUCT),
    "mean": _reduction(nn.mean),
    **dict.fromkeys(("amax", "max.default"), _by(Monoid.MAX)),
    **dict.fromkeys(("amin", "min.default"), _by(Monoid.MIN)),
    "any": any_,
    "var.correction": lambda *arguments, **options: variance_and_mean(*arguments, **options)[0],
    "var_mean.correction": variance_and_mean,
    "max.dim": _extreme(Monoid.MAX),
    "min.dim": _extreme(Monoid.MIN),
    "argmax": _position(Monoid.MAX),
    "argmin": _position(Monoid.MIN),
    "cumsum": _cumulative(Monoid.SUM),
    "cumprod": _cumulative(Monoid.PRODUCT),
    "cummax": _running_extreme(Monoid.MAX),
    "cummin": _running_extreme(Monoid.MIN),
    "kthvalue": _along_one_axis(kth_value),
    "median.dim": _along_one_axis(median),
    "median.default": lambda x: median(build.reshape(x, [x.size]), 0)[0],
    "sort": _along_one_axis(sort),
    "topk": _along_one_axis(top),
    "_softmax": _softmax(nn.softmax),
    "_safe_softmax": safe_softmax,
    "_log_softmax": _softmax(nn.log_softmax),
}
