"""What the multiplies for large GPUs share: one work-group for each tile of the result and each split of k."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from ...ir import Monoid
from ...ir.expr import Expr, Fold
from ...ir.index import Affine, atoms, variable, variables
from ...ir.sizes import high, is_live
from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Grid
from ..storage import Store
from .gemm import Edges, Gemm, Multiply

_MOST_PARTIAL_SUMS = 1 << 26  # At the far end of a range, for which a split was never meant.


@dataclass(frozen=True)
class TiledMultiply(Multiply):
    """A work-group computes `rows` by `columns` sums, taking `depth` of k at each step.

    Where that makes too few work-groups, `splits` of them share a tile. A second launch then adds up their partial
    sums and applies the epilogue.
    """

    splits: int
    rows: int
    columns: int
    depth: int

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def local_bytes(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """About how many a work-item needs."""

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        fits = self.splits == 1 or not is_live(gemm.c_size) or high(self.splits * gemm.c_size) <= _MOST_PARTIAL_SUMS
        return super().resized(gemm, target) if fits else None

    @property
    def tiles(self) -> tuple[int, int, int, int]:
        """The work-groups, from the slowest-varying to the fastest."""
        return self.gemm.batch, self.splits, ceil_div(self.gemm.m, self.rows), ceil_div(self.gemm.n, self.columns)

    @property
    def groups(self) -> int:
        batch, splits, down, across = self.tiles
        return batch * splits * down * across

    @property
    def grid(self) -> Grid:
        return Grid(self.groups * self.threads, self.threads)

    @property
    def steps(self) -> int:
        return ceil_div(self.gemm.k, self.depth * self.splits)

    @property
    def has_empty_split(self) -> bool:
        return (self.splits - 1) * self.steps * self.depth >= self.gemm.k

    @property
    def _results(self) -> int:
        return self.gemm.c_size // self.gemm.pooled_rows

    @property
    def _traffic(self) -> tuple[int, int, int]:
        """The bytes of the left matrix, of the right one, and of the sums."""
        gemm, width = self.gemm, self.gemm.dtype.itemsize
        return gemm.a_size * width, gemm.b_bytes, self._results * (4 * self.splits if self.splits > 1 else width)

    def joins_chain(self, target: Target) -> bool:
        traffic = sum(self._traffic)
        return cost.joins_chain(self.grid, self.local_bytes, self.registers, traffic, self.gemm.flops, target)

    def _total_seconds(self, compute: float, memory_factor: float, target: Target) -> float:
        """The launch, the arithmetic beside the traffic, and the adding up of any splits."""
        gemm, (left, weights, results) = self.gemm, self._traffic
        launch = cost.launch_seconds(target, self.joins_chain(target))
        memory = cost.weight_seconds(weights, target) + cost.activation_seconds(left + results, target)
        adding = launch + cost.launch_seconds(target)
        adding += cost.activation_seconds(results + gemm.c_size * gemm.dtype.itemsize, target)
        return launch + cost.overlap(compute, memory_factor * memory) + (adding if self.splits > 1 else 0)

    def _launch(self, builder: KernelBuilder, edges: Edges, template: str, stem: str, how: str, **context: Any) -> None:
        """The template stores its sums with `result`: to the epilogue or, if k is split, to scratch space."""
        gemm = self.gemm
        shape, dtype = (self.splits, gemm.batch, gemm.m, gemm.n), gemm.accumulator
        partial = builder.scratch(shape, dtype=dtype) if self.splits > 1 else None

        def result(split: Affine, g: Affine, m: Affine, n: Affine, value: Expr) -> Store:
            if partial is None:
                return edges.c(g, m, n, value)
            return partial.store((split, g, m, n), value, (m < gemm.m) & (n < gemm.n))

        how += f", k split {self.splits} ways" * bool(partial)
        context |= {"tile": self, "gemm": gemm, "edges": edges, "result": result}
        builder.launch(template, self.grid, stem, how, flops=gemm.flops, registers=self.registers, **context)
        if partial:
            split, (g, m, n) = variable("split", self.splits), variables("i", partial.shape[1:])
            total = Fold(Monoid.SUM, atoms([split]), partial.load((split, g, m, n)), dtype)
            builder.loop("split_k_sum", (g, m, n), edges.c(g, m, n, total))
