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
    """[batch, slabs, cores, 8 chunks, 8 lines, chunk]: the very bytes of a matrix unit's right tiles.

    A slab is `depth` of k, and has a line for each column. A core is eight lines. The columns are in such an order that
    each of the `owners` of a row of sums, who take turns at `run` lines, gets `width` neighbouring ones.
    """

    depth: int
    dtype: DType
    scale: float
    owners: int
    run: int
    width: int
    is_permuted: bool = False  # For a left matrix that is held in registers: each 4x4 words of k are transposed.
    line_chunks: int = 1  # If more, a core is [8 / line_chunks, 8 lines, so many chunks].

    def pack(self, matrices: Node) -> Node:
        batch, k, n = matrices.shape
        slabs, sets = ceil_div(k, self.depth), ceil_div(n, self.owners * self.width)
        lines, scaled = sets * self.owners * self.width, matrices if self.scale == 1 else matrices * self.scale
        padded = build.pad(build.cast(scaled, self.dtype), [(0, 0), (0, slabs * self.depth - k), (0, lines - n)])
        if self.is_permuted:
            words = build.reshape(padded, (-1, 4, 4, 4 // self.dtype.itemsize * lines))
            padded = build.transpose(words, (0, 2, 1, 3))
        runs = build.reshape(padded, (batch, slabs * self.depth, sets, self.owners, self.width // self.run, self.run))
        ordered = build.transpose(runs, (0, 1, 2, 4, 3, 5))
        cores = build.reshape(ordered, (batch, slabs, 8 // self.line_chunks, self._piece, lines // 8, 8))
        return build.transpose(cores, (0, 1, 4, 2, 5, 3))

    def locate(self, shape: Shape, g: Affine, k: Affine, n: Affine) -> tuple[Index, Expr]:
        turn = n // (self.owners * self.width) * (self.width // self.run) + n % self.width // self.run
        return self.locate_line(
            shape, g, k, (turn * self.owners + n // self.width % self.owners) * self.run + n % self.run
        )

    def locate_line(self, shape: Shape, g: Affine, k: Affine, line: Affine) -> tuple[Index, Expr]:
        inside = (k < shape[1] * self.depth) & (line < shape[2] * 8)
        return (g, k // self.depth, line // 8, k // self._piece % shape[3], line % 8, k % self._piece), inside

    @property
    def _piece(self) -> int:
        return self.depth // 8 * self.line_chunks


Packing: TypeAlias = Panels | Slabs
