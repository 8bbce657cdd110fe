"""Layers made of reductions. Reduced axes remain with extent 1, so that reductions over the same axes can fuse."""

from collections.abc import Callable, Iterable, Sequence
from math import inf, prod

from .. import build
from ..build import cast, constant, elementwise, normalize_axes, normalize_axis, reduce, where
from ..errors import require
from ..graph import Node
from ..scalar import Monoid
from ..types import INT32, INT64, Array, DType
from .activations import is_nan
from .operands import real_valued, widen


def along(values: Node | Array, axis: int, rank: int, dtype: DType) -> Node:
    """A tensor of the given rank that varies along one axis only."""
    node = cast(values, dtype) if isinstance(values, Node) else constant(values, dtype)
    return build.reshape(node, [node.size if position == axis else 1 for position in range(rank)])


def positions(x: Node, axis: int) -> Node:
    """The index along `axis` of each element of `x`, shaped to broadcast against it."""
    return along(build.positions(x.shape[axis]), normalize_axis(axis, x.rank), x.rank, INT32)


def total(x: Node, axes: Iterable[int]) -> Node:
    return reduce(Monoid.SUM, x, axes)


def mean(x: Node, axes: Iterable[int]) -> Node:
    """The mean of integers is rounded towards zero."""
    reduced = normalize_axes(axes, x.rank)
    wide = widen(x) if x.dtype.kind == "f" else cast(x, x.dtype.kind + "8")
    return cast(total(wide, reduced) / prod(x.shape[axis] for axis in reduced), x.dtype)


def p_norm(x: Node, p: float, add_up: Callable[[Node], Node]) -> Node:
    """The p-th root of the sums that `add_up` makes of p-th powers."""
    require(p > 0, f"the order of a norm must be positive, not {p}")
    require(p == 1 or x.dtype.kind == "f", f"a norm of order {p} needs floating point, not {x.dtype}")
    wide = widen(x)
    if p == 1:
        norm = add_up(elementwise("abs", wide))
    elif p == 2:
        norm = elementwise("sqrt", add_up(wide * wide))
    else:
        norm = elementwise("pow", add_up(elementwise("pow", elementwise("abs", wide), p)), 1 / p)
    return cast(norm, x.dtype)


def lp_norm(x: Node, axes: Sequence[int], p: float) -> Node:
    return p_norm(x, p, lambda powers: total(powers, axes))


@real_valued
def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    peak = reduce(Monoid.MAX, x, axes)
    shift = where(elementwise("lt", elementwise("abs", peak), inf), peak, 0)  # inf - inf would be NaN.
    return elementwise("log", total(elementwise("exp", x - shift), axes)) + shift


@real_valued
def softmax(x: Node, axes: Sequence[int]) -> Node:
    weights = elementwise("exp", x - reduce(Monoid.MAX, x, axes))
    return weights / total(weights, axes)


@real_valued
def log_softmax(x: Node, axes: Sequence[int]) -> Node:
    shifted = x - reduce(Monoid.MAX, x, axes)
    return shifted - elementwise("log", total(elementwise("exp", shifted), axes))


def attains(x: Node, extreme: Node) -> Node:
    """Whether each element is the maximum or minimum that was taken over it. A NaN always is."""
    is_equal = elementwise("eq", x, extreme)
    return elementwise("or", is_equal, is_nan(x)) if x.dtype.kind == "f" else is_equal


def arg_extreme(monoid: Monoid, x: Node, axis: int, *, last: bool = False) -> Node:
    """The int64 position of the first, or last, maximum or minimum along `axis`."""
    axis = normalize_axis(axis, x.rank)
    x = build.provided(x, x.shape[axis] - 1, "an empty axis has no maximum or minimum")
    choice, loser = (Monoid.MAX, 0) if last else (Monoid.MIN, x.shape[axis])
    candidates = where(attains(x, reduce(monoid, x, [axis])), positions(x, axis), loser)
    return cast(reduce(choice, candidates, [axis]), INT64)


def hardmax(x: Node, axis: int) -> Node:
    """One at the first maximum along `axis`, and zero elsewhere."""
    winner = cast(arg_extreme(Monoid.MAX, x, axis), INT32)
    return cast(elementwise("eq", positions(x, axis), winner), x.dtype)
