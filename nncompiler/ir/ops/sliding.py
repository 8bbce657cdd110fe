"""The geometry that convolution and pooling share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ..errors import require
from ..expr import TRUE, Expr, both
from ..index import Affine, Index
from ..sizes import Extent, assume, high, low, minimum
from ..types import Array, Shape, ceil_div


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one axis: output o and tap t meet input o * stride + t * dilation - before."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: Extent = 0
    after: Extent = 0

    def __post_init__(self) -> None:
        require(min(self.size, self.stride, self.dilation) > 0, "window sizes, strides and dilations must be positive")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: int) -> int:
        """The number of window positions over an input of `extent`."""
        padded = extent + self.before + self.after
        assume(minimum(self.before, self.after), "padding must not be negative")
        if self != Sliding():
            assume(padded - self.span, "a window of ", self.span, " does not fit in ", padded)
        return (padded - self.span) // self.stride + 1

    def covers(self, extent: Extent) -> bool:
        """Whether every window holds all of an input of `extent`."""
        return self.dilation == 1 and min(self._margins(extent)) >= 0

    def clipped(self, extent: Extent) -> "tuple[Sliding, int]":
        """The same windows without the taps at either end that meet only padding, and the first tap that is left."""
        front, back = self._margins(extent)
        first = max(min(ceil_div(front, self.dilation), low(self.before) // self.dilation, self.size - 1), 0)
        cut = max(min(ceil_div(back, self.dilation), low(self.after) // self.dilation, self.size - 1 - first), 0)
        before, after = self.before - first * self.dilation, self.after - cut * self.dilation
        size = self.size - first - cut
        return Sliding(size, self.stride, self.dilation if size > 1 else 1, before, after), first

    def _margins(self, extent: Extent) -> tuple[int, int]:
        """At least how far the last window starts before the input, and how far the first one ends after it."""
        last = (extent + self.before + self.after - self.span) // self.stride
        return low(self.before - last * self.stride), self.span - high(self.before + extent)

    def source(self, output: Affine, tap: Affine) -> Affine:
        return output * self.stride + tap * self.dilation - self.before


def trailing(positions: Iterable[int | slice]) -> Any:
    """A NumPy subscript for the last axes of an array."""
    return (..., *positions)


def slide_shape(window: Sequence[Sliding], shape: Shape) -> Shape:
    return tuple(axis.count(extent) for axis, extent in zip(window, shape, strict=True))


def slide_index(window: Sequence[Sliding], outputs: Index, taps: Index, shape: Shape) -> tuple[Index, Expr]:
    """The input position for an output position and a tap, and whether it is inside the input."""
    index = tuple(axis.source(output, tap) for axis, output, tap in zip(window, outputs, taps, strict=True))
    checks = (
        (position >= 0 if axis.before else TRUE) & (position < extent if axis.after else TRUE)
        for axis, position, extent in zip(window, index, shape, strict=True)
    )
    return index, both(*checks)


def tap_slices(window: Sequence[Sliding], counts: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
    """Each tap, with the slices of the padded input that it meets over `counts` window positions."""
    for taps in product(*(range(axis.size) for axis in window)):
        starts = (tap * axis.dilation for tap, axis in zip(taps, window, strict=True))
        spans = zip(starts, counts, window, strict=True)
        yield taps, tuple(slice(start, start + count * axis.stride, axis.stride) for start, count, axis in spans)


def slide_array(window: Sequence[Sliding], x: Array, fill: float) -> Iterator[tuple[Shape, Array]]:
    """Each tap, with what it sees of the trailing axes of `x` at every window position."""
    leading = x.ndim - len(window)
    pads = [(0, 0)] * leading + [(axis.before, axis.after) for axis in window]
    padded = np.pad(x, pads, constant_values=np.array(fill, x.dtype))
    for taps, slices in tap_slices(window, slide_shape(window, x.shape[leading:])):
        yield taps, padded[trailing(slices)]
