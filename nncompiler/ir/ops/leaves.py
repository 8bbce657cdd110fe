"""Ops with no inputs."""

from dataclasses import dataclass

import numpy as np

from ..errors import require
from ..expr import Expr, both, select
from ..graph import Op
from ..index import Index, number, ravel
from ..sizes import Extent
from ..types import BOOL, INT32, Array, TensorType


@dataclass(frozen=True)
class Input(Op):
    name: str
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """`value` is never written to, so constants may share memory."""

    value: Array

    def infer(self) -> TensorType:
        return TensorType(self.value.dtype, self.value.shape)

    def evaluate(self) -> Array:
        return self.value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and (
            self.value.__array_interface__ == other.value.__array_interface__
            or (self.infer() == other.infer() and np.array_equal(self.value, other.value, equal_nan=True))
        )

    def __hash__(self) -> int:
        return hash(self.infer())


@dataclass(frozen=True)
class Extents(Op):
    """Live extents as data, such as a shape that a model reads: the elements of a small tensor, in row-major order."""

    elements: tuple[Extent, ...]
    type: TensorType

    @property
    def array(self) -> Array:
        return np.array(self.elements, object).reshape(self.type.shape)

    def infer(self) -> TensorType:
        require(len(self.elements) == self.type.size > 0, f"{len(self.elements)} extents do not fill {self.type}")
        return self.type

    def evaluate(self) -> Array:
        return self.array.astype(self.type.dtype)

    def element(self, index: Index) -> Expr:
        *others, value = (number(extent, self.type.dtype) for extent in self.elements)
        for at in reversed(range(len(others))):
            value = select(ravel(index, self.type.shape) < at + 1, others[at], value)
        return value


@dataclass(frozen=True)
class Positions(Op):
    """The int32 vector 0, 1, ... of a live length."""

    count: Extent

    def infer(self) -> TensorType:
        return TensorType(INT32, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(self.count, dtype=INT32)

    def element(self, index: Index) -> Expr:
        return index[0]


@dataclass(frozen=True)
class Band(Op):
    """A causal mask: which of the `keys` each of the `queries` sees, if those are the last of the keys.

    A query sees itself and the keys before it: `window` in all, or with a window of 0 every one.
    """

    queries: Extent
    keys: Extent
    window: int = 0

    def infer(self) -> TensorType:
        require(self.window >= 0, f"a window cannot have {self.window} keys")
        return TensorType(BOOL, (self.queries, self.keys))

    def evaluate(self) -> Array:
        ages = np.arange(self.keys - self.queries, self.keys)[:, None] - np.arange(self.keys)
        return np.asarray((ages >= 0) & (ages < (self.window or self.keys)))

    def element(self, index: Index) -> Expr:
        query, key = index
        age = query + (self.keys - self.queries) - key
        return both(age >= 0, *[age < self.window] * (self.window > 0))
