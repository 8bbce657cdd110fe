"""Element types, tensor types, and the declared inputs and outputs of a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .errors import require
from .sizes import Extent, assume, high, low

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
T = TypeVar("T")
Shape: TypeAlias = tuple[Extent, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)  # Never in a model: only the schedule picks it. Its `kind` is not "f".
BYTES = (INT8, UINT8)
HALVES = (FLOAT16, BFLOAT16)  # The floats of 16 bits.
NARROWED: dict[DType, DType] = {INT64: INT32, np.dtype(np.uint64): UINT32}  # For a target with no `long`.
DTYPES = frozenset(np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def format_shape(shape: Iterable[object]) -> str:
    return "".join(map(str, spell_shape("?" if extent is None else extent for extent in shape)))


def format_range(extents: range) -> str:
    return f"{extents[0]}..{extents[-1]}" + (f":{extents.step}" if extents.step > 1 else "")


def spell_shape(shape: Iterable[T]) -> list[T | str]:
    """As parts of a message, in which a runner fills in the live extents."""
    parts: list[T | str] = [part for extent in shape for part in ("x", extent)]
    return parts[1:] or ["scalar"]


def arithmetic_dtype(dtype: DType) -> DType:
    """The type in which values of `dtype` are computed: halves are only storage formats."""
    return FLOAT32 if dtype in HALVES else dtype


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES and self.dtype != BFLOAT16:
            require(False, f"tensors of type {self.dtype} are not supported")
        for extent in self.shape:
            if low(extent) < 0:
                assume(extent, "shape ", *spell_shape(self.shape), " has a negative extent")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def bound(self) -> "TensorType":
        """With each live extent as large as it can be."""
        return self.with_shape(map(high, self.shape))

    def with_shape(self, shape: Iterable[int]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Port:
    """An input or output as a model declares it.

    An extent is a number, the name of a symbolic dimension, or None where the model leaves it open.
    The whole shape is None where even the rank is left open.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None


def replaced(items: Sequence[T], at: int, item: T) -> tuple[T, ...]:
    return (*items[:at], item, *items[at + 1 :])
