"""Resize and Upsample.

Sizes and positions are rounded to float32, the type of `scales`, as onnxruntime rounds them. A scale such as 0.7 is
not exact, and in float64 its error would survive to move a size or a nearest pixel by one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import starmap
from typing import TypeAlias

import numpy as np

from ....ir import Node, build, nn, require
from ....ir.build import cast, constant, elementwise, where
from ....ir.interpreter import static_value
from ....ir.measuring import Measurer
from ....ir.nn.resizing import Filter
from ....ir.sizes import Extent, at_least, content, high, is_live, low, maximum
from ....ir.types import BOOL, FLOAT32, FLOAT64, INT64, ceil_div, replaced
from .arguments import EXTENT_LIMIT, Floats, Table, choose, counted, distinct_axes, ints, known


@dataclass(frozen=True)
class Stretch:
    """How one axis goes from `extent` to `size`. `region` is the part of the input that a crop covers.

    `scale` is a node only if it differs within the ranges of live extents.
    """

    extent: Extent
    size: Extent
    scale: Node | float
    region: tuple[float, float] = (0, 1)

    def __post_init__(self) -> None:
        fits = 0 < high(self.size) < EXTENT_LIMIT if self.extent else self.size == 0
        require(fits, f"an axis of {self.extent} cannot be resized to {self.size}")

    @property
    def is_identity(self) -> bool:
        return self.extent == 0 or self == Stretch(self.extent, self.extent, 1)

    @property
    def outputs(self) -> Node:
        return cast(build.positions(self.size), FLOAT32)

    def unless_single(self, usual: Node, single: Node) -> Node:
        """`single` if there turns out to be one output."""
        return usual if low(self.size) > 1 else where(constant(at_least(self.size, 2), BOOL), usual, single)

    def antialiased(self, filter: Filter) -> Filter:
        if not isinstance(self.scale, Node):
            return filter.stretch(1 / self.scale) if self.scale < 1 else filter
        most = maximum(ceil_div(2 * self.extent, maximum(2 * self.size - 1, 1)), 1)  # The size may be rounded up.
        return filter.stretch(elementwise("max", 1 / self.scale, 1), most)


def _float(value: Node | float) -> Node:
    return value if isinstance(value, Node) else constant(value, FLOAT32)


def _asymmetric(axis: Stretch) -> Node:
    return axis.outputs / axis.scale


def _half_pixel(axis: Stretch) -> Node:
    return (axis.outputs + 0.5) / axis.scale - 0.5


def _half_pixel_symmetric(axis: Stretch) -> Node:
    scale = _float(axis.scale)
    offset = _float(axis.extent) / 2 * (1 - _float(axis.size) / (scale * axis.extent))
    centres = cast(build.positions(axis.size), FLOAT64) + 0.5
    return cast(cast(offset, FLOAT64) + centres / cast(scale, FLOAT64) - 0.5, FLOAT32)


def _half_pixel_for_nearest(axis: Stretch) -> Node:
    """Alone among the transforms, it would move an axis whose scale turns out to be 1."""
    positions = (axis.outputs + 0.5) / axis.scale
    return (
        where(elementwise("eq", axis.scale, 1), axis.outputs, positions) if isinstance(axis.scale, Node) else positions
    )


def _align_corners(axis: Stretch) -> Node:
    return axis.outputs * (axis.extent - 1) / maximum(axis.size - 1, 1)


def _crop(axis: Stretch) -> Node:
    (start, end), last = map(_float, axis.region), axis.extent - 1
    positions = start * last + axis.outputs * (end - start) * last / maximum(axis.size - 1, 1)
    return axis.unless_single(positions, (start + end) / 2 * last)


Transform: TypeAlias = Callable[[Stretch], Node]
Rounding: TypeAlias = Callable[[Node], Node]

# Where in the input each output lies.
_TRANSFORMS: dict[str, Transform] = {
    "align_corners": _align_corners,
    "asymmetric": _asymmetric,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda axis: axis.unless_single(_half_pixel(axis), _float(0)),
    "tf_crop_and_resize": _crop,
    "tf_half_pixel_for_nn": _half_pixel_for_nearest,
}

_SLACK = 1e-6  # So that a tie is still one after the rounding errors of a scale.


def _round_up_from(threshold: float, positions: Node) -> Node:
    below = elementwise("floor", positions)
    return below + cast(elementwise("lt", threshold, positions - below), below.dtype)


_ROUNDINGS: dict[str, Rounding] = {
    "ceil": partial(elementwise, "ceil"),
    "floor": partial(elementwise, "floor"),
    "round_prefer_ceil": partial(_round_up_from, 0.5 - _SLACK),
    "round_prefer_floor": partial(_round_up_from, 0.5 + _SLACK),
}

_COMMON_SCALES: dict[str, Callable[..., float] | None] = {"stretch": None, "not_larger": min, "not_smaller": max}


def _truncated(size: Node, most: float, measure: Measurer) -> Extent:
    """A size that is computed in floats. If it has no formula in whole numbers, it is read back from the device."""
    if (value := static_value(size)) is not None:
        return int(value)
    return measure(cast(size, INT64), "size", 0, int(most * (1 + _SLACK)) + 1)[0]


def _by_scales(extents: Sequence[Extent], scales: Sequence[float], measure: Measurer) -> list[Stretch]:
    require(all(0 < scale < EXTENT_LIMIT for scale in scales), f"scales {list(scales)} are out of range")
    pairs = zip(extents, counted(scales, len(extents), "scales"), strict=True)
    return [Stretch(n, n if by == 1 else _truncated(_float(n) * by, high(n) * by, measure), by) for n, by in pairs]


def _ratio(size: Extent, extent: Extent) -> Node | float:
    if extent == 0 or not is_live(size, extent):
        return size / extent if extent else 1
    if size * content(extent) == extent * content(size):
        return content(size) / content(extent)
    return _float(1 + (size - 1) * at_least(extent, 1)) / maximum(extent, 1)


def _by_sizes(extents: Sequence[Extent], sizes: Sequence[Extent], policy: str, measure: Measurer) -> list[Stretch]:
    scales = list(map(_ratio, counted(sizes, len(extents), "sizes"), extents))
    common = choose("keep_aspect_ratio_policy", policy, _COMMON_SCALES)
    if common is None:
        return list(map(Stretch, extents, sizes, scales))
    is_fixed = not any(isinstance(scale, Node) for scale in scales)
    scale = common(scales) if is_fixed else reduce(partial(elementwise, common.__name__), map(_float, scales))
    pairs = list(zip(extents, sizes, strict=True))

    def fitted(axis: int, extent: Extent) -> Stretch:
        each = (
            high(size) * (1 if own == axis else high(extent) / max(low(n), 1)) for own, (n, size) in enumerate(pairs)
        )
        return Stretch(extent, _truncated(_float(scale) * extent + 0.5, common(each), measure), scale)

    return list(starmap(fitted, enumerate(extents)))


def _cropped(stretches: Sequence[Stretch], roi: Node | None) -> list[Stretch]:
    rank = len(stretches)
    bounds = counted(known(roi, "roi").tolist(), 2 * rank, "roi")
    require(np.isfinite(bounds).all(), f"roi {bounds} is not finite")
    regions = zip(bounds[:rank], bounds[rank:], strict=True)
    return [replace(axis, region=region) for axis, region in zip(stretches, regions, strict=True)]


def _changed(axes: Sequence[int], stretches: Sequence[Stretch]) -> dict[int, Stretch]:
    return {axis: stretch for axis, stretch in zip(axes, stretches, strict=True) if not stretch.is_identity}


def _nearest(x: Node, axis: int, stretch: Stretch, transform: Transform, rounding: Rounding) -> Node:
    """A view, if it repeats each element of a live axis. Most transforms then do so at any extent if at the largest."""
    most, factor = high(stretch.extent), high(stretch.size // stretch.extent)
    is_whole = (stretch.size, stretch.scale) == (stretch.extent * factor, factor)
    if is_whole and is_live(stretch.extent) and transform not in (_align_corners, _crop):
        sources = nn.clip(rounding(transform(Stretch(most, most * factor, factor))), 0, most - 1)
        if np.array_equal(known(sources, "scales"), np.arange(most * factor) // factor):
            return nn.repeat(x, replaced([1] * x.rank, axis, factor))
    return nn.sample(x, axis, rounding(transform(stretch)))


def _extrapolate(x: Node, stretches: Mapping[int, Stretch], value: float) -> Node:
    """Fill in the outputs of a crop that lie outside its input."""
    for axis, stretch in stretches.items():
        positions = _crop(stretch)
        is_outside = elementwise(
            "or", elementwise("lt", positions, 0), elementwise("lt", stretch.extent - 1, positions)
        )
        if (flags := static_value(is_outside)) is None or flags.any():
            x = where(nn.along(is_outside, axis, x.rank, BOOL), cast(constant(value), x.dtype), x)
    return x


def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    measure: Measurer,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    transform = choose("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMS)
    filter = choose("mode", mode, {"nearest": None, "linear": nn.LINEAR, "cubic": nn.cubic(cubic_coeff_a)})
    resized = distinct_axes(axes or range(x.rank), x.rank)
    extents, factors, targets = (
        [x.shape[axis] for axis in resized],
        known(scales, "scales").tolist(),
        ints(sizes, "sizes"),
    )
    require(bool(factors) != bool(targets), "it needs either 'scales' or 'sizes', and not both")
    if factors:
        stretches = _by_scales(extents, factors, measure)
    else:
        stretches = _by_sizes(extents, targets, keep_aspect_ratio_policy, measure)
    changed = _changed(resized, _cropped(stretches, roi) if transform is _crop else stretches)
    if filter is None:
        rounding = choose("nearest_mode", nearest_mode, _ROUNDINGS)
        for axis, stretch in changed.items():
            x = _nearest(x, axis, stretch, transform, rounding)
    else:
        filters = {
            axis: (transform(stretch), stretch.antialiased(filter) if antialias else filter)
            for axis, stretch in changed.items()
        }
        x = nn.interpolate(x, filters, exclude_outside=bool(exclude_outside))
    return _extrapolate(x, changed, extrapolation_value) if transform is _crop else x


def upsample(x: Node, scales: Floats, *, measure: Measurer, mode: str) -> Node:
    """The form before opset 11. Its nearest pixel is the one below when enlarging, and the one above when shrinking."""
    factors = known(scales, "scales").tolist()
    changed = _changed(range(x.rank), _by_scales(x.shape, factors, measure))
    if filter := choose("mode", mode, {"nearest": None, "linear": nn.LINEAR}):
        return nn.interpolate(x, {axis: (_asymmetric(stretch), filter) for axis, stretch in changed.items()})
    for axis, stretch in changed.items():
        x = _nearest(x, axis, stretch, _asymmetric, _ROUNDINGS["ceil" if factors[axis] < 1 else "floor"])
    return x


OPERATORS: Table = {"Resize": {10: upsample, 11: resize}, "Upsample": upsample}
