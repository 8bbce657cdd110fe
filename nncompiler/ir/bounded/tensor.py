"""A tensor with padding, and the few steps from which every operation on one is made."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from .. import build
from ..graph import Node
from ..types import INT64, Array, DType, Shape, replaced
from . import extents
from .extents import Count, Extent, as_node, high


@dataclass(frozen=True, eq=False)
class Bounded:
    """Along each axis `node` is as long as the extent can ever be, and the tensor lies at its start.

    A small tensor that is computed from extents, such as a shape, also has its `elements`, as an array of extents
    and, where a float may not be whole, intervals. They bound the shapes that are made from it.
    """

    node: Node
    extents: tuple[Extent, ...]
    elements: Array | None = None

    def __post_init__(self) -> None:
        assert self.node.shape == tuple(map(high, self.extents))

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def open_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, extent in enumerate(self.extents) if isinstance(extent, Count))

    def holding(self, node: Node) -> "Bounded":
        """Another tensor of the same shape."""
        return Bounded(node, self.extents)


def as_bounded(x: Node | Bounded) -> Bounded:
    return x if isinstance(x, Bounded) else Bounded(x, x.shape)


def settle(x: Bounded) -> Node | Bounded:
    """A plain node, if nothing about `x` is left to follow."""
    if x.elements is None:
        return x if x.open_axes else x.node
    return build.constant(x.elements, x.dtype) if all(isinstance(a, int) for a in x.elements.flat) else x


def vector(elements: Sequence[Extent], shape: Shape = (-1,)) -> Bounded:
    """Extents as int64 data."""
    parts = [build.reshape(build.cast(as_node(a), INT64), [1]) for a in elements] or [build.constant([], INT64)]
    array = np.array(elements, object).reshape(shape)
    return Bounded(build.reshape(build.concat(parts, 0), array.shape), array.shape, array)


def fitted(x: Node, shape: Iterable[Extent]) -> Bounded:
    """The start of `x` as a tensor of this shape, cut or padded to its bounds."""
    wanted = tuple(shape)
    return Bounded(build.pad(x, [(0, high(a) - n) for a, n in zip(wanted, x.shape, strict=True)]), wanted)


def is_real(extent: Extent) -> Node:
    """For each position along an axis, whether it is not padding."""
    return build.elementwise("lt", extents.positions(extent), as_node(extent))


def filled(x: Bounded, value: float, axes: Iterable[int] | None = None) -> Node:
    """With `value` as the padding along `axes`, or along all."""
    node = x.node
    for axis in x.open_axes if axes is None else sorted(set(axes) & set(x.open_axes)):
        mask = build.reshape(is_real(x.extents[axis]), replaced((1,) * x.rank, axis, -1))
        node = build.where(mask, node, value)
    return node


def shortest(operands: Sequence[Bounded], axes: Sequence[int]) -> list[Bounded]:
    """Tensors that ought to agree along one axis each, cut to agree."""
    extent = reduce(extents.minimum, (x.extents[axis] for x, axis in zip(operands, axes, strict=True)))
    return [fitted(x.node, replaced(x.extents, axis, extent)) for x, axis in zip(operands, axes, strict=True)]


def stretched(x: Bounded, axis: int, extent: Extent) -> Bounded:
    """`x` along an axis that it has to share, where it may turn out to have an extent of 1."""
    own, shape = x.extents[axis], replaced(x.extents, axis, extent)
    if own == extent or not high(own) * high(extent):
        return fitted(x.node, shape)
    if own == 1:
        return Bounded(build.broadcast(x.node, map(high, shape)), shape)
    source = build.elementwise("min", extents.positions(extent), as_node(extents.sub(own, 1)))
    return Bounded(build.gather(x.node, source, axis), shape)


def _padded_axes(shape: Sequence[Extent]) -> int:
    """How many leading axes have padding among their elements, and not just after them all."""
    first = next((axis for axis, extent in enumerate(shape) if high(extent) != 1), len(shape))
    return max((axis + 1 for axis, extent in enumerate(shape) if axis > first and isinstance(extent, Count)), default=0)


def _relaid(flat: Node, count: int, source: Sequence[Extent], target: Sequence[Extent], inner: int) -> Node:
    """Move blocks of `inner` elements from their row-major places in one shape to those in another."""
    rest, place = extents.positions(count), as_node(0)
    stride: Extent = 1
    for old, new in zip(source[:0:-1], target[:0:-1], strict=True):
        divisor = as_node(extents.maximum(new, 1))
        place = place + build.elementwise("rem", rest, divisor) * as_node(stride)
        rest, stride = rest / divisor, extents.mul(stride, old)
    place = place + build.elementwise("min", rest, high(source[0]) - 1) * as_node(stride)
    return build.reshape(build.gather(build.reshape(flat, (-1, inner)), place, 0), [-1])


def flattened(x: Bounded) -> Bounded:
    """As a vector, with all the padding moved to its end."""
    flat, axes = build.reshape(x.node, [x.node.size]), _padded_axes(x.extents)
    if axes and flat.size:
        outer = x.node.shape[:axes]
        flat = _relaid(flat, prod(outer), outer, x.extents[:axes], prod(x.node.shape[axes:]))
    return Bounded(flat, (extents.product(x.extents),))


def unflattened(flat: Node, shape: Sequence[Extent]) -> Bounded:
    """The inverse of `flattened`."""
    bounds, axes = tuple(map(high, shape)), _padded_axes(shape)
    flat = fitted(flat, [prod(bounds)]).node
    if axes and flat.size:
        flat = _relaid(flat, prod(bounds[:axes]), shape[:axes], bounds[:axes], prod(bounds[axes:]))
    return Bounded(build.reshape(flat, bounds), tuple(shape))
