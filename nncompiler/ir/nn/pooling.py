"""Pooling layers. A window has one entry for each of the trailing axes that it slides along."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce as fold
from math import prod
from operator import mul

import numpy as np

from .. import ops
from ..build import apply, cast, constant, elementwise, gather, narrow, pad, positions, reduce, unsqueeze, where
from ..errors import require
from ..graph import Node
from ..ops import Sliding
from ..scalar import Monoid
from ..sizes import Extent, high, is_live, low, maximum, minimum
from ..types import INT32, INT64, ceil_div
from .activations import clip
from .indexing import is_within
from .operands import real_valued
from .statistics import along, attains, p_norm


def _axes(x: Node, window: Sequence[Sliding]) -> range:
    require(len(window) <= x.rank, f"a window of {len(window)} axes does not fit a tensor of rank {x.rank}")
    return range(x.rank - len(window), x.rank)


def _ceil_padding(axis: Sliding, extent: Extent) -> Sliding:
    """`axis` padded to keep a last, partial window, unless that window would start beyond the input.

    A live extent gets the most padding that any extent needs. What a shorter one does not need is never reached.
    """
    most = maximum(minimum(axis.after + axis.stride, axis.span), axis.after) - 1
    last = (extent + axis.before + most - axis.span) // axis.stride
    require(high(last) >= 0, f"a window of {axis.span} does not fit in {extent + axis.before + axis.after}")
    needed = maximum(last * axis.stride + axis.span - axis.before - extent, 0)
    return replace(axis, after=most if is_live(needed) else needed)


def _rounded(x: Node, window: Sequence[Sliding], ceil_mode: bool) -> list[Sliding]:
    pairs = zip(window, _axes(x, window), strict=True)
    return [_ceil_padding(sliding, x.shape[axis]) if ceil_mode else sliding for sliding, axis in pairs]


def _starts(axis: Sliding, extent: Extent) -> Node:
    """The input position at which each window starts."""
    return positions(axis.count(extent)) * axis.stride - axis.before


def _count_within(axis: Sliding, extent: Extent, before: Extent, after: Extent) -> Node:
    """How many taps of each window lie in the input with this much padding: one number, if it is the same for all."""
    if low(before - axis.before) >= 0 and low(after - axis.after) >= 0:
        return constant([axis.size], INT32)
    starts = _starts(axis, extent)

    def taps_below(end: Extent) -> Node:
        reach = clip(end - starts, 0, axis.span)
        return reach if axis.dilation == 1 else (reach + (axis.dilation - 1)) / axis.dilation

    counts = taps_below(extent + after) - taps_below(-before)
    is_even = isinstance(counts.op, ops.Constant) and np.ptp(counts.op.value) == 0
    return narrow(counts, 0, 0, 1) if is_even else counts


def _is_global(axis: Sliding, extent: int) -> bool:
    return axis.size == axis.span == extent and axis.before == axis.after == 0


def pool(monoid: Monoid, x: Node, window: Sequence[Sliding], *, ceil_mode: bool = False) -> Node:
    """Combine the elements under each window. Padding takes no part."""
    axes, window = _axes(x, window), _rounded(x, window, ceil_mode)
    if all(map(_is_global, window, x.shape[axes.start :])):
        return reduce(monoid, x, axes)
    return apply(ops.Window(monoid, (*[Sliding()] * axes.start, *window)), x)


def max_pool(x: Node, window: Sequence[Sliding], *, ceil_mode: bool = False) -> Node:
    return pool(Monoid.MAX, x, window, ceil_mode=ceil_mode)


def lp_pool(x: Node, window: Sequence[Sliding], p: float, *, ceil_mode: bool = False) -> Node:
    return p_norm(x, p, lambda powers: pool(Monoid.SUM, powers, window, ceil_mode=ceil_mode))


@real_valued
def average_pool(x: Node, window: Sequence[Sliding], *, ceil_mode: bool = False, count_padding: bool = False) -> Node:
    """`count_padding` counts the window's own padding in the divisor. What `ceil_mode` adds is never counted."""
    counts: list[Node] = []
    for axis, given, rounded in zip(_axes(x, window), window, _rounded(x, window, ceil_mode), strict=True):
        before, after = (given.before, given.after) if count_padding else (0, 0)
        count = _count_within(rounded, x.shape[axis], before, after)
        counts.append(along(count, len(counts), len(window), INT32))
    divisor = fold(mul, (cast(count, x.dtype) for count in counts), constant(1, x.dtype))
    return pool(Monoid.SUM, x, window, ceil_mode=ceil_mode) / elementwise("max", divisor, 1)


def with_empty_windows(pooled: Node, x: Node, window: Sequence[Sliding], fill: float) -> Node:
    """Give `fill` to the windows that `ceil_mode` dropped from `pooled` because they start beyond `x`."""
    pads = [(0, 0)] * x.rank
    for axis, sliding in zip(_axes(x, window), window, strict=True):
        count = ceil_div(x.shape[axis] + sliding.before + sliding.after - sliding.span, sliding.stride) + 1
        pads[axis] = (0, count - pooled.shape[axis])
    return pad(pooled, pads, fill=fill)


def max_pool_positions(x: Node, window: Sequence[Sliding], *, ceil_mode: bool = False) -> Node:
    """Where the first maximum under each window lies, as an int64 row-major position within the pooled axes.

    The axes are searched one at a time from the last, so the work follows the window's sides and not its area.
    """
    axes = _axes(x, window)
    nowhere = prod(x.shape[axes.start :])
    found, step = constant(0, INT32), 1
    for axis, rounded in reversed(list(zip(axes, _rounded(x, window, ceil_mode), strict=True))):
        extent, trailing = x.shape[axis], range(2, x.rank - axis + 1)
        sliding, _ = rounded.clipped(extent)
        taps = unsqueeze(_starts(sliding, extent), [1]) + positions(sliding.size) * sliding.dilation
        sources = clip(taps, 0, extent - 1)  # With these, the axis becomes [outputs, taps].
        starts = unsqueeze(where(is_within(taps, extent), sources * step, nowhere), trailing)
        places = starts + gather(found, sources, axis) if found.rank else starts
        peaks = max_pool(x, [sliding, *(Sliding() for _ in trailing)])
        is_peak = attains(gather(x, sources, axis), unsqueeze(peaks, [axis + 1]))
        found = reduce(Monoid.MIN, where(is_peak, places, nowhere), [axis + 1], keepdims=False)
        x, step = peaks, step * extent
    return cast(elementwise("min", found, nowhere), INT64)
