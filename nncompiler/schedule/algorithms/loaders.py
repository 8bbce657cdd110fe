"""Each contraction seen as a matrix product: where the elements of the three matrices are."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from ...ir import DType, Node, Precision, Shape, build
from ...ir.expr import TRUE, Expr, both, convert
from ...ir.graph import Operand
from ...ir.index import ZERO, Affine, Index, unravel, variables
from ...ir.ops import (
    Constant,
    Contraction,
    Conv,
    Convolution,
    ConvTranspose,
    FilterGradient,
    GradientMatMul,
    Input,
    MatMul,
    Transpose,
)
from ...ir.ops.pointwise import broadcast_index
from ...ir.ops.sliding import slide_index
from ...ir.sizes import high, is_live, typical
from ...ir.types import FLOAT32, INT32, ceil_div, round_up
from ..builder import KernelBuilder
from ..encoded import Encoded, is_encoded
from ..layout import Order, channels_last, row_major
from ..multiplies import Edges, Gemm, Packing, Panels, plain
from ..multiplies.scratch import decode
from ..storage import Store
from ..vectors import VECTOR_FLOATS
from .parts import Sink, count_even_parts, count_parts

_UNFOLDED_RUN = 32  # Elements, so that every row starts at a whole chunk and a whole sector.


@dataclass(frozen=True)
class Loader(ABC):
    node: Node
    precision: Precision
    op: Contraction

    def _gemm(self, batch: int, m: int, n: int, taps: int, depth: int) -> Gemm:
        x = self.node.inputs[0]
        is_scattered = isinstance(x.op, Input) and high(prod(x.shape[2:])) > 1 and isinstance(self.node.op, Convolution)
        a_size = min(x.size, batch * m * taps * depth, key=typical)
        gemm = Gemm(batch, m, n, taps, depth, a_size, self.precision, is_scattered, is_signed=x.dtype.kind != "u")
        if x.dtype in VECTOR_FLOATS or self.precision is Precision.INT8:
            return gemm
        return replace(gemm, precision=Precision.EXACT, exact_type=(INT32 if x.dtype.itemsize < 4 else x.dtype).name)

    def _as(self, dtype: DType, value: Expr) -> Expr:
        """Short integers are summed as int32, whose low bits wrap around as theirs would."""
        return convert(value, dtype) if self.gemm.exact_type else value

    @property
    @abstractmethod
    def gemm(self) -> Gemm: ...

    @abstractmethod
    def left(self, g: Affine, m: Affine, tap: Affine, channel: Affine) -> tuple[Index, Expr]:
        """A position in the first input, and whether it exists."""

    @abstractmethod
    def right(self, weights: Node) -> Node:
        """The second input as [batch, k, n]."""

    @abstractmethod
    def result(self, g: Affine, m: Affine, n: Affine) -> tuple[Index, Expr]:
        """A position in the result, and whether it exists."""

    @property
    def parts(self) -> int:
        """In which each of the result's sums is taken."""
        return count_parts(self.node)

    def part(self, g: Affine) -> Affine:
        """Which part of the result's sums a product computes."""
        return ZERO

    @property
    def depth_last(self) -> Order:
        """The layout of the first input that puts each run of k together."""
        rank = self.node.inputs[0].rank
        return channels_last(rank) if isinstance(self.node.op, Conv | ConvTranspose) else row_major(rank)

    @cached_property
    def encoded(self) -> Encoded | None:
        weights = self.node.inputs[1]
        return Encoded.of(self.right(weights)) if is_encoded(weights) else None

    def edges(
        self, builder: KernelBuilder, packing: Packing | Encoded, x: Operand | None = None, sink: Sink | None = None
    ) -> Edges:
        """`x` stands in for the first input, and `sink` for the epilogue."""
        left, weights = x or builder.operand(self.node.inputs[0]), self.node.inputs[1]

        def locate(g: Affine, m: Affine, tap: Affine, channel: Affine, when: Expr) -> tuple[Expr, Expr]:
            index, inside = self.left(g, m, tap, channel)
            return self._as(self.gemm.dtype, left(index, when & inside)), when & inside

        def finish(g: Affine, m: Affine, n: Affine, value: Expr) -> Store:
            (index, inside), value = self.result(g, m, n), self._as(self.node.dtype, value)
            return (sink(self.part(g), index, value) if sink else builder.finish(index, value)).when(inside)

        if isinstance(packing, Encoded):
            packed = packing.words
        elif self.encoded:
            packed = decode(builder, self.encoded, packing)
        else:
            may_suit = isinstance(packing, Panels) and packing.dtype == FLOAT32 and not isinstance(weights.op, Constant)
            found = builder.in_place(packing.pack(self.right(weights))) if may_suit else None
            packed = found or builder.packed(weights, lambda w: packing.pack(self.right(w)))
        return Edges(self.gemm, locate, packing, packed, finish, self.op.pool, isinstance(self.node.op, GradientMatMul))


@dataclass(frozen=True)
class ConvLoader(Loader):
    """Rows are output pixels and each group is a product. With a 1x1 kernel the indices simplify to a plain matrix."""

    op: Conv

    @cached_property
    def gemm(self) -> Gemm:
        (samples, channels, *pixels), groups = self.node.shape, self.op.groups
        depth, pooled = self.node.inputs[1].shape[1], self.op.pool_size ** len(pixels)
        gemm = self._gemm(groups, samples * prod(pixels) * pooled, channels // groups, prod(self.op.kernel), depth)
        return replace(gemm, pooled_rows=pooled)

    def left(self, g: Affine, m: Affine, tap: Affine, channel: Affine) -> tuple[Index, Expr]:
        (sample, *pixel), taps = self._pixel(m), unravel(tap, self.op.kernel)
        source, inside = slide_index(self.op.window, tuple(pixel), taps, self.node.inputs[0].shape[2:])
        return (sample, g * self.gemm.depth + channel, *source), inside

    def right(self, weights: Node) -> Node:
        gemm = self.gemm
        grouped = build.reshape(weights, (gemm.batch, gemm.n, gemm.depth, gemm.taps))
        return build.reshape(build.transpose(grouped, (0, 3, 2, 1)), (gemm.batch, gemm.k, gemm.n))

    def result(self, g: Affine, m: Affine, n: Affine) -> tuple[Index, Expr]:
        sample, *block = self._block(m)
        return (sample, g * self.gemm.n + n, *block), TRUE

    def _block(self, m: Affine) -> Index:
        return unravel(m // self.gemm.pooled_rows, (self.node.shape[0], *self.node.shape[2:]))

    def _pixel(self, m: Affine) -> Index:
        """The pixels that are pooled into one are neighbouring rows."""
        (sample, *block), size = self._block(m), self.op.pool_size
        within = (m // size**axis % size for axis in reversed(range(len(block))))
        return sample, *(at * size + offset for at, offset in zip(block, within, strict=True))


@dataclass(frozen=True)
class ConvTransposeLoader(Loader):
    """Outputs that are a stride apart meet the same taps, so each such phase is a product with no wasted zeros.

    A dilated axis has one phase, and its taps are tested for landing on an input.
    """

    op: ConvTranspose

    @cached_property
    def phases(self) -> Shape:
        return tuple(axis.stride if axis.dilation == 1 else 1 for axis in self.op.window)

    @cached_property
    def taps(self) -> Shape:
        return tuple(map(ceil_div, self.op.kernel, self.phases))

    @cached_property
    def cells(self) -> Shape:
        """Along each axis, how many runs of phases the result touches."""
        axes = zip(self.op.window, self.phases, self.node.shape[2:], strict=True)
        return tuple(ceil_div(axis.before % phases + extent, phases) for axis, phases, extent in axes)

    @cached_property
    def gemm(self) -> Gemm:
        (x, w), groups = self.node.inputs, self.op.groups
        m = x.shape[0] * prod(self.cells)
        return self._gemm(groups * prod(self.phases), m, w.shape[1], prod(self.taps), w.shape[0] // groups)

    def left(self, g: Affine, m: Affine, tap: Affine, channel: Affine) -> tuple[Index, Expr]:
        group, *phase = unravel(g, (self.op.groups, *self.phases))
        sample, *cell = unravel(m, (self.node.shape[0], *self.cells))
        source, checks = [], []
        for number, (axis, step) in enumerate(zip(self.op.window, unravel(tap, self.taps), strict=True)):
            phases = self.phases[number]
            position = cell[number] + axis.before // phases - step * axis.dilation
            source.append(position // (axis.stride // phases))
            checks += [
                position % (axis.stride // phases) < 1,
                source[-1].within(self.node.inputs[0].shape[2 + number]),
                step * phases + phase[number] < axis.size,
            ]
        return (sample, group * self.gemm.depth + channel, *source), both(*checks)

    def right(self, weights: Node) -> Node:
        gemm, rank = self.gemm, len(self.phases)
        pads = [(0, -size % phases) for size, phases in zip(self.op.kernel, self.phases, strict=True)]
        split = [extent for pair in zip(self.taps, self.phases, strict=True) for extent in pair]
        cut = build.reshape(build.pad(weights, [(0, 0), (0, 0), *pads]), (-1, gemm.depth, gemm.n, *split))
        order = (0, *range(4, 4 + 2 * rank, 2), *range(3, 3 + 2 * rank, 2), 1, 2)
        return build.reshape(build.transpose(cut, order), (gemm.batch, gemm.k, gemm.n))

    def result(self, g: Affine, m: Affine, n: Affine) -> tuple[Index, Expr]:
        group, *phase = unravel(g, (self.op.groups, *self.phases))
        sample, *cell = unravel(m, (self.node.shape[0], *self.cells))
        axes = zip(self.op.window, self.phases, cell, phase, strict=True)
        pixel = [at * phases + offset - axis.before % phases for axis, phases, at, offset in axes]
        inside = both(*map(Affine.within, pixel, self.node.shape[2:]))
        return (sample, group * self.gemm.n + n, *pixel), inside


@dataclass(frozen=True)
class FilterGradientLoader(Loader):
    """Rows are the taps and channels of a filter, and k runs over pixels. Each part of each group is a product."""

    op: FilterGradient

    @cached_property
    def lines(self) -> Shape:
        samples, _, *outer, _ = self.node.inputs[1].shape
        return samples, *outer

    @cached_property
    def gemm(self) -> Gemm:
        filters, groups, length = self.node.shape[0], self.op.groups, self.node.inputs[1].shape[-1]
        m, taps = self.node.size // filters, prod(self.lines) // self.parts
        return replace(self._gemm(self.parts * groups, m, filters // groups, taps, length), is_scattered=True)

    def part(self, g: Affine) -> Affine:
        return g // self.op.groups

    def left(self, g: Affine, m: Affine, tap: Affine, channel: Affine) -> tuple[Index, Expr]:
        (_, depth, *taps), _ = self.result(g, m, ZERO)
        sample, *line = unravel(self.part(g) * self.gemm.taps + tap, self.lines)
        source, _ = slide_index(self.op.window, (*line, channel), tuple(taps), self.node.inputs[0].shape[2:])
        return (sample, g % self.op.groups * self.node.shape[1] + depth, *source), TRUE

    def right(self, weights: Node) -> Node:
        gemm = self.gemm
        pixels = build.reshape(build.move_axis(weights, 1, -1), (self.parts, gemm.k, self.op.groups, gemm.n))
        return build.reshape(build.transpose(pixels, (0, 2, 1, 3)), (gemm.batch, gemm.k, gemm.n))

    def result(self, g: Affine, m: Affine, n: Affine) -> tuple[Index, Expr]:
        *taps, depth = unravel(m, (*self.op.kernel, self.node.shape[1]))
        return (g % self.op.groups * self.gemm.n + n, depth, *taps), TRUE


@dataclass(frozen=True)
class UnfoldingLoader(FilterGradientLoader):
    """Multiplies want runs of k, and pixels are not runs. So a launch first lays each tap's out as a row."""

    @property
    def parts(self) -> int:
        return count_even_parts(self.node)

    @cached_property
    def pixels(self) -> Shape:
        samples, _, *image = self.node.inputs[1].shape
        return samples, *image

    @cached_property
    def gemm(self) -> Gemm:
        filters, batch = self.node.shape[0], self.parts * self.op.groups
        m, depth = self.node.size // filters, round_up(ceil_div(prod(self.pixels), self.parts), _UNFOLDED_RUN)
        return Gemm(batch, m, filters // self.op.groups, 1, depth, batch * m * depth, self.precision)

    def left(self, g: Affine, m: Affine, tap: Affine, channel: Affine) -> tuple[Index, Expr]:
        (_, depth, *taps), _ = self.result(g, m, ZERO)
        position = self.part(g) * self.gemm.depth + channel
        sample, *pixel = unravel(position, self.pixels)
        source, _ = slide_index(self.op.window, tuple(pixel), tuple(taps), self.node.inputs[0].shape[2:])
        return (sample, g % self.op.groups * self.node.shape[1] + depth, *source), position < prod(self.pixels)

    def right(self, weights: Node) -> Node:
        gemm, count = self.gemm, prod(self.pixels)
        rows = build.reshape(build.move_axis(weights, 1, -1), (count, self.op.groups, gemm.n))
        rows = build.pad(rows, [(0, self.parts * gemm.k - count), (0, 0), (0, 0)])
        cut = build.reshape(rows, (self.parts, gemm.k, self.op.groups, gemm.n))
        return build.reshape(build.transpose(cut, (0, 2, 1, 3)), (gemm.batch, gemm.k, gemm.n))

    def edges(
        self, builder: KernelBuilder, packing: Packing | Encoded, x: Operand | None = None, sink: Sink | None = None
    ) -> Edges:
        edges, gemm, channels = super().edges(builder, packing, x, sink), self.gemm, self.node.shape[1]
        g, tap, channel, k = rows = variables("i", (gemm.batch, gemm.m // channels, channels, gemm.k))
        unfolded, m = builder.scratch((gemm.batch, gemm.m, gemm.k), dtype=gemm.dtype), tap * channels + channel
        builder.loop("pack", rows, unfolded.store((g, m, k), convert(edges.a(g, m, k), gemm.dtype)))
        return replace(edges, locate=plain(unfolded))


@dataclass(frozen=True)
class MatMulLoader(Loader):
    """Batch axes along which the right matrix does not change join the rows."""

    @cached_property
    def matrices(self) -> Shape:
        return self.node.inputs[1].shape[:-2]

    @cached_property
    def rows(self) -> Shape:
        pairs = zip(self.node.shape[:-1], (*self.matrices, 1), strict=True)
        return tuple(extent if own == 1 else 1 for extent, own in pairs)

    @cached_property
    def gemm(self) -> Gemm:
        depth = min(self.node.inputs[0].shape[-1], self.node.inputs[1].shape[-2], key=is_live)
        gemm, view = (
            self._gemm(prod(self.matrices), prod(self.rows), self.node.shape[-1], 1, depth),
            self.node.inputs[0].op,
        )
        return replace(gemm, is_scattered=view == Transpose((1, 0)))  # As in the gradient of a dense layer's weights.

    def left(self, g: Affine, m: Affine, tap: Affine, channel: Affine) -> tuple[Index, Expr]:
        return broadcast_index(self.result(g, m, channel)[0], self.node.inputs[0].shape), TRUE

    def right(self, weights: Node) -> Node:
        return build.reshape(weights, (self.gemm.batch, self.gemm.k, self.gemm.n))

    def result(self, g: Affine, m: Affine, n: Affine) -> tuple[Index, Expr]:
        pairs = zip(unravel(g, (*self.matrices, 1)), unravel(m, self.rows), strict=True)
        return (*(matrix + row for matrix, row in pairs), n), TRUE


def loader_for(node: Node, precision: Precision) -> Loader:
    match node.op:
        case Conv():
            return ConvLoader(node, precision, node.op)
        case ConvTranspose():
            return ConvTransposeLoader(node, precision, node.op)
        case FilterGradient():
            return FilterGradientLoader(node, precision, node.op)
    return MatMulLoader(node, precision, MatMul())
