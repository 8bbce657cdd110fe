"""How a few bits stand for a number."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import prod
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from .expr import Call, Expr, call, convert, literal, select
from .graph import Operand
from .index import Affine
from .types import FLOAT16, FLOAT32, INT32, UINT8, Array, DType, Shape, ceil_div

_MANTISSA, _BIAS = 23, 127  # Of float32.
_CHUNK = 1 << 18  # Bytes, which fit the cache.
_float_info: Callable[[DType], "np.finfo[Any]"] = ml_dtypes.finfo
Position = TypeVar("Position", Affine, Array)


def _with(function: str, x: Expr, number: int) -> Expr:
    return call(function, x, literal(number, INT32))


def _as_float(bits: Expr) -> Expr:
    return Call("as_float", (bits,), FLOAT32)


def _narrowed(fields: Array, bits: int) -> Array:
    """A contiguous vector of bytes that each hold `bits` or fewer, with neighbours merged until bytes are full."""
    while bits < 8:
        pairs = fields.view("<u2")
        fields, bits = (pairs | pairs >> 8 - bits).astype(UINT8), 2 * bits
    return fields


@dataclass(frozen=True)
class Code:
    """An integer of 2, 4 or 8 bits, in two's complement if it is signed."""

    bits: int
    is_signed: bool

    @property
    def planes(self) -> tuple[int, ...]:
        """The bits of each part of a number that is packed apart from the others, from the lowest up."""
        return (self.bits,)

    @property
    def group(self) -> int:
        """The fewest numbers that fill whole 32-bit words."""
        return 32 // self.bits

    def nbytes(self, count: int) -> int:
        return ceil_div(count * self.bits, 8)

    def pack(self, numbers: Array) -> Array:
        """As bytes, each filled from its low bits up."""
        if self.bits > 8:
            return np.ascontiguousarray(numbers, f"<u{self.bits // 8}").reshape(-1).view(UINT8)
        fields = numbers.reshape(-1).astype(UINT8, copy=False) & (1 << self.bits) - 1
        spare = -fields.size % (8 // self.bits)
        return _narrowed(np.pad(fields, (0, spare)) if spare else fields, self.bits)

    def unpack(self, codes: Array, shape: Shape) -> Array:
        if self.bits > 8:
            return codes.view(f"<u{self.bits // 8}").reshape(shape)
        raised = np.stack([codes << shift for shift in range(8 - self.bits, -1, -self.bits)], -1)
        numbers = raised.view(np.int8 if self.is_signed else UINT8) >> 8 - self.bits
        return np.asarray(numbers.reshape(-1)[: prod(shape)].reshape(shape))

    def pick(self, codes: Array, positions: Array) -> Array:
        """The numbers at a vector of positions, with no others unpacked."""
        if self.bits > 8:
            return np.asarray(codes.view(f"<u{self.bits // 8}")[positions])
        count = 8 // self.bits
        fields = self.unpack(codes[positions // count], (positions.size, count))
        return np.asarray(fields[np.arange(positions.size), positions % count])

    def values(self, numbers: Array) -> Array:
        """What unpacked numbers stand for, as a new array of float32."""
        return numbers.astype(FLOAT32)

    def largest(self, codes: Array) -> float:
        """A bound on the magnitudes of the values."""
        return float(1 << self.bits - self.is_signed)

    def read(self, codes: Operand, position: Affine) -> Expr:
        """The number at `position`, as a float."""
        if (size := self.bits // 8) > 1:
            low, *rest = (convert(codes([position * size + at]), INT32) for at in range(size))
            raised = (_with("shl", byte, 8 * at) for at, byte in enumerate(rest, 1))
            return self.value(reduce(partial(call, "bitor"), raised, low))
        count = 8 // self.bits
        byte = convert(codes([position // count]), INT32)
        return self.value(byte if count == 1 else call("shr", byte, position % count * self.bits))

    def value(self, field: Expr) -> Expr:
        """What the low bits of an int32 stand for, as a float. Its other bits do not matter."""
        if self.is_signed:
            return convert(_with("shr", _with("shl", field, 32 - self.bits), 32 - self.bits), FLOAT32)
        return convert(_with("bitand", field, (1 << self.bits) - 1), FLOAT32)


@dataclass(frozen=True)
class SplitCode(Code):
    """An unsigned integer of 5 or 6 bits. A group of 32 is four words of their low nibbles, and then their high bits.

    Those fill one or two words, in which each stays in the nibble where its low bits are. So one shift aligns a word's.
    """

    @property
    def planes(self) -> tuple[int, ...]:
        return 4, self.bits - 4

    @property
    def group(self) -> int:
        return 32

    def nbytes(self, count: int) -> int:
        return ceil_div(count, self.group) * 4 * self.bits

    def high_place(self, position: Position) -> tuple[Position, Position]:
        """Which of the words of high bits has those of a position, and at what bit of their nibble they start."""
        bits = self.planes[1]
        return position // (32 // bits), position // 8 % (4 // bits) * bits

    def _places(self, position: Position) -> list[tuple[Position, Position]]:
        """The byte and the shift of each plane."""
        start, within, shift = position // 32 * (4 * self.bits), position % 32, position % 2 * 4
        word, bit = self.high_place(within)
        return [(start + within // 2, shift), (start + 16 + word * 4 + within % 8 // 2, shift + bit)]

    def pack(self, numbers: Array) -> Array:
        fields, bits = numbers.reshape(-1).astype(UINT8, copy=False), self.planes[1]
        fields = np.pad(fields, (0, spare)) if (spare := -fields.size % self.group) else fields
        low, high = (_narrowed(part, 4).view("<u4") for part in (fields & 15, fields >> 4))
        merged = reduce(np.bitwise_or, (high[at :: 4 // bits] << at * bits for at in range(4 // bits)))
        words = np.empty(fields.size // self.group, [("low", "V16"), ("high", f"V{4 * bits}")])
        words["low"], words["high"] = low.view("V16"), merged.view(f"V{4 * bits}")
        return words.view(UINT8)

    def unpack(self, codes: Array, shape: Shape) -> Array:
        groups, ((low, shift), (high, high_shift)) = codes.reshape(-1, 4 * self.bits), self._places(np.arange(32))
        numbers = self._merged(groups[:, low] >> shift.astype(UINT8), groups[:, high] >> high_shift.astype(UINT8))
        return numbers.reshape(-1)[: prod(shape)].reshape(shape)

    def pick(self, codes: Array, positions: Array) -> Array:
        return self._merged(*(codes[byte] >> shift for byte, shift in self._places(positions)))

    def _merged(self, low: Array, high: Array) -> Array:
        return np.asarray((low & 15 | high << 4) & (1 << self.bits) - 1, UINT8)

    def read(self, codes: Operand, position: Affine) -> Expr:
        low, high = (call("shr", convert(codes([byte]), INT32), shift) for byte, shift in self._places(position))
        return self.value(call("bitor", _with("bitand", low, 15), _with("shl", high, 4)))


@dataclass(frozen=True)
class FloatCode(Code):
    """A float of 4, 8, 16 or 32 bits. The numbers that it packs and unpacks are its bits, as unsigned integers."""

    dtype: DType

    @classmethod
    def of(cls, dtype: DType) -> "FloatCode":
        return cls(_float_info(dtype).bits, False, dtype)

    def numbers_of(self, values: Array) -> Array:
        return values.astype(self.dtype, copy=False).view(f"u{self.dtype.itemsize}")

    @cached_property
    def _table(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.arange(1 << self.bits, dtype=f"u{self.dtype.itemsize}").view(self.dtype).astype(FLOAT32)

    def values(self, numbers: Array) -> Array:
        return numbers.view(self.dtype).astype(FLOAT32) if self.bits > 8 else np.asarray(self._table[numbers])

    def largest(self, codes: Array) -> float:
        chunks = (codes[start : start + _CHUNK] for start in range(0, max(codes.size, 1), _CHUNK))
        magnitudes = (self.unpack(chunk, (chunk.size * 8 // self.bits,)) & (1 << self.bits - 1) - 1 for chunk in chunks)
        return float(self.values(np.array([each.max(initial=0) for each in magnitudes])).max())

    def value(self, field: Expr) -> Expr:
        """Exact even where a device flushes subnormals, as none of its arithmetic meets one."""
        if self.dtype == FLOAT16:  # Most devices have an instruction for it.
            return Call("half_bits", (field,), FLOAT32)
        form, top = _float_info(self.dtype), 1 << self.bits - 1
        raised = _with("shl", field, 32 - self.bits)
        if form.nmant + 9 == self.bits:  # It is the upper part of a float32.
            return _as_float(raised)
        magnitude = _with("bitand", field, top - 1)
        moved = _with("shl", magnitude, _MANTISSA - form.nmant)
        normal = _as_float(_with("add", moved, _BIAS - 1 + form.minexp << _MANTISSA))
        subnormal = call("mul", convert(magnitude, FLOAT32), literal(float(form.smallest_subnormal), FLOAT32))
        size = select(_with("lt", magnitude, 1 << form.nmant), subnormal, normal)
        if (finite := int(np.isfinite(self._table[:top]).sum())) < top:  # Infinity, if there is one, and then NaN.
            size = select(_with("lt", magnitude, finite), size, _as_float(_with("bitor", moved, 0xFF << _MANTISSA)))
        signed = _as_float(call("bitor", Call("as_int", (size,), INT32), _with("bitand", raised, -(1 << 31))))
        if np.isnan(self._table[top]):  # In place of a negative zero.
            return select(_with("eq", raised, -(1 << 31)), literal(np.nan, FLOAT32), signed)
        return signed


_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn")
CODES: dict[str, Code] = {  # By the names of their types in NumPy, where it has them.
    **{f"{'' if signed else 'u'}int{bits}": Code(bits, signed) for bits in (2, 4, 8) for signed in (True, False)},
    **{f"uint{bits}": SplitCode(bits, False) for bits in (5, 6)},
    **{name: FloatCode.of(np.dtype(name)) for name in ("float32", "float16", *_FLOATS)},
}
