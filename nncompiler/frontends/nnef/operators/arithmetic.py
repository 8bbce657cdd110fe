"""Element-wise operators, reductions, products and normalisation. Shapes line up from the left."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold
from operator import add

from ....ir import Monoid, Node, build, nn, require
from ....ir.ops import Constant
from ....ir.types import INT32, format_shape
from ...common.lowering import Table
from ..tensors import element_type

_SAME_NAME = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "exp", "floor", "log", "neg"),
    *("not", "sin", "sinh", "sqrt", "tan", "tanh"),
    *("add", "and", "div", "eq", "le", "lt", "max", "min", "mul", "ne", "or", "pow", "sub"),
)


def _elementwise(function: str, *operands: Node) -> Node:
    return build.elementwise(function, *nn.align_left(*operands))


def round_(x: Node) -> Node:
    """Halves go away from zero, as in Khronos' executor."""
    magnitude = build.elementwise("abs", x)
    whole = build.elementwise("floor", magnitude)
    return nn.sign(x) * build.where(build.elementwise("lt", magnitude - whole, 0.5), whole, whole + 1)


def prelu(x: Node, alpha: Node) -> Node:
    return nn.prelu(*nn.align_left(x, alpha))


def add_n(*terms: Node) -> Node:
    require(terms, "there is nothing to add")
    return fold(add, nn.align_left(*terms))


def add_bias(y: Node, bias: Node) -> Node:
    """A bias is [1, C], [C] or one value. The default, a literal zero, adds nothing."""
    if isinstance(bias.op, Constant) and bias.rank == 0 and not bias.op.value:
        return y
    bias = build.reshape(bias, (1, -1)) if bias.rank == 1 else bias
    return y + nn.stretched(nn.with_rank(bias, y.rank), y)


def matmul(a: Node, b: Node, *, transposeA: bool, transposeB: bool) -> Node:
    require(a.rank == b.rank >= 2, f"cannot multiply {format_shape(a.shape)} by {format_shape(b.shape)}")
    return build.matmul(
        build.move_axis(a, -1, -2) if transposeA else a, build.move_axis(b, -1, -2) if transposeB else b
    )


def linear(x: Node, filter: Node, bias: Node) -> Node:
    x, filter = nn.with_rank(x, 2), nn.with_rank(filter, 2)
    return add_bias(matmul(x, filter, transposeA=False, transposeB=True), bias)


def batch_normalization(x: Node, mean: Node, variance: Node, offset: Node, scale: Node, *, epsilon: float) -> Node:
    parameters = (scale, offset, mean, variance)
    if x.rank > 1 and all(nn.with_rank(parameter, 2).shape == (1, x.shape[1]) for parameter in parameters):
        scale, offset, mean, variance = (build.reshape(parameter, (-1,)) for parameter in parameters)
        return nn.batch_norm(x, scale, offset, mean, variance, epsilon)
    x, scale, offset, mean, variance = nn.align_left(x, *parameters)
    factor = scale / build.elementwise("sqrt", variance + epsilon)
    return nn.affine(x, factor, offset - mean * factor)


def _reducing(monoid: Monoid) -> Callable[..., Node]:
    return lambda x, *, axes: build.reduce(monoid, x, axes)


def _locating(monoid: Monoid) -> Callable[..., Node]:
    def lower(x: Node, *, axes: Sequence[int]) -> Node:
        """Over several axes the position is row-major within them."""
        reduced = build.normalize_axes(axes, x.rank)
        if len(reduced) == 1:
            return build.cast(nn.arg_extreme(monoid, x, reduced[0]), INT32)
        kept = [axis for axis in range(x.rank) if axis not in reduced]
        rows = nn.reshape_axes(build.transpose(x, [*kept, *reduced]), [-1], len(kept))
        shape = (1 if axis in reduced else extent for axis, extent in enumerate(x.shape))
        return build.reshape(build.cast(nn.arg_extreme(monoid, rows, -1), INT32), shape)

    return lower


def moments(x: Node, *, axes: Sequence[int]) -> list[Node]:
    mean, _, variance = nn.moments(x, axes)
    return [mean, variance]


OPERATORS: Table = {
    **{name: partial(_elementwise, name) for name in _SAME_NAME},
    "gt": lambda x, y: _elementwise("lt", y, x),
    "ge": lambda x, y: _elementwise("le", y, x),
    "select": lambda *operands: build.where(*nn.align_left(*operands)),
    "clamp": lambda x, low, high: _elementwise("max", _elementwise("min", x, high), low),
    "cast": lambda x, *, dtype: build.cast(x, element_type(dtype)),
    "sign": nn.sign,
    "round": round_,
    "rcp": lambda x: 1 / x,
    "sqr": lambda x: x * x,
    "rsqr": lambda x: 1 / (x * x),
    "rsqrt": lambda x: 1 / build.elementwise("sqrt", x),
    "log2": lambda x: build.elementwise("log", x) / math.log(2),
    "add_n": add_n,
    "relu": nn.relu,
    "prelu": prelu,
    "leaky_relu": lambda x, *, alpha: nn.leaky_relu(x, alpha),
    "elu": lambda x, *, alpha: nn.elu(x, alpha),
    "selu": lambda x, *, alpha, lambda_: nn.selu(x, alpha, lambda_),
    "gelu": lambda x: nn.swish(x, 1.702),
    "silu": lambda x: nn.swish(x),
    "sigmoid": nn.sigmoid,
    "softplus": nn.softplus,
    "softmax": lambda x, *, axes: nn.softmax(x, axes),
    "sum_reduce": lambda x, *, axes, normalize: (nn.mean if normalize else nn.total)(x, axes),
    "mean_reduce": lambda x, *, axes: nn.mean(x, axes),
    "max_reduce": _reducing(Monoid.MAX),
    "min_reduce": _reducing(Monoid.MIN),
    "any_reduce": _reducing(Monoid.MAX),
    "all_reduce": _reducing(Monoid.MIN),
    "argmax_reduce": _locating(Monoid.MAX),
    "argmin_reduce": _locating(Monoid.MIN),
    "moments": moments,
    "matmul": matmul,
    "linear": linear,
    "batch_normalization": batch_normalization,
}
