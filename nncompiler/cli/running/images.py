"""Turn an image file into a batch of one, in the form that an input takes."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import log
from pathlib import Path

import numpy as np
from PIL import Image

from ...ir import Array
from ...ir.types import format_shape
from ...passes.processing import channel_axis
from ..common import CommandError, warn
from .decoding import decode
from .layout import InputSpec

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.
_LONGEST_SIDE = 1 << 31


@dataclass(frozen=True)
class Preprocessing:
    """The image flags of nnrun."""

    resize: str | int | None = None  # "crop", "stretch", or the length to scale the shorter side to before cropping.
    background: str | None = None  # A colour, as Pillow spells it.
    bgr: bool = False
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()


def read_image(path: Path, spec: InputSpec, preprocessing: Preprocessing) -> Array:
    shape = spec.bound
    axis = _channel_axis(spec)
    if axis is None or shape[axis] not in _MODES or not (spec.dtype.kind == "f" or spec.dtype == np.uint8):
        taken = f"{spec.dtype} {format_shape(shape)}"
        raise CommandError(f"input {spec.name!r} is {taken}, which is not a batch of images: give a .npy file")
    image = decode(path, _MODES[shape[axis]], preprocessing.background)
    served = [(shape[3], shape[2]) if axis == 1 else (shape[2], shape[1]) for shape in spec.shapes]
    sizes = [_served_size(image.size, sides, preprocessing.resize) for sides in served]
    size = min(sizes, key=lambda size: abs(log(size[0] / image.width)) + abs(log(size[1] / image.height)))
    has_range = any(isinstance(side, range) for sides in served for side in sides)
    if has_range and size != image.size and preprocessing.resize is None:
        own, taken = format_shape(image.size[::-1]), format_shape(size[::-1])
        warn(path, f"the bundle does not serve {own}, so it is scaled and cropped to {taken}: --resize chooses")
    pixels = np.atleast_3d(np.asarray(_resize(image, size, preprocessing.resize)))
    if preprocessing.bgr and pixels.shape[2] >= 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    values = _normalise(pixels, spec, preprocessing)
    return np.ascontiguousarray(np.moveaxis(values[np.newaxis], 3, axis), spec.dtype)


def _channel_axis(spec: InputSpec) -> int | None:
    shape = spec.bound
    if len(shape) != 4:
        return None
    return 3 if spec.dtype == np.uint8 and shape[3] in _MODES else channel_axis(shape)  # As --image leaves them.


def _served_size(own: tuple[int, int], sides: Sequence[int | range | None], how: str | int | None) -> tuple[int, int]:
    """The width and height that a plan takes for an image: its own if they are served, and else in proportion."""

    def extents(side: int | range | None) -> range:
        found = range(side, side + 1) if isinstance(side, int) else side or range(1, _LONGEST_SIDE)
        return found[1:] if found[0] == 0 and len(found) > 1 else found

    pairs = list(zip(own, map(extents, sides), strict=True))
    if isinstance(how, int):
        zoom = Fraction(how, min(own))
    else:
        zoom = min(Fraction(1), *(Fraction(served[-1], length) for length, served in pairs))
        zoom = max(zoom, *(Fraction(served[0], length) for length, served in pairs))
    width, height = (served[max(bisect_right(served, length * zoom) - 1, 0)] for length, served in pairs)
    return width, height


def _resize(image: Image.Image, size: tuple[int, int], how: str | int | None) -> Image.Image:
    """Scale the central part of the image that `how` keeps to `size`."""
    if how == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    tightest = max(size[0] / image.width, size[1] / image.height)
    zoom = how / min(image.size) if isinstance(how, int) else tightest
    if zoom < tightest:
        raise CommandError(f"--resize {how} leaves the image smaller than the input, {size[1]}x{size[0]}")
    left, top = (max(whole - part / zoom, 0) / 2 for whole, part in zip(image.size, size, strict=True))
    return image.resize(size, Image.Resampling.BILINEAR, (left, top, image.width - left, image.height - top))


def _normalise(pixels: Array, spec: InputSpec, preprocessing: Preprocessing) -> Array:
    mean, scale = preprocessing.mean, preprocessing.scale
    if spec.dtype == np.uint8:
        if mean or scale:
            raise CommandError(f"input {spec.name!r} takes the bytes as they are: drop --mean and --scale")
        return pixels
    for flag, values in (("--mean", mean), ("--scale", scale)):
        if len(values) not in (0, 1, pixels.shape[2]):
            raise CommandError(f"{flag} has {len(values)} values, and the input has {pixels.shape[2]} channel(s)")
    return np.asarray((pixels - np.array(mean or 0, np.float32)) * np.array(scale or 1, np.float32))
