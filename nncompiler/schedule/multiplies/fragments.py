"""The tensor multiply on Intel's and AMD's matrix units, whose work-items move the operands themselves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from ...ir import Precision
from ...ir.expr import TRUE, substitute
from ...ir.index import ZERO, Affine, variable
from ...ir.sizes import is_live
from ...targets import MatrixUnit, Target
from ...targets.matrix_units import WARPGROUP_ROWS
from ..builder import KernelBuilder
from ..storage import Load
from .gemm import Edges, Gemm
from .tensor import SPLITS, Demand, TensorMultiply
from .unit import ROW_BYTES, slab_depth, unit_for

MOST_REGISTERS = 256  # Of a work-item, on each of these units. On CDNA more would leave one wave to a SIMD.
_MOST_THREADS = 256
_UNIT_REGISTERS = 128 << 10  # Of an Xe core, a pair of RDNA's compute units, or one of CDNA's.
_LOCAL_BYTES_PER_CYCLE = 128


def operand_words(unit: MatrixUnit) -> tuple[int, int]:
    """What a work-item loads at a time: of one row of the left tile, and of one instruction's columns."""
    assert unit.fragments
    left = 4 * unit.fragments.chunks
    return left, 64 // unit.lanes if unit.fragments.reads_blocks else left


def exchange_bytes(unit: MatrixUnit, threads: int) -> int:
    """The local memory through which an emulation passes both operands of an instruction."""
    return 64 * threads if unit.fragments and unit.fragments.is_emulated else 0


def resident_groups(unit: MatrixUnit, threads: int, registers: int, local_bytes: int) -> int:
    assert unit.fragments
    return max(min(_UNIT_REGISTERS // (threads * registers), unit.fragments.local_pool // local_bytes), 1)


@dataclass(frozen=True)
class FragmentMultiply(TensorMultiply):
    """Local memory has one stage. A second lies in registers, and is loaded while the first is multiplied."""

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        unit = unit_for(gemm.precision, target)
        assert unit
        for warpgroups, blocks, columns, splits in product((1, 2), (1, 2, 4), (32, 64, 128), SPLITS):
            rows = warpgroups * blocks * WARPGROUP_ROWS
            whole = cls(gemm, splits, rows, columns, slab_depth(gemm), unit, warpgroups, 1, 0)
            if whole._suits and whole._is_worth_splitting(target):
                each = (replace(whole, stages=stages) for stages in (1, 2) if stages <= whole.steps)
                yield from (found for found in each if found._fits(target))

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        return super(TensorMultiply, self).resized(gemm, target)

    def _fits(self, target: Target) -> bool:
        """Every work-item has a share of even one quarter of the left tile, and at most a row's worth of it."""
        local_bytes = self.local_bytes + exchange_bytes(self.unit, self.threads)
        has_room = local_bytes <= target.usable_tensor_local_memory and self.registers <= MOST_REGISTERS
        return has_room and self.rows <= self.threads <= min(target.max_work_group, _MOST_THREADS, 2 * self.rows)

    @property
    def sides(self) -> int:
        assert self.unit.fragments
        return max(self.columns // self.unit.fragments.widest, 1)

    @property
    def ahead(self) -> int:
        return 1

    @property
    def local_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    @property
    def _own_rows(self) -> int:
        """Of a work-item. Unsigned bytes on a unit that lacks them need one more."""
        assert self.unit.fragments
        is_shifted = self.precision is Precision.INT8 and not (
            self.gemm.is_signed or self.unit.fragments.takes_unsigned
        )
        return self.blocks * self.unit.rows_per_lane + is_shifted

    @property
    def _own_columns(self) -> int:
        return self.columns // (self.sides * self.unit.column_lanes)

    @property
    def registers(self) -> int:
        """Each chunk of the left tile has an offset, and under a window a mask."""
        assert self.unit.fragments
        left, right = operand_words(self.unit)
        addresses = self.rows * 8 // self.threads * (1 if self.gemm.taps == 1 else 2) + self.unit.fragments.spare
        operands, copies = self._own_rows * left + 2 * right, self.local_bytes // (4 * self.threads)
        moving = operands + copies if self.stages > 1 else max(operands, copies)
        return self._own_rows * self._own_columns + moving + addresses

    def _resident(self, target: Target) -> int:
        return resident_groups(self.unit, self.threads, self.registers, self.local_bytes)

    def _multiplying(self, columns: int, target: Target) -> float:
        """The unit may have to wait for local memory, as each sub-group loads its own operands."""
        assert self.unit.fragments
        left, right = operand_words(self.unit)
        words = self._own_rows * left + self._own_columns // self.unit.fragments.sums * right
        passes = 8 // max(self.unit.column_lanes, 2)
        return max(super()._multiplying(columns, target), 4 * words * passes * self.threads / _LOCAL_BYTES_PER_CYCLE)

    def demand(self, target: Target) -> Demand:
        """With one stage, nothing of its own hides a work-group's wait for memory."""
        work, alone = super().demand(target)
        return Demand(work, alone + self.steps * self._costs("tensor", target).latency * (self.stages == 1))

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        left = self.left(edges)
        context = {"left": left, "origin": self._window_origin(edges) if left == "copy" else None}
        self._launch(builder, edges, "contraction/gemm_fragments", f"{stem}_tensor", self.how, **context)

    def _window_origin(self, edges: Edges) -> Affine | None:
        """The offset of row `m`, if its padding goes by taps alone and a word has a bit for each, even past k."""
        gemm = self.gemm
        if is_live(gemm.taps, gemm.depth) or self.splits * self.steps * self.depth > 32 * gemm.depth:
            return None
        g, m, tap, channel = map(variable, "gmtc", (gemm.batch, gemm.m, gemm.taps, gemm.depth))
        source, inside = edges.locate(g, m, tap, channel, TRUE)
        if inside is TRUE or inside is not edges.locate(g, m, tap, ZERO, TRUE)[1] or not isinstance(source, Load):
            return None
        return substitute(source.offset, {own.atom: ZERO for own in (tap, channel) if own.atom})
