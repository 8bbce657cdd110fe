"""A network's first convolution on a matrix unit: few channels, a stride, and a window that overlaps the next."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ...ir import Node, Precision, build
from ...ir.expr import Expr, padded
from ...ir.index import Affine, variable
from ...ir.ops import Constant, Conv
from ...ir.sizes import Extent, is_live
from ...ir.types import HALVES, ceil_div, round_up
from ...targets import MatrixUnit, Target
from ...targets.matrix_units import WARPGROUP_ROWS
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid
from ..multiplies import Gemm
from ..multiplies.tensor import WARPGROUP_THREADS, TensorMultiply
from ..multiplies.unit import ROW_BYTES, slab_depth, unit_for
from ..samples import Resize
from .algorithm import Algorithm
from .loaders import ConvLoader

_MOST_CHANNELS, _MOST_FILTERS, _WIDEST_WINDOW = 4, 128, 15
_BANDS = (1, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class LineLoader(ConvLoader):
    """k runs over the lines of the window, one for each channel and row. Each is widened to whole pairs of pixels."""

    @property
    def lead(self) -> int:
        """The places before a line's first tap, which put it at an even pixel."""
        return self.op.window[1].before % 2

    @cached_property
    def gemm(self) -> Gemm:
        plain, (rows, columns) = ConvLoader(self.node, self.precision, self.op).gemm, self.op.kernel
        line = 1 << (self.lead + columns - 1).bit_length()
        return replace(plain, taps=plain.depth * rows, depth=max(line, 2), useful_flops=plain.flops)

    def right(self, weights: Node) -> Node:
        after = self.gemm.depth - self.lead - weights.shape[3]
        lines = build.pad(weights, [(0, 0), (0, 0), (0, 0), (self.lead, after)])
        return build.transpose(build.reshape(lines, (1, self.gemm.n, self.gemm.k)), (0, 2, 1))


class _Block(TensorMultiply):
    """Any 64 neighbouring pixels. The template says which."""

    def first_row(self, tile: Affine) -> Affine:
        return variable("first_row", self.gemm.m - self.rows + 1)


@dataclass(frozen=True)
class Stem(Algorithm):
    """A work-group rounds the input of a `band` of output rows into local memory, and reads left operands from that."""

    name = "stem"
    ops = (Conv,)
    op: Conv
    precision: Precision
    unit: MatrixUnit
    band: int

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        op, unit, (x, w) = node.op, unit_for(precision, target), node.inputs
        if not (type(op) is Conv and unit and unit.holds_operands and precision.storage in HALVES and node.rank == 4):
            return
        across = op.window[1]
        has_pairs = across.stride % 2 == 0 and across.dilation == 1 and across.size <= _WIDEST_WINDOW
        is_shallow = op.groups == 1 and x.shape[1] <= _MOST_CHANNELS and node.shape[1] <= _MOST_FILTERS
        if has_pairs and is_shallow and isinstance(w.op, Constant):
            for found in (cls(node, op, precision, unit, band) for band in _BANDS if band <= node.shape[2]):
                fits = found.local_bytes + 16 * WARPGROUP_THREADS <= target.usable_tensor_local_memory
                if fits and found.pixels >= WARPGROUP_ROWS and target.max_work_group >= WARPGROUP_THREADS:
                    yield found

    def resized(self, resize: Resize, target: Target) -> Self | None:
        """Only for another batch."""
        found = super().resized(resize, target)
        if found is None or is_live(*found.node.inputs[0].shape[1:]):
            return None
        return found if (found.op, found.node.shape[1:]) == (self.op, self.node.shape[1:]) else None

    @cached_property
    def loader(self) -> LineLoader:
        return LineLoader(self.node, self.precision, self.op)

    @property
    def tile(self) -> TensorMultiply:
        gemm = self.loader.gemm
        return _Block(gemm, 1, WARPGROUP_ROWS, round_up(gemm.n, 32), slab_depth(gemm), self.unit, 1, 1, 0)

    @property
    def pixels(self) -> int:
        return self.band * self.node.shape[3]

    @property
    def patch(self) -> tuple[int, int, int]:
        """Its channels, rows, and pairs of pixels."""
        down, across = self.op.window
        pairs = ((self.node.shape[3] - 1) * across.stride + self.loader.gemm.depth) // 2
        return self.node.inputs[0].shape[1], (self.band - 1) * down.stride + down.span, round_up(pairs, 2)

    @property
    def local_bytes(self) -> int:
        channels, rows, pairs = self.patch
        return self.tile.steps * self.tile.columns * ROW_BYTES + 4 * channels * rows * pairs

    @property
    def registers(self) -> int:
        """The sums, and the words of up to twelve instructions."""
        return self.tile.columns // 2 + min(self.loader.gemm.k // 4, 48) + 48

    @property
    def tiles(self) -> tuple[Extent, int]:
        return self.node.shape[0], ceil_div(self.node.shape[2], self.band)

    @property
    def grid(self) -> Grid:
        return Grid(self.tiles[0] * self.tiles[1] * WARPGROUP_THREADS, WARPGROUP_THREADS)

    def seconds(self, target: Target) -> float:
        costs, tile, groups = target.coefficients["stem"], self.tile, self.tiles[0] * self.tiles[1]
        resident = cost.resident_tensor_groups(WARPGROUP_THREADS, self.registers, self.local_bytes, target)
        block = tile.gemm.k * (costs.operand + costs.multiply * tile.columns) + costs.result * tile.columns
        work = costs.byte * self.local_bytes + ceil_div(self.pixels, WARPGROUP_ROWS) * block
        compute = cost.queued_seconds(groups, resident, work, costs.start + costs.lone * work, target)
        traffic = self.node.inputs[0].type.nbytes + 2 * self.node.size
        is_chained = cost.joins_chain(self.grid, self.local_bytes, self.registers, traffic, tile.gemm.flops, target)
        return cost.launch_seconds(target, is_chained) + cost.overlap(compute, cost.activation_seconds(traffic, target))

    def lower(self, builder: KernelBuilder) -> None:
        x, tile, (down, across) = builder.operand(self.node.inputs[0]), self.tile, self.op.window
        edges = self.loader.edges(builder, tile.packing_for(builder.result.buffer.type.dtype))

        def pixel(sample: Affine, channel: Affine, row: Affine, column: Affine) -> Expr:
            """By its place in the padded image."""
            row, column = row - down.before, column - across.before - self.loader.lead
            inside = row.within(x.shape[2]) & column.within(x.shape[3])
            return padded(x((sample, channel, row, column), inside), inside)

        builder.launch(
            "contraction/stem",
            self.grid,
            "conv_stem_tensor",
            f"{tile.gemm} on {self.precision} tensor cores, {self.band} rows of the image at a time",
            flops=tile.gemm.flops,
            ptx=self.unit.ptx,
            registers=self.registers,
            conv=self,
            tile=tile,
            edges=edges,
            pixel=pixel,
            result=lambda split, *place: edges.c(*place),
        )
