"""Attention for a decoder's step on a CPU, which should take as long as reading the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd
from typing import Self

from ...ir import Node, Precision
from ...ir.fused import Attention
from ...ir.sizes import content, typical
from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Jobs
from .split_attention import SplitAttention

_MOST_FLOATS = 8192  # Of a job's queries and sums.
_MOST_SHARING = 8
_SPARE_REGISTERS = 4


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, max(min(number, most), 1) + 1) if number % n == 0]


@dataclass(frozen=True)
class StepAttention(SplitAttention):
    """Lanes are channels. A job takes one query of many heads over a part of its keys: a stretch of the cache."""

    template, stem = "attention/step", "attention_step"
    exp = "inline_decay"
    block = 32  # Keys at a time.
    group: int = 1  # Neighbouring heads that share keys and values. `lower` sets it.

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        if target.is_cpu and isinstance(node.op, Attention) and not node.op.drops_nan:
            found = cls(node, node.op, target)
            if found.band and not Attention.is_large(found.queries, found.keys):
                yield found

    @property
    def width(self) -> int:
        return gcd(self.depth, self.channels, self.target.vector_width)

    @property
    def heads(self) -> int:
        return _divisors(content(self.batch), _MOST_FLOATS // (self.depth + self.channels))[-1]

    @property
    def parts(self) -> int:
        return ceil_div(self.target.compute_units, max(typical(self.batch // self.heads * self.queries), 1))

    @property
    def rows(self) -> int:
        """Of a register tile: keys in the first product."""
        return self._tile(self.width)

    @property
    def run(self) -> int:
        """Of a register tile: vectors of channels in the second product."""
        return self._tile(self.channels // self.width)

    def _tile(self, whole: int) -> int:
        return _divisors(whole, (self.target.vector_registers - _SPARE_REGISTERS) // self.group)[-1]

    def seconds(self, target: Target) -> float:
        """Loads and sums across lanes take about as long as the multiplies."""
        return 2 * cost.launch_seconds(target) + cost.fma_seconds(self.flops * target.vector_width / self.width, target)

    def lower(self, builder: KernelBuilder) -> None:
        group = max(n for n in _divisors(self.heads, _MOST_SHARING) if self._is_shared(builder, n))
        context = replace(self, group=group)._context(builder, self.parts)
        jobs = Jobs.distribute([self.batch // self.heads, self.queries, self.parts], self.target, longest_run=1)
        how = f"{self.batch} x [{self.queries} x {self.keys}] scores, in {self.parts} part(s) of the keys"
        builder.launch(self.template, jobs.grid, self.stem, how, flops=self.flops, jobs=jobs, **context)
        self._merge(builder, context)
