"""Scalar functions and the monoids built on them, each with its NumPy meaning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from .types import BFLOAT16, FLOAT32, Array, DType


@dataclass(frozen=True)
class Function:
    """`kinds` lists the NumPy kinds that the operands may have; they all share one type."""

    arity: int
    kinds: str
    evaluate: Callable[..., Array]
    is_predicate: bool = False


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _divide(a: Array, b: Array) -> Array:
    """Integers divide towards zero, and give zero for a zero divisor."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    """A negative integer exponent truncates the reciprocal towards zero."""
    if a.dtype.kind != "i":
        return np.asarray(a**b)
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(abs(a) == 1, a ** (b & 1), 0))


def _round_bfloat16(x: Array) -> Array:
    return x.astype(FLOAT32).astype(BFLOAT16).astype(x.dtype)


_REAL, _INTEGER, _NUMBER, _ANY = "f", "iu", "fiu", "fiub"
_ELEMENTARY = (
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
TRANSCENDENTAL = (*_ELEMENTARY, "erf", "pow")

FUNCTIONS: dict[str, Function] = {
    **{name: Function(1, _REAL, getattr(np, name)) for name in (*_ELEMENTARY, "sqrt", "floor", "ceil", "rint")},
    "erf": Function(1, _REAL, _erf),
    "round_bfloat16": Function(1, _REAL, _round_bfloat16),  # The nearest bfloat16, by way of float32.
    "neg": Function(1, _NUMBER, np.negative),
    "abs": Function(1, _NUMBER, np.abs),
    "add": Function(2, _NUMBER, np.add),
    "sub": Function(2, _NUMBER, np.subtract),
    "mul": Function(2, _NUMBER, np.multiply),
    "div": Function(2, _NUMBER, _divide),
    "exact_div": Function(2, _REAL, np.divide),  # Correctly rounded on any device, as is the next.
    "exact_sqrt": Function(1, _REAL, np.sqrt),
    "rem": Function(2, _NUMBER, np.fmod),  # Takes the sign of the dividend.
    "pow": Function(2, _NUMBER, _power),
    "max": Function(2, _ANY, np.maximum),  # NaN wins, here and in "min".
    "min": Function(2, _ANY, np.minimum),
    "bitand": Function(2, _INTEGER, np.bitwise_and),
    "bitor": Function(2, _INTEGER, np.bitwise_or),
    "bitxor": Function(2, _INTEGER, np.bitwise_xor),
    "shl": Function(2, _INTEGER, np.left_shift),  # A count outside [0, bits) shifts everything out, here and in "shr".
    "shr": Function(2, _INTEGER, np.right_shift),
    "not": Function(1, "b", np.logical_not),
    "and": Function(2, "b", np.logical_and),
    "or": Function(2, "b", np.logical_or),
    "eq": Function(2, _ANY, np.equal, is_predicate=True),
    "ne": Function(2, _ANY, np.not_equal, is_predicate=True),
    "lt": Function(2, _NUMBER, np.less, is_predicate=True),
    "le": Function(2, _NUMBER, np.less_equal, is_predicate=True),
}


class Monoid(StrEnum):
    """A way to combine many values. Each member's value is the name of its function."""

    SUM = "add"
    PRODUCT = "mul"
    MAX = "max"
    MIN = "min"

    @property
    def ufunc(self) -> np.ufunc:
        ufunc = FUNCTIONS[self].evaluate
        assert isinstance(ufunc, np.ufunc)
        return ufunc

    def identity(self, dtype: DType) -> float:
        if self in (Monoid.SUM, Monoid.PRODUCT):
            return int(self is Monoid.PRODUCT)
        lowest: float
        highest: float
        if dtype.kind in "iu":
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        else:
            lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (False, True)
        return lowest if self is Monoid.MAX else highest
