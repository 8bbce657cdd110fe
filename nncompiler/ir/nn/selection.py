"""Keep some of a tensor's elements, so that an extent of the result depends on data."""

from math import prod

from .. import build
from ..build import cast, elementwise, gather, narrow
from ..errors import require
from ..folding import elements_of
from ..graph import Node
from ..measuring import Measurer
from ..ops import Suppress
from ..scalar import Monoid
from ..sizes import is_live, minimum
from ..types import BOOL, INT32, INT64, Shape, replaced

_MOST_COLUMNS = 256  # Rows are sorted one column at a time.


def true_positions(mask: Node, measure: Measurer) -> Node:
    """Where a mask is true, as int32 positions in row-major order. Sorting truth values is a cheap partition."""
    order = build.argsort(build.reshape(mask, [mask.size]), 0, mask.size, descending=True)
    return narrow(order, 0, 0, measure.count(mask))


def _coordinates(flat: Node, shape: Shape) -> list[Node]:
    return [elementwise("rem", flat / prod(shape[axis + 1 :]), extent) for axis, extent in enumerate(shape)]


def _stack(parts: list[Node], axis: int) -> Node:
    return cast(build.concat([build.unsqueeze(part, [axis]) for part in parts], axis), INT64)


def non_zero(x: Node, measure: Measurer) -> Node:
    """The int64 coordinates of the elements that are not zero, one to a column."""
    found = true_positions(cast(x, BOOL), measure)
    return _stack(_coordinates(found, x.shape), 0) if x.rank else narrow(_stack([found], 0), 0, 0, 0)


def compress(x: Node, mask: Node, axis: int, measure: Measurer) -> Node:
    """The slices along `axis` where a vector is true. Either may be the longer."""
    return gather(x, true_positions(narrow(mask, 0, 0, minimum(mask.size, x.shape[axis])), measure), axis)


def suppress(scores: Node, corners: list[Node], overlap: Node, most: Node, measure: Measurer) -> Node:
    """Non-maximum suppression along the last axis, as `ops.Suppress` defines it, of up to `most` boxes on each line.

    The result has a row of int64 coordinates for each box that is picked.
    """
    most = cast(elementwise("min", elementwise("max", most, 0), scores.shape[-1]), INT32)
    known = elements_of(most)
    count = scores.shape[-1] if known is None else known.item()
    picks = build.apply(Suppress(scores.rank - 1, count), scores, *corners, build.reshape(overlap, (1,) * scores.rank))
    is_picked = elementwise("le", 0, picks)
    if known is None:
        is_picked = elementwise("and", is_picked, elementwise("lt", build.positions(count), most))
    found = true_positions(is_picked, measure)
    boxes = gather(build.reshape(picks, [picks.size]), found, 0)
    return _stack([*_coordinates(found, picks.shape)[:-1], boxes], 1)


def _ranking(keys: Node) -> Node:
    return build.argsort(keys, 0, keys.size)


def unique(x: Node, axis: int, measure: Measurer, *, is_sorted: bool) -> list[Node]:
    """The distinct slices along `axis`, in sorted order or else in the order in which they first occur.

    With them come where each first occurs, which of them each slice is, and how often each occurs.
    """
    extent, columns = x.shape[axis], prod(replaced(x.shape, axis, 1))
    require(not is_live(columns), "the slices that it compares have a shape that is not known until run time")
    require(columns <= _MOST_COLUMNS, f"it compares slices of more than {_MOST_COLUMNS} elements")
    rows = build.reshape(build.move_axis(x, axis, 0), (extent, columns))
    here = order = build.positions(extent)
    for at in reversed(range(columns)):
        order = gather(order, _ranking(gather(build.reshape(narrow(rows, 1, at, 1), [extent]), order, 0)), 0)

    ranked = gather(rows, order, 0)
    is_new = elementwise("ne", ranked, gather(ranked, here - 1, 0))
    is_first = elementwise("or", build.reduce(Monoid.MAX, is_new, [1], keepdims=False), elementwise("eq", here, 0))
    starts = true_positions(is_first, measure)
    firsts = gather(order, starts, 0)
    sizes = narrow(build.pad(starts, [(0, 1)], fill=extent), 0, 1, starts.size) - starts
    groups = build.scatter(here, order, build.scan(Monoid.SUM, cast(is_first, INT32), 0) - 1, 0)
    if not is_sorted:
        arrival = _ranking(firsts)
        firsts, sizes = gather(firsts, arrival, 0), gather(sizes, arrival, 0)
        groups = gather(_ranking(arrival), groups, 0)
    return [gather(x, firsts, axis), *(cast(part, INT64) for part in (firsts, groups, sizes))]
