"""Ops whose every result element depends on the matching element of each input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import CompileError, require
from ..expr import Expr, call, convert, select
from ..graph import Node, Op, Operand
from ..index import ZERO, Index
from ..scalar import FUNCTIONS
from ..sizes import Extent, assume_equal, is_live
from ..types import BOOL, Array, DType, Shape, TensorType, spell_shape


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """The common shape of tensors of one rank, in which a fixed extent of 1 stretches to any other."""
    if len({len(shape) for shape in shapes}) != 1:
        raise CompileError("".join(map(str, _mismatch(shapes))))
    choices = [[extent for extent in dict.fromkeys(column) if extent != 1] for column in zip(*shapes, strict=True)]
    for first, *others in filter(None, choices):
        for other in others:
            assume_equal(first, other, *_mismatch(shapes))
    return tuple(min(extents, key=is_live, default=1) for extents in choices)


def _mismatch(shapes: Sequence[Shape]) -> list[str | Extent]:
    return ["shapes ", *[part for shape in shapes for part in (" and ", *spell_shape(shape))][1:], " do not broadcast"]


def broadcast_index(index: Index, shape: Shape) -> Index:
    return tuple(ZERO if extent == 1 else position for position, extent in zip(index, shape, strict=True))


def common_dtype(*types: TensorType) -> DType:
    if any(other.dtype != types[0].dtype for other in types):
        raise CompileError(f"operands have different types: {', '.join(map(str, types))}")
    return types[0].dtype


@dataclass(frozen=True)
class Pointwise(Op):
    """Inputs have the rank of the result, and stretch along axes of extent 1."""

    def combine(self, *values: Expr) -> Expr:
        raise NotImplementedError

    def element(self, index: Index, *operands: Operand) -> Expr:
        return self.combine(*(operand(broadcast_index(index, operand.shape)) for operand in operands))

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """Apply one of `scalar.FUNCTIONS`."""

    function: str

    def infer(self, *types: TensorType) -> TensorType:
        require(self.function in FUNCTIONS, f"unknown function {self.function!r}")
        function = FUNCTIONS[self.function]
        require(len(types) == function.arity, f"{self.function} takes {function.arity} operands")
        dtype = common_dtype(*types)
        if dtype.kind not in function.kinds:
            raise CompileError(f"{self.function} does not apply to {dtype}")
        return TensorType(BOOL if function.is_predicate else dtype, broadcast_shape([x.shape for x in types]))

    def evaluate(self, *arrays: Array) -> Array:
        return FUNCTIONS[self.function].evaluate(*arrays)

    def combine(self, *values: Expr) -> Expr:
        return call(self.function, *values)


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def combine(self, *values: Expr) -> Expr:
        return convert(values[0], self.dtype)


@dataclass(frozen=True)
class BoundedCast(Cast):
    """The only reader of an input whose values the runners must hold within `range`."""

    range: tuple[float, float]


@dataclass(frozen=True)
class Select(Pointwise):
    def infer(self, condition: TensorType, chosen: TensorType, otherwise: TensorType) -> TensorType:
        require(condition.dtype == BOOL, "a condition must be boolean")
        shape = broadcast_shape([condition.shape, chosen.shape, otherwise.shape])
        return TensorType(common_dtype(chosen, otherwise), shape)

    def evaluate(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        return np.where(condition, chosen, otherwise)

    def combine(self, *values: Expr) -> Expr:
        return select(*values)
