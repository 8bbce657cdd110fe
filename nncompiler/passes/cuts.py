"""A slice that can be followed through a graph, even where a reshape merges its axis with others."""

from dataclasses import dataclass, replace
from math import prod
from typing import Self

from ..ir import Node, Shape, build
from ..ir.ops import Slice
from ..ir.sizes import Extent
from ..ir.types import replaced


def follow_reshape(source: Shape, axis: int, extent: Extent, inner: Extent, target: Shape) -> tuple[int, Extent] | None:
    """The new `axis` and `inner` of a factor of an axis: `extent` positions, `inner` apart. None if it is divided."""
    stride = inner * prod(source[axis + 1 :])
    for own, whole in enumerate(target):
        step = prod(target[own + 1 :])
        if step and stride and stride % step == 0 and whole % (stride // step * extent) == 0:
            return own, stride // step
    return None


@dataclass(frozen=True)
class Cut:
    """A tensor's `axis` is read as three, of which the last two have `extent` and `inner`. The middle one is sliced."""

    axis: int
    extent: Extent
    inner: Extent
    start: Extent
    step: int
    count: Extent

    @classmethod
    def of(cls, op: Slice, shape: Shape) -> Self:
        return cls(op.axis, shape[op.axis], 1, op.start, op.step, op.count)

    def on(self, axis: int) -> Self:
        return replace(self, axis=axis)

    def of_operand(self, node: Node, position: int) -> Self | None:
        """What this cut of `node` is made from, unless that is all of the operand."""
        shape = node.inputs[position].shape
        axes = (axis for axis, n in enumerate(shape) if n != 1 and node.op.carry(node, position, axis) == self.axis)
        return next(map(self.on, axes), None)

    def reshaped(self, source: Shape, target: Shape) -> Self | None:
        """The same elements in another shape, unless that divides the sliced axis."""
        found = follow_reshape(source, self.axis, self.extent, self.inner, target)
        return replace(self, axis=found[0], inner=found[1]) if found else None

    def shape_in(self, whole: Shape) -> Shape:
        return replaced(whole, self.axis, whole[self.axis] // self.extent * self.count)

    def take(self, x: Node) -> Node:
        if x.shape[self.axis] == self.extent:
            return Slice(self.axis, self.start, self.step, self.count)(x)
        part = Slice(self.axis + 1, self.start, self.step, self.count)(self._split(x, x.shape, self.extent))
        return build.reshape(part, self.shape_in(x.shape))

    def among_zeros(self, part: Node, whole: Shape) -> Node:
        """The inverse of `take`, for a step of 1."""
        part, around = self._split(part, whole, self.count), (self.start, self.extent - self.start - self.count)
        return build.reshape(build.pad(part, replaced(((0, 0),) * part.rank, self.axis + 1, around)), whole)

    def _split(self, x: Node, whole: Shape, middle: Extent) -> Node:
        outer = whole[self.axis] // (self.extent * self.inner)
        return build.reshape(x, (*whole[: self.axis], outer, middle, self.inner, *whole[self.axis + 1 :]))
