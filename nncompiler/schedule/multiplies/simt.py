"""The multiply for GPUs: tiles staged through local memory, and a register tile for each work-item."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

from ...ir.sizes import gcd, high, is_live
from ...ir.types import HALVES, round_up
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from .gemm import Edges, Gemm
from .tiled import TiledMultiply
from .words import Words, steps_for, sum_registers, terms_of

# (rows, columns, words of k) of a work-group's tile; (rows, columns) of a work-item's; slices of the depth.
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
    (16, 64, 16, 4, 4, 1),
)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_SUM_BYTES = 256  # In one work-item's registers.


@dataclass(frozen=True)
class SimtMultiply(TiledMultiply):
    """Each work-item holds `item_rows` by `item_columns` sums. `slices` of a work-group share out each step of k."""

    item_rows: int
    item_columns: int
    slices: int

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        most_sums = target.vector_registers * (1 if target.block_reads else 2)  # Intel's lanes have no more to spare.
        for (rows, columns, words, *shares), splits in product(TILES, _SPLITS):
            found = cls(gemm, splits, rows, columns, words * terms_of(gemm), *shares)
            fits = found.threads <= target.max_work_group and found.local_bytes <= target.usable_local_memory
            fits &= found.item_rows * found.item_columns * gemm.accumulator.itemsize <= _MOST_SUM_BYTES
            fits &= not (gemm.sums_in_half or target.block_reads) or found.item_rows * found.item_columns <= most_sums
            has_idle_units = found.groups // splits < 4 * target.compute_units
            if gemm.pooled_rows > 1 and (splits > 1 or found.slices > 1 or 4 % gemm.pooled_rows):
                continue  # Pooling needs whole sums, and a work-item's rows are neighbours only in fours.
            if fits and (splits == 1 or (has_idle_units and not found.has_empty_split and found.steps >= 2)):
                yield found

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        found = super().resized(gemm, target)
        return found if found and found.local_bytes <= target.usable_local_memory else None

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def words(self) -> int:
        return self.depth // terms_of(self.gemm)

    @property
    def a_pitch(self) -> int:
        """The left tile is stored transposed. Its padding spreads the stores over the banks."""
        return self.rows + 4

    @property
    def stage_words(self) -> int:
        return self.words * (self.a_pitch + self.columns)

    @property
    def local_words(self) -> int:
        partial_sums = self.slices * self.rows * self.columns if self.slices > 1 else 0
        return max(min(high(self.steps), 2) * self.stage_words, partial_sums)

    @property
    def local_bytes(self) -> int:
        return self.gemm.accumulator.itemsize * self.local_words

    @property
    def registers(self) -> int:
        """Its sums, and what it loads for the next step."""
        loaded = self.words * (self.rows + self.columns) // self.threads
        return int(self.item_rows * self.item_columns * sum_registers(self.gemm)) + loaded + 32

    @property
    def lead(self) -> int:
        """How many steps ahead it loads. A small tile mostly waits, and two steps of halves fit one's registers."""
        gemm = self.gemm
        is_waiting = self.item_rows * self.item_columns <= 16 and gemm.dtype in HALVES and terms_of(gemm) == 1
        is_even = not is_live(self.steps) and self.steps % 2 == 0 and self.steps > 2
        return 2 if is_waiting and is_even and not gemm.encoded_bytes else 1

    def seconds(self, target: Target) -> float:
        gemm, tile, costs = self.gemm, self.item_rows * self.item_columns, target.coefficients["simt"]
        run = gcd(gemm.depth, 4 * terms_of(gemm))
        run = run if run >= terms_of(gemm) else 1  # Part of a word is gathered byte by byte.
        a_loads = self.rows * self.depth / (1 if gemm.is_scattered else run) / self.threads
        b_loads = self.columns * self.words / 4 / self.threads * (1 + gemm.sums_in_half)
        products = costs.fma * tile * steps_for(gemm, target)
        inner = self.words / self.slices * (products + costs.fragment * (self.item_rows + self.item_columns))
        step = inner + a_loads * (costs.a_load + costs.window * (gemm.taps > 1)) + costs.b_load * b_loads + costs.step
        step += 2 * tile * gemm.sums_in_half  # To widen them.
        instructions = self.steps * step + costs.result * tile + costs.start  # Of one work-item.

        local_share = self.local_bytes / 4 / target.local_memory  # A unit has about four times what one group may.
        registers = (2 if gemm.sums_in_half else 1.5) * tile + 4 * (a_loads + b_loads) + 24
        resident = cost.resident_groups(self.threads, registers, local_share, target)
        alone = costs.issue * instructions + self.steps * costs.latency + costs.cold
        work = instructions * round_up(self.threads, target.sub_group or 1) / cost.lanes_per_unit(target)
        compute = cost.queued_seconds(self.groups, resident, work, alone, target)
        return self._total_seconds(compute, costs.memory, target)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        gemm, words = self.gemm, Words(edges, builder.target)
        how = f"{gemm} in tiles of {self.rows}x{self.columns}x{self.depth}, {self.item_rows}x{self.item_columns} each"
        how += f", k in {self.slices} slices" * (self.slices > 1) + ", summed in half" * gemm.sums_in_half
        a_width = words.widest_left(max(self.rows * self.words // self.threads, 4))
        is_along_k = a_width > 1 or not gemm.is_scattered
        self._launch(
            builder,
            edges,
            "contraction/gemm_simt",
            stem,
            how,
            words=words,
            lead=self.lead,
            ptx=words.ptx,
            is_along_k=is_along_k,
            a_width=a_width,
        )
