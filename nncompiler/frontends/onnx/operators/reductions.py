"""Reductions, and the softmax family."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeAlias

from ....ir import Monoid, Node, build, nn
from ....ir.folding import fill_of, holds
from ....ir.sizes import is_live
from .arguments import Ints, Lowering, Table, axes_from, ints
from .shapes import flatten

OverAxes: TypeAlias = Callable[[Node, Sequence[int]], Node]


def _reduction(layer: OverAxes) -> Lowering:
    def lower(x: Node, axes: Ints = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Node:
        """With no axes to reduce, the steps before and after still apply: ReduceSumSquare still squares."""
        reduced = ints(axes, "axes") or range(0 if noop_with_empty_axes else x.rank)
        result = layer(x, reduced)
        return result if keepdims else build.squeeze(result, reduced)

    return lower


def total(x: Node, axes: Sequence[int]) -> Node:
    """The sum of a mask of ones is an extent, which nothing has to read back."""
    result, count = nn.total(x, axes), prod(x.shape[axis] for axis in build.normalize_axes(axes, x.rank))
    is_count = x.dtype.kind == "i" and fill_of(x) == 1 and is_live(count) and holds(x.dtype, count)
    return build.broadcast(build.constant(count, x.dtype), result.shape) if is_count else result


def sum_of_squares(x: Node, axes: Sequence[int]) -> Node:
    wide = nn.widen(x)
    return build.cast(nn.total(wide * wide, axes), x.dtype)


@nn.real_valued
def log_sum(x: Node, axes: Sequence[int]) -> Node:
    return build.elementwise("log", nn.total(x, axes))


def arg_extreme(monoid: Monoid, x: Node, *, axis: int, keepdims: int, select_last_index: int = 0) -> Node:
    result = nn.arg_extreme(monoid, x, axis, last=bool(select_last_index))
    return result if keepdims else build.squeeze(result, [axis])


def _softmax_family(layer: OverAxes) -> dict[int, Lowering]:
    """Before opset 13, `axis` and all later axes are normalised together."""
    return {1: lambda x, axis: layer(x, axes_from(axis, x.rank)), 13: lambda x, axis: layer(x, [axis])}


def flattened_hardmax(x: Node, *, axis: int) -> Node:
    return build.reshape(nn.hardmax(flatten(x, axis=build.normalize_axis(axis, x.rank)), 1), x.shape)


OPERATORS: Table = {
    "ArgMax": partial(arg_extreme, Monoid.MAX),
    "ArgMin": partial(arg_extreme, Monoid.MIN),
    "Hardmax": {1: flattened_hardmax, 13: nn.hardmax},
    "LogSoftmax": _softmax_family(nn.log_softmax),
    "ReduceL1": _reduction(partial(nn.lp_norm, p=1)),
    "ReduceL2": _reduction(partial(nn.lp_norm, p=2)),
    "ReduceLogSum": _reduction(log_sum),
    "ReduceLogSumExp": _reduction(nn.log_sum_exp),
    "ReduceMax": _reduction(partial(build.reduce, Monoid.MAX)),
    "ReduceMean": _reduction(nn.mean),
    "ReduceMin": _reduction(partial(build.reduce, Monoid.MIN)),
    "ReduceProd": _reduction(partial(build.reduce, Monoid.PRODUCT)),
    "ReduceSum": _reduction(total),
    "ReduceSumSquare": _reduction(sum_of_squares),
    "Softmax": _softmax_family(nn.softmax),
}
