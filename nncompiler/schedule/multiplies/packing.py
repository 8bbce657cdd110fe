"""Layouts for the right matrix of a product, which is usually weights and so is laid out at compile time."""

from dataclasses import dataclass
from typing import TypeAlias

from ...ir import DType, Node, Shape, build
from ...ir.expr import Expr
from ...ir.index import ZERO, Affine, Index
from ...ir.sizes import Extent, is_live
from ...ir.types import ceil_div, round_up


@dataclass(frozen=True)
class Panels:
    """[batch, panels, k, width]: columns in contiguous panels, the last filled out with zeros.

    For a dot product, each column has `terms` of k side by side: [batch, panels, k / terms, width * terms].
    """

    width: Extent
    dtype: DType
    terms: int = 1

    @classmethod
    def single(cls, n: int, dtype: DType) -> "Panels":
        """Row-major, with every row aligned for vectors of four. Bytes are in words."""
        return cls(round_up(n, 4), dtype, 4 if dtype.itemsize == 1 else 1)

    def pack(self, matrices: Node) -> Node:
        batch, k, n = matrices.shape
        panels = 1 if is_live(self.width) else ceil_div(n, self.width)
        padded = build.pad(
            build.cast(matrices, self.dtype), [(0, 0), (0, -k % self.terms), (0, panels * self.width - n)]
        )
        if self.terms > 1:
            words = build.reshape(padded, (batch, ceil_div(k, self.terms), self.terms, panels, self.width))
            shape = batch, panels, words.shape[1], self.width * self.terms
            return build.reshape(build.transpose(words, (0, 3, 1, 4, 2)), shape)
        return build.transpose(build.reshape(padded, (batch, k, panels, self.width)), (0, 2, 1, 3))

    def locate(self, shape: Shape, g: Affine, k: Affine, n: Affine) -> tuple[Index, Expr]:
        panel, column = (ZERO, n) if shape[1] == 1 else (n // self.width, n % self.width)
        inside = (k < shape[2] * self.terms) & (n < shape[1] * self.width)
        return (g, panel, k // self.terms, column * self.terms + k % self.terms), inside


@dataclass(frozen=True)
class Slabs:
    """[batch, slabs, n, depth]: runs of k innermost, as tensor cores read them, the last filled out with zeros."""

    depth: int
    dtype: DType
    scale: float = 1.0
    is_permuted: bool = False  # For a left matrix that is held in registers: each 4x4 words of k are transposed.

    def pack(self, matrices: Node) -> Node:
        batch, k, n = matrices.shape
        scaled = matrices if self.scale == 1 else matrices * self.scale
        padded = build.pad(build.cast(scaled, self.dtype), [(0, 0), (0, -k % self.depth), (0, 0)])
        if self.is_permuted:
            words = build.reshape(padded, (-1, 4, 4, 4 // self.dtype.itemsize * n))
            padded = build.transpose(words, (0, 2, 1, 3))
        return build.transpose(build.reshape(padded, (batch, ceil_div(k, self.depth), self.depth, n)), (0, 1, 3, 2))

    def locate(self, shape: Shape, g: Affine, k: Affine, n: Affine) -> tuple[Index, Expr]:
        return (g, k // self.depth, n, k % self.depth), (k < shape[1] * self.depth) & (n < shape[2])


Packing: TypeAlias = Panels | Slabs
