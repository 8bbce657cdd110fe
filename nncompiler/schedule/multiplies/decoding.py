"""The multiplies for encoded weights that need no barrier. They have the register tile of the vector multiply."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from ...ir.expr import walk
from ...ir.index import Affine, variables
from ...ir.sizes import high, is_live, typical
from ...ir.types import HALVES, ceil_div, round_up
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..encoded import PANEL
from ..launch import Jobs
from ..storage import Load
from .gemm import Edges, Gemm
from .order import TileOrder
from .vector import VectorMultiply

_DECODE_SLOTS = 2.0  # To decode a vector of weights, in vector multiply-adds.
_MOST_ROWS = 4
_MOST_DECODED = 64 << 10  # Bytes of a thread's stack.
_MOST_TILES = 32


@dataclass(frozen=True)
class DecodingMultiply(VectorMultiply):
    def wants_staging(self, edges: Edges) -> bool:
        """Halves are widened once, as a scalar's conversion would take as long as its multiply-adds."""
        g, m, k = variables("i", (self.gemm.batch, self.gemm.m, self.gemm.k))
        return any(isinstance(part, Load) and part.dtype in HALVES for part in walk(edges.a(g, m, k)))

    def _context(self, builder: KernelBuilder, edges: Edges) -> dict[str, Any]:
        return {"weights": edges.encoded}


@dataclass(frozen=True)
class FewRowsMultiply(DecodingMultiply):
    """Codes are decoded in registers, for each tile again. A run's sum is scaled, and not its weights."""

    template = "contraction/gemm_few_rows"
    lookahead = 512  # Words.

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        width = min(target.vector_width, PANEL)
        vectors = min(PANEL // width, max(target.vector_registers // 8, 1))
        for rows in range(gemm.pooled_rows, min(gemm.m, _MOST_ROWS) + 1, gemm.pooled_rows):
            yield cls(gemm, rows, vectors, width)

    @property
    def chains(self) -> int:
        """The partial sums behind each sum, so that no multiply-add waits for the one before."""
        return ceil_div(4, self.rows * self.vectors)

    @property
    def _slots(self) -> float:
        step = (self.rows * 1.1 + _DECODE_SLOTS - 1) * self.vectors
        return self.gemm.k * step + 3 * self.rows * self.vectors + 40

    def _panels_together(self, target: Target) -> int:
        return 1

    def _lookahead(self, together: int, order: TileOrder, target: Target) -> Callable[..., Affine] | None:
        return None


@dataclass(frozen=True)
class ManyRowsMultiply(DecodingMultiply):
    """On a CPU, a job decodes one panel into its stack, a chunk of k at a time, for a `stretch` of tiles."""

    template = "contraction/gemm_many_rows"
    decoded_bytes = 4  # Of one weight.
    decoding_slots = _DECODE_SLOTS + 1  # To put a vector of weights on the stack.

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        if target.is_cpu:
            yield from super().candidates(gemm, target)

    def _stretch(self, target: Target) -> int:
        """As many as leave a few jobs for each core. A live number of tiles may turn out to be more than is typical."""
        tiles, wanted = max(typical(self.tiles), 1), ceil_div(4 * target.compute_units, self.gemm.batch * self.panels)
        if is_live(self.tiles) and wanted == 1:
            return min(high(self.tiles), _MOST_TILES)
        return ceil_div(tiles, max(ceil_div(tiles, _MOST_TILES), wanted))

    def _chunk(self, run: int) -> int:
        chunks = ceil_div(self.decoded_bytes * self.gemm.k * self.panel_width, _MOST_DECODED)
        return round_up(ceil_div(self.gemm.k, chunks), run)

    def seconds(self, target: Target) -> float:
        decoded = ceil_div(self.tiles, self._stretch(target)) * self.gemm.b_size
        return super().seconds(target) + cost.fma_seconds(decoded * self.decoding_slots, target)

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        gemm, stretch = self.gemm, self._stretch(builder.target)
        extents = [gemm.batch, ceil_div(self.tiles, stretch), self.panels]
        jobs = Jobs.distribute(extents, builder.target, 1)
        context = self._context(builder, edges) | {"stretch": stretch, "chunk": self._chunk(edges.encoded.run)}
        remark = f", decoded once for {stretch} of them"
        self._launch(builder, edges, stem, jobs, remark, extents=extents, together=1, **context)
