"""The multiply for large products on a matrix unit that runs by itself: persistent and warp-specialised."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from ...ir.index import ZERO, Affine, Index, unravel
from ...ir.sizes import is_live, minimum
from ...ir.types import ceil_div, round_up
from ...targets import Target
from ...targets.matrix_units import WARPGROUP_ROWS
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid
from .gemm import Edges, Gemm
from .tensor import COLUMNS, WARPGROUP_THREADS, TensorMultiply
from .unit import ROW_BYTES, slab_depth, unit_for

_SHAPES = ((1, 1, 1), (2, 1, 1), (2, 2, 1), (3, 1, 1), (1, 1, 2), (1, 2, 2))  # Warpgroups, their blocks, and teams.
_FEWEST_STAGES, _MOST_STAGES = 4, 10
_BARRIER_BYTES = 1024
_REGISTERS = 512  # For one work-item of each warpgroup together.
_FEWEST_FOR_PRODUCER, _FEWEST_TO_COMPUTE, _FEWEST_SPARE = 40, 104, 40
_FEWEST_FLOPS = 1 << 27


@dataclass(frozen=True)
class PersistentMultiply(TensorMultiply):
    """One work-group on each of `units` takes tile after tile, while its `producers` keep the ring of stages full.

    Its other warpgroups are one team, or two `teams` that take tiles in turn, so that one multiplies while the other
    is in its epilogue. If taps only shift the rows, the left tiles are `patches`, each of which serves all the taps.
    """

    teams: int
    producers: int
    units: int
    patches: int

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        unit = unit_for(gemm.precision, target)
        if not (unit and unit.runs_alone) or gemm.flops < _FEWEST_FLOPS or target.max_launch_ms:
            return
        for (warpgroups, blocks, teams), columns, producers in product(_SHAPES, COLUMNS, (1, 2)):
            rows = warpgroups * blocks * WARPGROUP_ROWS
            tile = gemm, 1, rows, columns, slab_depth(gemm), unit, warpgroups, 1, 1
            whole = cls(*tile, teams, producers, target.compute_units, 0)
            is_idle = teams > 1 and whole.groups <= whole.units
            is_crowded = teams == 1 and blocks * columns > COLUMNS[-1]  # Nothing hides its register-starved epilogue.
            if whole._suits and whole._could_copy and not (is_idle or is_crowded or (gemm.shifts and producers > 1)):
                yield from (found for found in whole._rings(target) if found._fits(target))

    def _rings(self, target: Target) -> list[Self]:
        """The longest that fits, if any does. One that keeps the weights is preferred."""
        batch, _, _, across = self.tiles
        staying = self.units - self.units % (batch * across)
        may_keep = self.groups > self.units and staying >= 0.95 * self.units and self.steps <= 2 * _MOST_STAGES
        multiples = range(self.steps, max(_MOST_STAGES, self.steps) + 1, self.steps)
        keeping = self._longest(multiples, staying, target) if may_keep else []
        keeping = [found for found in keeping if found._fits(target)]
        return keeping or self._longest(range(1, _MOST_STAGES + 1), self.units, target)

    def _longest(self, lengths: range, units: int, target: Target) -> list[Self]:
        for stages in reversed(lengths):
            patches = ceil_div(stages - 1, self.gemm.taps) + 1 if self.gemm.shifts else 0
            found = replace(self, stages=stages, units=units, patches=patches)
            if found._is_in_step and found.local_bytes <= target.usable_tensor_local_memory:
                return [found]
        return []

    @property
    def _is_in_step(self) -> bool:
        """Two teams may release stages out of order. A producer that met a stage only every other lap could then take
        the phase before last for the one that it awaits, since a barrier tells only their parity."""
        return self.teams == 1 or self.stages % self.producers == 0

    def _fits(self, target: Target) -> bool:
        fewest = _FEWEST_TO_COMPUTE if self.gemm.is_computed else _FEWEST_FOR_PRODUCER
        has_registers = not self.shares or self.shares[0] >= fewest
        has_registers &= self.columns // 2 + 32 <= self._equal_share
        is_small = self.work_group <= min(target.max_work_group, cost.WIDE)
        return has_registers and is_small and self.stages >= _FEWEST_STAGES

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        found = super().resized(gemm, target)
        return found if found and found._fits(target) and not is_live(gemm.k) else None

    @property
    def keeps_weights(self) -> bool:
        """Whether all of a work-group's tiles have the same right tiles, which always fall in the same stages."""
        batch, _, _, across = self.tiles
        return not is_live(batch, across) and self.stages % self.steps == 0 == self.units % (batch * across)

    def place(self, number: Affine) -> Index:
        if not self.keeps_weights:
            return super().place(number)
        batch, _, down, across = self.tiles
        row, g, column = unravel(number, (down, batch, across))
        return g, ZERO, row, column

    @property
    def left_rows(self) -> int:
        return round_up(self.rows + sum((count - 1) * stride for count, stride in self.gemm.shifts), 16)

    @property
    def left_stages(self) -> int:
        return self.patches or self.stages

    @property
    def steps_per_left(self) -> int:
        return self.gemm.taps if self.patches else 1

    @property
    def copiers(self) -> int:
        return WARPGROUP_THREADS

    @property
    def work_group(self) -> int:
        return self.teams * self.threads + self.producers * self.copiers

    @property
    def grid(self) -> Grid:
        return Grid(minimum(self.groups, self.units) * self.work_group, self.work_group)

    @property
    def registers(self) -> int:
        """All that there are. No chain takes it, since it counts on having a compute unit to itself."""
        return _REGISTERS

    @property
    def _equal_share(self) -> int:
        """The registers with which each work-item starts. The assembler wants every instruction to fit in those."""
        return min(_REGISTERS // (self.teams * self.warpgroups + self.producers) // 8 * 8, 248)

    @property
    def shares(self) -> tuple[int, int] | None:
        """The registers of a producer's work-items and of the others', if an equal share is too few for the sums."""
        consumers, sums = self.teams * self.warpgroups, self.blocks * self.columns // 2
        if sums + 64 <= (equal := self._equal_share):
            return None
        total = equal * (consumers + self.producers)
        most = (total - 56 * self.producers) // consumers // 8 * 8
        each = max(round_up(sums + _FEWEST_SPARE, 8), min(round_up(sums + 72, 8), most), equal)
        return (total - consumers * each) // self.producers // 8 * 8, each

    @property
    def local_bytes(self) -> int:
        return (self.left_stages * self.left_rows + self.stages * self.columns) * ROW_BYTES + _BARRIER_BYTES

    def seconds(self, target: Target) -> float:
        gemm, costs = self.gemm, self._costs("persistent", target)
        chunk = costs.patch_chunk if self.patches else costs.window_chunk if gemm.taps > 1 else costs.chunk
        chunk += costs.computed_chunk * gemm.is_computed
        rows, columns = self.left_rows / self.steps_per_left, 0 if self.keeps_weights else self.columns
        producing = (costs.fill + costs.computed_fill * gemm.is_computed + chunk * rows) / self.producers
        multiplying = costs.multiply * self._multiplying(self.columns, target) + costs.left_row * self.rows
        step = cost.overlap(producing, multiplying, costs.step, costs.line * (rows + columns))
        tile = self.steps * (step + costs.shared_line * (rows + columns) * min(self.groups / self.units, 2))
        result = costs.result * self.rows * self.columns * (costs.lone_result if self.warpgroups == 1 else 1)
        each = cost.overlap(tile, (tile + result) / 2) if self.teams > 1 else tile + result
        cycles = costs.start + tile + result + (ceil_div(self.groups, self.units) - 1) * each
        return self._total_seconds(cost.cycle_seconds(cycles, target), costs.memory, target)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        how = f"{self.how}, persistent, with {self.teams} team(s) and {self.producers} producer(s)"
        how += f", on patches of {self.left_rows} rows" * bool(self.patches)
        assert not self.patches or self.left(edges) == "copy"
        context = {"left": self.left(edges), "ptx": self.unit.ptx}
        self._launch(builder, edges, "contraction/gemm_persistent", f"{stem}_tensor", how, **context)
