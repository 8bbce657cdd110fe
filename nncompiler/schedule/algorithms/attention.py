"""Attention in one kernel. Keys go by in blocks while each row keeps its maximum and sum, so no score is stored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, inf, prod
from typing import ClassVar, Self

from ...ir import Node, Precision
from ...ir.expr import TRUE, Expr, call, literal, padded, select
from ...ir.fused import Attention
from ...ir.graph import Operand
from ...ir.index import Affine, Index, affine, clamp, unravel, variables
from ...ir.ops import Band, Constant, Pointwise
from ...ir.ops.pointwise import broadcast_index
from ...ir.sizes import Extent, high, is_live, low, minimum, typical
from ...ir.types import FLOAT32, ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid, Jobs
from ..samples import Resize
from ..storage import Load, Store, Symbol
from .algorithm import Algorithm

_DEEPEST = 256
_KEYS_AT_ONCE = 48
_MOST_ROWS = 8
_JOBS_TO_COPY = 12
_MOST_PARTS = 4


@dataclass(frozen=True)
class FusedAttention(Algorithm):
    """`batch` problems, each of `queries` by `keys` scores. Those are sums over `depth`, and a value has `channels`."""

    name = "attention"
    ops = (Attention,)
    template: ClassVar[str]
    stem: ClassVar[str]
    op: Attention

    @property
    def batch(self) -> Extent:
        return prod(self.node.shape[:-2])

    @property
    def queries(self) -> Extent:
        return self.node.shape[-2]

    @property
    def keys(self) -> Extent:
        return self.node.inputs[1].shape[-1]

    @property
    def depth(self) -> int:
        return self.node.inputs[0].shape[-1]

    @property
    def channels(self) -> int:
        return self.node.shape[-1]

    @property
    def band(self) -> Band | None:
        return self.op.band(self.keys)

    def resized(self, resize: Resize, target: Target) -> Self | None:
        found = super().resized(resize, target)
        return None if found is None or is_live(found.depth, found.channels) else found

    @property
    def is_worthwhile(self) -> bool:
        is_prompt = self.band is not None and typical(self.queries) > 1  # Apart, its products would pack the cache.
        return (is_prompt or Attention.is_large(self.queries, self.keys)) and max(self.depth, self.channels) <= _DEEPEST

    def is_needed(self, target: Target) -> bool:
        """A cache at its longest is far from typical."""
        return self.band is not None and 4 * high(self.batch * self.queries * self.keys) > target.max_allocation

    @property
    def flops(self) -> int:
        """A band leaves out a triangle, and what is before its window."""
        doubled = 2 * self.keys
        if band := self.band:
            doubled -= self.queries - 1
            doubled = minimum(doubled, 2 * band.window) if band.window else doubled
        return self.batch * self.queries * doubled * (self.depth + self.channels)

    def _matrices(self, builder: KernelBuilder) -> list[Operand]:
        """The queries, the keys and the values."""
        return list(map(builder.operand, self.node.inputs[:3]))

    def _launch(self, builder: KernelBuilder, grid: Grid, how: str, extras: list[Operand], **needs: int) -> None:
        how, edges = f"{self.batch} x [{self.queries} x {self.keys}] scores, {how}", self._edges(builder, extras)
        builder.launch(self.template, grid, self.stem, how, flops=self.flops, tile=self, **needs, **edges)

    def _edges(self, builder: KernelBuilder, extras: list[Operand]) -> dict[str, Callable[..., Expr]]:
        """The template sees matrices, and positions past their ends are its own to guard."""
        product, *ports = self.op.scores.inputs.values()

        def at(node: Node, g: Affine, row: Affine, column: Affine) -> Index:
            return *unravel(g, node.shape[:-2]), row, column

        def reader(operand: Operand, like: Node) -> Callable[..., Expr]:
            def read(g: Affine, row: Affine, column: Affine, inside: Expr = TRUE) -> Expr:
                value = operand(broadcast_index(at(like, g, row, column), operand.shape), inside)
                return padded(value, inside)

            return read

        def unbanded(g: Affine, query: Affine, key: Affine, total: Symbol, inside: Expr = TRUE) -> Expr:
            """It is arbitrary where `inside` is false, and outside the band."""
            value: Expr = Symbol(total.name, product.dtype, total.lane)
            values = {product: value if self.op.scale == 1 else call("mul", value, literal(self.op.scale, FLOAT32))}
            for node in self.op.scores.nodes:
                index = at(node, g, query, key) if node.inputs else ()
                operands = [
                    values.get(x) or extras[ports.index(x)](broadcast_index(index, x.shape), inside)
                    for x in node.inputs
                ]
                if operands:
                    values[node] = node.op.combine(*operands) if isinstance(node.op, Pointwise) else operands[0]
            return values[self.op.scores.outputs[""]]

        def score(g: Affine, query: Affine, key: Affine, total: Symbol, inside: Expr = TRUE) -> Expr:
            is_seen = inside & self.band.element((query, key)) if self.band else inside
            return select(is_seen, unbanded(g, query, key, total, inside), literal(-inf, FLOAT32))

        def finish(g: Affine, query: Affine, channel: Affine, value: Expr) -> Store:
            value = padded(value, affine(self.keys) >= 1)  # The sum over no keys.
            return builder.finish(at(self.node, g, query, channel), value)

        queries, keys, values = self._matrices(builder)
        key = reader(keys, product)
        return {
            "query": reader(queries, product),
            "key": key,
            "key_row": lambda g, row, channel, inside=TRUE: key(g, channel, row, inside),
            "value": reader(values, self.node),
            "score": score,
            "unbanded": unbanded,
            "finish": finish,
        }


@dataclass(frozen=True)
class VectorAttention(FusedAttention):
    """A job is `vectors` of `width` queries, so that a softmax never crosses lanes. On a GPU it is one query."""

    template, stem = "attention/vector", "attention"
    width: int
    vectors: int
    target: Target

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        if not isinstance(node.op, Attention) or not (single := cls(node, node.op, 1, 1, target)).is_worthwhile:
            return
        if target.is_cpu:
            width = min(target.vector_width, 1 << (single.queries.bit_length() - 1))
            most = max(target.vector_registers // 8, 3 if single.band else 1)  # More queries share a widened block.
            for vectors in range(1, min(most, single.queries // width) + 1):
                yield cls(node, node.op, width, vectors, target)
        else:
            yield single

    @property
    def beats_decomposition(self) -> bool:
        """A GPU needs a query for each lane, and registers for it. Scores that would crowd its memory decide too."""
        target, rows = self.target, self.batch * self.queries
        fills = rows >= cost.lanes_per_unit(target) * target.compute_units
        fits = self.depth + self.channels <= 4 * target.vector_registers
        is_crowded = 4 * rows * self.keys > min(target.max_allocation, 8 * target.shared_cache)
        return target.is_cpu or is_crowded or (fills and fits)

    @property
    def holds_queries(self) -> bool:
        """GPUs with sub-groups of 32 have registers to spare. Others load a long query again for each block of keys."""
        is_short = self.depth + self.channels <= 3 * self.target.vector_registers
        return is_short or self.target.is_cpu or self.target.sub_group in (0, 32)

    @property
    def parts(self) -> int:
        """Of a result's channels, each with its own jobs. Narrow sub-groups come with the fewest registers."""
        if self.target.is_cpu or not 0 < self.target.sub_group <= 16:
            return 1
        least = ceil_div(self.channels, 2 * self.target.vector_registers)
        return next((count for count in range(max(least, 1), _MOST_PARTS + 1) if self.channels % (4 * count) == 0), 1)

    @property
    def own_channels(self) -> int:
        return self.channels // self.parts

    @property
    def block(self) -> int:
        return self.vectors * self.width

    @property
    def steps_back(self) -> bool:
        """Whether the last job can. Otherwise the last query stands in for those past the end."""
        return low(self.queries) >= self.block

    @property
    def rows(self) -> int:
        """Of a register tile: keys in the first product."""
        return min((self.target.vector_registers - self.vectors - 1) // self.vectors, _MOST_ROWS)

    @property
    def runs(self) -> list[tuple[int, int, int]]:
        """The register tiles of the second product: a first channel, how many channels each has, and how many tiles."""
        if not self.target.is_cpu:
            size = gcd(self.own_channels, 4)
            return [(0, size, self.own_channels // size)]
        count = ceil_div(self.channels, (self.target.vector_registers - self.vectors - 1) // self.vectors)
        size, larger = divmod(self.channels, max(count, 1))
        return [run for run in ((0, size + 1, larger), (larger * (size + 1), size, count - larger)) if run[2]]

    @property
    def tiles(self) -> int:
        """Register tiles in a block of keys."""
        count = ceil_div(typical(self.keys), self.rows)
        return ceil_div(count, ceil_div(count, _KEYS_AT_ONCE // self.rows)) if self.target.is_cpu else 1

    def chunk(self, extent: int) -> int:
        """How many adjacent channels move as one vector."""
        return gcd(extent, self.width if self.target.is_cpu else 4)

    @cached_property
    def jobs(self) -> Jobs:
        extents = [self.batch * self.parts, ceil_div(self.queries, self.block)]
        return Jobs.distribute(extents, self.target, longest_run=1)

    def seconds(self, target: Target) -> float:
        def slots(rows: int) -> float:
            return cost.tile_slots(rows, self.vectors) / rows

        second = sum(size * count * slots(size) for _, size, count in self.runs)
        each = self.keys * (self.depth * slots(self.rows) + second + 20 * self.vectors)
        lanes: float = self.jobs.count * target.vector_width
        if not target.is_cpu:  # However few its queries are, each takes its time.
            lanes = max(lanes, cost.lanes_per_unit(target) * target.compute_units)
            lanes *= target.coefficients["slowdown"].attention
        return cost.launch_seconds(target) + cost.fma_seconds(lanes * each, target)

    def _matrices(self, builder: KernelBuilder) -> list[Operand]:
        """With other heads between them, a head's keys share few sets of a CPU's caches. For many jobs a copy pays."""

        def compact(node: Node, along: int, across: int) -> Operand:
            own, index = builder.operand(node), variables("i", node.shape)
            load, key = own(index, TRUE), index[along].atom
            stride = load.offset.stride(key) if key and isinstance(load, Load) and load.dtype == FLOAT32 else None
            if stride is None or typical(stride) <= node.shape[across]:
                return own
            return builder.rearranged(node, (*range(node.rank - 2), node.rank + along, node.rank + across), FLOAT32)

        if not self.target.is_cpu or self.band or typical(self.queries) < _JOBS_TO_COPY * self.block:
            return super()._matrices(builder)
        queries, keys, values = self.node.inputs[:3]
        return [builder.operand(queries), compact(keys, -1, -2), compact(values, -2, -1)]

    def lower(self, builder: KernelBuilder) -> None:
        def extra(node: Node) -> Operand:
            """Neighbouring queries are read together, so a mask that many heads share is stored that way."""
            is_shared = (
                isinstance(node.op, Constant) or typical(2 * node.size - self.batch * self.queries * self.keys) <= 0
            )
            order, excess = (*range(node.rank - 2), node.rank - 1, node.rank - 2), 0
            if not self.steps_back and node.shape[-2] != 1:
                excess = -node.shape[-2] % self.block
            if 1 not in node.shape[-2:] and is_shared:
                return builder.rearranged(node, order, node.dtype, excess)
            own = builder.operand(node)
            if excess:
                return Operand(node.type, lambda at, when: own((*at[:-2], clamp(at[-2], self.queries), at[-1]), when))
            return own

        how = f"{self.block} queries by {self.tiles * self.rows} keys at a time"
        self._launch(builder, self.jobs.grid, how, list(map(extra, self.node.inputs[3:])))
