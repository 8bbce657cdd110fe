"""Ops with no inputs."""

from dataclasses import dataclass

import numpy as np

from ..graph import Op
from ..types import Array, TensorType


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
