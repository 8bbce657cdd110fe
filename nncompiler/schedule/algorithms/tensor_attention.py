"""Attention on a matrix unit. Both products use the tiles and the instructions of the tensor multiply."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod, sqrt
from typing import Self

from ...ir import DType, Node, Precision
from ...ir.expr import Call, Expr
from ...ir.fused import Attention
from ...ir.index import Affine
from ...ir.sizes import Extent, high, maximum
from ...ir.types import ceil_div, round_up
from ...targets import MatrixUnit, Target
from ...targets.matrix_units import WARPGROUP_ROWS
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid
from ..multiplies.unit import ROW_BYTES, unit_for
from ..samples import Resize
from ..storage import Load
from ..vectors import aligned_load
from .attention import FusedAttention

_SPANS = (32, 64, 96, 128, 160, 192, 224, 256)
_MOST_REGISTERS = 255


@dataclass(frozen=True)
class TensorAttention(FusedAttention):
    """A work-group is `warpgroups` of 64 queries each. They share each step's `span` of keys."""

    template, stem = "attention/tensor", "attention_tensor"
    beats_decomposition = True
    precision: Precision
    unit: MatrixUnit
    warpgroups: int
    span: int

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        if isinstance(node.op, Attention) and (unit := unit_for(precision, target)) and unit.holds_operands:
            for warpgroups, span in product((1, 2) if precision.storage.itemsize == 2 else (1,), _SPANS):
                found = cls(node, node.op, precision, unit, warpgroups, span)
                is_oversized = span >= found.keys + 32 or found.rows >= found.queries + WARPGROUP_ROWS
                if found.is_worthwhile and found._fits(target) and not is_oversized:
                    yield found

    def resized(self, resize: Resize, target: Target) -> Self | None:
        """Keys that fitted one step may now need a second stage."""
        found = super().resized(resize, target)
        return found if found and found._fits(target) else None

    def _fits(self, target: Target) -> bool:
        has_room = self.local_bytes <= target.usable_tensor_local_memory and self.registers <= _MOST_REGISTERS
        return has_room and self.threads <= target.max_work_group

    @property
    def dtype(self) -> DType:
        return self.precision.storage

    @property
    def gain(self) -> float:
        """For each of the two operands."""
        return sqrt(self.unit.operands[self.precision].gain)

    @property
    def sides(self) -> int:
        """Warpgroups that take the same queries, and share out the channels of the result."""
        return 1

    @property
    def threads(self) -> int:
        return self.warpgroups * self.sides * self.unit.warpgroup

    @property
    def rows(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS

    @property
    def blocks(self) -> int:
        """Of 64 queries, for each warpgroup."""
        return self.rows // (self.warpgroups * WARPGROUP_ROWS)

    @property
    def block(self) -> int:
        """Elements in a row of a tile. Values lie in pieces of so many keys."""
        return ROW_BYTES // self.dtype.itemsize

    @property
    def slabs(self) -> int:
        return ceil_div(self.depth, self.block)

    @property
    def columns(self) -> int:
        return round_up(self.channels, 32)

    @property
    def steps(self) -> Extent:
        return maximum(ceil_div(self.keys, self.span), 1)

    @property
    def registers(self) -> int:
        """A step's scores, the weights of the one before, the sums, and some to spare."""
        scores, rest = self.span // 2, self.span * self.dtype.itemsize // 8 + self.columns // 2
        return (scores + rest if high(self.steps) > 1 else max(scores, rest)) + 40

    @property
    def _stages(self) -> int:
        return min(high(self.steps), 2)

    @property
    def piece_chunks(self) -> int:
        return 8 * round_up(self.columns, self.block)

    def key_stage(self, step: Affine) -> Affine:
        """Local memory has the queries, the stages of keys, and then those of values. This counts chunks."""
        return (step % 2 * self.span + self.rows) * (8 * self.slabs)

    def value_stage(self, step: Affine) -> Affine:
        return step % 2 * self._value_chunks + self._values_start

    @property
    def _values_start(self) -> int:
        return 8 * self.slabs * (self.rows + self._stages * self.span)

    @property
    def _value_chunks(self) -> int:
        return ceil_div(self.span, self.block) * self.piece_chunks

    @property
    def local_bytes(self) -> int:
        """In the end the same memory takes the result, as floats."""
        return max(16 * (self._values_start + self._stages * self._value_chunks), 4 * self.rows * self.columns)

    def copyable(self, run: Expr) -> Load | None:
        """The first of the eight halves that `run` reads, if a copy of 16 bytes can bring them."""
        found = aligned_load(run.operands[1] if isinstance(run, Call) and run.function == "select" else run, 8)
        return found if found and found.dtype == self.dtype else None

    @property
    def tiles(self) -> tuple[int, int]:
        return self.batch, ceil_div(self.queries, self.rows)

    @property
    def grid(self) -> Grid:
        return Grid(prod(self.tiles) * self.threads, self.threads)

    def seconds(self, target: Target) -> float:
        costs, groups = target.coefficients["tensor_attention"], prod(self.tiles)
        resident = cost.resident_tensor_groups(self.threads, self.registers, self.local_bytes, target)
        seen = self.flops / (2 * self.batch * self.queries * (self.depth + self.channels))
        steps = min(self.steps, seen / self.span + 0.5)
        channels = (self.depth + self.channels) * self.dtype.itemsize / 256
        step = self.span * (costs.score + channels * (costs.product + costs.copy / self.warpgroups)) + costs.step
        work = self.warpgroups * (steps * step + costs.result)
        alone = costs.lone * steps * step + costs.start
        compute = cost.queued_seconds(groups, resident, work, alone, target)
        longest = min(self.steps, 2 * steps)  # Of a causal mask's groups, which the end must wait for.
        compute = max(compute, cost.cycle_seconds(costs.lone * longest * step + costs.start, target))
        is_chained = cost.joins_chain(self.grid, self.local_bytes, self.registers, 0, self.flops, target)
        return cost.launch_seconds(target, is_chained) + compute * (costs.two_warpgroups if self.warpgroups > 1 else 1)

    def lower(self, builder: KernelBuilder) -> None:
        extras = list(map(builder.operand, self.node.inputs[3:]))
        how = f"{self.rows} queries by {self.span} keys at a time on {self.precision} tensor cores"
        self._launch(builder, self.grid, how, extras, ptx=self.unit.ptx, registers=self.registers)
