"""The multiply for GPUs whose local memory is no faster than their cache, as on Mali: vector loads, and no barrier."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

from ...ir.sizes import gcd, is_live
from ...ir.types import HALVES, ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from .gemm import Edges, Gemm
from .unstaged import UnstagedMultiply
from .words import MOST_HALF_WORDS, Words, steps_for, sum_registers, terms_of

_ITEM_TILES = ((8, 8), (8, 4), (4, 8), (4, 4), (2, 4), (1, 4))
_ACROSS = (2, 4, 8, 16, 64)  # Work-items side by side, which share rows and together read whole lines of weights.
_SPLITS = (1, 2, 4, 8, 16)
_FEWEST_THREADS = 16
_SPARE_REGISTERS = 12  # For a vector of the right matrix, and for counting.
_MOST_UNROLLED = 4  # Words that are loaded one at a time.


@dataclass(frozen=True)
class CachedMultiply(UnstagedMultiply):
    """A work-item loads `depth` of k for a row at a time."""

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        threads, terms = 1 << target.work_group.bit_length() >> 1, terms_of(gemm)
        if threads < _FEWEST_THREADS or (gemm.sums_in_half and gemm.depth % terms):
            return
        widest = 1 if gemm.is_scattered else 8 if gemm.dtype in HALVES and terms == 1 else 4
        widths = [width for width in (8, 4, 2, 1) if width <= widest]
        sides = [across for across in _ACROSS if across <= threads]
        for (rows, columns), across, width, splits in product(_ITEM_TILES, sides, widths, _SPLITS):
            found = cls(gemm, splits, rows * (threads // across), columns * across, width * terms, rows, columns)
            fits = found.registers <= 4 * target.vector_registers and (rows >= 4 or gemm.m < 4 * found.rows)
            if fits and found._serves(target):
                yield found

    @property
    def _divides(self) -> bool:
        """Whether each split gets the same number of whole loads from each tap."""
        is_plain = (self.splits, self.width) == (1, 1) and not self.gemm.sums_in_half
        return is_plain or (not is_live(self.gemm.depth) and self.gemm.depth % (self.splits * self.depth) == 0)

    @property
    def width(self) -> int:
        """`depth` in words."""
        return self.depth // terms_of(self.gemm)

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns)

    @property
    def registers(self) -> int:
        """Its sums, and for each row an address and one load."""
        sums, loaded = self.item_rows * self.item_columns, ceil_div(self.depth * self.gemm.dtype.itemsize, 4)
        return int(sums * sum_registers(self.gemm)) + self.item_rows * (loaded + 1) + _SPARE_REGISTERS

    def _stretch(self, share: int, width: int) -> int:
        """The words of one step, at whose end sums in half are widened."""
        most = MOST_HALF_WORDS if self.gemm.sums_in_half else width if width > 1 else _MOST_UNROLLED
        return 1 if is_live(share) else max(count for count in range(width, most + 1, width) if share % count == 0)

    def seconds(self, target: Target) -> float:
        gemm, tile, costs = self.gemm, self.item_rows * self.item_columns, target.coefficients["cached"]
        words, across = ceil_div(gemm.k, terms_of(gemm) * self.splits), self.columns // self.item_columns
        lines = max(cost.WARP // across, 1)  # Of the cache, that one load of the left matrix meets.
        loaded = (self.item_rows + self.item_columns) * terms_of(gemm) * gemm.dtype.itemsize
        met = self.item_rows / self.width * lines + self.item_columns / 4 * ceil_div(across, 8)
        word = tile * steps_for(gemm, target) + costs.byte * loaded + costs.line * met
        if gemm.sums_in_half:
            word += 2 * tile / self._stretch(words // gemm.taps, self.width)
        elif gemm.dtype in HALVES:
            word += self.item_rows + self.item_columns
        windows = (gemm.taps > 1) * (gemm.taps if gemm.depth % terms_of(gemm) == 0 else gemm.k) * self.item_rows
        instructions = words * word + costs.window * windows + costs.result * tile + costs.start
        return self._seconds_for(instructions, ceil_div(words, self.width) * costs.latency, self.registers, target)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        words = Words(edges, builder.target)
        width = gcd(words.widest_left(self.width), self.width)
        how = f"{self.gemm} through the cache, {self.item_rows}x{self.item_columns}x{width * words.terms} each"
        how += ", summed in half" * self.gemm.sums_in_half
        context = {"words": words, "ptx": words.ptx, "width": width}
        stretch = self._stretch(words.depth // self.splits, width)
        self._launch(builder, edges, "contraction/gemm_cached", stem, how, stretch=stretch, **context)
