"""Reading and writing at positions that are themselves tensors.

A negative index counts from the end. A constant one that is still out of range is refused. One from run-time data
reads the nearest end, and writes nothing.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from .. import build
from ..build import (
    apply,
    broadcast,
    cast,
    constant,
    covering,
    elementwise,
    expect,
    fixed,
    gather,
    narrow,
    normalize_axis,
    pad,
    reshape,
    scan,
    scatter,
    slice_axis,
    take_along,
    unsqueeze,
    where,
)
from ..errors import require
from ..graph import Node
from ..interpreter import static_value
from ..ops import Cast, Constant, Elementwise, Extents, Pad, Positions, Reshape
from ..scalar import Monoid
from ..sizes import Extent, at_least, high, is_live, low
from ..types import INT32, INT64, Shape, format_shape
from .activations import clip
from .statistics import along, positions


def is_within(index: Node, extent: int) -> Node:
    return elementwise("and", elementwise("le", 0, index), elementwise("lt", index, extent))


def from_front(index: Node, extent: int) -> Node:
    return where(elementwise("lt", index, 0), index + extent, index)


def _nearest(index: Node, extent: int) -> Node:
    return cast(clip(from_front(index, extent), 0, extent - 1), INT32)


def _or_dropped(index: Node, extent: int) -> Node:
    """The int32 position, or else -1."""
    position = from_front(index, extent)
    return cast(where(is_within(position, extent), position, -1), INT32)


def _components(tuples: Node, shape: Shape) -> list[tuple[Node, int]]:
    """Each component of the index tuples along the last axis, with the extent that it addresses."""
    fits = tuples.rank and fixed(tuples.shape[-1], "the last axis of its indices") <= len(shape)
    require(fits, f"indices {format_shape(tuples.shape)} do not fit {format_shape(shape)}")
    require(high(prod(shape[: tuples.shape[-1]])) < 2**31, f"{format_shape(shape)} is too large for 32-bit indices")
    parts = (slice_axis(tuples, -1, at, at + 1) for at in range(tuples.shape[-1]))
    return [(reshape(part, tuples.shape[:-1]), extent) for part, extent in zip(parts, shape, strict=False)]


def _covering_all(x: Node, components: Sequence[tuple[Node, Extent]], first: int = 0) -> Node:
    for axis, (index, _) in enumerate(components, first):
        x = covering(x, axis, index)
    return x


def _check_elements(x: Node, indices: Node, axis: int) -> None:
    fits = x.rank == indices.rank and all(
        high(x.shape[own] - indices.shape[own]) >= 0 for own in range(x.rank) if own != axis
    )
    require(fits, f"indices {format_shape(indices.shape)} do not fit {format_shape(x.shape)}")


def _run_start(indices: Node) -> Extent | None:
    """The first of the indices, if it is clear that they count up from there: a lone one, or a range of live length."""
    if indices.dtype.kind != "i":
        return None
    match indices:
        case Node(Constant() | Extents()) if indices.size == 1:
            return indices.op.elements[0] if isinstance(indices.op, Extents) else indices.op.evaluate().item()
        case Node(Positions()):
            return 0
        case Node(Reshape() | Cast(), (inner,)) if indices.dtype.itemsize >= 4 and is_live(indices.size):
            return _run_start(inner)
        case Node(Elementwise("add"), (a, b)) if 1 in (a.size, b.size) and is_live(indices.size):
            first, second = _run_start(a), _run_start(b)
            return None if first is None or second is None else first + second
    return None


def take(x: Node, indices: Node, axis: int) -> Node:
    """A gather, or a plain view where its indices allow one.

    One known index is a slice, so that the steps of a loop share kernels, and so is a range of live length, which the
    runners then hold within the axis. Indices that merely count along the axis, as in `mask[arange(batch), arange(n)]`,
    are a reshape, so that no constant has to be as large as the batch.
    """
    axis = normalize_axis(axis, x.rank)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if (start := _run_start(indices)) is not None and (indices.size == 1 or low(start) >= 0):
        run = narrow(covering(x, axis, indices), axis, start + x.shape[axis] * at_least(-1, start), indices.size)
        return reshape(run, before + indices.shape + after)
    may_count = not is_live(indices.size, x.shape[axis]) and indices.size >= max(x.shape[axis], 2)
    value = static_value(indices) if may_count and not isinstance(x.op, Constant) else None
    if value is not None and indices.dtype.kind == "i":
        for own in range(value.ndim):
            value = first if (value == (first := value.take([0], own))).all() else value
        if np.array_equal(value.ravel(), np.arange(x.shape[axis])):
            return broadcast(reshape(x, before + value.shape + after), before + indices.shape + after)
    return gather(x, indices, axis)


def gather_elements(x: Node, indices: Node, axis: int) -> Node:
    """The result has the shape of `indices`, which may cover only a corner of the other axes."""
    axis = normalize_axis(axis, x.rank)
    _check_elements(x, indices, axis)
    for own, extent in enumerate(indices.shape):
        x = x if own == axis else narrow(x, own, 0, extent)
    return take_along(x, indices, axis)


def gather_slices(x: Node, tuples: Node, shared: int = 0) -> Node:
    """The slice of `x` that each index tuple names. The first `shared` axes of the two pair up."""
    mismatch = f"indices {format_shape(tuples.shape)} do not fit {format_shape(x.shape)} with {shared} batch axes"
    require(0 <= shared < min(x.rank, tuples.rank) and tuples.shape[-1], mismatch)
    tuples = expect(tuples, x.shape[:shared] + tuples.shape[shared:], mismatch)
    (first, size), *others = components = _components(tuples, x.shape[shared:])
    x = _covering_all(x, components, shared)
    flat = _nearest(first, size)
    for index, extent in others:
        flat, size = flat * extent + _nearest(index, extent), size * extent
    rows = reshape(x, (*x.shape[:shared], size, *x.shape[shared + tuples.shape[-1] :]))
    return gather(rows, flat, shared, shared) if shared else take(rows, flat, 0)


def _updates(updates: Node, shape: Shape, indices: Node) -> Node:
    mismatch = f"updates {format_shape(updates.shape)} do not fit indices {format_shape(indices.shape)}"
    return expect(updates, shape, mismatch)


def scatter_elements(x: Node, indices: Node, updates: Node, axis: int, monoid: Monoid | None = None) -> Node:
    """The counterpart of `gather_elements`."""
    axis = normalize_axis(axis, x.rank)
    _check_elements(x, indices, axis)
    updates = _updates(updates, indices.shape, indices)
    pads = tuple((0, 0 if own == axis else x.shape[own] - indices.shape[own]) for own in range(x.rank))

    def filled(corner: Node, fill: int) -> Node:
        return apply(Pad(pads), corner, constant(fill, corner.dtype)) if any(map(any, pads)) else corner

    return scatter(
        covering(x, axis, indices), filled(_or_dropped(indices, x.shape[axis]), -1), filled(updates, 0), axis, monoid
    )


def scatter_slices(x: Node, tuples: Node, updates: Node, monoid: Monoid | None = None) -> Node:
    """The counterpart of `gather_slices`."""
    components = _components(tuples, x.shape)
    x = _covering_all(x, components)
    outer, inner = x.shape[: len(components)], x.shape[len(components) :]
    updates = _updates(updates, tuples.shape[:-1] + inner, tuples)
    flat = broadcast(constant(0, INT32), tuples.shape[:-1])
    for index, extent in components:
        position = _or_dropped(index, extent)
        flat = where(elementwise("lt", elementwise("min", flat, position), 0), -1, flat * extent + position)
    rows, targets = reshape(x, (prod(outer), *inner)), reshape(flat, (flat.size, *(1 for _ in inner)))
    return reshape(scatter(rows, targets, reshape(updates, (flat.size, *inner)), 0, monoid), x.shape)


def one_hot(indices: Node, depth: int, axis: int) -> Node:
    """Whether each position along a new axis is the one that `indices` has there."""
    axis = normalize_axis(axis, indices.rank + 1)
    classes = along(build.positions(depth), axis, indices.rank + 1, indices.dtype)
    return elementwise("eq", unsqueeze(indices, [axis]), classes)


def diagonals(shape: Sequence[int]) -> Node:
    """For each element of a matrix, how far above the main diagonal it lies."""
    rows, columns = shape
    return along(build.positions(columns), 1, 2, INT64) - along(build.positions(rows), 0, 2, INT64)


def cumulative(monoid: Monoid, x: Node, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Node:
    axis, step = normalize_axis(axis, x.rank), -1 if reverse else 1
    x = slice_axis(x, axis, None, None, step)
    if exclusive and x.size:
        x = pad(x, [(1, -1) if own == axis else (0, 0) for own in range(x.rank)], fill=monoid.identity(x.dtype))
    return slice_axis(scan(monoid, x, axis), axis, None, None, step)


def per_sample(values: Node, x: Node, axis: int) -> Node:
    """A vector with one value for each position along `axis`, shaped to broadcast against `x`."""
    mismatch = f"shape {format_shape(values.shape)} does not have one value for each of {x.shape[axis]} samples"
    return along(expect(values, [x.shape[axis]], mismatch), axis, x.rank, values.dtype)


def reverse_prefixes(x: Node, lengths: Node, axis: int) -> Node:
    """Reverse the first `lengths` elements along `axis`. A length that is out of range takes the nearest end."""
    here, end = positions(x, axis), cast(clip(lengths, 0, x.shape[axis]), INT32)
    return take_along(x, where(elementwise("lt", here, end), end - 1 - here, here), axis)
