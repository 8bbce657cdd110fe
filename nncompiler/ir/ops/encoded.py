"""Weights that stay as small as they came."""

from dataclasses import dataclass

import numpy as np

from ..codes import CODES, Code
from ..errors import require
from ..expr import Expr, call, convert
from ..graph import Node, Op, Operand
from ..index import ZERO, Index, ravel
from ..sizes import is_live
from ..types import FLOAT32, UINT8, Array, Shape, TensorType, ceil_div
from .leaves import Constant


@dataclass(frozen=True)
class Decode(Op):
    """(number - zero) * scale in float32, for numbers of a few bits, with a scale and a zero point for each block.

    The first input is the codes as bytes, in row-major order from the low bits up. The scales and the zero points have
    an element for each `block`, or extent 1 along an axis where they are all the same. It is never folded.
    """

    code: str  # One of CODES.
    shape: Shape
    block: Shape

    @property
    def numbers(self) -> Code:
        return CODES[self.code]

    def infer(self, codes: TensorType, scales: TensorType, zeros: TensorType) -> TensorType:
        require(self.code in CODES, f"unknown code {self.code!r}")
        require(len(self.block) == len(self.shape) and min(self.block, default=1) > 0, "its blocks are invalid")
        require(not is_live(*self.shape, *self.block), "encoded weights have a fixed shape")
        require(scales.dtype.kind == "f", f"its scales cannot be {scales.dtype}")
        result = TensorType(FLOAT32, self.shape)
        stored = TensorType(UINT8, (ceil_div(result.size * self.numbers.bits, 8),))
        require(codes == stored, f"{result} in {self.code} takes {stored}, not {codes}")
        blocks = list(map(ceil_div, self.shape, self.block))
        for each in scales, zeros:
            fits = each.rank == result.rank and all(
                n in (1, count) for n, count in zip(each.shape, blocks, strict=True)
            )
            require(fits, f"{each} does not have one element for each block")
        return result

    def spread(self, each: Array) -> Array:
        """Scales or zero points, ready to broadcast against the result."""
        for axis, (extent, length) in enumerate(zip(self.shape, self.block, strict=True)):
            each = each if 1 in (each.shape[axis], length) else each.take(np.arange(extent) // length, axis)
        return each

    def evaluate(self, codes: Array, scales: Array, zeros: Array) -> Array:
        values = self.numbers.values(self.numbers.unpack(codes, self.shape))
        values -= self.spread(zeros.astype(FLOAT32))
        values *= self.spread(scales.astype(FLOAT32))
        return values

    def pick(self, positions: Array, codes: Array, scales: Array, zeros: Array) -> Array:
        """The elements at a vector of row-major positions, with no others decoded."""
        index = np.unravel_index(positions, self.shape)
        blocks = tuple(at // length for at, length in zip(index, self.block, strict=True))
        scale, zero = (each.take(np.ravel_multi_index(blocks, each.shape, "clip")) for each in (scales, zeros))
        values = self.numbers.values(self.numbers.pick(codes, positions))
        return np.asarray((values - zero.astype(FLOAT32)) * scale.astype(FLOAT32))

    def largest(self, codes: Array, scales: Array, zeros: Array) -> float:
        """A bound on the magnitudes of the elements, which is within a small factor if the codes span their range."""
        return (self.numbers.largest(codes) + float(abs(zeros.astype(FLOAT32)).max())) * float(abs(scales).max())

    def element(self, index: Index, codes: Operand, scales: Operand, zeros: Operand) -> Expr:
        def own(each: Operand) -> Expr:
            places = zip(index, self.block, each.shape, strict=True)
            return convert(each(ZERO if count == 1 else at // length for at, length, count in places), FLOAT32)

        number = self.numbers.read(codes, ravel(index, self.shape))
        return call("mul", call("sub", number, own(zeros)), own(scales))


def is_decode(node: Node) -> bool:
    return isinstance(node.op, Decode) and all(isinstance(x.op, Constant) for x in node.inputs)
