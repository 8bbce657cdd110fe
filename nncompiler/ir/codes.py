"""How a few bits stand for a number."""

from dataclasses import dataclass
from math import prod

import numpy as np

from .expr import Expr, call, convert, literal
from .graph import Operand
from .index import Affine
from .types import FLOAT32, INT32, UINT8, Array, Shape


@dataclass(frozen=True)
class Code:
    """An integer of 2, 4 or 8 bits, in two's complement if it is signed."""

    bits: int
    is_signed: bool

    def pack(self, numbers: Array) -> Array:
        """As bytes, each filled from its low bits up."""
        flat = np.pad(numbers.reshape(-1).astype(UINT8), (0, -numbers.size % (8 // self.bits)))
        fields = (flat & (1 << self.bits) - 1).reshape(-1, 8 // self.bits) << np.arange(0, 8, self.bits, dtype=UINT8)
        return np.asarray(np.bitwise_or.reduce(fields, 1))

    def unpack(self, codes: Array, shape: Shape) -> Array:
        raised = codes[:, None] << np.arange(8 - self.bits, -1, -self.bits).astype(UINT8)
        numbers = raised.view(np.int8 if self.is_signed else UINT8) >> 8 - self.bits
        return np.asarray(numbers.reshape(-1)[: prod(shape)].reshape(shape))

    def read(self, codes: Operand, position: Affine) -> Expr:
        """The number at `position`, as a float."""
        count, sign = 8 // self.bits, literal(self.is_signed << self.bits - 1, INT32)
        shifted = call("shr", convert(codes([position // count]), INT32), position % count * self.bits)
        field = call("bitand", shifted, literal((1 << self.bits) - 1, INT32))
        return convert(call("sub", call("bitxor", field, sign), sign) if self.is_signed else field, FLOAT32)


CODES = {f"{'' if signed else 'u'}int{bits}": Code(bits, signed) for bits in (2, 4, 8) for signed in (True, False)}
