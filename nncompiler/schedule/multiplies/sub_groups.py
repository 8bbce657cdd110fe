"""The multiply for Intel's GPUs: sub-groups broadcast the left matrix, and read the right one in blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Self

from ...ir.sizes import is_live
from ...ir.types import BFLOAT16, FLOAT32
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from .gemm import Edges, Gemm
from .unstaged import UnstagedMultiply
from .words import Words, sum_registers, terms_of

_ITEM_TILES = ((6, 4), (8, 2), (4, 4), (4, 2), (8, 1), (4, 1))
_SPLITS = (1, 2, 4, 8)
_SUB_GROUPS = 4  # Of a work-group. They take different rows, and so read the same blocks at about the same time.
_LANE_REGISTERS, _MOST_REGISTERS = 64, 40  # All that a lane has, and those for sums and left words.
_WIDEST_WITH_NO_LOOP = 2  # Columns of a lane. The compiler then starts all the block reads at once.
_WINDOW_REGISTERS = 1  # For each row, to find its taps.


@dataclass(frozen=True)
class SubGroupMultiply(UnstagedMultiply):
    """A step takes one word of k from each lane."""

    lanes: ClassVar[int] = cost.INTEL_SUB_GROUP

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        is_float = gemm.sums_in_half or gemm.dtype in (FLOAT32, BFLOAT16)
        if not (target.block_reads and is_float) or gemm.is_scattered:
            return
        sub_groups = min(_SUB_GROUPS, target.max_work_group // cls.lanes)
        for (rows, columns), splits in product(_ITEM_TILES if sub_groups else (), _SPLITS):
            found = cls(gemm, splits, rows * sub_groups, columns * cls.lanes, cls.lanes * terms_of(gemm), rows, columns)
            fits = found.registers <= _MOST_REGISTERS and (found.steps > 1 or columns <= _WIDEST_WITH_NO_LOOP)
            if fits and found._serves(target):
                yield found

    @property
    def _divides(self) -> bool:
        """A block read has no guard, so it must lie inside the matrix."""
        gemm = self.gemm
        is_fixed = not is_live(gemm.n, gemm.k)
        return is_fixed and gemm.n % self.columns == 0 and gemm.depth % (self.splits * self.depth) == 0

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * self.lanes

    @property
    def registers(self) -> int:
        row = self.item_columns * sum_registers(self.gemm) + 1 + _WINDOW_REGISTERS * (self.gemm.taps != 1)
        return int(self.item_rows * row)

    def seconds(self, target: Target) -> float:
        tile, costs = self.item_rows * self.item_columns, target.coefficients["sub_groups"]
        loads = costs.a_load * self.item_rows + costs.block_read * self.depth
        step = self.lanes * tile + 2 * tile * self.gemm.sums_in_half + loads
        instructions = self.steps * step + costs.result * tile + costs.start
        return self._seconds_for(instructions, self.steps * costs.latency, _LANE_REGISTERS, target)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        how = f"{self.gemm} by sub-groups, {self.item_rows}x{self.columns} each"
        how += ", summed in half" * self.gemm.sums_in_half
        words, run = Words(edges, builder.target), edges.channel_run(self.depth)
        in_blocks = run is not None and run.dtype == self.gemm.dtype and words.terms * run.dtype.itemsize == 4
        template = "contraction/gemm_sub_groups"
        self._launch(builder, edges, template, stem, how, words=words, reads_left_in_blocks=in_blocks)
