"""The multiply for matrix units: swizzled tiles, copied asynchronously through a ring of stages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

from ...ir.index import Affine, Index, unravel
from ...ir.sizes import Extent, is_live, low, maximum, typical
from ...ir.types import UINT8
from ...targets import Target
from ...targets.matrix_units import WARPGROUP_ROWS
from .. import cost
from ..builder import KernelBuilder
from ..vectors import start_within
from .gemm import Edges, Gemm
from .unit import ROW_BYTES, UnitMultiply, slab_depth, unit_for

WARPGROUP_THREADS = 128  # On NVIDIA's units.
_MOST_SUMS = 128  # For each work-item.
_MOST_TO_LOAD_FIRST = 96  # Columns.
_MOST_REPEATED = 1 / 16  # Of the columns, for a width that may share the tiles out more evenly.

SHAPES = ((1, 1), (1, 2), (2, 1), (2, 2))  # Warpgroups, and blocks of rows for each.
COLUMNS = (32, 64, 96, 128, 160, 192, 224, 256)
_PIPELINES = ((2, 0), (3, 0), (4, 0), (4, 1), (6, 1), (9, 1))  # Stages, and multiplies left in flight.
SPLITS = (1, 2, 4, 8, 16)


class Demand(NamedTuple):
    """A work-group keeps a unit busy for `work` cycles, and takes `alone` cycles with its waits."""

    work: float
    alone: float


@dataclass(frozen=True)
class TensorMultiply(UnitMultiply):
    """A work-group is `warpgroups`, each with `blocks` of 64 rows by all the tile's columns."""

    warpgroups: int
    stages: int
    in_flight: int

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        unit = unit_for(gemm.precision, target)
        assert unit
        depth = slab_depth(gemm)
        for (warpgroups, blocks), columns, splits in product(SHAPES, COLUMNS, SPLITS):
            whole = cls(gemm, splits, warpgroups * blocks * WARPGROUP_ROWS, columns, depth, unit, warpgroups, 1, 0)
            if not whole._suits or blocks * columns > 2 * _MOST_SUMS or not whole._is_worth_splitting(target):
                continue
            for stages, in_flight in dict.fromkeys(p if p[0] < whole.steps else (whole.steps, 0) for p in _PIPELINES):
                found = replace(whole, stages=stages, in_flight=in_flight)
                fits = found.local_bytes <= target.usable_tensor_local_memory
                if fits and found.threads <= target.max_work_group:
                    yield found

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        """A ring that held all of k may be too short to turn."""
        found = super().resized(gemm, target)
        found = replace(found, stages=2) if found and found.ahead < 1 else found
        return found if found and found.local_bytes <= target.usable_tensor_local_memory else None

    @property
    def steps(self) -> Extent:
        """Every copy that starts ahead must be awaited, so a live k may take steps over nothing but zeros."""
        return maximum(super().steps, self.stages) if is_live(self.gemm.k) else super().steps

    @property
    def _suits(self) -> bool:
        """Whether its tiles waste little of the product, and one work-item holds the whole sums of a pooled run."""
        gemm, columns = self.gemm, self.columns
        is_oversized = self.rows >= 2 * max(gemm.m, WARPGROUP_ROWS) or columns >= gemm.n + 32
        is_ragged = columns & (columns - 1) and -gemm.n % columns >= max(1, min(32, -gemm.n % 64))
        is_ragged = is_ragged and not (self._steps_back and -gemm.n % columns <= gemm.n * _MOST_REPEATED)
        cuts_runs = self.splits > 1 or self.unit.rows_per_lane * self.blocks % gemm.pooled_rows
        cuts_blocks = gemm.diagonal > 1 and columns != gemm.n
        return not (is_oversized or is_ragged or cuts_blocks or (gemm.pooled_rows > 1 and cuts_runs))

    def _is_worth_splitting(self, target: Target) -> bool:
        is_useful = self.groups <= 3 * target.compute_units and self.steps >= 4
        return self.splits == 1 or (is_useful and not self.has_empty_split)

    @property
    def blocks(self) -> int:
        return self.rows // (self.warpgroups * WARPGROUP_ROWS)

    @property
    def sides(self) -> int:
        """Warpgroups that lie side by side, and share out the columns."""
        return 1

    @property
    def registers(self) -> int:
        return self.blocks * self.columns // 2 + 56

    @property
    def threads(self) -> int:
        return self.warpgroups * self.sides * self.unit.warpgroup

    @property
    def copiers(self) -> int:
        """The work-items that fill the stages."""
        return self.threads

    @property
    def left_rows(self) -> int:
        """Of the left matrix, in local memory."""
        return self.rows

    def place(self, number: Affine) -> Index:
        """Among `tiles`. Those that run together share the larger matrix, which then leaves memory once."""
        batch, splits, down, across = self.tiles
        if typical(self.gemm.b_size) <= typical(self.gemm.a_size):
            return unravel(number, self.tiles)
        g, split, column, row = unravel(number, (batch, splits, across, down))
        return g, split, row, column

    @property
    def ahead(self) -> int:
        """How many steps the copies run ahead of the multiplies."""
        return self.steps if self.stages == self.steps else self.stages - 1 - self.in_flight

    @property
    def awaits_early(self) -> bool:
        """Hopper's fence is slow just after copies have started, so a deep ring gives up a stage to put it first."""
        return self.ahead >= 4

    @property
    def local_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * ROW_BYTES

    def seconds(self, target: Target) -> float:
        return self._seconds(self.demand(target), self._costs("tensor", target).memory, target)

    def _seconds(self, demand: Demand, memory_factor: float, target: Target) -> float:
        compute = cost.queued_seconds(self.groups, self._resident(target), demand.work, demand.alone, target)
        compute *= self._costs("tensor", target).two_warpgroups if self.warpgroups > 1 else 1
        return self._total_seconds(compute, memory_factor, target)

    def _resident(self, target: Target) -> int:
        return cost.resident_tensor_groups(self.threads, self.registers, self.local_bytes, target)

    def _multiplying(self, columns: int, target: Target) -> float:
        """The cycles that the tensor cores need for one step."""
        rate = target.tensor_gflops / target.gflops * cost.lanes_per_unit(target)
        columns //= self.gemm.diagonal
        return self.rows * 64 * max(columns, 32 + columns / 2) / rate

    def demand(self, target: Target) -> Demand:
        gemm, area, costs = self.gemm, self.rows * self.columns, self._costs("tensor", target)
        is_gathered = self._is_gathered
        filled = min(gemm.k / self.depth, 1.0)
        unevenness = 1 if self.warpgroups == 1 < self.blocks else costs.uneven_gather
        a_cost = costs.gathered_chunk * unevenness if is_gathered else costs.chunk
        a_cost += costs.computed_chunk * gemm.is_computed
        copying = 8 * filled * (min(self.rows, gemm.m) * a_cost + self.columns * costs.chunk)
        step = cost.overlap(copying, costs.multiply * filled * self._multiplying(self.columns, target))
        is_shallow = self.ahead == 1 < self.steps and not is_gathered  # Each step then waits for its own copies.
        work = self.steps * (step + costs.warp_step * self.warpgroups + costs.shallow_step * is_shallow)
        work += costs.result * area * gemm.dtype.itemsize / 2 * (costs.one_block if self.blocks == 1 else 1)

        waiting = costs.latency / (1 if is_gathered else self.ahead) + costs.computed_step * gemm.is_computed
        issuing = costs.step + costs.lone_chunk * 8 * (self.rows + self.columns) / self.threads
        alone = self.steps * cost.overlap(step + issuing / (1 + self.in_flight), waiting)
        alone += costs.start + costs.lone_result * area / self.warpgroups
        return Demand(work, alone)

    def first_row(self, tile: Affine) -> Affine:
        """The last tile steps back to fit, and stores some results that the one before it stores too.

        Then no row needs a test, which would keep the epilogue's loads for one row from starting beside the next's.
        """
        return tile * self.rows if low(self.gemm.m) < self.rows else start_within(tile, self.rows, self.gemm.m)

    def first_column(self, tile: Affine) -> Affine:
        return start_within(tile, self.columns, self.gemm.n) if self._steps_back else tile * self.columns

    @property
    def _steps_back(self) -> bool:
        """Whether the last tile of columns can do as the last of rows does. Packing reorders them in whole sets."""
        n, widest = self.gemm.n, self.packing_for(UINT8)
        return not is_live(n) and n > self.columns and n % (widest.owners * widest.width) == 0

    @property
    def how(self) -> str:
        tiles = f"tiles of {self.rows}x{self.columns}x{self.depth} in {self.stages} stages"
        return f"{self.gemm} on {self.precision} tensor cores, {tiles}"

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        """In a chain any store might alias any load, so a row of the epilogue has its loads written out first."""
        loads_first = self.joins_chain(builder.target) and self.columns <= _MOST_TO_LOAD_FIRST
        context = {"left": self.left(edges), "loads_first": loads_first, "ptx": self.unit.ptx}
        self._launch(builder, edges, "contraction/gemm_tensor", f"{stem}_tensor", self.how, **context)
