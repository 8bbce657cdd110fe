"""Operators that slide a window. A filter's covers the spatial axes; any other covers every axis."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce as fold
from math import prod
from typing import Literal

import numpy as np

from ....ir import Array, Monoid, Node, build, nn, require
from ....ir.ops import Sliding
from ....ir.types import INT32, format_shape
from ...common.limits import require_extents
from ...common.lowering import Table
from ...common.windows import spatial_rank
from .arithmetic import add_bias
from .borders import Border, Padding, extend, reversed_window, window_over, with_border, with_reversed_border

Sizes = Sequence[int]


def _zeros_ignored(border: Border) -> Border:
    """To a sum, zeros and nothing are the same, and ignoring them needs no padded copy."""
    return "ignore" if border == "constant" else border


def _kernel(x: Node, filter: Node) -> Sizes:
    fits = filter.rank == spatial_rank(x) + 2
    require(fits, f"weights {format_shape(filter.shape)} do not fit input {format_shape(x.shape)}")
    return filter.shape[2:]


def conv(
    x: Node, filter: Node, bias: Node, *, border: Border, padding: Padding, stride: Sizes, dilation: Sizes, groups: int
) -> Node:
    window = window_over(x.shape[2:], _kernel(x, filter), padding, stride, dilation)
    x, window = with_border(x, window, _zeros_ignored(border))
    return add_bias(nn.conv(x, filter, None, window, groups or x.shape[1]), bias)


def deconv(
    x: Node,
    filter: Node,
    bias: Node,
    *,
    border: Border,
    padding: Padding,
    stride: Sizes,
    dilation: Sizes,
    output_shape: Sizes,
    groups: int,
) -> Node:
    """The batch size in `output_shape` is not checked, so that --shape can change it."""
    window = reversed_window(x.shape[2:], _kernel(x, filter), padding, stride, dilation, output_shape[2:])
    require(len(output_shape) in (0, x.rank), f"output_shape {format_shape(output_shape)} has the wrong rank")
    x, window = with_reversed_border(x, window, border)
    y = nn.conv_transpose(x, filter, None, window, groups or (output_shape or x.shape)[1])
    require((output_shape or y.shape)[1] == y.shape[1], f"it gives {y.shape[1]} channels, unlike its output_shape")
    return add_bias(y, bias)


def _spatial(window: Sequence[Sliding]) -> Sequence[Sliding]:
    """Without the batch and channel axes if it does not move along them, so that a global window is seen as one."""
    return window[2:] if len(window) > 2 and window[0] == window[1] == Sliding() else window


def box(
    x: Node, *, size: Sizes, border: Border, padding: Padding, stride: Sizes, dilation: Sizes, normalize: bool
) -> Node:
    x, window = with_border(x, window_over(x.shape, size, padding, stride, dilation), _zeros_ignored(border))
    if normalize:
        return nn.average_pool(x, _spatial(window), count_padding=border != "ignore")
    return nn.pool(Monoid.SUM, x, _spatial(window))


def avg_pool(x: Node, *, size: Sizes, border: Border, padding: Padding, stride: Sizes, dilation: Sizes) -> Node:
    return box(x, size=size, border=border, padding=padding, stride=stride, dilation=dilation, normalize=True)


def max_pool(x: Node, *, size: Sizes, border: Border, padding: Padding, stride: Sizes, dilation: Sizes) -> Node:
    x, window = with_border(x, window_over(x.shape, size, padding, stride, dilation), border)
    return nn.max_pool(x, _spatial(window))


def local_response_normalization(x: Node, *, size: Sizes, alpha: float, beta: float, bias: float) -> Node:
    sums = nn.pool(Monoid.SUM, x * x, window_over(x.shape, size, (), (), ()))
    return x * build.elementwise("pow", sums * (alpha / prod(size)) + bias, -beta)


class _Taps:
    """For each axis that a window moves along, the input position behind each output and tap, or -1 for none.

    A tensor that is read through it has each such axis replaced with two: outputs, then taps.
    """

    def __init__(self, tables: Mapping[int, Array]) -> None:
        self._tables = tables
        self.axes = [axis + number + 1 for number, axis in enumerate(tables)]

    @classmethod
    def forward(cls, x: Node, window: Sequence[Sliding]) -> "_Taps":
        tables = {}
        for axis, a in enumerate(window):
            if a != Sliding():
                starts = np.arange(a.count(x.shape[axis])) * a.stride - a.before
                sources = np.add.outer(starts, np.arange(a.size) * a.dilation)
                tables[axis] = np.where((sources >= 0) & (sources < x.shape[axis]), sources, -1)
        return cls(tables)

    @classmethod
    def backward(cls, x: Node, window: Sequence[Sliding]) -> "_Taps":
        tables = {}
        for axis, a in enumerate(window):
            if a != Sliding():
                outputs = np.arange(a.before, (x.shape[axis] - 1) * a.stride + a.span - a.after)
                sources, missed = divmod(np.subtract.outer(outputs, np.arange(a.size) * a.dilation), a.stride)
                tables[axis] = np.where((missed == 0) & (sources >= 0) & (sources < x.shape[axis]), sources, -1)
        return cls(tables)

    def read(self, x: Node, fill: float) -> Node:
        for axis, table in reversed(list(self._tables.items())):
            if table.min() < 0:
                x = build.pad(x, [(int(own == axis), 0) for own in range(x.rank)], fill=fill)
                table = table + 1
            x = build.gather(x, build.constant(table, INT32), axis)
        return x

    def numbers(self, read: Node) -> Node:
        """The row-major number of each tap within the window."""
        zero = build.constant(0, INT32)
        return fold(lambda number, axis: number * read.shape[axis] + nn.positions(read, axis), self.axes, zero)

    def combine(self, monoid: Monoid, read: Node) -> Node:
        return build.reduce(monoid, read, self.axes, keepdims=False)


def argmax_pool(x: Node, *, size: Sizes, border: Border, padding: Padding, stride: Sizes, dilation: Sizes) -> Node:
    """The number of the first tap that holds the maximum."""
    x, window = with_border(x, window_over(x.shape, size, padding, stride, dilation), border)
    taps = _Taps.forward(x, window)
    patches = taps.read(x, -np.inf)
    is_peak = nn.attains(patches, build.reduce(Monoid.MAX, patches, taps.axes))
    return taps.combine(Monoid.MIN, build.where(is_peak, taps.numbers(patches), np.iinfo(INT32).max))


def max_pool_with_index(
    x: Node, *, size: Sizes, border: Border, padding: Padding, stride: Sizes, dilation: Sizes
) -> list[Node]:
    lowerings: list[Callable[..., Node]] = [max_pool, argmax_pool]
    return [
        lower(x, size=size, border=border, padding=padding, stride=stride, dilation=dilation) for lower in lowerings
    ]


def _require_index(index: Node, shape: Sizes) -> None:
    require(index.shape == shape, f"its index is {format_shape(index.shape)}, not {format_shape(shape)}")


def sample(
    x: Node, index: Node, *, size: Sizes, border: Border, padding: Padding, stride: Sizes, dilation: Sizes
) -> Node:
    x, window = with_border(x, window_over(x.shape, size, padding, stride, dilation), border)
    _require_index(index, tuple(axis.count(extent) for axis, extent in zip(window, x.shape, strict=True)))
    taps = _Taps.forward(x, window)
    patches = taps.read(x, 0)
    is_chosen = build.elementwise("eq", build.unsqueeze(index, taps.axes), taps.numbers(patches))
    return taps.combine(Monoid.SUM, build.where(is_chosen, patches, 0))


def desample(
    x: Node,
    index: Node,
    *,
    size: Sizes,
    border: Literal["constant", "ignore"],
    padding: Padding,
    stride: Sizes,
    dilation: Sizes,
    output_shape: Sizes,
) -> Node:
    _require_index(index, x.shape)
    taps = _Taps.backward(x, reversed_window(x.shape, size, padding, stride, dilation, output_shape))
    values = taps.read(x, 0)
    is_chosen = build.elementwise("eq", taps.read(index, -1), taps.numbers(values))
    return taps.combine(Monoid.SUM, build.where(is_chosen, values, 0))


def debox(
    x: Node,
    *,
    size: Sizes,
    border: Border,
    padding: Padding,
    stride: Sizes,
    dilation: Sizes,
    output_shape: Sizes,
    normalize: bool,
) -> Node:
    x, window = with_reversed_border(x, reversed_window(x.shape, size, padding, stride, dilation, output_shape), border)
    taps = _Taps.backward(x, window)
    sums = taps.combine(Monoid.SUM, taps.read(x, 0))
    if not (normalize and border == "ignore"):
        return sums / prod(size) if normalize else sums
    ones = np.ones([1 if axis == Sliding() else extent for axis, extent in zip(window, x.shape, strict=True)], x.dtype)
    return sums / nn.clip(taps.combine(Monoid.SUM, taps.read(build.constant(ones), 0)), 1, None)


def _check_factors(x: Node, factor: Sizes) -> None:
    fits = len(factor) == spatial_rank(x) and min(factor) > 0
    require(fits, f"factors {list(factor)} do not fit input {format_shape(x.shape)}")
    require_extents("its result", (extent * times for extent, times in zip(x.shape[2:], factor, strict=True)))


def nearest_upsample(x: Node, *, factor: Sizes) -> Node:
    _check_factors(x, factor)
    return nn.repeat(x, factor)


def multilinear_upsample(
    x: Node, *, factor: Sizes, method: Literal["symmetric", "asymmetric", "aligned"], border: Border
) -> Node:
    _check_factors(x, factor)
    margin = int(border not in ("replicate", "ignore"))  # Interpolation itself repeats the edge.
    axes = {}
    for axis, times in enumerate(factor, 2):
        extent, shift = x.shape[axis], 0.5 if method == "symmetric" else 0
        positions = (np.arange(extent * times) + shift) / times - shift
        axes[axis] = (
            margin + (np.linspace(0, extent - 1, extent * times) if method == "aligned" else positions),
            nn.LINEAR,
        )
    return nn.interpolate(extend(x, [(margin, margin)] * len(factor), border), axes)


OPERATORS: Table = {
    lowering.__name__: lowering
    for lowering in (
        *(conv, deconv, box, debox, avg_pool, max_pool, max_pool_with_index, argmax_pool, sample, desample),
        *(local_response_normalization, nearest_upsample, multilinear_upsample),
    )
}
