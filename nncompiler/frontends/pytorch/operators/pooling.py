"""Pooling over the last `rank` axes, and its gradients."""

from collections.abc import Iterator
from functools import partial, reduce
from math import prod

import numpy as np

from ....ir import Array, Monoid, Node, Shape, build, nn
from ....ir.nn.mixing import Mixing, mix
from ....ir.nn.peaks import max_pool_gradient, peak_positions, scatter_to_peaks
from ....ir.ops import Sliding
from ....ir.types import INT64
from .call import Ints, Table, per_axis, sliding_window


def max_pool(
    rank: int,
    x: Node,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints | int = 0,
    dilation: Ints | int = 1,
    ceil_mode: bool = False,
) -> tuple[Node, Node]:
    window = sliding_window(rank, kernel, stride, padding, dilation)
    peaks = nn.max_pool(x, window, ceil_mode=ceil_mode)
    return peaks, peak_positions(x, peaks, window, ceil_mode=ceil_mode)


def max_pool_backward(
    rank: int,
    gradient: Node,
    x: Node,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    positions: Node,
) -> Node:
    return max_pool_gradient(gradient, positions, sliding_window(rank, kernel, stride, padding, dilation), x.shape)


def average_pool(
    rank: int,
    x: Node,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints | int = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    window = sliding_window(rank, kernel, stride, padding)
    if divisor:
        return nn.pool(Monoid.SUM, x, window, ceil_mode=ceil_mode) / divisor
    return nn.average_pool(x, window, ceil_mode=ceil_mode, count_padding=count_padding)


def average_pool_backward(
    rank: int,
    gradient: Node,
    x: Node,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Node:
    for axis, sliding in enumerate(sliding_window(rank, kernel, stride, padding), x.rank - rank):
        extent, starts = x.shape[axis], np.arange(gradient.shape[axis]) * sliding.stride - sliding.before
        stops = np.minimum(starts + sliding.size, extent + sliding.after)
        inside = starts.clip(0), stops.clip(None, extent)
        counts = np.ones(len(starts)) if divisor else stops - starts if count_padding else inside[1] - inside[0]
        gradient = mix(gradient, axis, Mixing.of_ranges(*inside, 1 / counts, extent).adjoint)
    return gradient / divisor if divisor else gradient


def _bins(extent: int, count: int) -> tuple[Array, Array]:
    """Where each window of an adaptive pool starts and stops."""
    return np.arange(count) * extent // count, -(-np.arange(1, count + 1) * extent // count)


def _averages(shape: Shape, counts: Ints) -> Iterator[tuple[int, Mixing]]:
    for axis, count in enumerate(counts, len(shape) - len(counts)):
        starts, stops = _bins(shape[axis], count)
        yield axis, Mixing.of_ranges(starts, stops, 1 / (stops - starts), shape[axis])


def _even_window(x: Node, counts: Ints) -> list[Sliding] | None:
    axes = list(zip(x.shape[-len(counts) :], counts, strict=True))
    return None if any(extent % n for extent, n in axes) else [Sliding(extent // n, extent // n) for extent, n in axes]


def adaptive_average_pool(rank: int, x: Node, counts: Ints) -> Node:
    if window := _even_window(x, per_axis(counts, rank)):
        return nn.average_pool(x, window)
    for axis, mixing in _averages(x.shape, per_axis(counts, rank)):
        x = mix(x, axis, mixing)
    return x


def adaptive_average_pool_backward(rank: int, gradient: Node, x: Node) -> Node:
    for axis, mixing in _averages(x.shape, gradient.shape[-rank:]):
        gradient = mix(gradient, axis, mixing.adjoint)
    return gradient


def adaptive_max_pool(rank: int, x: Node, counts: Ints) -> list[Node]:
    """A window that is shorter than the longest repeats its last element."""
    first_axis, patches, places = x.rank - rank, x, []
    for number, count in enumerate(per_axis(counts, rank)):
        starts, stops = _bins(x.shape[first_axis + number], count)
        taps = np.minimum(np.add.outer(starts, np.arange(max(stops - starts))), stops[:, None] - 1)
        patches = nn.sample(patches, first_axis + 2 * number, taps)
        places.append(taps * prod(x.shape[first_axis + number + 1 :]))
    tap_axes = range(first_axis + 1, patches.rank, 2)
    peaks = build.reduce(Monoid.MAX, patches, tap_axes)
    candidates = build.where(nn.attains(patches, peaks), build.constant(reduce(np.add.outer, places), INT64), x.size)
    return [build.squeeze(peaks, tap_axes), build.reduce(Monoid.MIN, candidates, tap_axes, keepdims=False)]


def adaptive_max_pool_backward(rank: int, gradient: Node, x: Node, positions: Node) -> Node:
    return scatter_to_peaks(gradient, positions, x.shape, rank)


_BY_RANK: Table = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "avg_pool{}d": average_pool,
    "avg_pool{}d_backward": average_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_average_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": adaptive_max_pool_backward,
}

OPERATORS: Table = {
    name.format(rank): partial(lowering, rank) for name, lowering in _BY_RANK.items() for rank in (2, 3)
}
