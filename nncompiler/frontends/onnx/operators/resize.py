"""Resize and Upsample.

Sizes and positions are rounded to float32, the type of `scales`, as onnxruntime rounds them. A scale such as 0.7 is
not exact, and in float64 its error would survive to move a size or a nearest pixel by one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ....ir import Array, Node, build, nn, require
from ....ir.types import BOOL, FLOAT32
from .arguments import EXTENT_LIMIT, Floats, Table, choose, counted, distinct_axes, ints, known


@dataclass(frozen=True)
class Stretch:
    """How one axis goes from `extent` to `size`. `region` is the part of the input that a crop covers."""

    extent: int
    size: int
    scale: float
    region: tuple[float, float] = (0, 1)

    def __post_init__(self) -> None:
        fits = 0 < self.size < EXTENT_LIMIT if self.extent else self.size == 0
        require(fits, f"an axis of {self.extent} cannot be resized to {self.size}")

    @property
    def is_identity(self) -> bool:
        return self.extent == 0 or self == Stretch(self.extent, self.extent, 1)

    @property
    def outputs(self) -> Array:
        return np.arange(self.size, dtype=FLOAT32)


def _asymmetric(axis: Stretch) -> Array:
    return axis.outputs / axis.scale


def _half_pixel(axis: Stretch) -> Array:
    return (axis.outputs + 0.5) / axis.scale - 0.5


def _half_pixel_symmetric(axis: Stretch) -> Array:
    offset = axis.extent / 2 * (1 - np.float32(axis.size) / (np.float32(axis.scale) * axis.extent))
    return np.asarray(offset + (np.arange(axis.size) + 0.5) / np.float32(axis.scale) - 0.5, FLOAT32)


def _crop(axis: Stretch) -> Array:
    (start, end), last = np.array(axis.region, FLOAT32), axis.extent - 1
    if axis.size == 1:
        return np.array([(start + end) / 2 * last])
    return np.asarray(start * last + axis.outputs * (end - start) * last / (axis.size - 1))


Transform: TypeAlias = Callable[[Stretch], Array]

# Where in the input each output lies.
_TRANSFORMS: dict[str, Transform] = {
    "align_corners": lambda axis: axis.outputs * (axis.extent - 1) / max(axis.size - 1, 1),
    "asymmetric": _asymmetric,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda axis: _half_pixel(axis) if axis.size > 1 else axis.outputs,
    "tf_crop_and_resize": _crop,
    "tf_half_pixel_for_nn": lambda axis: (axis.outputs + 0.5) / axis.scale,
}

_HALF = np.float64(0.5 + 1e-6)  # A little more, so that a tie is still one after the rounding errors of a scale.

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda positions: np.floor(positions + _HALF),
    "round_prefer_floor": lambda positions: np.ceil(positions - _HALF),
}

_COMMON_SCALES: dict[str, Callable[[list[float]], float] | None] = {
    "stretch": None,
    "not_larger": min,
    "not_smaller": max,
}


def _by_scales(extents: Sequence[int], scales: Sequence[float]) -> list[Stretch]:
    require(all(0 < scale < EXTENT_LIMIT for scale in scales), f"scales {list(scales)} are out of range")
    pairs = zip(extents, counted(scales, len(extents), "scales"), strict=True)
    return [Stretch(n, n if scale == 1 else int(np.float32(scale) * n), scale) for n, scale in pairs]


def _by_sizes(extents: Sequence[int], sizes: Sequence[int], policy: str) -> list[Stretch]:
    pairs = zip(extents, counted(sizes, len(extents), "sizes"), strict=True)
    scales = [size / extent if extent else 1 for extent, size in pairs]
    if common := choose("keep_aspect_ratio_policy", policy, _COMMON_SCALES):
        scale = common(scales)
        return [Stretch(extent, int(np.float32(scale) * extent + 0.5), scale) for extent in extents]
    return list(map(Stretch, extents, sizes, scales))


def _cropped(stretches: Sequence[Stretch], roi: Node | None) -> list[Stretch]:
    rank = len(stretches)
    bounds = counted(known(roi, "roi").tolist(), 2 * rank, "roi")
    require(np.isfinite(bounds).all(), f"roi {bounds} is not finite")
    regions = zip(bounds[:rank], bounds[rank:], strict=True)
    return [
        Stretch(axis.extent, axis.size, axis.scale, region) for axis, region in zip(stretches, regions, strict=True)
    ]


def _changed(axes: Sequence[int], stretches: Sequence[Stretch]) -> dict[int, Stretch]:
    return {axis: stretch for axis, stretch in zip(axes, stretches, strict=True) if not stretch.is_identity}


def _extrapolate(x: Node, stretches: Mapping[int, Stretch], value: float) -> Node:
    """Fill in the outputs of a crop that lie outside its input."""
    for axis, stretch in stretches.items():
        positions = _crop(stretch)
        if (is_outside := (positions < 0) | (positions > stretch.extent - 1)).any():
            x = build.where(nn.along(is_outside, axis, x.rank, BOOL), build.cast(build.constant(value), x.dtype), x)
    return x


def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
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
    stretches = _by_scales(extents, factors) if factors else _by_sizes(extents, targets, keep_aspect_ratio_policy)
    changed = _changed(resized, _cropped(stretches, roi) if transform is _crop else stretches)
    if filter is None:
        rounding = choose("nearest_mode", nearest_mode, _ROUNDINGS)
        for axis, stretch in changed.items():
            x = nn.sample(x, axis, rounding(transform(stretch)))
    else:
        filters = {
            axis: (transform(stretch), filter.stretch(1 / stretch.scale) if antialias and stretch.scale < 1 else filter)
            for axis, stretch in changed.items()
        }
        x = nn.interpolate(x, filters, exclude_outside=bool(exclude_outside))
    return _extrapolate(x, changed, extrapolation_value) if transform is _crop else x


def upsample(x: Node, scales: Floats, *, mode: str) -> Node:
    """The form before opset 11. Its nearest pixel is the one below when enlarging, and the one above when shrinking."""
    changed = _changed(range(x.rank), _by_scales(x.shape, known(scales, "scales").tolist()))
    if filter := choose("mode", mode, {"nearest": None, "linear": nn.LINEAR}):
        return nn.interpolate(x, {axis: (_asymmetric(stretch), filter) for axis, stretch in changed.items()})
    for axis, stretch in changed.items():
        x = nn.sample(x, axis, _ROUNDINGS["ceil" if stretch.scale < 1 else "floor"](_asymmetric(stretch)))
    return x


OPERATORS: Table = {"Resize": {10: upsample, 11: resize}, "Upsample": upsample}
