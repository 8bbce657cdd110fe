"""Resampling at positions that are known only at run time. `resizing` has the kind that is known in advance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce as fold
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from ..build import (
    broadcast,
    cast,
    constant,
    elementwise,
    expect,
    gather,
    matmul,
    may_divide,
    move_axis,
    positions,
    reduce,
    reshape,
    scatter,
    slice_axis,
    squeeze,
    transpose,
    unsqueeze,
    where,
)
from ..errors import require
from ..graph import Node
from ..ops import Sliding
from ..ops.sliding import slide_shape
from ..scalar import Monoid
from ..sizes import maximum
from ..types import INT32, format_shape
from .activations import clip, relu, sign
from .convolution import conv
from .indexing import is_within, one_hot
from .operands import real_valued
from .statistics import along

_CUBIC_SLOPE = -0.75
_SAMPLES_PER_PIXEL = 6  # Adaptive samples lie over half a pixel apart, so no more than this come within one of it.


class Outside(Enum):
    """What lies beyond the ends of an axis."""

    ZEROS = auto()
    EDGE = auto()
    MIRROR_AT_CENTER = auto()  # Of the last pixel, which is not repeated.
    MIRROR_AT_RIM = auto()


class Taps(NamedTuple):
    """The pixels along one axis that make up each sample. The last axis of each tensor runs over them."""

    pixels: Node
    weights: Node
    counts: Node  # False for a tap that adds nothing, whatever its pixel holds.


Kernel: TypeAlias = Callable[[Node], tuple[Node, Node]]  # From positions to pixels, still as floats, and weights.


def _neighbours(position: Node, radius: int) -> tuple[Node, Node]:
    """Their axis is made first and then moved, so that in memory it is the points that are adjacent."""
    steps = along(np.arange(1 - radius, 1 + radius), 0, position.rank + 1, position.dtype)
    pixels = move_axis(elementwise("floor", position) + steps, 0, -1)
    return pixels, elementwise("abs", pixels - unsqueeze(position, [-1]))


def nearest(position: Node) -> tuple[Node, Node]:
    return unsqueeze(elementwise("rint", position), [-1]), constant([1], position.dtype)


def linear(position: Node) -> tuple[Node, Node]:
    pixels, distance = _neighbours(position, 1)
    return pixels, relu(1 - distance)


def cubic(position: Node) -> tuple[Node, Node]:
    pixels, distance = _neighbours(position, 2)
    near = (distance - 1) * (distance * distance * (_CUBIC_SLOPE + 2) - distance - 1)
    far = (distance - 1) * (distance - 2) * (distance - 2) * _CUBIC_SLOPE
    return pixels, where(elementwise("lt", distance, 1), near, far)


def linear_slopes(position: Node) -> tuple[Node, Node]:
    """In place of the weights of `linear`, the rates at which they change with the position."""
    return linear(position)[0], constant([-1, 1], position.dtype)


def cubic_slopes(position: Node) -> tuple[Node, Node]:
    pixels, distance = _neighbours(position, 2)
    near = distance * (distance * (3 * _CUBIC_SLOPE + 6) - (2 * _CUBIC_SLOPE + 6))
    far = (distance - 2) * (distance * 3 - 4) * _CUBIC_SLOPE
    return pixels, where(elementwise("lt", distance, 1), near, far) * sign(unsqueeze(position, [-1]) - pixels)


def _mirrored(pixels: Node, extent: int, repeats: int) -> Node:
    period = maximum(2 * (extent - 1 + repeats), 1)
    phase = elementwise("rem", elementwise("max", pixels, -repeats - pixels), period)
    return elementwise("min", phase, period - repeats - phase)


def taps(position: Node, extent: int, kernel: Kernel, outside: Outside) -> Taps:
    if outside in (Outside.ZEROS, Outside.EDGE):
        pixels, weights = kernel(clip(position, -4, extent + 3))  # Far enough that no tap is inside, and finite.
        pixels = clip(pixels, 0, extent - 1) if outside is Outside.EDGE else pixels
    else:
        pixels, weights = kernel(position)
        pixels = _mirrored(pixels, extent, repeats=outside is Outside.MIRROR_AT_RIM)
    inside = is_within(pixels, extent)
    return Taps(
        cast(where(inside, pixels, 0), INT32), weights, inside if outside is Outside.ZEROS else constant([True])
    )


def _crossed(function: str, parts: Sequence[Node]) -> Node:
    """Give the taps of each axis an axis of their own."""
    rank = len(parts)
    apart = (unsqueeze(part, [own - rank for own in range(rank) if own != at]) for at, part in enumerate(parts))
    return fold(lambda a, b: elementwise(function, a, b), apart)


def _in_flat_image(axes: Sequence[Taps], spatial: Sequence[int]) -> Taps:
    """Every combination of one tap from each axis."""
    return Taps(
        _crossed("add", [axis.pixels * prod(spatial[at + 1 :]) for at, axis in enumerate(axes)]),
        _crossed("mul", [axis.weights for axis in axes]),
        _crossed("and", [axis.counts for axis in axes]),
    )


def sample(x: Node, axes: Sequence[Taps], monoid: Monoid = Monoid.SUM) -> Node:
    """[batch, channels, *points] from [batch, channels, *spatial], given taps for [batch, *points] along each axis."""
    samples, channels, *spatial = x.shape
    pixels, weights, counts = _in_flat_image(axes, spatial)
    values = move_axis(gather(reshape(x, (samples, channels, prod(spatial))), pixels, 2, shared=1), 1, 0)
    terms = where(counts, values * weights, 0)
    return reduce(monoid, move_axis(terms, 0, 1), range(-len(axes), 0), keepdims=False)


def sample_gradient(gradient: Node, axes: Sequence[Taps], shape: Sequence[int]) -> Node:
    """The adjoint of a `sample` that sums, for an input of this shape."""
    samples, channels, *spatial = shape
    pixels, weights, counts = _in_flat_image(axes, spatial)
    targets = where(counts, pixels, -1)
    for_each_tap = unsqueeze(move_axis(gradient, 1, -1), range(-1 - len(axes), -1))
    terms = for_each_tap * unsqueeze(broadcast(weights, targets.shape), [-1])
    count, zeros = prod(targets.shape[1:]), broadcast(constant(0, gradient.dtype), (samples, prod(spatial), channels))
    targets, terms = reshape(targets, (samples, count, 1)), reshape(terms, (samples, count, channels))
    return reshape(move_axis(scatter(zeros, targets, terms, 1, Monoid.SUM), -1, 1), shape)


def _column(table: Node, at: int, axis: int = -1) -> Node:
    return squeeze(slice_axis(table, axis, at, at + 1), [axis])


@real_valued
def grid_sample(x: Node, grid: Node, kernel: Kernel, outside: Outside, *, align_corners: bool) -> Node:
    """`grid` is [batch, *points, coordinates]. Coordinates span [-1, 1], and that of the last axis comes first."""
    mismatch = f"grid {format_shape(grid.shape)} does not fit input {format_shape(x.shape)}"
    require(x.rank == grid.rank > 2, mismatch)
    grid = expect(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), mismatch)
    axes = []
    for at, extent in enumerate(x.shape[2:]):
        shifted = cast(_column(grid, x.rank - 3 - at), x.dtype) + 1
        position = shifted / 2 * (extent - 1) if align_corners else (shifted * extent - 1) / 2
        axes.append(taps(position, extent, kernel, outside))
    return sample(x, axes)


@dataclass(frozen=True)
class Bins:
    """Regions of interest along one axis: each is cut into `count` bins. `start` and `size` have one value each."""

    start: Node
    size: Node
    count: int

    def position(self, sample: Node, samples: Node | int, rank: int) -> Node:
        """Where `sample` of the `samples` in each bin lies, as [regions, bins, ...] of the given rank."""
        start, size = (unsqueeze(value, range(1, rank)) for value in (self.start, self.size / self.count))
        return start + along(np.arange(self.count), 1, rank, size.dtype) * size + (sample + 0.5) * size / samples


def _is_near_image(position: Node, extent: int) -> Node:
    return elementwise("and", elementwise("le", -1, position), elementwise("le", position, extent))


def roi_align(x: Node, images: Node, bins: Sequence[Bins], samples: int, monoid: Monoid) -> Node:
    """[regions, channels, rows, columns], with `samples` by `samples` points in each bin.

    MAX takes the greatest of all their weighted taps, as ONNX has it, and SUM their mean.
    """
    image = reshape(cast(clip(images, 0, x.shape[0] - 1), INT32), (1, images.size, 1, 1, 1, 1, 1))
    axes = [Taps(image, constant([1], x.dtype), constant([True]))]
    for at, (axis, extent) in enumerate(zip(bins, x.shape[2:], strict=True)):
        position = axis.position(constant(np.arange(samples), x.dtype), samples, 3)
        position = unsqueeze(position, [0, 2, 3] if at else [0, 4, 5])
        pixels, weights, _ = taps(clip(position, 0, extent - 1), extent, linear, Outside.EDGE)
        axes.append(Taps(pixels, weights, unsqueeze(_is_near_image(position, extent), [-1])))
    points = squeeze(sample(unsqueeze(move_axis(x, 1, 0), [0]), axes, monoid), [0])
    pooled = move_axis(reduce(monoid, points, [3, 5], keepdims=False), 0, 1)
    return pooled / (samples * samples) if monoid is Monoid.SUM else pooled


def _shares(axis: Bins, extent: int) -> Node:
    """[regions, bins, pixels]: each pixel's share in the mean of a bin that has a sample for each pixel it spans."""
    size = unsqueeze(axis.size / axis.count, [1, 2, 3])
    samples, pixel = elementwise("ceil", size), along(positions(extent), 2, 4, size.dtype)
    divisor = elementwise("max", samples, 1)
    first = elementwise("floor", (pixel - 1 - axis.position(constant(0, size.dtype), divisor, 4)) * divisor / size)
    nearby = clip(first, 0, divisor - 1) + constant(np.arange(_SAMPLES_PER_PIXEL), size.dtype)
    position = axis.position(nearby, divisor, 4)
    weights = relu(1 - elementwise("abs", clip(position, 0, extent - 1) - pixel))
    counts = elementwise("and", elementwise("lt", nearby, samples), _is_near_image(position, extent))
    return reduce(Monoid.SUM, where(counts, weights / divisor, 0), [3], keepdims=False)


def adaptive_roi_align(x: Node, images: Node, bins: Sequence[Bins]) -> Node:
    """The mean of `roi_align` where the number of samples depends on the region, as two dense matrix products."""
    (batch, channels, height, width), (rows, columns), regions = x.shape, bins, images.size
    is_own = reshape(one_hot(clip(images, 0, batch - 1), batch, 1), (regions, 1, batch, 1))
    down = reshape(where(is_own, unsqueeze(_shares(rows, height), [2]), 0), (regions * rows.count, batch * height))
    strips = matmul(down, reshape(transpose(x, (0, 2, 1, 3)), (batch * height, channels * width)))
    across = transpose(_shares(columns, width), (0, 2, 1))
    pooled = matmul(reshape(strips, (regions, rows.count * channels, width)), across)
    return move_axis(reshape(pooled, (regions, rows.count, channels, columns.count)), 2, 1)


@real_valued
def deformable_conv(
    x: Node,
    weights: Node,
    bias: Node | None,
    offsets: Node,
    mask: Node | None,
    window: Sequence[Sliding],
    groups: int,
    offset_groups: int,
) -> Node:
    """A convolution whose taps are moved by `offsets`, [batch, offset groups * taps * axes, *outputs]."""
    (batch, channels, *spatial), kernel = x.shape, tuple(axis.size for axis in window)
    outputs, count, rank = slide_shape(window, x.shape[2:]), prod(kernel), len(window)
    require(may_divide(channels, offset_groups), f"{channels} channels do not divide into groups")
    require(weights.shape[2:] == kernel, f"weights {format_shape(weights.shape)} do not fit the kernel's shape")

    def by_group(values: Node, each: int) -> Node:
        mismatch = f"shape {format_shape(values.shape)} does not have {each} value(s) for each tap of each output"
        values = expect(values, (batch, offset_groups * count * each, *outputs), mismatch)
        return reshape(cast(values, x.dtype), (batch * offset_groups, count, each, *outputs))

    axes = []
    for at, (axis, extent) in enumerate(zip(window, spatial, strict=True)):
        tap = along(np.indices(kernel)[at] * axis.dilation, 1, rank + 2, x.dtype)
        start = along(positions(outputs[at]) * axis.stride - axis.before, at + 2, rank + 2, x.dtype)
        axes.append(taps(_column(by_group(offsets, rank), at, 2) + (start + tap), extent, linear, Outside.ZEROS))
    patches = sample(reshape(x, (batch * offset_groups, channels // offset_groups, *spatial)), axes)
    patches = patches if mask is None else patches * move_axis(by_group(mask, 1), 2, 1)
    filters = reshape(cast(weights, x.dtype), (weights.shape[0], weights.shape[1] * count, *(1 for _ in kernel)))
    bias = None if bias is None else cast(bias, x.dtype)
    return conv(reshape(patches, (batch, channels * count, *outputs)), filters, bias, [Sliding()] * rank, groups)
