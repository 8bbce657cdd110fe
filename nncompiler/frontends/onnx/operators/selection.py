"""Operators that keep some of their input, so that the shape of the result depends on data."""

import numpy as np

from ....ir import Node, build, require
from ....ir.bounded import Bounded, as_bounded, selection
from ....ir.bounded.tensor import filled, flattened, shortest
from ....ir.build import elementwise
from ....ir.interpreter import static_value
from ....ir.types import FLOAT32, INT32, INT64, format_shape
from ..values import Tensor, tensor
from .arguments import Table


def _along(x: Tensor, axis: int | None) -> tuple[Bounded, int]:
    return (flattened(as_bounded(x)), 0) if axis is None else (as_bounded(x), build.normalize_axis(axis, x.rank))


def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Bounded:
    require(condition.rank == 1, f"its 'condition' must have rank 1, not {condition.rank}")
    data, along = _along(x, axis)
    return selection.compress(data, as_bounded(condition), along)


def unique(x: Tensor, *, axis: int | None = None, sorted: int) -> list[Bounded]:
    return selection.unique(*_along(x, axis), is_sorted=bool(sorted))


def _single(value: Tensor | None, default: Node, name: str) -> Node:
    node = default if value is None else tensor(value)
    require(node.size == 1, f"its {name!r} must be a single value, not {node.size}")
    return build.reshape(node, ())


def _corners(boxes: Node, *, are_centred: bool) -> list[Node]:
    """The two lower coordinates of each box and the two upper ones, each as [batch, 1, box]."""
    parts = [build.slice_axis(build.transpose(boxes, (0, 2, 1)), 1, at, at + 1) for at in range(4)]
    pairs = list(zip(parts[:2], parts[2:], strict=True))
    if are_centred:
        return [centre + size * half for half in (-0.5, 0.5) for centre, size in pairs]
    return [elementwise(function, a, b) for function in ("min", "max") for a, b in pairs]


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int,
) -> Bounded:
    places, merits = as_bounded(boxes), as_bounded(scores)
    fits = places.rank == merits.rank == 3 and places.extents[2] == 4
    pairs = ((places.extents[axis], merits.extents[2 * axis]) for axis in (0, 1))
    fits = fits and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
    require(fits, f"boxes {format_shape(places.node.shape)} do not fit scores {format_shape(merits.node.shape)}")
    require(center_point_box in (0, 1), f"center_point_box must be 0 or 1, not {center_point_box}")
    places, merits = shortest(shortest([places, merits], [0, 0]), [1, 2])

    ratio = _single(overlap, build.constant(0, FLOAT32), "iou_threshold")
    if (value := static_value(ratio)) is not None:
        require(0 <= value <= 1, f"its 'iou_threshold' must lie between 0 and 1, and is {value}")
    limit = _single(most, build.constant(0, INT64), "max_output_boxes_per_class")
    limit = build.cast(elementwise("min", elementwise("max", limit, 0), merits.node.shape[2]), INT32)
    candidates = filled(merits, np.nan)
    if threshold is not None:
        is_above = elementwise("lt", _single(threshold, ratio, "score_threshold"), candidates)
        candidates = build.where(is_above, candidates, np.nan)
    return selection.suppress(candidates, _corners(places.node, are_centred=bool(center_point_box)), ratio, limit)


OPERATORS: Table = {
    "Compress": compress,
    "NonMaxSuppression": non_max_suppression,
    "NonZero": lambda x: selection.non_zero(as_bounded(x)),
    "Unique": unique,
}
