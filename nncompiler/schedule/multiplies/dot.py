"""The multiply for bytes on a CPU: the register tile of the vector multiply, with a dot product in each lane."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from ...ir.expr import TRUE, Expr
from ...ir.index import Affine, variable
from ...ir.sizes import Extent, high, is_live
from ...ir.types import ceil_div, round_up
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..storage import Load
from ..vectors import is_vector_load, lane_of, lanes
from .gemm import Edges, Gemm
from .packing import Panels
from .vector import VectorMultiply

_MOST_STAGED = 256 << 10  # Bytes of a thread's stack.
_WIDEST_RUN = 16


@dataclass(frozen=True)
class DotMultiply(VectorMultiply):
    """Each step takes one word of a row, which is `terms` of k: two shorts, or with VNNI four bytes."""

    template = "contraction/gemm_dot"
    terms: int

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        """Without VNNI a product needs a register of its own on the way to its sum."""
        terms = 4 if target.dot_product == "vnni" and not gemm.is_signed else 2
        for rows, vectors, width in cls.tiles_for(gemm, target, spare=1 if terms == 4 else 2):
            if (found := cls(gemm, rows, vectors, max(width, 4), terms)).fits_stack:
                yield found

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        found = super().resized(gemm, target)
        return found if found and found.fits_stack else None

    @property
    def words(self) -> Extent:
        return ceil_div(self.gemm.k, self.terms)

    @property
    def pitch(self) -> int:
        """The words of a staged row: an odd number of cache lines, so that the rows do not share their sets."""
        return round_up(high(self.words) + 1, 16) | 16

    @property
    def fits_stack(self) -> bool:
        return 4 * self.rows * self.pitch <= _MOST_STAGED

    @property
    def packing(self) -> Panels:
        return Panels(self.panel_width, self.gemm.dtype, self.terms)

    @property
    def _slots(self) -> float:
        """Each piece of the epilogue takes a dozen instructions, and a row is staged once for a few panels."""
        staging = self.rows * (self.gemm.k / _WIDEST_RUN + 4 * self.gemm.taps + 8) / min(self.panels, 4)
        step = cost.tile_slots(self.rows, self.vectors) * (cost.SLOTS_FOR_PAIRS if self.terms == 2 else 1)
        return self.words * step + staging + 6 * self.rows * self.vectors + 40

    def _context(self, builder: KernelBuilder, edges: Edges) -> dict[str, Any]:
        return {"runs": Runs.of(edges)}


@dataclass(frozen=True)
class Runs:
    """A row of the left matrix is copied as `count` runs of `taps` each, in vectors of `width`."""

    gemm: Gemm
    taps: int

    @classmethod
    def of(cls, edges: Edges) -> "Runs":
        """The taps of an image with few channels may lie side by side, if none of them is padding."""
        gemm = edges.gemm
        if is_live(gemm.k) or gemm.depth >= _WIDEST_RUN:
            return cls(gemm, 1)
        choices = (cls(gemm, taps) for taps in range(min(gemm.taps, _WIDEST_RUN), 1, -1) if gemm.taps % taps == 0)
        return next((runs for runs in choices if runs._is_adjacent(edges)), cls(gemm, 1))

    @property
    def count(self) -> Extent:
        return self.gemm.taps // self.taps

    @property
    def length(self) -> Extent:
        return self.gemm.depth * self.taps

    @property
    def width(self) -> int:
        return 1 if is_live(self.length) else min(1 << self.length.bit_length() - 1, _WIDEST_RUN)

    @property
    def is_short(self) -> bool:
        return not is_live(self.gemm.k) and self.count * ceil_div(self.length, self.width) <= 36

    def locate(self, run: Affine, at: Affine) -> tuple[Affine, Affine, Expr]:
        """The tap, the channel and the guard for a position in a run."""
        return (
            (run, at, TRUE) if self.taps == 1 else (run * self.taps + at // self.gemm.depth, at % self.gemm.depth, TRUE)
        )

    def _is_adjacent(self, edges: Edges) -> bool:
        g, m, run = map(variable, "gmr", (self.gemm.batch, self.gemm.m, self.count))
        source, inside = edges.locate(g, m, *self.locate(run, lanes(self.length)))
        lane = lane_of(source)
        return inside is TRUE and isinstance(source, Load) and lane is not None and is_vector_load(source, lane)
