"""The multiply for matrix units: swizzled tiles, copied asynchronously through a ring of stages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

from ...ir import Precision
from ...ir.index import Affine, clamp
from ...ir.sizes import Extent, gcd, is_live, low, maximum, typical
from ...targets import MatrixUnit, Target
from ...targets.costs import Coefficients
from .. import cost
from ..builder import KernelBuilder
from .gemm import Edges, Gemm
from .packing import Slabs
from .tiled import TiledMultiply

ROW_BYTES = 128  # One row of a tile in local memory: eight chunks of 16 bytes.
WARPGROUP_ROWS, WARPGROUP_THREADS = 64, 128  # Its sub-groups multiply 64 rows together.
_FEWEST_TO_STAGE = 128
_MOST_SUMS = 128  # For each work-item.

SHAPES = ((1, 1), (1, 2), (2, 1), (2, 2))  # Warpgroups, and blocks of rows for each.
_COLUMNS = (32, 64, 96, 128, 160, 192, 256)
_PIPELINES = ((2, 0), (3, 0), (4, 0), (4, 1), (6, 1), (9, 1))  # Stages, and multiplies left in flight.
_SPLITS = (1, 2, 4, 8, 16)


def unit_for(precision: Precision, target: Target) -> MatrixUnit | None:
    return unit if (unit := target.matrix_unit) and precision in unit.operands else None


class Demand(NamedTuple):
    """A work-group keeps a unit busy for `work` cycles, and takes `alone` cycles with its waits."""

    work: float
    alone: float
    registers: float  # For each work-item.


@dataclass(frozen=True)
class TensorMultiply(TiledMultiply):
    """A work-group is `warpgroups`, each with `blocks` of 64 rows by all the tile's columns."""

    warpgroups: int
    stages: int
    in_flight: int
    unit: MatrixUnit

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        unit = unit_for(gemm.precision, target)
        assert unit
        depth = cls.slabs(gemm, unit).depth
        for (warpgroups, blocks), columns, splits in product(SHAPES, _COLUMNS, _SPLITS):
            whole = cls(gemm, splits, warpgroups * blocks * WARPGROUP_ROWS, columns, depth, warpgroups, 1, 0, unit)
            is_oversized = whole.rows >= 2 * max(gemm.m, WARPGROUP_ROWS) or columns >= gemm.n + 32
            is_ragged = columns & (columns - 1) and -gemm.n % columns >= max(1, min(32, -gemm.n % 64))
            if is_oversized or is_ragged or blocks * columns > 2 * _MOST_SUMS or not whole._is_worth_splitting(target):
                continue
            if gemm.pooled_rows > 1 and (splits > 1 or unit.rows_per_lane * blocks % gemm.pooled_rows):
                continue  # One work-item must hold the whole sums of a run.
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

    def _is_worth_splitting(self, target: Target) -> bool:
        is_useful = self.groups <= 3 * target.compute_units and self.steps >= 4
        return self.splits == 1 or (is_useful and not self.has_empty_split)

    @staticmethod
    def slabs(gemm: Gemm, unit: MatrixUnit) -> Slabs:
        return Slabs(ROW_BYTES // gemm.dtype.itemsize, gemm.dtype, unit.operands[gemm.precision].gain)

    @property
    def packing(self) -> Slabs:
        return self.slabs(self.gemm, self.unit)

    @property
    def precision(self) -> Precision:
        return self.gemm.precision

    @property
    def blocks(self) -> int:
        return self.rows // (self.warpgroups * WARPGROUP_ROWS)

    @property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return self.depth // 8

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP_THREADS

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

    def _costs(self, section: str, target: Target) -> Coefficients:
        return target.coefficients[cost.section_for(section, self.precision)]

    def seconds(self, target: Target) -> float:
        return self._seconds(self.demand(target), self._costs("tensor", target).memory, target)

    def _seconds(self, demand: Demand, memory_factor: float, target: Target) -> float:
        share = (self.local_bytes + 1024) / target.tensor_local_memory
        resident = cost.resident_groups(self.threads, demand.registers, share, target)
        is_chained = self.joins_chain(target)
        compute = cost.queued_seconds(self.groups, resident, demand.work, demand.alone, target, is_chained)
        compute *= self._costs("tensor", target).two_warpgroups if self.warpgroups > 1 else 1
        return self._total_seconds(compute, memory_factor, target)

    def _multiplying(self, columns: int, target: Target) -> float:
        """The cycles that the tensor cores need for one step."""
        rate = target.tensor_gflops / target.gflops * cost.lanes_per_unit(target)
        return self.rows * 64 * max(columns, 32 + columns / 2) / rate

    def demand(self, target: Target) -> Demand:
        gemm, area, costs = self.gemm, self.rows * self.columns, self._costs("tensor", target)
        is_gathered = (gemm.is_scattered and not self._could_copy) or gemm.depth % self.chunk != 0
        filled = min(gemm.k / self.depth, 1.0)
        unevenness = 1 if self.warpgroups == 1 < self.blocks else costs.uneven_gather
        a_cost = costs.gathered_chunk * unevenness if is_gathered else costs.chunk
        copying = 8 * filled * (min(self.rows, gemm.m) * a_cost + self.columns * costs.chunk)
        step = cost.overlap(copying, costs.multiply * filled * self._multiplying(self.columns, target))
        is_shallow = self.ahead == 1 < self.steps and not is_gathered  # Each step then waits for its own copies.
        work = self.steps * (step + costs.warp_step * self.warpgroups + costs.shallow_step * is_shallow)
        work += costs.result * area * gemm.dtype.itemsize / 2 * (costs.one_block if self.blocks == 1 else 1)

        waiting = costs.latency / (1 if is_gathered else self.ahead)
        issuing = costs.step + costs.lone_chunk * 8 * (self.rows + self.columns) / self.threads
        alone = self.steps * cost.overlap(step + issuing / (1 + self.in_flight), waiting)
        alone += costs.start + costs.lone_result * area / self.warpgroups
        return Demand(work, alone, self.blocks * self.columns // 2 + 56)

    def first_row(self, tile: Affine) -> Affine:
        """The last tile steps back to fit, and stores some results that the one before it stores too.

        Then no row needs a test, which would keep the epilogue's loads for one row from starting beside the next's.
        """
        if low(self.gemm.m) < self.rows:
            return tile * self.rows
        unit = gcd(self.rows, self.gemm.m)  # Keeps what is known of the alignment.
        return clamp(tile * (self.rows // unit), (self.gemm.m - self.rows) // unit + 1) * unit

    def can_copy(self, edges: Edges) -> bool:
        run = edges.channel_run(self.chunk)
        return run is not None and run.dtype == self.gemm.left_dtype

    def wants_staging(self, edges: Edges) -> bool:
        return self._could_copy and not self.can_copy(edges)

    @property
    def _could_copy(self) -> bool:
        """Whether the channels are whole chunks, and enough of them to be worth a staged copy."""
        return self.gemm.depth % self.chunk == 0 and typical(self.gemm.k) >= _FEWEST_TO_STAGE

    def run_width(self, edges: Edges) -> int:
        """The neighbouring sums of a work-item make 16 bytes of the result, so a warp's stores leave no gaps."""
        wanted = min(max(16 // edges.result_dtype.itemsize, 4), self.chunk) if self.splits == 1 else 4
        return gcd(wanted, self.columns // self.unit.column_lanes)

    @property
    def how(self) -> str:
        tiles = f"tiles of {self.rows}x{self.columns}x{self.depth} in {self.stages} stages"
        return f"{self.gemm} on {self.precision} tensor cores, {tiles}"

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        context = {"is_gathered": not self.can_copy(edges), "width": self.run_width(edges), "ptx": self.unit.ptx}
        self._launch(builder, edges, "contraction/gemm_tensor", f"{stem}_tensor", self.how, **context)
