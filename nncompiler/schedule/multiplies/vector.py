"""The multiply for CPUs, and the last resort of any device: register tiles, with no local memory or barrier."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from ...ir import Precision, build
from ...ir.expr import TRUE, Expr, walk
from ...ir.index import ZERO, Affine, atoms, variable
from ...ir.sizes import Extent, high, is_live, low, minimum, typical
from ...ir.types import FLOAT32, ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Jobs
from ..storage import Buffer, Load, Store, Symbol
from ..vectors import pieces
from .gemm import Edges, Gemm, Multiply
from .order import TileOrder
from .packing import Panels
from .words import Words, terms_of

_MOST_ROWS = 12
_FEWEST_TO_STAGE = 128
_MOST_TILES_TO_PREFETCH = 64
_MOST_TO_PREFETCH = 1 << 27  # Weights, so that an offset in bytes fits an int.
_MOST_POINTERS = 8  # Rows that each need a general register of their own.
_ZERO_BLOCK = 16  # Steps of k that are skipped together.
_GPU_SLOWDOWN = 6  # Its neighbouring work-items read single words, from different rows or panels.
_FMAS_PER_ITEM = 4000  # Enough vector operations to hide the cost of starting a work-item.


@dataclass(frozen=True)
class VectorMultiply(Multiply):
    """A tile is `rows` by `vectors` of `width` words: each left word is broadcast against one packed panel."""

    template: ClassVar[str] = "contraction/gemm_vector"
    rows: int
    vectors: int
    width: int
    layout: Literal["panels", "rows"] = field(default="panels", kw_only=True)  # Of its weights.

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        """A target that fixes no work-group is a last resort. With weights in rows, it shares those of a GPU's form."""
        return (
            cls(gemm, *tile, layout="panels" if target.work_group else "rows")
            for tile in cls.tiles_for(gemm, target, spare=1 + (gemm.accumulator.kind != "f" and terms_of(gemm) == 1))
        )

    @staticmethod
    def tiles_for(gemm: Gemm, target: Target, spare: int) -> Iterator[tuple[int, int, int]]:
        """Each that leaves registers for a row of the panel, and a few `spare`."""
        width = min(
            ceil_div(target.vector_width * 4, gemm.accumulator.itemsize), max(4, 1 << (gemm.n - 1).bit_length())
        )
        count = ceil_div(gemm.n, width)
        usual = max(target.vector_registers // 8, 1)
        slowdowns = {v: {1: 1.4, 2: 1.06, 3: 1.03}.get(v, 1.0) for v in range(1, min(usual, count) + 1)}
        if (
            target.is_cpu and usual == 2 and gemm.dtype == FLOAT32 and spare == 1
        ):  # Four rows of three vectors take every register.
            slowdowns[3] = 1.08
        vectors = min(slowdowns, key=lambda v: ceil_div(count, v) * v * slowdowns[v])
        most = (target.vector_registers - vectors - spare) // vectors
        most = min(most, gemm.m, _MOST_POINTERS if gemm.taps > 1 else _MOST_ROWS)
        for rows in range(gemm.pooled_rows, most + 1, gemm.pooled_rows):
            yield rows, vectors, width

    @property
    def steps_back(self) -> bool:
        """Whether the last tile can. Otherwise the last row stands in for those past the end."""
        return low(self.gemm.m) >= self.rows

    @property
    def panel_width(self) -> int:
        return self.vectors * self.width

    @property
    def packing(self) -> Panels:
        if self.layout == "rows":
            return Panels.single(self.gemm.n, self.gemm.dtype)
        return Panels(self.panel_width, self.gemm.dtype, terms_of(self.gemm))

    @property
    def panels(self) -> int:
        return ceil_div(self.gemm.n, self.panel_width)

    @property
    def tiles(self) -> int:
        return ceil_div(self.gemm.m, self.rows)

    @property
    def _slots(self) -> float:
        """The time for one tile, in vector multiply-adds."""
        gemm, step = self.gemm, cost.tile_slots(self.rows, self.vectors)
        step *= cost.SLOTS_FOR_PAIRS if gemm.precision is Precision.PAIRS else 1
        return gemm.k * step + (gemm.taps > 1) * gemm.taps * (3 * self.rows + 8) + 3 * self.rows * self.vectors + 40

    def seconds(self, target: Target) -> float:
        gemm, slots = self.gemm, self._slots
        compute = cost.fma_seconds(gemm.batch * self.tiles * self.panels * slots * target.vector_width, target)
        is_gpu, streams_codes = target.work_group > 1, gemm.encoded_bytes and self.tiles == 1
        compute *= _GPU_SLOWDOWN if is_gpu and not streams_codes else 1
        moved = gemm.a_size + gemm.c_size // gemm.pooled_rows
        activations = cost.activation_seconds(moved * gemm.dtype.itemsize, target)
        weights = cost.weight_seconds(gemm.b_bytes, target)
        return cost.launch_seconds(target) + cost.overlap(compute, activations) + weights

    def wants_staging(self, edges: Edges) -> bool:
        """Each step of a transposed left matrix would take a cache line, and those fall in few sets."""
        gemm = self.gemm
        is_large = min(typical(gemm.m), typical(gemm.n), typical(gemm.k)) >= _FEWEST_TO_STAGE
        return gemm.is_scattered and gemm.taps == gemm.batch == 1 and gemm.dtype == FLOAT32 and is_large

    def _panels_together(self, target: Target) -> int:
        """How many panels a tile of rows meets in turn. They stay in the cache for the tiles that follow."""
        if not target.is_cpu:
            return 1
        element = 1 if self.gemm.precision is Precision.INT8 else self.gemm.accumulator.itemsize
        fit = target.cache // 4 // (element * max(typical(self.gemm.k), 1) * self.panel_width)
        spare = typical(self.gemm.batch * self.tiles * self.panels) // (4 * target.compute_units)
        return max(count for count in range(1, max(min(fit, spare), 1) + 1) if self.panels % count == 0)

    def _lookahead(self, together: int, order: TileOrder, target: Target) -> Callable[..., Affine] | None:
        """With few rows, the weights come from memory and the first tile would wait for all of them.

        This gives, for each step of the work on one bundle of panels, a byte of the next bundle to prefetch.
        """
        terms, bundles, tiles = self.packing.terms, order.bundles, order.band
        k, row = ceil_div(self.gemm.k, terms), self.panel_width * terms * self.gemm.dtype.itemsize
        if not target.is_cpu or is_live(self.gemm.b_size) or order.neighbours > 1:
            return None
        is_long = self.gemm.batch * bundles >= 2 * target.compute_units and self.gemm.b_size < _MOST_TO_PREFETCH
        if not (is_long and high(tiles) >= 2 and typical(tiles) <= _MOST_TILES_TO_PREFETCH):
            return None
        size, pace = together * k * row, minimum(ceil_div(row, tiles), 64)

        def byte(g: Affine, bundle: Affine, down: Affine, turn: Affine, step: Affine) -> Affine:
            down = down % tiles if order.bands > 1 else down
            return (g * bundles + bundle + 1) * size + ((down * together + turn) * k + step) * pace

        return byte

    def _streams(self, target: Target, edges: Edges) -> list[tuple[Buffer, Affine, Extent, bool]]:
        """The large tensors that the epilogue walks down, a short piece of each row, which hardware does not foresee.

        Each has its offset at the variables `g`, `m0` and `n0`, the step between rows, and whether it is written.
        """
        gemm = self.gemm
        if not (target.is_cpu and self.steps_back and gemm.pooled_rows == 1):
            return []
        g, m, n = map(variable, ("g", "m0", "n0"), (gemm.batch, gemm.m, gemm.n))
        store = edges.finish(g, m, n, Symbol("sum", gemm.accumulator))
        found = []
        accesses: list[Store | Load] = [store, *(x for x in walk(store.value) if type(x) is Load)]
        for access in accesses:
            down, across = (at.atom and access.offset.stride(at.atom) for at in (m, n))
            is_plain = not any(isinstance(x, Load) for x in walk(access.offset))
            if down and across == 1 and is_plain and typical(access.buffer.type.nbytes) > target.cache:
                found.append((access.buffer, access.offset, down, access is store))
        return found

    def _order(self, together: int, target: Target, edges: Edges) -> TileOrder:
        """On a CPU, what a sweep down the rows leaves in a cache should still be there for the next."""
        gemm = self.gemm
        plain = TileOrder(gemm.batch, self.panels // together, self.tiles)
        if not target.is_cpu or is_live(gemm.batch, gemm.b_size):
            return plain
        g, m = variable("g", gemm.batch), variable("m", gemm.m)
        source, _ = edges.locate(g, m, ZERO, ZERO, TRUE)
        left_bytes = typical(gemm.a_size) * gemm.left_dtype.itemsize
        shares_rows = g.atom and isinstance(source, Load) and source.offset.stride(g.atom) == gemm.depth
        if shares_rows and left_bytes > gemm.b_bytes:
            fit = max(target.cache * 3 // 4 * gemm.batch // max(gemm.b_bytes, 1), 1)
            return replace(plain, neighbours=max(n for n in range(1, min(fit, gemm.batch) + 1) if gemm.batch % n == 0))
        if left_bytes > gemm.batch * target.shared_cache // 16 and plain.bundles > 1 and not is_live(self.tiles):
            return replace(plain, bands=ceil_div(self.tiles, _MOST_TILES_TO_PREFETCH))
        return plain

    def _next_rows(self, target: Target, edges: Edges, together: int) -> tuple[Load, int] | None:
        """If a large left matrix streams by, row after row: a tile's first element, and the bytes to fetch a step."""
        gemm = self.gemm
        is_plain = self.steps_back and gemm.taps == 1 and gemm.dtype == FLOAT32 and not is_live(gemm.k)
        is_large = 4 * typical(gemm.a_size) > 2 * target.cache
        if not (target.is_cpu and is_plain and is_large and self.panels <= 2 * together):
            return None
        g, m = variable("g", gemm.batch), variable("m0", gemm.m)
        first, _ = edges.locate(g, m, ZERO, ZERO, TRUE)
        if type(first) is not Load or not m.atom or first.offset.stride(m.atom) != gemm.k:
            return None
        return first, ceil_div(4 * self.rows, together)

    def _zero_block(self, target: Target, edges: Edges) -> int:
        """How many steps of k to test for zeros at a time, if that is allowed and a row's lie side by side."""
        gemm = self.gemm
        is_plain = self.steps_back and gemm.dtype == FLOAT32 and typical(gemm.k) >= 4 * _ZERO_BLOCK
        if not (edges.may_skip_zeros and target.is_cpu and is_plain and _ZERO_BLOCK % self.width == 0):
            return 0
        g, m, k = map(variable, "gmk", (gemm.batch, gemm.m, gemm.k))
        source = edges.unguarded_a(g, m, k)
        return _ZERO_BLOCK if type(source) is Load and k.atom and source.offset.stride(k.atom) == 1 else 0

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        gemm, target = self.gemm, builder.target
        together = self._panels_together(target)
        order = self._order(together, target, edges)
        run = _FMAS_PER_ITEM // (max(typical(gemm.k), 1) * self.rows * self.vectors * together)
        context = self._context(builder, edges)
        context |= {"ahead": self._lookahead(together, order, target), "streams": self._streams(target, edges)}
        context["next_rows"] = self._next_rows(target, edges, together)
        context["zero_block"] = self._zero_block(target, edges)
        jobs = Jobs.distribute(order.extents, target, run)
        self._launch(builder, edges, stem, jobs, order=order, together=together, **context)

    def _launch(
        self, builder: KernelBuilder, edges: Edges, stem: str, jobs: Jobs, remark: str = "", **context: Any
    ) -> None:
        gemm, rest = self.gemm, self.gemm.n % self.width
        context |= {"tile": self, "gemm": gemm, "edges": edges, "jobs": jobs}
        context |= {"whole": gemm.n - rest, "tail": [] if is_live(rest) else pieces(rest)}
        how = f"{gemm} in register tiles of {self.rows}x{self.panel_width}{remark}"
        builder.launch(self.template, jobs.grid, stem, how, flops=gemm.flops, **context)

    def _context(self, builder: KernelBuilder, edges: Edges) -> dict[str, Any]:
        words = Words(edges, builder.target)
        return {"words": words, "ptx": words.ptx, "walk": RowWalk.of(builder, edges)}


@dataclass(frozen=True)
class RowWalk:
    """Padding without a test in the inner loop: for each tap, a row's pointer is set to its channels or to zeros."""

    edges: Edges
    source: Load
    stride: Extent
    zeros: Load

    @classmethod
    def of(cls, builder: KernelBuilder, edges: Edges) -> "RowWalk | None":
        """None if nothing is padded, or if the channels are not a constant step apart."""
        gemm = edges.gemm
        g, m, tap, c = map(variable, "gmtc", (gemm.batch, gemm.m, gemm.taps, gemm.depth))
        source, inside = edges.locate(g, m, tap, c, TRUE)
        if inside is TRUE or is_live(gemm.depth) or not isinstance(source, Load) or source.dtype != gemm.accumulator:
            return None
        stride = source.offset.stride(atoms([c])[0]) if gemm.depth > 1 else 1
        zeros = builder.packed(build.constant(np.zeros(gemm.depth, source.dtype)), lambda x: x).load([ZERO])
        assert isinstance(zeros, Load)
        return None if stride is None else cls(edges, source, stride, zeros)

    def start(self, g: Affine, m: Affine, tap: Affine) -> tuple[Affine, Expr]:
        """The offset of a row's first channel, and whether the row is inside the input."""
        source, inside = self.edges.locate(g, m, tap, ZERO, TRUE)
        return source.offset if isinstance(source, Load) else ZERO, inside
