"""Where the maxima of a max pool lie, and the gradient that goes back to them.

A position is row-major within the pooled axes. Small windows are unrolled and count in floats, which keeps their
kernels in vectors of channels.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce as fold
from itertools import product
from math import inf, prod
from operator import add

import numpy as np

from ..build import broadcast, cast, constant, elementwise, gather, pad, reshape, slice_axis, where
from ..graph import Node
from ..index import row_major_strides
from ..ops import Cast, Sliding
from ..scalar import Monoid
from ..types import FLOAT32, INT64, Array, Shape
from .activations import is_nan
from .indexing import scatter_elements
from .mixing import Mixing
from .pooling import max_pool_positions

_MOST_UNROLLED = 9
_MOST_COUNTED_IN_FLOAT = 1 << 24


def _is_small(window: Sequence[Sliding], image: Shape) -> bool:
    return prod(axis.size for axis in window) <= _MOST_UNROLLED and prod(image) <= _MOST_COUNTED_IN_FLOAT


def _flat(positions: Sequence[Array], image: Shape) -> Array:
    """The row-major position for each combination of positions along the axes."""
    return fold(np.add.outer, (along * step for along, step in zip(positions, row_major_strides(image), strict=True)))


def peak_positions(x: Node, peaks: Node, window: Sequence[Sliding], *, ceil_mode: bool) -> Node:
    """The int64 position of the first element under each window that equals its peak, or is NaN."""
    first_axis = x.rank - len(window)
    image, counts = x.shape[first_axis:], peaks.shape[first_axis:]
    if x.dtype != FLOAT32 or not _is_small(window, image):
        return max_pool_positions(x, window, ceil_mode=ceil_mode)
    starts = [np.arange(count) * axis.stride - axis.before for axis, count in zip(window, counts, strict=True)]
    reach = [replace(a, after=max(int(s[-1]) + a.span - n, 0)) for a, s, n in zip(window, starts, image, strict=True)]
    taps = [(0, pad(x, [(0, 0)] * first_axis + [(axis.before, axis.after) for axis in reach], fill=-inf))]
    for number, (axis, count, step) in enumerate(
        zip(window, counts, row_major_strides(image), strict=True), first_axis
    ):
        taps = [
            (offset + at * step, slice_axis(view, number, at, at + (count - 1) * axis.stride + 1, axis.stride))
            for offset, view in taps
            for at in range(0, axis.span, axis.dilation)
        ]
    bar = where(is_nan(peaks), inf, elementwise("max", peaks, float(np.finfo(FLOAT32).min)))  # Padding never wins.
    inside = [np.where(s < 0, s % axis.dilation, s) for axis, s in zip(window, starts, strict=True)]
    offset = constant(_flat(inside, image) - _flat(starts, image), FLOAT32)
    for tap_offset, view in reversed(taps):
        offset = where(elementwise("lt", view, bar), offset, tap_offset)
    return cast(offset + constant(_flat(starts, image), FLOAT32), INT64)


def scatter_to_peaks(gradient: Node, positions: Node, shape: Shape, rank: int) -> Node:
    """The gradient of an input of `shape`, for any pool over its last `rank` axes."""
    leading = shape[:-rank]
    zeros = broadcast(constant(0, gradient.dtype), (*leading, prod(shape[-rank:])))
    positions, gradient = (reshape(tensor, (*leading, -1)) for tensor in (positions, gradient))
    return reshape(scatter_elements(zeros, positions, gradient, -1, Monoid.SUM), shape)


def _covering(axis: Sliding, count: int, extent: int) -> list[tuple[Array, Array]]:
    """For each input position, the first window that covers it and whether there is one; then the second, and so on."""
    taps = np.add.outer(np.arange(count) * axis.stride, np.arange(axis.size) * axis.dilation - axis.before)
    is_inside = (taps >= 0) & (taps < extent)
    windows, weights = Mixing(taps[is_inside], is_inside.nonzero()[0], np.ones(is_inside.sum()), extent, count).tables()
    return list(zip(windows.T, weights.T != 0, strict=True))


def max_pool_gradient(gradient: Node, positions: Node, window: Sequence[Sliding], shape: Shape) -> Node:
    """Each element of an input of `shape` takes the gradient of every window that chose it."""
    first_axis = len(shape) - len(window)
    image = shape[first_axis:]
    if not _is_small(window, image):
        return scatter_to_peaks(gradient, positions, shape, len(window))
    positions = cast(positions.inputs[0] if isinstance(positions.op, Cast) else positions, FLOAT32)
    own, terms = np.arange(prod(image)).reshape(image), []
    for choice in product(*map(_covering, window, gradient.shape[first_axis:], image)):
        chosen, share = positions, gradient
        for axis, (windows, _) in enumerate(choice, first_axis):
            chosen, share = gather(chosen, constant(windows), axis), gather(share, constant(windows), axis)
        is_covered = fold(np.logical_and.outer, [exists for _, exists in choice])
        terms.append(where(elementwise("eq", chosen, constant(np.where(is_covered, own, -1), FLOAT32)), share, 0))
    return fold(add, terms)
