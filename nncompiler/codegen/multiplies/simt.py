"""The multiply for GPUs: tiles staged through local memory, and a register tile for each work-item."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Self

from ...ir.expr import TRUE, Fold
from ...ir.index import ZERO, atoms, variable, variables
from ...ir.scalar import Monoid
from ...ir.types import FLOAT32, ceil_div
from ...targets import Target
from .. import cost
from ..kernel import Grid
from ..site import Site
from ..storage import Load
from .gemm import Edges, Gemm, Multiply

# (rows, columns, depth) of a work-group's tile; (rows, columns) of a work-item's; slices of the depth.
TILES = (
    (128, 128, 16, 8, 8, 1),
    (128, 128, 8, 8, 8, 1),
    (128, 64, 16, 8, 8, 1),
    (128, 64, 8, 8, 8, 1),
    (64, 128, 16, 8, 8, 1),
    (64, 64, 16, 8, 8, 2),
    (64, 64, 16, 8, 4, 1),
    (64, 64, 32, 8, 4, 2),
    (128, 32, 16, 8, 4, 1),
    (128, 32, 8, 8, 4, 1),
    (128, 16, 16, 4, 4, 1),
    (64, 32, 16, 4, 4, 1),
    (64, 32, 32, 8, 4, 4),
    (32, 64, 32, 8, 4, 4),
    (32, 32, 16, 4, 4, 1),
    (32, 32, 64, 4, 4, 4),
    (16, 64, 32, 4, 4, 2),
    (16, 32, 64, 4, 4, 8),
    (32, 16, 64, 4, 4, 8),
    (16, 16, 64, 4, 4, 8),
    (16, 16, 8, 4, 4, 1),
)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LANES_PER_UNIT = 128
_REGISTERS_PER_UNIT = 65536


@dataclass(frozen=True)
class SimtMultiply(Multiply):
    """Two things deal out k when there are too few tiles: `slices` within a work-group, and `splits` across them.

    Splits cost a second launch, which sums their partial results and applies the epilogue.
    """

    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int
    splits: int

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        for tile, splits in product(TILES, _SPLITS):
            found = cls(gemm, *tile, splits)
            fits = found.threads <= target.max_work_group and 4 * found.local_floats <= target.local_memory
            has_idle_units = found.groups // splits < 4 * target.compute_units
            has_no_empty_split = (splits - 1) * found.steps * found.depth < gemm.k
            if fits and (splits == 1 or (has_idle_units and has_no_empty_split and found.steps >= 2)):
                yield found

    @property
    def tile(self) -> tuple[int, ...]:
        return self.rows, self.columns, self.depth, self.item_rows, self.item_columns, self.slices

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def tiles(self) -> tuple[int, int, int, int]:
        """The work-groups, from the slowest-varying to the fastest."""
        return self.gemm.batch, self.splits, ceil_div(self.gemm.m, self.rows), ceil_div(self.gemm.n, self.columns)

    @property
    def groups(self) -> int:
        batch, splits, down, across = self.tiles
        return batch * splits * down * across

    @property
    def steps(self) -> int:
        return ceil_div(self.gemm.k, self.depth * self.splits)

    @property
    def a_pitch(self) -> int:
        """The left tile is stored transposed. Its padding spreads the stores over the banks."""
        return self.rows + 4

    @property
    def stage_floats(self) -> int:
        return self.depth * (self.a_pitch + self.columns)

    @property
    def local_floats(self) -> int:
        partial_sums = self.slices * self.rows * self.columns if self.slices > 1 else 0
        return max(min(self.steps, 2) * self.stage_floats, partial_sums)

    def seconds(self, target: Target) -> float:
        gemm, tile = self.gemm, self.item_rows * self.item_columns
        a_loads = self.rows * self.depth / gcd(gemm.depth, 4) / self.threads
        b_loads = self.columns * self.depth / 4 / self.threads
        inner = self.depth / self.slices * (tile + 1.5 * (self.item_rows + self.item_columns))
        step = inner + a_loads * (24 if gemm.taps > 1 else 12) + 6 * b_loads + 20
        work = (self.steps * step + 4 * tile + 100) * self.threads  # Instructions for one work-group.

        registers = 2 * tile + 40
        resident = max(1, min(_REGISTERS_PER_UNIT // (registers * self.threads), 48000 // self.local_floats, 16))
        queued = ceil_div(self.groups, target.compute_units)
        latency = ceil_div(queued, resident) * (self.steps * (step + 500) + 2000)
        cycles = cost.overlap(queued * work / _LANES_PER_UNIT, latency)
        compute = cost.fma_seconds(cycles * _LANES_PER_UNIT * target.compute_units, target)

        results = gemm.c_size * self.splits
        memory = cost.weight_seconds(gemm.b_size, target) + cost.activation_seconds(gemm.a_size + results, target)
        summing = cost.launch_seconds(target) + cost.activation_seconds(results + gemm.c_size, target)
        return cost.launch_seconds(target) + cost.overlap(compute, memory) + (summing if self.splits > 1 else 0)

    def emit(self, site: Site, edges: Edges, stem: str) -> None:
        gemm = self.gemm
        how = f"{gemm} in tiles of {self.rows}x{self.columns}x{self.depth}, {self.item_rows}x{self.item_columns} each"
        how += f", k in {self.slices} slices" * (self.slices > 1) + f", k split {self.splits} ways" * (self.splits > 1)
        partial = site.scratch((self.splits, gemm.batch, gemm.m, gemm.n)) if self.splits > 1 else None
        channel = variable("k", gemm.depth)
        sample, _ = edges.locate(ZERO, ZERO, ZERO, channel, TRUE)
        is_along_k = isinstance(sample, Load) and all(sample.offset.stride(atom) == 1 for atom in atoms([channel]))
        site.launch(
            "gemm_simt",
            Grid(self.groups * self.threads, self.threads),
            stem,
            how,
            flops=gemm.flops,
            tile=self,
            gemm=gemm,
            edges=edges,
            partial=partial,
            is_along_k=is_along_k,
            a_width=gcd(gemm.depth, 4) if is_along_k else 1,
            c_width=gcd(gemm.n, 4),
        )
        if partial:
            split, (g, m, n) = variable("split", self.splits), variables("i", partial.shape[1:])
            total = Fold(Monoid.SUM, atoms([split]), partial.load((split, g, m, n)), FLOAT32)
            site.loop("split_k_sum", (g, m, n), edges.c(g, m, n, total))
