"""Sums of products: convolution, its two adjoints, and matrix multiplication."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from ..errors import require
from ..expr import Expr, Fold, both, call, padded
from ..graph import Node, Op, Operand
from ..index import ZERO, Affine, Index, atoms, unravel, variable, variables
from ..scalar import Monoid
from ..sizes import assume, assume_equal
from ..types import Array, Shape, TensorType, arithmetic_dtype, format_shape, spell_shape
from .pointwise import broadcast_index, broadcast_shape, common_dtype
from .sliding import Sliding, slide_array, slide_index, slide_shape, tap_slices, trailing


def _widen(x: Array) -> Array:
    return x.astype(arithmetic_dtype(x.dtype), copy=False)


@dataclass(frozen=True)
class Contraction(Op):
    factors: ClassVar[int] = 2  # How many of the inputs are multiplied.
    pool_size: ClassVar[int] = 1  # Along each axis of an image, how many sums make one element of the result.

    def pool(self, values: Iterable[Expr]) -> Expr:
        """One element of the result, from the finished sums of its block. Every kernel's epilogue starts here."""
        (only,) = values
        return only

    @staticmethod
    def _sum_of_products(over: Index, a: Expr, b: Expr, inside: Expr | None = None) -> Expr:
        a = a if inside is None else padded(a, inside)
        return Fold(Monoid.SUM, atoms(over), call("mul", a, b), a.dtype)


@dataclass(frozen=True)
class Convolution(Contraction):
    """The input and the result are [batch, channels, *spatial]."""

    window: tuple[Sliding, ...]
    groups: int = 1

    @property
    def kernel(self) -> Shape:
        return tuple(axis.size for axis in self.window)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return 0 if position == axis == 0 else None

    def _check(self, x: TensorType, w: TensorType, channels_per_row: bool) -> None:
        require(common_dtype(x, w).kind != "b", "convolution does not apply to bool")
        fits = (
            x.rank == w.rank == len(self.window) + 2
            and w.shape[2:] == self.kernel
            and self.groups > 0
            and w.shape[0] % self.groups == 0
            and x.shape[1] == (w.shape[0] if channels_per_row else w.shape[1] * self.groups)
        )
        shapes = f"weights {format_shape(w.shape)} do not fit input {format_shape(x.shape)}"
        require(fits, f"{shapes} with a {format_shape(self.kernel)} kernel in {self.groups} group(s)")


@dataclass(frozen=True)
class Conv(Convolution):
    """Weights are [out channels, in channels per group, *kernel]."""

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        self._check(x, w, channels_per_row=False)
        return x.with_shape((x.shape[0], w.shape[0], *slide_shape(self.window, x.shape[2:])))

    def evaluate(self, x: Array, w: Array) -> Array:
        filters = _widen(w).reshape(self.groups, w.shape[0] // self.groups, *w.shape[1:])
        total = sum(
            np.ascontiguousarray(filters[trailing(taps)]) @ view.reshape(len(x), self.groups, w.shape[1], -1)
            for taps, view in slide_array(self.window, _widen(x), 0)
        )
        return np.reshape(total, (len(x), len(w), *slide_shape(self.window, x.shape[2:])))

    def element(self, index: Index, x: Operand, w: Operand) -> Expr:
        sample, channel, *outputs = index
        taps, depth = variables("r", self.kernel), variable("c", w.shape[1])
        source, inside = slide_index(self.window, tuple(outputs), taps, x.shape[2:])
        group = channel // (w.shape[0] // self.groups)
        value = x((sample, group * w.shape[1] + depth, *source), when=inside)
        return self._sum_of_products((*taps, depth), value, w((channel, depth, *taps)), inside)


@dataclass(frozen=True)
class ConvTranspose(Convolution):
    """The adjoint of Conv. Weights are [in channels, out channels per group, *kernel].

    The window's padding is cut from the result; negative padding extends the result with zeros.
    """

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        self._check(x, w, channels_per_row=True)
        return x.with_shape((x.shape[0], w.shape[1] * self.groups, *self._extents(x.shape[2:])))

    def _extents(self, shape: Shape) -> Shape:
        pairs = zip(self.window, shape, strict=True)
        return tuple((extent - 1) * axis.stride + axis.span - axis.before - axis.after for axis, extent in pairs)

    def evaluate(self, x: Array, w: Array) -> Array:
        samples, spatial = len(x), x.shape[2:]
        filters = _widen(w).reshape(self.groups, len(w) // self.groups, *w.shape[1:]).swapaxes(1, 2)
        columns = _widen(x).reshape(samples, self.groups, len(w) // self.groups, -1)
        full = [(extent - 1) * axis.stride + axis.span for axis, extent in zip(self.window, spatial, strict=True)]
        total = np.zeros((samples, w.shape[1] * self.groups, *full), columns.dtype)
        for taps, slices in tap_slices(self.window, spatial):
            total[trailing(slices)] += (filters[trailing(taps)] @ columns).reshape(samples, -1, *spatial)
        total = np.pad(total, [(0, 0), (0, 0), *((max(-a.before, 0), max(-a.after, 0)) for a in self.window)])
        starts = (max(axis.before, 0) for axis in self.window)
        kept = (slice(start, start + count) for start, count in zip(starts, self._extents(spatial), strict=True))
        return np.asarray(total[trailing(kept)])

    def element(self, index: Index, x: Operand, w: Operand) -> Expr:
        sample, channel, *outputs = index
        taps, depth = variables("r", self.kernel), variable("c", w.shape[0] // self.groups)
        source, checks = [], []
        for axis, output, tap, extent in zip(self.window, outputs, taps, x.shape[2:], strict=True):
            position = output + axis.before - tap * axis.dilation
            source.append(position // axis.stride)
            checks += [position % axis.stride < 1, source[-1].within(extent)]
        inside = both(*checks)
        row = channel // w.shape[1] * (w.shape[0] // self.groups) + depth
        value = x((sample, row, *source), when=inside)
        return self._sum_of_products((*taps, depth), value, w((row, channel % w.shape[1], *taps)), inside)


@dataclass(frozen=True)
class FilterGradient(Convolution):
    """The gradient of a Conv's weights, from its input and the gradient of its result. The window has no padding."""

    def infer(self, x: TensorType, gradient: TensorType) -> TensorType:
        require(x.rank == gradient.rank > 2 and self.groups > 0, "a filter gradient needs two images of one rank")
        require(not any(axis.before or axis.after for axis in self.window), "a filter gradient takes no padding")
        weights = gradient.with_shape((gradient.shape[1], x.shape[1] // self.groups, *self.kernel))
        result = Conv(self.window, self.groups).infer(x, weights)
        require(result == gradient, f"gradient {gradient} does not fit a convolution that gives {result}")
        return weights

    def evaluate(self, x: Array, gradient: Array) -> Array:
        def by_group(images: Array) -> Array:
            return images.swapaxes(0, 1).reshape(self.groups, images.shape[1] // self.groups, -1)

        rows = by_group(_widen(gradient))
        taps = [rows @ by_group(view).swapaxes(1, 2) for _, view in slide_array(self.window, _widen(x), 0)]
        return np.stack(taps, -1).reshape(gradient.shape[1], -1, *self.kernel)

    def element(self, index: Index, x: Operand, gradient: Operand, part: Affine = ZERO, parts: int = 1) -> Expr:
        """Or one of `parts` equal shares of it. Each has whole lines: runs along the gradient's last axis."""
        (filter, depth, *taps), (samples, filters, *outer, length) = index, gradient.shape
        lines = samples * prod(outer) // parts
        line, column = variable("line", lines), variable("column", length)
        sample, *pixel = *unravel(part * lines + line, (samples, *outer)), column
        source, _ = slide_index(self.window, tuple(pixel), tuple(taps), x.shape[2:])
        channel = filter // (filters // self.groups) * (x.shape[1] // self.groups) + depth
        return self._sum_of_products((line, column), x((sample, channel, *source)), gradient((sample, filter, *pixel)))

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None


@dataclass(frozen=True)
class MatMul(Contraction):
    """[*batch, m, k] times [*batch, k, n]. Batch axes of extent 1 stretch."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        message = "cannot multiply ", *spell_shape(a.shape), " by ", *spell_shape(b.shape)
        assume(0 if a.rank == b.rank >= 2 else -1, *message)
        assume_equal(a.shape[-1], b.shape[-2], *message)
        require(common_dtype(a, b).kind != "b", "matrix multiplication does not apply to bool")
        return a.with_shape((*broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(_widen(a) @ _widen(b))

    def element(self, index: Index, a: Operand, b: Operand) -> Expr:
        *batch, m, n = index
        k = variable("c", a.shape[-1])
        left, right = broadcast_index((*batch, m, k), a.shape), broadcast_index((*batch, k, n), b.shape)
        return self._sum_of_products((k,), a(left), b(right))

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == node.rank - 1 - position else axis


@dataclass(frozen=True)
class GradientMatMul(MatMul):
    """Its left operand is a gradient. A kernel may skip the zeros in it, even where those meet an infinity or a NaN."""
