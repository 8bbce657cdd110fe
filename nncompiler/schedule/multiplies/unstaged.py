"""What the multiplies share whose work-items read global memory for themselves, with no local memory between."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

from ...targets import Target
from .. import cost
from .gemm import Gemm
from .tiled import TiledMultiply


@dataclass(frozen=True)
class UnstagedMultiply(TiledMultiply):
    """Each work-item holds `item_rows` by `item_columns` sums."""

    item_rows: int
    item_columns: int

    @property
    @abstractmethod
    def _divides(self) -> bool:
        """Whether its loads cover the product with none left over."""

    @property
    def local_bytes(self) -> int:
        return 0

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        found = super().resized(gemm, target)
        return found if found and found._divides else None

    def _serves(self, target: Target) -> bool:
        """Pooling needs whole sums within one work-item, and a split is only for units that would idle."""
        pooled, has_idle_units = self.gemm.pooled_rows, self.groups // self.splits < 4 * target.compute_units
        may_split = pooled == 1 and has_idle_units
        return self.item_rows % pooled == 0 and self._divides and (self.splits == 1 or may_split)

    def _seconds_for(self, instructions: float, waits: float, registers: int, target: Target) -> float:
        """From what one work-item issues, the cycles that it waits, and what it holds."""
        resident = cost.resident_groups(self.threads, registers, 0, target)
        work = instructions * self.threads / cost.lanes_per_unit(target)
        compute = cost.queued_seconds(self.groups, resident, work, instructions + waits, target)
        return self._total_seconds(compute, 1.0, target)
