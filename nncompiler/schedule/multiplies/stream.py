"""The multiply for a single row on a GPU, where every weight is used once and only bandwidth counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from typing import Self

from ...ir import Monoid
from ...ir.expr import Fold
from ...ir.index import ZERO, atoms, variable, variables
from ...ir.sizes import gcd
from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from .gemm import Edges, Gemm, Multiply
from .words import Words

_COLUMNS_TO_FILL_UNIT = 16


@dataclass(frozen=True)
class StreamMultiply(Multiply):
    """A reduction over weights that lie as `simt` packs them, which the loop generator deals out to teams."""

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        if gemm.m == 1 and target.local_memory:
            yield cls(gemm)

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        return type(self)(gemm) if gemm.m == 1 else None

    def seconds(self, target: Target) -> float:
        gemm = self.gemm
        busy = sqrt(min(1.0, gemm.batch * gemm.n / (_COLUMNS_TO_FILL_UNIT * target.compute_units)))
        reading = cost.weight_seconds(gemm.b_bytes, target) * target.coefficients["memory"].stream
        return cost.launch_seconds(target) + reading / busy

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        gemm, words = self.gemm, Words(edges, builder.target)
        # The innermost axis bounds a vector, which for words of bytes would otherwise take 64 bytes.
        along_n = gemm.n if words.terms == 1 else gcd(gemm.n, 4)
        k, rows = variable("k", ceil_div(gemm.k, words.terms)), variables("i", (gemm.batch, gemm.n // along_n, along_n))
        g, m, n = rows[0], ZERO, rows[1] * along_n + rows[2]
        total = Fold(Monoid.SUM, atoms([k]), words.product(g, m, k, n), gemm.accumulator)
        builder.loop(f"{stem}_stream", rows, edges.c(g, m, n, total), ptx=words.ptx)
