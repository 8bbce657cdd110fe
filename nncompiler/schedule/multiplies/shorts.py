"""The multiplies for integer codes on a CPU, where the precision lets the left matrix be rounded.

A first launch quantises each block of a row to shorts. Those meet the unsigned codes in pairs, which gives twice the
terms of a float multiply-add, and needs no conversion. A block's sum is exact, and is then scaled in float.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from ...ir.sizes import Extent
from ...ir.types import INT32, ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Jobs
from ..storage import Tensor
from .decoding import DecodingMultiply, FewRowsMultiply, ManyRowsMultiply
from .gemm import Edges, Gemm

_LANES = 16  # Of the vectors in which a block is quantised.
_QUANTISING_SLOTS = 1.0  # For one element, in vector multiply-adds.
_DECODE_SLOTS = 1.5  # For a vector of pairs.
_SCALING_SLOTS = 2.5  # For a vector of a block's sums.
_PLAIN_SLOWDOWN = 3.0  # With narrow vectors a CPU is taken for an Arm, on which a pair takes two multiplications.
_LINK_SECONDS = 2e-7  # For the cores to meet once more inside a chain.


@dataclass(frozen=True)
class Shorts:
    """The left matrix in quantised blocks, as [batch, tiles, blocks, rows]. Zeros fill the last tile.

    An int holds two levels that are `stride` apart in k, as the fields of a word of codes are.
    """

    pairs: Tensor  # With one more axis, for those of a block.
    scales: Tensor
    totals: Tensor  # The sum of a block's values as they were rounded, which meets the codes' base.
    stride: int

    @classmethod
    def of(cls, builder: KernelBuilder, edges: Edges, rows: int) -> Self:
        gemm, depth = edges.gemm, edges.encoded.integer_depth
        shape = gemm.batch, ceil_div(gemm.m, rows), gemm.k // depth, rows
        pairs = builder.scratch((*shape, depth // 2), dtype=INT32)
        found = cls(pairs, builder.scratch(shape), builder.scratch(shape), edges.encoded.stride(16))
        jobs, how = Jobs.distribute(list(shape), builder.target), f"blocks of {depth} to shorts"
        builder.launch("contraction/quantise_rows", jobs.grid, "quantise", how, jobs=jobs, edges=edges, shorts=found)
        return found

    @property
    def blocks(self) -> Extent:
        return self.pairs.shape[2]

    @property
    def firsts(self) -> list[int]:
        """For each pair of a block, where its first level is along k."""
        return [k for k in range(2 * self.pairs.shape[4]) if k // self.stride % 2 == 0]


@dataclass(frozen=True)
class _ShortsMultiply(DecodingMultiply):
    @staticmethod
    def is_legal(gemm: Gemm, target: Target) -> bool:
        has_blocks = gemm.integer_depth >= _LANES and gemm.k % gemm.integer_depth == 0
        return target.is_cpu and target.vector_width >= 4 and gemm.precision.rounds_operands and has_blocks

    @property
    def steps_back(self) -> bool:
        return False

    def wants_staging(self, edges: Edges) -> bool:
        return False

    def _tile_slots(self, step: float) -> float:
        """Given those for a pair of k."""
        gemm, sums = self.gemm, self.rows * self.vectors
        return gemm.k / 2 * step + gemm.k / gemm.integer_depth * sums * _SCALING_SLOTS + 3 * sums + 40

    def seconds(self, target: Target) -> float:
        slots = self.gemm.batch * self.gemm.m * self.gemm.k * _QUANTISING_SLOTS
        launch = _LINK_SECONDS if target.chain_groups else cost.launch_seconds(target)
        product = super().seconds(target) * (1 if target.vector_width >= 8 else _PLAIN_SLOWDOWN)
        return launch + cost.fma_seconds(slots * target.vector_width, target) + product

    def _context(self, builder: KernelBuilder, edges: Edges) -> dict[str, Any]:
        return super()._context(builder, edges) | {"shorts": Shorts.of(builder, edges, self.rows)}


@dataclass(frozen=True)
class FewShortsMultiply(_ShortsMultiply, FewRowsMultiply):
    """A shift and a mask make pairs of the codes, for each tile again."""

    template = "contraction/gemm_few_shorts"

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        if cls.is_legal(gemm, target):
            yield from super().candidates(gemm, target)

    @property
    def _slots(self) -> float:
        return self._tile_slots((self.rows * cost.SLOTS_FOR_PAIRS + _DECODE_SLOTS) * self.vectors)


@dataclass(frozen=True)
class ManyShortsMultiply(_ShortsMultiply, ManyRowsMultiply):
    """A job makes pairs of one panel's codes on its stack, a chunk of k at a time, for a stretch of tiles."""

    template = "contraction/gemm_many_shorts"
    decoded_bytes = 2
    decoding_slots = _DECODE_SLOTS / 2

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        """A product needs a register of its own on the way to its sum."""
        if cls.is_legal(gemm, target):
            yield from (cls(gemm, *tile) for tile in cls.tiles_for(gemm, target, spare=2))

    @property
    def _slots(self) -> float:
        return self._tile_slots(cost.tile_slots(self.rows, self.vectors) * cost.SLOTS_FOR_PAIRS)
