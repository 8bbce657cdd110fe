"""Ops that combine many elements of one input with a monoid."""

import functools
from dataclasses import dataclass

from ..errors import require
from ..expr import Expr, Fold, literal, select
from ..graph import Node, Op, Operand
from ..index import Index, atoms, variables
from ..scalar import FUNCTIONS, Monoid
from ..types import FLOAT64, Array, TensorType, arithmetic_dtype
from .sliding import Sliding, slide_array, slide_index, slide_shape


def _check(monoid: Monoid, x: TensorType) -> None:
    require(x.dtype.kind in FUNCTIONS[monoid].kinds, f"{monoid.name.lower()} does not apply to {x.dtype}")


@dataclass(frozen=True)
class Reduce(Op):
    """Combine elements along `axes`, which remain with extent 1."""

    monoid: Monoid
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        _check(self.monoid, x)
        require(list(self.axes) == sorted(set(self.axes) & set(range(x.rank))), "reduction axes are invalid")
        return x.with_shape(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))

    def evaluate(self, x: Array) -> Array:
        wide = FLOAT64 if x.dtype.kind == "f" else x.dtype
        result: Array = self.monoid.ufunc.reduce(x, self.axes, wide, keepdims=True, initial=self.monoid.identity(wide))
        return result

    def element(self, index: Index, x: Operand) -> Expr:
        sweep = variables("r", x.shape)
        source = (sweep[axis] if axis in self.axes else position for axis, position in enumerate(index))
        return Fold(self.monoid, atoms(sweep[axis] for axis in self.axes), x(source), x.dtype)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis in self.axes else axis


@dataclass(frozen=True)
class Window(Op):
    """Combine the elements under a window that slides along every axis. Padding takes no part."""

    monoid: Monoid
    window: tuple[Sliding, ...]

    def infer(self, x: TensorType) -> TensorType:
        _check(self.monoid, x)
        require(len(self.window) == x.rank > 0, "a window needs one entry for each axis")
        return x.with_shape(slide_shape(self.window, x.shape))

    def evaluate(self, x: Array) -> Array:
        pooled = x.astype(arithmetic_dtype(x.dtype))
        for axis, sliding in enumerate(self.window):
            window = sliding.clipped(x.shape[axis])[0], *[Sliding()] * (x.ndim - 1 - axis)
            views = slide_array(window, pooled, self.monoid.identity(x.dtype))
            pooled = functools.reduce(self.monoid.ufunc, (view for _, view in views))
        return pooled

    def element(self, index: Index, x: Operand) -> Expr:
        taps = variables("r", [axis.size for axis in self.window])
        source, inside = slide_index(self.window, index, taps, x.shape)
        value = select(inside, x(source, when=inside), literal(self.monoid.identity(x.dtype), x.dtype))
        return Fold(self.monoid, atoms(taps), value, x.dtype)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis if self.window[axis] == Sliding() else None
