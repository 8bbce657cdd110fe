"""Element types, tensor types, and the declared inputs and outputs of a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from .errors import require

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
NARROWED: dict[DType, DType] = {INT64: INT32, np.dtype(np.uint64): UINT32}  # For a target with no `long`.
DTYPES = frozenset(np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def format_shape(shape: Iterable[object]) -> str:
    return "x".join("?" if extent is None else str(extent) for extent in shape) or "scalar"


def arithmetic_dtype(dtype: DType) -> DType:
    """The type in which values of `dtype` are computed: half is only a storage format."""
    return FLOAT32 if dtype == FLOAT16 else dtype


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES or min(self.shape, default=0) < 0:
            require(self.dtype in DTYPES, f"tensors of type {self.dtype} are not supported")
            require(False, f"shape {format_shape(self.shape)} has a negative extent")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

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
