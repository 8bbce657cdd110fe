"""The multiply for small products on a matrix unit, whose time is that of a few trips to memory in a row."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

from ...ir.index import Affine, Index, unravel
from ...ir.sizes import Extent, gcd, high, maximum
from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..storage import Space
from .gemm import Edges, Gemm
from .unit import UnitMultiply, slab_depth, unit_for

_BLOCK_ROWS, _CORE_COLUMNS = 16, 8
_WARP_TILES = ((1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (2, 4), (4, 2))  # Blocks of rows, and cores of columns.
_WARPS = (1, 2, 4, 8, 16)
_REGISTERS = 76  # For the sums and the operands, of the 128 that a work-item of a wide work-group has.
_MOST_ROUNDS = 3
_MOST_FLOPS = 1 << 32


@dataclass(frozen=True)
class SlicedMultiply(UnitMultiply):
    """A wide work-group shares k out among `slices` of its warps, so that all of a tile's loads are in flight at once.

    A warp loads its operands straight into registers, the weights before it awaits its inputs. It has `blocks` of 16
    rows by `cores` of 8 columns.
    """

    slices: int
    blocks: int
    cores: int

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        unit, warps = unit_for(gemm.precision, target), cost.wide_work_group(target) // cost.WARP
        if not (unit and unit.holds_operands) or (gemm.flops > _MOST_FLOPS and gemm.m > _BLOCK_ROWS):
            return
        for (blocks, cores), down, across in product(_WARP_TILES, _WARPS, _WARPS):
            rows, columns = down * blocks * _BLOCK_ROWS, across * cores * _CORE_COLUMNS
            found = cls(gemm, 1, rows, columns, slab_depth(gemm), unit, warps // (down * across), blocks, cores)
            is_oversized = rows >= 2 * max(gemm.m, _BLOCK_ROWS) or columns >= 2 * max(gemm.n, _BLOCK_ROWS * 2)
            is_brief = found.groups <= _MOST_ROUNDS * target.compute_units or gemm.m <= _BLOCK_ROWS
            if found.slices and not is_oversized and is_brief and rows % gemm.pooled_rows == 0:
                fits = found.local_bytes + 48 * found.threads <= target.usable_tensor_local_memory
                if fits and (found.slices == 1 or found.slices < 2 * ceil_div(gemm.k, found.reach)):
                    yield found

    @property
    def threads(self) -> int:
        return cost.WARP * self.slices * self.warps[0] * self.warps[1]

    @property
    def warps(self) -> tuple[int, int]:
        """Down and across a tile."""
        return self.rows // (self.blocks * _BLOCK_ROWS), self.columns // (self.cores * _CORE_COLUMNS)

    @property
    def tiles(self) -> tuple[int, int, int, int]:
        """A tile has neighbouring lines of the packed weights, whose columns are spread over a set of 32."""
        batch, splits, down, _ = super().tiles
        return batch, splits, down, ceil_div(self.gemm.n, max(self.columns, 32)) * max(32 // self.columns, 1)

    def place(self, number: Affine) -> Index:
        return unravel(number, self.tiles)

    @property
    def reach(self) -> int:
        """How much of k a warp takes at a step: one chunk for each of four lanes."""
        return 4 * self.chunk

    @property
    def steps(self) -> Extent:
        return maximum(ceil_div(self.gemm.k, self.reach * self.slices), 1)

    @property
    def slots(self) -> int:
        """The steps whose operands are in registers at once."""
        left = 8 * self.blocks * (2 if self.gemm.is_computed or self._is_gathered else 1)
        return max(min(high(self.steps), (_REGISTERS - 4 * self.blocks * self.cores) // (left + 4 * self.cores)), 1)

    @property
    def registers(self) -> int:
        return _REGISTERS

    @property
    def pitch(self) -> int:
        """Of a row of partial sums. Its padding spreads the stores over the banks."""
        return self.columns + 4

    @property
    def local_bytes(self) -> int:
        return 4 * self.slices * self.rows * self.pitch

    def joins_chain(self, target: Target) -> bool:
        """Its prelude gains whatever its size."""
        return bool(cost.seats_in_chain(self.threads, self.local_bytes, self.registers, target))

    def wants_staging(self, edges: Edges) -> bool:
        """It converts as it loads."""
        return super().wants_staging(edges) and self.left(edges) == "gather"

    def seconds(self, target: Target) -> float:
        gemm, costs = self.gemm, target.coefficients["sliced"]
        warps, filled = self.threads // cost.WARP, min(self.rows, gemm.m) / self.rows
        chunk = costs.gathered if self._is_gathered else costs.computed if gemm.is_computed else costs.left
        loads = warps * self.steps * (2 * self.blocks * chunk + self.cores * costs.right)
        lines = gemm.k / self.depth * (costs.left_line * self.rows * filled + costs.right_line * self.columns)
        multiplying = costs.multiply * warps * self.steps * self.blocks * self.cores
        waiting = costs.latency * ceil_div(self.steps, self.slots) + costs.start
        adding = self.rows * self.columns * (costs.partial * self.slices + costs.result)
        cycles = ceil_div(self.groups, target.compute_units) * (
            waiting + cost.overlap(loads + multiplying, lines) + adding
        )
        return self._total_seconds(cost.cycle_seconds(cycles, target), costs.memory, target)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        how = f"{self.gemm} on {self.precision} tensor cores, tiles of {self.rows}x{self.columns}"
        how += f", {self.blocks * _BLOCK_ROWS}x{self.cores * _CORE_COLUMNS} each, k in {self.slices} slices"
        results = self.rows * self.columns // self.gemm.pooled_rows
        context: dict[str, object] = {"left": self.left(edges), "is_early": edges.packed.buffer.space is Space.WEIGHTS}
        context |= {"share": gcd(self.gemm.n, min(max(results // self.threads, 1), 8)), "ptx": self.unit.ptx}
        self._launch(builder, edges, "contraction/gemm_sliced", f"{stem}_tensor", how, **context)
