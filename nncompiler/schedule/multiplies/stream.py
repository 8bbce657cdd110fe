"""The multiply for a single row on a GPU, where every weight is used once and only bandwidth counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from typing import Self

from ...ir import Monoid
from ...ir.expr import Expr, Fold, call, literal
from ...ir.index import ZERO, atoms, ravel, variables
from ...ir.sizes import gcd
from ...ir.types import FLOAT32, ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from .gemm import Edges, Gemm, Multiply
from .packing import Packing, Panels, Slabs
from .tensor import TensorMultiply, unit_for
from .words import Words


@dataclass(frozen=True)
class StreamMultiply(Multiply):
    """A reduction over packed weights, which the loop generator deals out to teams of work-items."""

    layout: Packing  # That of the multiply which serves larger batches.

    @classmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        unit = unit_for(gemm.precision, target)
        if gemm.m == 1 and not unit:
            yield cls(gemm, Panels.single(gemm.n, gemm.dtype))
        elif gemm.m == 1 and unit and gemm.k % (slabs := TensorMultiply.slabs(gemm, unit)).depth == 0:
            yield cls(gemm, slabs)

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        if isinstance(self.layout, Panels):
            return type(self)(gemm, Panels.single(gemm.n, gemm.dtype)) if gemm.m == 1 else None
        return type(self)(gemm, self.layout) if gemm.m == 1 and gemm.k % self.layout.depth == 0 else None

    @property
    def packing(self) -> Packing:
        return self.layout

    def seconds(self, target: Target) -> float:
        gemm, columns_to_fill_unit = self.gemm, 16 if isinstance(self.layout, Panels) else 2
        busy = sqrt(min(1.0, gemm.batch * gemm.n / (columns_to_fill_unit * target.compute_units)))
        reading = cost.weight_seconds(gemm.b_bytes, target) * target.coefficients["memory"].stream
        return cost.launch_seconds(target) + reading / busy

    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None:
        run, scale = (self.layout.depth, self.layout.scale) if isinstance(self.layout, Slabs) else (1, 1.0)
        gemm, words = self.gemm, Words(edges, builder.target)
        run = ceil_div(run, words.terms)
        # The innermost axes bound a vector, which for words of bytes would otherwise take 64 bytes.
        along_k, along_n = (extent if words.terms == 1 else gcd(extent, 4) for extent in (run, gemm.n))
        sweep_shape = ceil_div(gemm.k, run * words.terms), run // along_k, along_k
        sweep, rows = variables("k", sweep_shape), variables("i", (gemm.batch, gemm.n // along_n, along_n))
        g, m, k, n = rows[0], ZERO, ravel(sweep, sweep_shape), rows[1] * along_n + rows[2]
        total: Expr = Fold(Monoid.SUM, atoms(sweep), words.product(g, m, k, n), gemm.accumulator)
        total = total if scale == 1 else call("mul", total, literal(1 / scale, FLOAT32))
        builder.loop(f"{stem}_stream", rows, edges.c(g, m, n, total), ptx=words.ptx)
