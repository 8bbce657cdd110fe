"""How a few bits stand for a number."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from .expr import Call, Expr, call, convert, literal, select
from .graph import Operand
from .index import Affine
from .types import FLOAT32, INT32, UINT8, Array, DType, Shape

_MANTISSA, _BIAS = 23, 127  # Of float32.
_float_info: Callable[[DType], "np.finfo[Any]"] = ml_dtypes.finfo


def _with(function: str, x: Expr, number: int) -> Expr:
    return call(function, x, literal(number, INT32))


def _as_float(bits: Expr) -> Expr:
    return Call("as_float", (bits,), FLOAT32)


@dataclass(frozen=True)
class Code:
    """An integer of 2, 4 or 8 bits, in two's complement if it is signed."""

    bits: int
    is_signed: bool

    def pack(self, numbers: Array) -> Array:
        """As bytes, each filled from its low bits up."""
        if self.bits == 16:
            return np.ascontiguousarray(numbers, "<u2").reshape(-1).view(UINT8)
        flat = np.pad(numbers.reshape(-1).astype(UINT8), (0, -numbers.size % (8 // self.bits)))
        fields = (flat & (1 << self.bits) - 1).reshape(-1, 8 // self.bits)
        return np.asarray(sum(field << at * self.bits for at, field in enumerate(fields.T)))

    def unpack(self, codes: Array, shape: Shape) -> Array:
        if self.bits == 16:
            return codes.view("<u2").reshape(shape)
        raised = np.stack([codes << shift for shift in range(8 - self.bits, -1, -self.bits)], -1)
        numbers = raised.view(np.int8 if self.is_signed else UINT8) >> 8 - self.bits
        return np.asarray(numbers.reshape(-1)[: prod(shape)].reshape(shape))

    def pick(self, codes: Array, positions: Array) -> Array:
        """The numbers at a vector of positions, with no others unpacked."""
        if self.bits == 16:
            return np.asarray(codes.view("<u2")[positions])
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
        if self.bits == 16:
            low, high = (convert(codes([position * 2 + at]), INT32) for at in range(2))
            return self.value(call("bitor", low, _with("shl", high, 8)))
        count = 8 // self.bits
        byte = convert(codes([position // count]), INT32)
        return self.value(byte if count == 1 else call("shr", byte, position % count * self.bits))

    def value(self, field: Expr) -> Expr:
        """What the low bits of an int32 stand for, as a float. Its other bits do not matter."""
        if self.is_signed:
            return convert(_with("shr", _with("shl", field, 32 - self.bits), 32 - self.bits), FLOAT32)
        return convert(_with("bitand", field, (1 << self.bits) - 1), FLOAT32)


@dataclass(frozen=True)
class FloatCode(Code):
    """A float of 4, 8 or 16 bits. The numbers that it packs and unpacks are its bits, as unsigned integers."""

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
        return np.asarray(self._table[numbers])

    def largest(self, codes: Array) -> float:
        magnitudes = self.unpack(codes, (codes.size * 8 // self.bits,)) & (1 << self.bits - 1) - 1
        return float(self._table[magnitudes.max(initial=0)])

    def value(self, field: Expr) -> Expr:
        """Exact even where a device flushes subnormals, as none of its arithmetic meets one."""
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
CODES: dict[str, Code] = {  # By the names of their types in NumPy.
    **{f"{'' if signed else 'u'}int{bits}": Code(bits, signed) for bits in (2, 4, 8) for signed in (True, False)},
    **{name: FloatCode.of(np.dtype(name)) for name in ("float16", *_FLOATS)},
}
