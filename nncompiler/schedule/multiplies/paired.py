"""Tensor-core multiplies that take on the convolution before or after their own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from .gemm import Gemm
from .tensor import Demand, TensorMultiply
from .unit import ROW_BYTES

_MOST_REGISTERS = 160  # For the sums of the second product and its held operand, in a work-item.


@dataclass(frozen=True)
class DepthwiseMultiply(TensorMultiply):
    """Its left tiles are computed, by jobs of `pixels` rows and one chunk."""

    pixels: int
    taps: int
    loads: int  # Of a job, in chunks: its weights and its inputs.

    @classmethod
    def around(cls, gemm: Gemm, target: Target, pixels: int, taps: int, loads: int) -> Iterator[Self]:
        for plain in TensorMultiply.candidates(gemm, target):
            if gemm.k % plain.chunk == 0 and plain.stages <= 3 and plain.splits == 1:
                yield cls(**vars(plain), pixels=pixels, taps=taps, loads=loads)

    @property
    def registers(self) -> int:
        return super().registers + 8 * self.pixels

    def seconds(self, target: Target) -> float:
        costs = target.coefficients["separable"]
        own, halves = self.demand(target), ceil_div(self.gemm.k, 4 * self.chunk)
        jobs, products = 4 * self.rows // self.pixels, self.pixels * self.taps * self.chunk  # For half a row of k.
        work = halves * jobs * (self.loads * costs.load + products * costs.product)
        alone = halves * ceil_div(jobs, self.threads) * (self.loads * costs.lone_load + products * costs.lone_product)
        demand = Demand(own.work + work, own.alone + alone)
        return self._seconds(demand, target.coefficients["tensor"].memory, target)


@dataclass(frozen=True)
class BackToBackMultiply(TensorMultiply):
    """Its result is the left matrix of a second product, of whose `outputs` columns it takes `turn` at a time."""

    outputs: int
    turn: int

    @classmethod
    def around(cls, gemm: Gemm, target: Target, outputs: int) -> Iterator[Self]:
        for plain in TensorMultiply.candidates(gemm, target):
            least = plain.chunk * plain.unit.column_lanes  # Columns that give each work-item one chunk.
            has_chunks = gemm.n % plain.chunk == plain.columns % least == 0
            if plain.unit.holds_operands and plain.splits == 1 == plain.tiles[3] and has_chunks:
                for turn in (turn for turn in (32, 64, 128) if turn >= least):
                    found = cls(**vars(plain), outputs=outputs, turn=turn)
                    fits = found.local_bytes <= target.usable_tensor_local_memory
                    if fits and found._registers <= _MOST_REGISTERS and turn < outputs + 32:
                        yield found

    @property
    def turns(self) -> int:
        return ceil_div(self.outputs, self.turn)

    @property
    def turn_slabs(self) -> int:
        return ceil_div(self.columns, self.depth)

    @property
    def _registers(self) -> int:
        return self.blocks * (self.columns * 2 // self.chunk + self.turn // 2)

    @property
    def registers(self) -> int:
        return max(super().registers, self._registers + 56)

    @property
    def local_bytes(self) -> int:
        return max(super().local_bytes, min(self.turns, 2) * self.turn_slabs * self.turn * ROW_BYTES)

    @property
    def _results(self) -> int:
        return self.gemm.m * self.outputs

    def seconds(self, target: Target) -> float:
        costs = self._costs("back_to_back", target)
        own, area = self.demand(target), self.rows * self.turn
        multiplying = costs.multiply * self.columns / self.depth * self._multiplying(self.turn, target)
        turn = cost.overlap(multiplying, 8 * self.turn_slabs * self.turn * costs.chunk)
        work = self.turns * (turn + costs.result * area * self.gemm.dtype.itemsize / 2)
        alone = self.turns * (turn + costs.turn + costs.lone_result * area / self.warpgroups)
        demand = Demand(own.work + work, own.alone + alone)
        return self._seconds(demand, costs.memory, target)
