"""Weights that stay as small as they came."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..codes import CODES, Code
from ..errors import require
from ..expr import Expr, call, convert
from ..graph import Node, Op, Operand
from ..index import ZERO, Index, ravel
from ..sizes import is_live
from ..types import FLOAT32, UINT8, Array, Shape, TensorType, ceil_div
from .leaves import Constant

T = TypeVar("T")
U = TypeVar("U")


class PerBlock(NamedTuple, Generic[U]):
    """What a Decode has for each block. A scale or an offset is the product of its levels. Offsets may have none."""

    zeros: U
    scales: Sequence[U]
    offsets: Sequence[U]


@dataclass(frozen=True)
class Decode(Op):
    """(number - zero) * scale + offset in float32, for numbers of a few bits. It is never folded.

    The inputs are the codes as bytes, in row-major order from the low bits up; the scales; the zero points; and
    perhaps the offsets. All but the codes have an element for each `block`, or extent 1 along an axis where they are
    all the same. With a `super_block`, scales and offsets have a second level, a factor for each super-block. That of
    the scales follows the zero points, and that of the offsets comes last.
    """

    code: str  # One of CODES.
    shape: Shape
    block: Shape
    super_block: Shape = ()

    @property
    def numbers(self) -> Code:
        return CODES[self.code]

    @property
    def levels(self) -> tuple[Shape, ...]:
        return (self.block, self.super_block) if self.super_block else (self.block,)

    def blocks(self, count: int) -> Sequence[Shape]:
        """Those of the `count` inputs after the codes."""
        return (self.block, *self.levels, *self.levels)[:count]

    def per_block(self, each: Sequence[T], change: Callable[[T, Shape], U]) -> PerBlock[U]:
        """The inputs after the codes by their meaning, each changed with its block at hand."""
        scales, zeros, *rest = map(change, each, self.blocks(len(each)))
        return PerBlock(zeros, (scales, *rest[: len(self.levels) - 1]), rest[len(self.levels) - 1 :])

    def infer(self, codes: TensorType, *each: TensorType) -> TensorType:
        require(self.code in CODES, f"unknown code {self.code!r}")
        for block in self.levels:
            require(len(block) == len(self.shape) and min(block, default=1) > 0, "its blocks are invalid")
            require(not is_live(*self.shape, *block), "encoded weights have a fixed shape")
        require(len(each) - 1 in (len(self.levels), 2 * len(self.levels)), f"it cannot have {1 + len(each)} inputs")
        result = TensorType(FLOAT32, self.shape)
        stored = TensorType(UINT8, (self.numbers.nbytes(result.size),))
        require(codes == stored, f"{result} in {self.code} takes {stored}, not {codes}")
        for x, block in zip(each, self.blocks(len(each)), strict=True):
            counts = map(ceil_div, self.shape, block)
            fits = x.rank == result.rank and all(n in (1, count) for n, count in zip(x.shape, counts, strict=True))
            require(fits, f"{x} does not have one element for each block")
        top = self.per_block(each, lambda x, _: x.dtype).scales[-1]
        require(top.kind == "f", f"its scales cannot be {top}")
        return result

    def spread(self, each: Array, block: Shape) -> Array:
        """An element for each block, ready to broadcast against the result."""
        for axis, (extent, length) in enumerate(zip(self.shape, block, strict=True)):
            each = each if 1 in (each.shape[axis], length) else each.take(np.arange(extent) // length, axis)
        return each

    def _decoded(self, numbers: Array, each: Sequence[Array], own: Callable[[Array, Shape], Array]) -> Array:
        values, (zeros, scales, offsets) = self.numbers.values(numbers), self.per_block(each, own)
        values -= zeros
        values *= reduce(np.multiply, scales)
        if offsets:
            values += reduce(np.multiply, offsets)
        return values

    def evaluate(self, codes: Array, *each: Array) -> Array:
        numbers = self.numbers.unpack(codes, self.shape)
        return self._decoded(numbers, each, lambda x, block: self.spread(x.astype(FLOAT32), block))

    def pick(self, positions: Array, codes: Array, *each: Array) -> Array:
        """The elements at a vector of row-major positions, with no others decoded."""
        index = np.unravel_index(positions, self.shape)

        def own(x: Array, block: Shape) -> Array:
            blocks = tuple(at // length for at, length in zip(index, block, strict=True))
            return x.take(np.ravel_multi_index(blocks, x.shape, "clip")).astype(FLOAT32)

        return self._decoded(self.numbers.pick(codes, positions), each, own)

    def largest(self, codes: Array, *each: Array) -> float:
        """A bound on the magnitudes of the elements, which is within a small factor if the codes span their range."""
        zero, scales, offsets = self.per_block(each, lambda x, _: _largest(x))
        return (self.numbers.largest(codes) + zero) * prod(scales) + (prod(offsets) if offsets else 0)

    def element(self, index: Index, codes: Operand, *each: Operand) -> Expr:
        def own(x: Operand, block: Shape) -> Expr:
            places = zip(index, block, x.shape, strict=True)
            return convert(x(ZERO if count == 1 else at // length for at, length, count in places), FLOAT32)

        zero, scales, offsets = self.per_block(each, own)
        scaled = call("mul", call("sub", self.numbers.read(codes, ravel(index, self.shape)), zero), product(scales))
        return call("add", scaled, product(offsets)) if offsets else scaled


def product(levels: Sequence[Expr]) -> Expr:
    return reduce(partial(call, "mul"), levels)


def _largest(x: Array) -> float:
    if x.dtype.name == "float16":  # NumPy compares halves slowly, and their bits quickly.
        return CODES["float16"].largest(np.ravel(x).view(UINT8))
    return float(np.maximum(-float(x.min()), float(x.max())))


def is_decode(node: Node) -> bool:
    return isinstance(node.op, Decode) and all(isinstance(x.op, Constant) for x in node.inputs)
