"""Quantised tensors: integer levels that stand for (level - zero) * scale, and exact products of them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import require
from ..expr import Call, Expr, Literal, call, convert
from ..graph import Operand
from ..index import Index
from ..types import BYTES, FLOAT32, FLOAT64, INT8, INT32, Array, DType, TensorType
from .contractions import Contraction, Conv, MatMul
from .pointwise import Pointwise, broadcast_shape


def _is(value: Expr, number: float) -> bool:
    return isinstance(value, Literal) and value.value == number


def _real(zero: Expr) -> Expr:
    return convert(zero, FLOAT32)


@dataclass(frozen=True)
class Quantise(Pointwise):
    """Divide by the scale, round half to even, add the zero point and saturate. NaN takes the lowest level."""

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        require(x.dtype == scale.dtype == FLOAT32, "only float32 can be quantised, by a float32 scale")
        require(zero.dtype.kind in "iu" and zero.dtype.itemsize <= 2, f"nothing can be quantised to {zero.dtype}")
        return TensorType(zero.dtype, broadcast_shape([x.shape, scale.shape, zero.shape]))

    def evaluate(self, x: Array, scale: Array, zero: Array) -> Array:
        levels = np.iinfo(zero.dtype)
        return np.asarray(np.fmin(np.fmax(np.rint(x / scale) + zero, levels.min), levels.max))

    def combine(self, *values: Expr) -> Expr:
        x, scale, zero = values
        return Call("quantise", (x if _is(scale, 1) else call("exact_div", x, scale), _real(zero)), zero.dtype)


@dataclass(frozen=True)
class Dequantise(Pointwise):
    """(level - zero) * scale, with the difference taken exactly. The levels may be the int32 sums of a product."""

    def infer(self, levels: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        is_level = levels.dtype.kind in "iu" and np.can_cast(levels.dtype, INT32)
        require(is_level and scale.dtype == FLOAT32, f"{levels.dtype} cannot be dequantised by a {scale.dtype} scale")
        require(zero.dtype == levels.dtype, f"a zero point of type {zero.dtype} does not fit {levels.dtype}")
        return TensorType(FLOAT32, broadcast_shape([levels.shape, scale.shape, zero.shape]))

    def evaluate(self, levels: Array, scale: Array, zero: Array) -> Array:
        return np.asarray((levels.astype(INT32) - zero).astype(FLOAT32) * scale)

    def combine(self, *values: Expr) -> Expr:
        levels, scale, zero = values
        if levels.dtype == INT32:
            steps = _real(levels if _is(zero, 0) else call("sub", levels, zero))
        else:
            steps = Call("steps", (levels, _real(zero)), FLOAT32)
        return steps if _is(scale, 1) else call("mul", steps, scale)


@dataclass(frozen=True)
class IntegerProduct(Contraction):
    """A contraction of bytes, the left ones of either sign and the right ones signed, into exact int32 sums."""

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        fits = left.dtype in BYTES and right.dtype == INT8
        require(fits, f"an integer product cannot take {left.dtype} and {right.dtype}")
        return super().infer(replace(left, dtype=INT32), replace(right, dtype=INT32))

    def evaluate(self, left: Array, right: Array) -> Array:
        """Doubles hold every sum, and NumPy multiplies them many times faster than integers."""
        return super().evaluate(left.astype(FLOAT64), right.astype(FLOAT64)).astype(np.int64)

    def element(self, index: Index, *operands: Any) -> Expr:
        return super().element(index, *(converted(operand, INT32) for operand in operands))


def converted(x: Operand, dtype: DType) -> Operand:
    return Operand(replace(x.type, dtype=dtype), lambda index, when: convert(x(index, when), dtype))


@dataclass(frozen=True)
class IntegerConv(IntegerProduct, Conv):
    pass


@dataclass(frozen=True)
class IntegerMatMul(IntegerProduct, MatMul):
    pass
