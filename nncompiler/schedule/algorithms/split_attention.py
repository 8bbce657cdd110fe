"""Attention for one query on a GPU. The keys are split among the compute units, and a second launch joins the parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...ir import Node, Precision
from ...ir.fused import Attention
from ...ir.index import unravel, variable, variables
from ...ir.ops.pointwise import broadcast_index
from ...ir.sizes import Extent, high, maximum, typical
from ...ir.types import HALVES, ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid, Jobs
from ..samples import Resize
from .attention import FusedAttention

_LANES = 8  # Channels of one work-item: 16 bytes of a cache of halves.
_MOST_HEADS, _MOST_SPLITS = 4, 32
_KEYS_AT_ONCE = 64
_MOST_TEAMS = 32


@dataclass(frozen=True)
class SplitTile:
    """A work-group takes one of `splits` of the keys, for `heads` that share them. It goes through them in blocks."""

    threads: int
    channels: int
    heads: int
    splits: int

    @property
    def members(self) -> int:
        """The work-items that share a key."""
        return self.channels // _LANES

    @property
    def teams(self) -> int:
        return min(self.threads // max(self.members, self.heads), _MOST_TEAMS) // 4 * 4

    @property
    def turns(self) -> int:
        """The keys of one team in a block."""
        return min(_KEYS_AT_ONCE, self.threads // self.heads) // self.teams

    @property
    def block(self) -> int:
        return self.teams * self.turns

    @property
    def table(self) -> int:
        """Floats, for the members' parts of the scores and in the end for the teams' results."""
        return self.heads * max(self.block * (self.members + 1), self.teams * (self.channels + 1))

    @property
    def local_bytes(self) -> int:
        return 4 * (self.table + self.heads * (2 * self.block + 2)) + 256


@dataclass(frozen=True)
class SplitAttention(FusedAttention):
    template, stem = "attention/split", "attention_split"
    beats_decomposition = True
    target: Target
    may_round: bool

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        if isinstance(node.op, Attention) and not target.is_cpu:
            found = cls(node, node.op, target, precision.storage in HALVES)
            has_vectors = found.depth == found.channels and found.channels % _LANES == 0 and found.channels > 0
            if found.queries == 1 and has_vectors and found._tile(1):
                yield found

    def resized(self, resize: Resize, target: Target) -> Self | None:
        found = super().resized(resize, target)
        return found if found and found.queries == 1 else None

    @property
    def first_key(self) -> Extent:
        return maximum(self.keys - self.band.window, 0) if self.band and self.band.window else 0

    def _tile(self, heads: int) -> SplitTile | None:
        target, threads = self.target, cost.wide_work_group(self.target)
        groups = target.compute_units * cost.WIDE // max(threads, 1)
        most = min(ceil_div(high(self.keys), _LANES), _MOST_SPLITS)
        splits = max(min(groups * heads // max(typical(self.batch), 1), most), 1)
        found = SplitTile(threads, self.channels, heads, splits)
        room = max(target.usable_local_memory, target.usable_tensor_local_memory // 2)
        return found if found.teams and found.local_bytes <= room else None

    def _shares(self, builder: KernelBuilder, heads: int) -> bool:
        """Whether each run of so many problems has the same keys and values."""
        within = variable("within", heads)
        problem = variable("g", self.batch // heads) * heads + within
        at = (*unravel(problem, self.node.shape[:-2]), *variables("i", (2, 2)))
        reads = (builder.read(x, broadcast_index(at, x.shape)) for x in self.node.inputs[1:3])
        return self.batch % heads == 0 and all(within.atom not in read.variables for read in reads)

    def seconds(self, target: Target) -> float:
        return 2 * cost.launch_seconds(target) + cost.weight_seconds(self.flops, target)

    def lower(self, builder: KernelBuilder) -> None:
        shared = (heads for heads in range(_MOST_HEADS, 0, -1) if self._shares(builder, heads))
        tile = next(filter(None, map(self._tile, shared)))
        parts = builder.scratch((self.batch, tile.splits, self.channels))
        statistics = builder.scratch(
            (self.batch, tile.splits, 2)
        )  # The peak of the scores, and the sum of the weights.
        edges = self._edges(builder, list(map(builder.operand, self.node.inputs[3:])))
        context = {"tile": self, "split": tile, "parts": parts, "statistics": statistics, **edges}
        jobs = Jobs.distribute([self.batch, self.channels], builder.target)
        grid = Grid(self.batch // tile.heads * tile.splits * tile.threads, tile.threads)
        how = f"{self.batch} x {self.keys} scores in {tile.splits} parts, {tile.heads} head(s) at a time"
        unit = builder.target.matrix_unit
        builder.launch(self.template, grid, self.stem, how, flops=self.flops, ptx=unit.ptx if unit else 0, **context)
        builder.launch("attention/join", jobs.grid, "attention_join", f"{tile.splits} parts", jobs=jobs, **context)
