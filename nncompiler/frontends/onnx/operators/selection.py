"""Operators that keep some of their input, so that the shape of the result depends on data."""

import numpy as np

from ....ir import Node, build, require
from ....ir.build import elementwise
from ....ir.interpreter import static_value
from ....ir.measuring import Measurer
from ....ir.nn import selection
from ....ir.types import FLOAT32, INT64, format_shape
from .arguments import Table


def _along(x: Node, axis: int | None) -> tuple[Node, int]:
    return (build.reshape(x, [x.size]), 0) if axis is None else (x, build.normalize_axis(axis, x.rank))


def compress(x: Node, condition: Node, *, axis: int | None = None, measure: Measurer) -> Node:
    require(condition.rank == 1, f"its 'condition' must have rank 1, not {condition.rank}")
    data, along = _along(x, axis)
    return selection.compress(data, condition, along, measure)


def unique(x: Node, *, axis: int | None = None, sorted: int, measure: Measurer) -> list[Node]:
    return selection.unique(*_along(x, axis), measure, is_sorted=bool(sorted))


def _single(value: Node | None, default: Node, name: str) -> Node:
    node = value or default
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
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    threshold: Node | None = None,
    *,
    center_point_box: int,
    measure: Measurer,
) -> Node:
    mismatch = f"boxes {format_shape(boxes.shape)} do not fit scores {format_shape(scores.shape)}"
    require(scores.rank == 3, mismatch)
    boxes = build.expect(boxes, (scores.shape[0], scores.shape[2], 4), mismatch)
    require(center_point_box in (0, 1), f"center_point_box must be 0 or 1, not {center_point_box}")

    ratio = _single(overlap, build.constant(0, FLOAT32), "iou_threshold")
    if (value := static_value(ratio)) is not None:
        require(0 <= value <= 1, f"its 'iou_threshold' must lie between 0 and 1, and is {value}")
    limit = _single(most, build.constant(0, INT64), "max_output_boxes_per_class")
    if threshold is not None:
        scores = build.where(elementwise("lt", _single(threshold, ratio, "score_threshold"), scores), scores, np.nan)
    return selection.suppress(scores, _corners(boxes, are_centred=bool(center_point_box)), ratio, limit, measure)


OPERATORS: Table = {
    "Compress": compress,
    "NonMaxSuppression": non_max_suppression,
    "NonZero": lambda x, *, measure: selection.non_zero(x, measure),
    "Unique": unique,
}
