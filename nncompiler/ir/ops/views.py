"""Ops that move elements without changing them. In a kernel each is an index expression, not a copy."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from ..errors import require
from ..expr import Expr, both, call, convert, literal, select
from ..graph import Node, Op, Operand
from ..index import Index, clamp, number, ravel, unravel
from ..sizes import Extent, assume, assume_equal, assume_same, at_least, maximum, minimum
from ..types import INT32, Array, Shape, TensorType, replaced, spell_shape
from .pointwise import broadcast_index, broadcast_shape, common_dtype


@dataclass(frozen=True)
class View(Op):
    pass


@dataclass(frozen=True)
class Rearrangement(View):
    """A view that keeps every element exactly once, so that a producer can apply it while storing."""

    def destination(self, index: Index, x: TensorType) -> Index:
        """Where the input's element at `index` lands in the result."""
        raise NotImplementedError


def _regroup(index: Index, source: Shape, target: Shape) -> Index:
    """Reshape an index, one run of axes at a time, so that untouched axes keep their plain positions."""
    result: list[Index] = []
    start = done = 0
    for end in range(1, len(source) + 1):
        size = prod(source[start:end])
        stop = next((stop for stop in range(done, len(target) + 1) if prod(target[done:stop]) == size), None)
        if stop is not None:
            result.append(unravel(ravel(index[start:end], source[start:end]), target[done:stop]))
            start, done = end, stop
    return sum(result, ()) + unravel(ravel(index[start:], source[start:]), target[done:])


@dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if (size := prod(self.shape)) != x.size:
            assume_equal(size, x.size, "cannot reshape ", *spell_shape(x.shape), " to ", *spell_shape(self.shape))
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def element(self, index: Index, x: Operand) -> Expr:
        return x(_regroup(index, self.shape, x.shape))

    def destination(self, index: Index, x: TensorType) -> Index:
        return _regroup(index, x.shape, self.shape)


@dataclass(frozen=True)
class Expect(Reshape):
    """Its input, which must turn out to have this shape, with a `slack` that is not negative."""

    slack: Extent
    message: str

    def infer(self, x: TensorType) -> TensorType:
        message = self.message, ": it got ", *spell_shape(x.shape)
        assume_same(x.shape, self.shape, *message)
        assume(self.slack, *message)
        return x.with_shape(self.shape)


@dataclass(frozen=True)
class Transpose(Rearrangement):
    """Result axis i is input axis `order[i]`."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"{list(self.order)} does not permute {x.rank} axes")
        return x.with_shape(x.shape[axis] for axis in self.order)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def element(self, index: Index, x: Operand) -> Expr:
        return x(index[self.order.index(axis)] for axis in range(len(index)))

    def destination(self, index: Index, x: TensorType) -> Index:
        return tuple(index[axis] for axis in self.order)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return self.order.index(axis)


@dataclass(frozen=True)
class Roll(Rearrangement):
    """Move every element `shift` positions on along one axis, those at its end round to its start."""

    axis: int
    shift: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and 0 <= self.shift <= x.shape[self.axis], "a roll must stay within its axis")
        return x

    def evaluate(self, x: Array) -> Array:
        return np.roll(x, self.shift, self.axis)

    def element(self, index: Index, x: Operand) -> Expr:
        return x(self._moved(index, x.shape[self.axis] - self.shift, x.shape))

    def destination(self, index: Index, x: TensorType) -> Index:
        return self._moved(index, self.shift, x.shape)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == self.axis else axis

    def _moved(self, index: Index, shift: int, shape: Shape) -> Index:
        return (*index[: self.axis], (index[self.axis] + shift) % shape[self.axis], *index[self.axis + 1 :])


@dataclass(frozen=True)
class Slice(View):
    """Take `count` positions along one axis, `step` apart, from `start`."""

    axis: int
    start: Extent
    step: int
    count: Extent

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and self.step != 0, "a slice needs a valid axis and a step")
        first, last = (self.start, self.start + self.step * (self.count - 1))[:: 1 if self.step > 0 else -1]
        for slack in (first, x.shape[self.axis] - 1 - last):
            assume(maximum(slack, -abs(self.count)), "a slice is out of range")
        return x.with_shape(replaced(x.shape, self.axis, self.count))

    def evaluate(self, x: Array) -> Array:
        return np.moveaxis(np.moveaxis(x, self.axis, 0)[self.start :: self.step][: self.count], 0, self.axis)

    def element(self, index: Index, x: Operand) -> Expr:
        return x((*index[: self.axis], index[self.axis] * self.step + self.start, *index[self.axis + 1 :]))

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == self.axis else axis


@dataclass(frozen=True)
class Broadcast(View):
    """Unlike a pointwise op, it also stretches a live extent that turns out to be 1."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        message = "cannot broadcast ", *spell_shape(x.shape), " to ", *spell_shape(self.shape)
        assume(-abs(x.rank - len(self.shape)), *message)
        for old, new in zip(x.shape, self.shape, strict=True):
            assume(-minimum(abs(old - new), abs(old - 1)), *message)
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def element(self, index: Index, x: Operand) -> Expr:
        axes = zip(index, x.shape, self.shape, strict=True)
        return x(position if old == new else position * at_least(old, 2) for position, old, new in axes)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis if node.inputs[0].shape[axis] == self.shape[axis] else None


@dataclass(frozen=True)
class Pad(View):
    """Surround the first input with the second, a scalar. `pads` has a (before, after) pair for each axis."""

    pads: tuple[tuple[Extent, Extent], ...]

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        require(len(self.pads) == x.rank, "invalid padding")
        for pair in self.pads:
            assume(minimum(*pair), "invalid padding")
        require(fill.rank == 0, "the padding value must be a scalar")
        shape = tuple(extent + sum(pair) for extent, pair in zip(x.shape, self.pads, strict=True))
        return TensorType(common_dtype(x, fill), shape)

    def evaluate(self, x: Array, fill: Array) -> Array:
        return np.pad(x, self.pads, constant_values=fill) if self.pads else x

    def element(self, index: Index, x: Operand, fill: Operand) -> Expr:
        source = [position - before for position, (before, _) in zip(index, self.pads, strict=True)]
        inside = both(*(source[axis].within(x.shape[axis]) for axis, pair in enumerate(self.pads) if any(pair)))
        return select(inside, x(source, when=inside), fill(()))

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None if any(self.pads[axis]) else axis


@dataclass(frozen=True)
class Concat(View):
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        require(parts and all(0 <= self.axis < part.rank for part in parts), "concatenation needs a valid axis")
        first, *others = dict.fromkeys(replaced(part.shape, self.axis, 0) for part in parts)
        for other in others:
            listed = [piece for part in parts for piece in (", ", *spell_shape(part.shape))][1:]
            assume_same(first, other, "cannot join ", *listed, f" along axis {self.axis}")
        extent = sum(part.shape[self.axis] for part in parts)
        return TensorType(common_dtype(*parts), replaced(parts[0].shape, self.axis, extent))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def element(self, index: Index, *parts: Operand) -> Expr:
        value: Expr | None = None
        start = sum(part.shape[self.axis] for part in parts)
        for part in reversed(parts):
            extent = part.shape[self.axis]
            start -= extent
            position = index[self.axis] - start
            read = part((*index[: self.axis], position, *index[self.axis + 1 :]), when=position.within(extent))
            value = read if value is None else select(position < extent, read, value)
        assert value is not None
        return value

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == self.axis else axis


@dataclass(frozen=True)
class InPlaceConcat(Concat):
    """A concatenation with no kernel: each part is stored straight into its place in the result."""


@dataclass(frozen=True)
class Gather(View):
    """Replace `axis` with the axes of an index tensor, but for its first `shared`, which pair up with the input's.

    A shared axis of extent 1 stretches. A negative index counts from the end. One that is still out of range takes the
    nearest end.
    """

    axis: int
    shared: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and indices.dtype.kind == "i", "gathering needs an axis and signed indices")
        require(0 <= self.shared <= min(self.axis, indices.rank), "shared axes must precede the one that is gathered")
        assume(maximum(x.shape[self.axis] - 1, -indices.size), "cannot gather from an empty axis")
        return x.with_shape(self._shape(x.shape, indices.shape))

    def _shape(self, x: Shape, indices: Shape) -> Shape:
        paired = broadcast_shape([x[: self.shared], indices[: self.shared]])
        return paired + x[self.shared : self.axis] + indices[self.shared :] + x[self.axis + 1 :]

    def evaluate(self, x: Array, indices: Array) -> Array:
        wide, extent = indices.astype(np.int64), x.shape[self.axis]
        positions = np.where(wide < 0, wide + extent, wide).clip(0, extent - 1)
        if not self.shared:
            return np.asarray(np.take(x, positions, self.axis))
        lines = replaced(indices.shape[: self.shared] + (1,) * (x.ndim - self.shared), self.axis, -1)
        return np.take_along_axis(x, positions.reshape(lines), self.axis).reshape(self._shape(x.shape, indices.shape))

    def element(self, index: Index, x: Operand, indices: Operand) -> Expr:
        def from_front(which: Index) -> Expr:
            given = convert(indices(which), np.promote_types(indices.dtype, INT32))
            is_negative = call("lt", given, literal(0, given.dtype))
            return select(is_negative, call("add", given, number(x.shape[self.axis], given.dtype)), given)

        return self.pick(index, x, indices.shape, from_front)

    def pick(self, index: Index, x: Operand, shape: Shape, position: Callable[[Index], Expr]) -> Expr:
        """`element`, for indices of this shape that a function gives, and that never count from the end."""
        end = self.axis + len(shape) - self.shared
        which = broadcast_index((*index[: self.shared], *index[self.axis : end]), shape)
        source = *index[: self.axis], clamp(position(which), x.shape[self.axis]), *index[end:]
        return x(broadcast_index(source, x.shape))

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        if position == 1:
            return axis if axis < self.shared else self.axis + axis - self.shared
        return axis if axis < self.axis else None if axis == self.axis else axis + node.rank - node.inputs[0].rank
