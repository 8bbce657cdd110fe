"""Pooling layers. A window has one entry for each of the trailing axes that it slides along."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce as fold
from math import prod

import numpy as np

from .. import ops
from ..build import apply, constant, gather, pad, reduce, unsqueeze, where
from ..errors import require
from ..graph import Node
from ..ops import Sliding
from ..scalar import Monoid
from ..types import INT32, INT64, Array, ceil_div
from .operands import real_valued
from .statistics import attains, p_norm


def _axes(x: Node, window: Sequence[Sliding]) -> range:
    require(len(window) <= x.rank, f"a window of {len(window)} axes does not fit a tensor of rank {x.rank}")
    return range(x.rank - len(window), x.rank)


def _ceil_padding(axis: Sliding, extent: int) -> Sliding:
    """`axis` padded to keep a last, partial window, unless that window would start beyond the input."""
    last = ceil_div(extent + axis.before + axis.after - axis.span, axis.stride)
    if last * axis.stride >= axis.before + extent:
        last -= 1
    require(last >= 0, f"a window of {axis.span} does not fit in {extent + axis.before + axis.after}")
    return replace(axis, after=max(last * axis.stride + axis.span - axis.before - extent, 0))


def _rounded(x: Node, window: Sequence[Sliding], ceil_mode: bool) -> list[Sliding]:
    pairs = zip(window, _axes(x, window), strict=True)
    return [_ceil_padding(sliding, x.shape[axis]) if ceil_mode else sliding for sliding, axis in pairs]


def _taps(axis: Sliding, extent: int) -> Array:
    """The input position that each output meets at each tap, as [outputs, taps]."""
    return np.add.outer(np.arange(axis.count(extent)) * axis.stride, np.arange(axis.size) * axis.dilation - axis.before)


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
    counts = []
    for axis, given, rounded in zip(_axes(x, window), window, _rounded(x, window, ceil_mode), strict=True):
        before, after = (given.before, given.after) if count_padding else (0, 0)
        taps = _taps(rounded, x.shape[axis])
        count = np.count_nonzero((-before <= taps) & (taps < x.shape[axis] + after), axis=1)
        counts.append(count[:1] if np.all(count == count[0]) else count)
    divisor = np.maximum(fold(np.multiply.outer, counts, np.ones((), np.int64)), 1)
    return pool(Monoid.SUM, x, window, ceil_mode=ceil_mode) / constant(divisor, x.dtype)


def with_empty_windows(pooled: Node, x: Node, window: Sequence[Sliding], fill: float) -> Node:
    """Give `fill` to the windows that `ceil_mode` dropped from `pooled` because they start beyond `x`."""
    pads = [(0, 0)] * x.rank
    for axis, sliding in zip(_axes(x, window), window, strict=True):
        count = ceil_div(x.shape[axis] + sliding.before + sliding.after - sliding.span, sliding.stride) + 1
        pads[axis] = (0, count - pooled.shape[axis])
    return pad(pooled, pads, fill=fill)


def max_pool_positions(x: Node, window: Sequence[Sliding], *, ceil_mode: bool = False) -> Node:
    """Where the first maximum under each window lies, as an int64 row-major position within the pooled axes."""
    axes = _axes(x, window)
    nowhere = prod(x.shape[axes.start :])
    patches, flat, inside = x, np.zeros((), np.int64), np.ones((), np.bool_)
    tap_axes = range(axes.start + 1, axes.start + 2 * len(axes), 2)  # Each pooled axis becomes [outputs, taps].
    for axis, tap_axis, sliding in zip(axes, tap_axes, _rounded(x, window, ceil_mode), strict=True):
        extent = x.shape[axis]
        taps = _taps(sliding, extent)
        patches = gather(patches, constant(taps.clip(0, extent - 1), INT32), tap_axis - 1)
        flat = np.add.outer(flat * extent, taps)
        inside = np.logical_and.outer(inside, (taps >= 0) & (taps < extent))
    is_peak = attains(patches, unsqueeze(max_pool(x, window, ceil_mode=ceil_mode), tap_axes))
    candidates = where(is_peak, constant(np.where(inside, flat, nowhere), INT64), nowhere)
    return reduce(Monoid.MIN, candidates, tap_axes, keepdims=False)
