"""The matrix product that convolutions and matmuls reduce to, and what a way of computing it must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from ...ir import Node, build
from ...ir.expr import Expr, literal, select
from ...ir.index import Affine
from ...ir.types import round_up
from ...targets import Target
from ..site import Site
from ..storage import Store, Tensor


@dataclass(frozen=True)
class Gemm:
    """`batch` products of [m, k] by [k, n], where k runs over `taps` runs of `depth` channels."""

    batch: int
    m: int
    n: int
    taps: int
    depth: int
    a_size: int  # Distinct elements behind the left matrix, which repeats them when windows overlap.

    @property
    def k(self) -> int:
        return self.taps * self.depth

    @property
    def b_size(self) -> int:
        return self.batch * self.k * self.n

    @property
    def c_size(self) -> int:
        return self.batch * self.m * self.n

    @property
    def flops(self) -> int:
        return 2 * self.c_size * self.k

    def __str__(self) -> str:
        return f"{f'{self.batch} x ' if self.batch > 1 else ''}[{self.m} x {self.k}] by [{self.k} x {self.n}]"


@dataclass(frozen=True)
class Edges:
    """Where a product's operands come from and where its result goes. Layout, windows and the epilogue hide in here."""

    gemm: Gemm
    locate: Callable[[Affine, Affine, Affine, Affine, Expr], tuple[Expr, Expr]]  # A value, and when it is not padding.
    panels: Tensor  # The right matrix, as `pack` leaves it.
    finish: Callable[[Affine, Affine, Affine, Expr], Store]

    def a(self, g: Affine, m: Affine, k: Affine) -> Expr:
        """Zero past the end of k."""
        value, inside = self.locate(g, m, k // self.gemm.depth, k % self.gemm.depth, k < self.gemm.k)
        return select(inside, value, literal(0, value.dtype))

    def b(self, g: Affine, k: Affine, n: Affine) -> Expr:
        """Zero past the end of k or n."""
        _, count, _, width = self.panels.shape
        inside = (k < self.gemm.k) & (n < count * width)
        index = (g, n * 0, k, n) if count == 1 else (g, n // width, k, n % width)
        value = self.panels.load(index, inside)
        return select(inside, value, literal(0, value.dtype))

    def c(self, g: Affine, m: Affine, n: Affine, value: Expr) -> Store:
        """Dropped past the end of m or n."""
        return self.finish(g, m, n, value).when((m < self.gemm.m) & (n < self.gemm.n))


def pack(matrices: Node, width: int) -> Node:
    """[batch, k, n] as [batch, panels, k, width]: columns in contiguous panels, the last filled out with zeros."""
    batch, k, n = matrices.shape
    padded = build.pad(matrices, [(0, 0), (0, 0), (0, round_up(n, width) - n)])
    return build.transpose(build.reshape(padded, (batch, k, -1, width)), (0, 2, 1, 3))


def plain(tensor: Tensor) -> Callable[[Affine, Affine, Affine, Affine, Expr], tuple[Expr, Expr]]:
    """`Edges.locate` for a [batch, m, k] tensor."""
    return lambda g, m, tap, channel, when: (tensor.load((g, m, channel), when), when)


@dataclass(frozen=True)
class Multiply(ABC):
    """One configuration of one kernel for `gemm`."""

    gemm: Gemm

    @classmethod
    @abstractmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        """Every configuration that is legal on `target`."""

    @property
    def panel_width(self) -> int:
        """It must not depend on m, so that plans for different batch sizes share their weights."""
        return round_up(self.gemm.n, 4)

    @abstractmethod
    def seconds(self, target: Target) -> float:
        """The predicted time."""

    @abstractmethod
    def emit(self, site: Site, edges: Edges, stem: str) -> None: ...
