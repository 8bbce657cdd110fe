"""The multiply for a single row on a GPU, where every weight is used once and only bandwidth counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from typing import Self

from ...ir import Monoid
from ...ir.expr import Fold, call
from ...ir.index import atoms, variable, variables
from ...ir.types import FLOAT32
from ...targets import Target
from .. import cost
from ..site import Site
from .gemm import Edges, Gemm, Multiply


@dataclass(frozen=True)
class StreamMultiply(Multiply):
    """A reduction over packed weights, which the loop generator deals out to teams of work-items."""

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        if gemm.m == 1 and target.local_memory:
            yield cls(gemm)

    def seconds(self, target: Target) -> float:
        busy = sqrt(min(1.0, self.gemm.batch * self.gemm.n / (32 * target.compute_units)))
        return cost.launch_seconds(target) + cost.weight_seconds(self.gemm.b_size, target) / busy

    def emit(self, site: Site, edges: Edges, stem: str) -> None:
        k, (g, m, n) = variable("k", self.gemm.k), variables("i", (self.gemm.batch, 1, self.gemm.n))
        total = Fold(Monoid.SUM, atoms([k]), call("mul", edges.a(g, m, k), edges.b(g, k, n)), FLOAT32)
        site.loop(f"{stem}_stream", (g, n), edges.c(g, m, n, total))
