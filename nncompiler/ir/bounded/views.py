"""Views that touch an open axis, or whose arguments are counts."""

from collections.abc import Sequence
from functools import reduce

from .. import build
from ..errors import require
from ..graph import Node
from ..nn.activations import clip
from ..types import INT32, format_shape, replaced
from . import extents
from .extents import Count, Extent, as_node, high, low
from .tensor import Bounded, as_bounded, filled, fitted, flattened, is_real, stretched, unflattened


def _runs(shape: Sequence[Extent]) -> list[Extent]:
    """The counts of a shape, each between the products of the fixed extents around it."""
    runs: list[Extent] = [1]
    for extent in shape:
        runs[-1:] = [runs[-1], extent, 1] if isinstance(extent, Count) else [extents.mul(runs[-1], extent)]
    return runs


def remainder(shape: Sequence[Extent], taken: Sequence[Extent]) -> Extent:
    """The extent that gives `taken` as many elements as `shape` has. Factors cancel, so that counts stay themselves."""
    counts = [a for a in shape if isinstance(a, Count)]
    divisors: list[Extent] = []
    for extent in taken:
        if isinstance(extent, Count) and extent in counts:
            counts.remove(extent)
        else:
            divisors.append(extent)
    fixed, divisor = extents.product(a for a in shape if isinstance(a, int)), extents.product(divisors)
    if isinstance(divisor, int) and divisor and high(fixed) % divisor == 0:
        return extents.product([*counts, high(fixed) // divisor])
    return extents.div(extents.product([*counts, fixed]), extents.maximum(divisor, 1))


def reshape(x: Bounded, shape: Sequence[Extent]) -> Bounded:
    """Should the new shape turn out to have more elements, which is a fault in the model, the rest are zeros."""
    require(min(map(low, shape), default=0) >= 0, "an extent of its result may be negative")
    if _runs(x.extents) == _runs(shape):
        return Bounded(build.reshape(x.node, map(high, shape)), tuple(shape))
    is_open = x.open_axes or any(isinstance(extent, Count) for extent in shape)
    require(is_open, f"cannot reshape {format_shape(x.extents)} to {format_shape(shape)}")
    return unflattened(filled(flattened(x), 0), shape)


def broadcast(x: Bounded, shape: Sequence[Extent]) -> Bounded:
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.extents)
    for axis, extent in enumerate(shape, x.rank - len(shape)):
        require(high(extent) >= 0, "an extent of its result is negative")
        x = stretched(x, axis, extents.common(x.extents[axis], extents.maximum(extent, 0)))
    return x


def steps(start: Extent, stop: Extent, step: int) -> Extent:
    """The length of range(start, stop, step)."""
    distance = extents.maximum(extents.sub(stop, start) if step > 0 else extents.sub(start, stop), 0)
    stride = min(abs(step), high(distance) + 1)
    return extents.div(extents.add(distance, stride - 1), stride)


def slice_axis(x: Bounded, axis: int, start: Extent, stop: Extent, step: int) -> Bounded:
    """x[start:stop:step], except that a start before the first element is that element, even going backwards."""
    require(step, "a slice step must not be zero")
    extent = x.extents[axis]

    def within(position: Extent, least: int, most: Extent) -> Extent:
        position = extents.maximum(position, -high(extent) - 1)
        if low(position) < 0:
            position = extents.select(extents.less(position, 0), extents.add(position, extent), position)
        return extents.minimum(extents.maximum(position, least), most)

    last = extent if step > 0 else extents.sub(extent, 1)
    first = within(start, 0, last)
    length = steps(first, within(stop, 0 if step > 0 else -1, last), step)
    shape = replaced(x.extents, axis, length)
    if not high(length) or (isinstance(start, int) and start >= 0 and step > 0):
        return fitted(build.slice_axis(x.node, axis, high(start), None, step), shape)
    source = extents.positions(length) * (step if high(length) > 1 else 0) + as_node(first)
    return Bounded(build.gather(x.node, clip(source, 0, high(extent) - 1), axis), shape)


def concat(parts: Sequence[Bounded], axis: int) -> Bounded:
    """The parts agree on their other axes."""
    lengths = [part.extents[axis] for part in parts]
    joined = build.concat([part.node for part in parts], axis)
    if any(isinstance(length, Count) for length in lengths[:-1]):
        order = build.argsort(build.concat(list(map(is_real, lengths)), 0), 0, joined.shape[axis], descending=True)
        joined = build.gather(joined, order, axis)
    return fitted(joined, replaced(parts[0].extents, axis, reduce(extents.add, lengths)))


def pad(x: Bounded, axis: int, before: Extent, after: Extent, fill: Node) -> Bounded:
    """Negative amounts crop."""

    def margin(amount: Extent) -> Bounded:
        return broadcast(as_bounded(fill), replaced(x.extents, axis, extents.maximum(amount, 0)))

    padded = concat([margin(before), x, margin(after)], axis)
    start = extents.maximum(extents.sub(0, before), 0)
    stop = extents.maximum(extents.add(extents.add(x.extents[axis], after), extents.maximum(before, 0)), 0)
    return slice_axis(padded, axis, start, stop, 1)


def either(condition: Node, a: Bounded, b: Bounded) -> Bounded:
    """One of two tensors of the same rank, as a scalar decides."""
    which = extents.count(build.cast(condition, INT32), 1)
    shape = [extents.select(which, m, n) for m, n in zip(a.extents, b.extents, strict=True)]
    return Bounded(build.where(condition, fitted(a.node, shape).node, fitted(b.node, shape).node), tuple(shape))


def nearest(indices: Node, extent: Extent) -> Node:
    """The int32 positions that `indices` read along an axis: from the end if negative, and else the nearest."""
    within = build.cast(clip(indices, -high(extent), high(extent)), INT32)
    from_front = build.where(build.elementwise("lt", within, 0), within + as_node(extent), within)
    return clip(from_front, 0, as_node(extents.maximum(extents.sub(extent, 1), 0)))


def or_dropped(indices: Node, extent: Extent) -> Node:
    """The int32 positions that `indices` write along an axis, or else one beyond its bound."""
    within = build.cast(clip(indices, -high(extent) - 1, high(extent)), INT32)
    from_front = build.where(build.elementwise("lt", within, 0), within + as_node(extent), within)
    return build.where(build.elementwise("lt", from_front, 0), high(extent), from_front)


def unless_empty(gathered: Node, source: Sequence[Extent]) -> Node:
    """Zeros in place of what was gathered along these axes, if they turn out to have no nearest element."""
    if min(map(low, source), default=1) > 0:
        return gathered
    return build.where(build.elementwise("lt", 0, as_node(reduce(extents.minimum, source))), gathered, 0)
