"""Where open axes come from: keeping some of a tensor's elements."""

from math import nan, prod

import numpy as np

from .. import build
from ..build import cast, elementwise, gather, where
from ..errors import require
from ..graph import Node
from ..ops import Constant, Suppress
from ..scalar import Monoid
from ..types import BOOL, INT32, INT64, Shape, replaced
from . import extents, views
from .extents import Extent, as_node, high
from .tensor import Bounded, filled, fitted, is_real, shortest

_MOST_COLUMNS = 256  # Rows are sorted one column at a time.


def true_positions(mask: Node) -> Bounded:
    """Where a mask is true, as int32 positions in row-major order. Sorting truth values is a cheap partition."""
    flat = build.reshape(mask, [mask.size])
    total = build.reduce(Monoid.SUM, cast(flat, INT32), [0], keepdims=False)
    return fitted(build.argsort(flat, 0, flat.size, descending=True), [extents.count(total, flat.size)])


def _coordinates(flat: Node, shape: Shape) -> list[Node]:
    return [elementwise("rem", flat / prod(shape[axis + 1 :]), extent) for axis, extent in enumerate(shape)]


def _stack(parts: list[Node], axis: int) -> Node:
    return cast(build.concat([build.unsqueeze(part, [axis]) for part in parts], axis), INT64)


def non_zero(x: Bounded) -> Bounded:
    """The int64 coordinates of the elements that are not zero, one to a column."""
    found = true_positions(filled(x.holding(cast(x.node, BOOL)), False))
    if not x.rank:
        return Bounded(build.constant(np.zeros((0, found.node.size), INT64)), (0, *found.extents))
    return Bounded(_stack(_coordinates(found.node, x.node.shape), 0), (x.rank, *found.extents))


def compress(x: Bounded, mask: Bounded, axis: int) -> Bounded:
    """The slices along `axis` where a vector is true. Either may be the longer."""
    x, mask = shortest([x, mask], [axis, 0])
    found = true_positions(filled(mask, False))
    return Bounded(gather(x.node, found.node, axis), replaced(x.extents, axis, found.extents[0]))


def top_k(x: Bounded, k: Extent, axis: int, *, largest: bool) -> tuple[Bounded, Bounded]:
    """The first `k` elements in sorted order, or as many as there are, and their int64 positions."""
    shape = replaced(x.extents, axis, extents.minimum(extents.maximum(k, 0), x.extents[axis]))
    worst = Monoid.MAX.identity(x.dtype) if largest else nan if x.dtype.kind == "f" else Monoid.MIN.identity(x.dtype)
    keys = filled(x, worst, [axis])  # Padding comes later than any element that equals it.
    order = build.argsort(keys, axis, high(shape[axis]), descending=largest)
    return Bounded(build.take_along(keys, order, axis), shape), Bounded(cast(order, INT64), shape)


def suppress(scores: Node, corners: list[Node], overlap: Node, most: Node) -> Bounded:
    """Non-maximum suppression along the last axis, as `ops.Suppress` defines it, of up to `most` boxes on each line.

    The result has a row of int64 coordinates for each box that is picked.
    """
    count = high(extents.count(most, scores.shape[-1]))
    picks = build.apply(Suppress(scores.rank - 1, count), scores, *corners, build.reshape(overlap, (1,) * scores.rank))
    is_picked = elementwise("le", 0, picks)
    if not isinstance(most.op, Constant):
        is_picked = elementwise("and", is_picked, elementwise("lt", extents.positions(count), most))
    found = true_positions(is_picked)
    boxes = gather(build.reshape(picks, [picks.size]), found.node, 0)
    return Bounded(_stack([*_coordinates(found.node, picks.shape)[:-1], boxes], 1), (*found.extents, scores.rank))


def _ranking(keys: Node) -> Node:
    return build.argsort(keys, 0, keys.size)


def unique(x: Bounded, axis: int, *, is_sorted: bool) -> list[Bounded]:
    """The distinct slices along `axis`, in sorted order or else in the order in which they first occur.

    With them come where each first occurs, which of them each slice is, and how often each occurs.
    """
    require(set(x.open_axes) <= {axis}, "the slices that it compares have a shape that depends on run-time data")
    extent, bound = x.extents[axis], x.node.shape[axis]
    rows = build.reshape(build.move_axis(x.node, axis, 0), (bound, prod(replaced(x.node.shape, axis, 1))))
    require(rows.shape[1] <= _MOST_COLUMNS, f"it compares slices of more than {_MOST_COLUMNS} elements")
    here = order = extents.positions(extent)
    columns = [build.reshape(build.slice_axis(rows, 1, at, at + 1), [bound]) for at in range(rows.shape[1])]
    for keys in (*reversed(columns), elementwise("not", is_real(extent))):
        order = gather(order, _ranking(gather(keys, order, 0)), 0)

    ranked = gather(rows, order, 0)
    is_new = elementwise("ne", ranked, gather(ranked, here - 1, 0))
    is_first = elementwise("or", build.reduce(Monoid.MAX, is_new, [1], keepdims=False), elementwise("eq", here, 0))
    starts = true_positions(elementwise("and", is_first, is_real(extent)))
    (distinct,) = starts.extents
    firsts = gather(order, starts.node, 0)
    sizes = build.pad(filled(starts.holding(starts.node - as_node(extent)), 0), [(0, 1)])
    sizes = build.slice_axis(sizes, 0, 1, None) - build.slice_axis(sizes, 0, None, -1)
    groups = gather(build.scan(Monoid.SUM, cast(is_first, INT32), 0) - 1, _ranking(order), 0)
    if not is_sorted:
        arrival = _ranking(where(is_real(distinct), firsts, bound))
        firsts, sizes = gather(firsts, arrival, 0), gather(sizes, arrival, 0)
        groups = gather(_ranking(arrival), views.nearest(groups, distinct), 0)
    return [
        Bounded(gather(x.node, firsts, axis), replaced(x.extents, axis, distinct)),
        starts.holding(cast(firsts, INT64)),
        Bounded(cast(groups, INT64), (extent,)),
        starts.holding(cast(sizes, INT64)),
    ]
