"""Attention for one query on a GPU. Its keys are split among the compute units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...ir import Node, Precision
from ...ir.fused import Attention
from ...ir.sizes import Extent, high, maximum, typical
from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid
from ..samples import Resize
from .split_attention import SplitAttention

_LANES = 8  # Channels of one work-item: 16 bytes of a cache of halves.
_MOST_HEADS, _MOST_TEAMS, _MOST_SPLITS = 4, 32, 32
_KEYS_AT_ONCE = 64


@dataclass(frozen=True)
class _Split:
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
class TeamAttention(SplitAttention):
    template, stem = "attention/teams", "attention_split"
    width = 1
    may_round: bool

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        if isinstance(node.op, Attention) and not target.is_cpu:
            found = cls(node, node.op, target, precision.rounds_operands)
            has_vectors = found.depth == found.channels and found.channels % _LANES == 0 and found.channels > 0
            if found.queries == 1 and has_vectors and found._split(1):
                yield found

    def resized(self, resize: Resize, target: Target) -> Self | None:
        found = super().resized(resize, target)
        return found if found and found.queries == 1 else None

    @property
    def exp(self) -> str | None:
        return "rough_exp" if self.may_round and self.target.ptx else None

    @property
    def first_key(self) -> Extent:
        return maximum(self.keys - self.band.window, 0) if self.band and self.band.window else 0

    def _split(self, heads: int) -> _Split | None:
        target, threads = self.target, cost.wide_work_group(self.target)
        groups = target.compute_units * cost.WIDE // max(threads, 1)
        most = min(ceil_div(high(self.keys), _LANES), _MOST_SPLITS)
        splits = max(min(groups * heads // max(typical(self.batch), 1), most), 1)
        found = _Split(threads, self.channels, heads, splits)
        room = max(target.usable_local_memory, target.usable_tensor_local_memory // 2)
        return found if found.teams and found.local_bytes <= room else None

    def seconds(self, target: Target) -> float:
        return 2 * cost.launch_seconds(target) + cost.weight_seconds(self.flops, target)

    def lower(self, builder: KernelBuilder) -> None:
        shared = (heads for heads in range(_MOST_HEADS, 0, -1) if self._is_shared(builder, heads))
        split, ptx = next(filter(None, map(self._split, shared))), self.target.ptx
        context = self._context(builder, split.splits)
        grid = Grid(self.batch // split.heads * split.splits * split.threads, split.threads)
        how = f"{self.batch} x {self.keys} scores in {split.splits} parts, {split.heads} head(s) at a time"
        builder.launch(self.template, grid, self.stem, how, flops=self.flops, ptx=ptx, split=split, **context)
        self._merge(builder, context)
