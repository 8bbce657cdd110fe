"""The layers of the SSD fork of Caffe. A box is (left, top, right, bottom), in fractions of the image."""

from collections.abc import Sequence
from math import inf, nan, sqrt
from typing import Literal, TypeAlias

import numpy as np

from ...ir import Monoid, Node, build, nn, require
from ...ir.build import elementwise, take_along, where
from ...ir.measuring import Measurer
from ...ir.nn import selection
from ...ir.ops import Suppress
from ...ir.types import FLOAT32, INT32, format_shape
from ..common.lowering import Weights

Coding: TypeAlias = Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"]

_LOWEST = float(np.finfo(FLOAT32).min)


def normalize(
    x: Node, *, weights: Weights, across_spatial: bool = True, channel_shared: bool = True, eps: float = 1e-10
) -> Node:
    require(x.rank >= 2, f"its bottom, {format_shape(x.shape)}, has no channels")
    (scale,) = weights([() if channel_shared else (x.shape[1],)])
    norm = elementwise("sqrt", nn.total(x * x, range(1, x.rank if across_spatial else 2)) + eps)
    return x / norm * (scale if channel_shared else nn.per_channel(scale, x))


def _pair(name: str, both: float | None, width: float | None, height: float | None) -> Sequence[float]:
    """A setting for the two axes, as (x, y), or nothing if it is left out."""
    require(both is None or width is height is None, f"its {name} is given both ways")
    given = [value for value in (both, both, width, height) if value is not None]
    require(len(given) != 1 and all(value > 0 for value in given), f"its {name} must be positive along both axes")
    return given


def _prior_sizes(
    min_size: Sequence[float], max_size: Sequence[float], aspect_ratio: Sequence[float], *, flip: bool
) -> list[tuple[float, float]]:
    """The width and the height of each prior of one cell, in pixels. Caffe drops the fractions of the given sizes."""
    is_positive = all(0 < value < inf for value in (*min_size, *max_size, *aspect_ratio))
    require(is_positive, "its sizes and aspect ratios must be positive")
    is_paired = len(max_size) == len(min_size) and all(np.greater(max_size, min_size))
    require(is_paired or not max_size, "it needs a larger max_size for each min_size, or none at all")
    ratios = [1.0]
    for ratio in aspect_ratio:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes: list[tuple[float, float]] = []
    for at, side in enumerate(map(int, min_size)):
        squares = [side, sqrt(side * int(max_size[at]))] if max_size else [side]
        sizes += [(square, square) for square in squares]
        sizes += [(side * sqrt(ratio), side / sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def prior_box(
    features: Node,
    image: Node | None = None,
    *,
    min_size: Sequence[float],
    max_size: Sequence[float] = (),
    aspect_ratio: Sequence[float] = (),
    flip: bool = True,
    clip: bool = False,
    variance: Sequence[float] = (0.1,),
    img_size: int | None = None,
    img_h: int | None = None,
    img_w: int | None = None,
    step: float | None = None,
    step_h: float | None = None,
    step_w: float | None = None,
    offset: float = 0.5,
) -> Node:
    """The priors of every cell, and their variances, as [1, 2, 4 * priors]. Its bottoms lend only their shapes."""
    require(features.rank == 4 and (image is None or image.rank == 4), "its bottoms must have four axes")
    require(len(variance) in (1, 4) and min(variance) > 0, "it needs one positive variance, or four")
    pixels = _pair("image size", img_size, img_w, img_h) or (image.shape[:1:-1] if image else ())
    require(pixels, "it needs the image as its second bottom, or else img_size")
    steps = _pair("step", step, step_w, step_h) or np.divide(pixels, features.shape[:1:-1])
    rows, columns = np.indices(features.shape[2:]).reshape(2, -1, 1)
    centres = (np.stack([columns, rows], -1) + offset) * steps
    reach = np.array(_prior_sizes(min_size, max_size, aspect_ratio, flip=flip)) / 2
    boxes = np.concatenate([(centres - reach) / pixels, (centres + reach) / pixels], -1)
    priors = np.stack(np.broadcast_arrays(boxes.clip(0, 1) if clip else boxes, variance))
    return build.constant(priors.reshape(1, 2, -1), FLOAT32)


def _decoded(offsets: Node, priors: Node, coding: Coding) -> Node:
    """The boxes that lie at these offsets from their priors. All three have their coordinates last."""
    low, high = nn.split(priors, -1, [1, 1])
    size = high - low
    if coding != "CENTER_SIZE":
        return priors + (offsets if coding == "CORNER" else offsets * build.concat([size, size], -1))
    shift, growth = nn.split(offsets, -1, [1, 1])
    centre, reach = shift * size + (low + high) * 0.5, elementwise("exp", growth) * size * 0.5
    return build.concat([centre - reach, centre + reach], -1)


def _taken(fields: Sequence[Node], places: Node) -> list[Node]:
    """The elements at `places` along the last axis of each field."""
    return [take_along(build.broadcast(x, (*places.shape[:-1], 1)), places, -1) for x in fields]


def _best(scores: Node, count: int) -> Node:
    """The places of the highest scores along the last axis, from the highest down. A NaN comes last."""
    return build.argsort(where(nn.is_nan(scores), -inf, scores), -1, count, descending=True)


def _survivors(scores: Node, corners: Sequence[Node], overlap: float, top_k: int, most: int) -> list[Node]:
    """The score and the corners of up to `most` boxes that suppression picks from the `top_k` best of each line.

    Here and below, a score of NaN marks a place that holds no box.
    """
    if 0 < top_k < scores.shape[-1]:
        scores, *corners = _taken([scores, *corners], _best(scores, top_k))
    count = min(most, scores.shape[-1]) if most > 0 else scores.shape[-1]
    picks = build.apply(Suppress(2, count), scores, *corners, build.constant([[[overlap]]], FLOAT32))
    scores, *corners = _taken([scores, *corners], elementwise("max", picks, 0))
    return [where(elementwise("lt", picks, 0), nan, scores), *corners]


def _table(labels: Node, scores: Node, corners: Sequence[Node], most: int) -> Node:
    """A row for each of the `most` best boxes of each image, in the order in which they come.

    If there is no box at all, each image gets a row that holds its number and then -1.
    """
    fields = [nn.flatten(build.broadcast(x, scores.shape)) for x in (labels, scores, *corners)]
    if 0 < most < fields[0].shape[1]:
        best = _best(fields[1], most)
        fields = _taken(fields, take_along(best, build.argsort(best, 1, most), 1))
    images = build.constant(np.arange(scores.shape[0])[:, np.newaxis], FLOAT32)
    rows = build.concat([build.reshape(build.broadcast(x, fields[0].shape), (-1, 1)) for x in (images, *fields)], 1)
    is_box = build.reshape(elementwise("not", nn.is_nan(fields[1])), [-1])
    is_blank = build.broadcast(elementwise("not", build.reduce(Monoid.MAX, is_box, [0])), images.shape[:1])
    rows = build.concat([rows, build.pad(images, [(0, 0), (0, 6)], fill=-1)], 0)
    return selection.compress(rows, build.concat([is_box, is_blank], 0), 0, Measurer(None, "DetectionOutput"))


def detection_output(
    locations: Node,
    confidences: Node,
    priors: Node,
    *,
    num_classes: int,
    share_location: bool = True,
    background_label_id: int = 0,
    code_type: Coding = "CORNER",
    variance_encoded_in_target: bool = False,
    clip: bool = False,
    confidence_threshold: float = _LOWEST,
    nms_threshold: float = 0.3,
    eta: float = 1,
    top_k: int = -1,
    keep_top_k: int = -1,
) -> Node:
    """Rows of (image, label, score, left, top, right, bottom), as [1, 1, rows, 7], by image, label and then score."""
    require(priors.rank > 2 and priors.shape[1] == 2, f"priors {format_shape(priors.shape)} must be 1x2xN")
    batch, count = confidences.shape[:1], priors.size // priors.shape[0] // 8
    for name, x, each in (
        ("locations", locations, 4 if share_location else 4 * num_classes),
        ("confidences", confidences, num_classes),
    ):
        fits = x.rank > 1 and nn.flatten(x).shape == (*batch, count * each)
        require(fits, f"{name} {format_shape(x.shape)} do not hold {each} for each image and each of {count} priors")
    require(nms_threshold >= 0, "its nms_threshold must not be negative")
    require(eta == 1 or nms_threshold <= 0.5, "an eta other than 1 is not supported with an nms_threshold above 0.5")
    require(top_k and keep_top_k, "with a top_k or a keep_top_k of 0 it detects nothing")
    labels = build.constant([label for label in range(num_classes) if label != background_label_id], INT32)
    require(labels.size, "it has no class but the background")

    def by_class(x: Node, *trailing: int) -> Node:
        return build.move_axis(build.reshape(x, (*batch, count, -1, *trailing)), 2, 1)

    anchors, variances = nn.split(build.reshape(build.slice_axis(priors, 0, 0, 1), (2, count, 4)), 0, [1, 1])
    offsets = by_class(locations, 4) if share_location else build.gather(by_class(locations, 4), labels, 1)
    boxes = _decoded(offsets if variance_encoded_in_target else offsets * variances, anchors, code_type)
    corners = [build.squeeze(x, [-1]) for x in nn.split(nn.clip(boxes, 0, 1) if clip else boxes, -1, [1] * 4)]
    scores = build.gather(by_class(confidences), labels, 1)
    scores = where(elementwise("lt", confidence_threshold, scores), scores, nan)
    scores, *corners = _survivors(scores, corners, nms_threshold, top_k, keep_top_k)
    table = _table(build.cast(build.unsqueeze(labels, [1]), FLOAT32), scores, corners, keep_top_k)
    return build.unsqueeze(table, [0, 1])
