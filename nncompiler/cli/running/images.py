"""Turn an image file into a batch of one, in the form that an input takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from pathlib import Path

import numpy as np
from PIL import Image

from ...ir import Array
from ...ir.types import format_shape
from ...passes.processing import channel_axis
from ..common import CommandError
from .decoding import decode
from .layout import InputSpec

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.


@dataclass(frozen=True)
class Preprocessing:
    """The image flags of nnrun."""

    resize: str | int = "crop"  # Or "stretch", or the length to scale the shorter side to before cropping.
    background: str | None = None  # A colour, as Pillow spells it.
    bgr: bool = False
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()


def read_image(path: Path, spec: InputSpec, preprocessing: Preprocessing) -> Array:
    shape = spec.shapes[0]
    axis = _channel_axis(spec)
    if axis is None or shape[axis] not in _MODES or not (spec.dtype.kind == "f" or spec.dtype == np.uint8):
        taken = f"{spec.dtype} {format_shape(shape)}"
        raise CommandError(f"input {spec.name!r} is {taken}, which is not a batch of images: give a .npy file")
    image = decode(path, _MODES[shape[axis]], preprocessing.background)
    sizes = [(shape[3], shape[2]) if axis == 1 else (shape[2], shape[1]) for shape in spec.shapes]
    size = min(sizes, key=lambda size: abs(log(size[0] / image.width)) + abs(log(size[1] / image.height)))
    pixels = np.atleast_3d(np.asarray(_resize(image, size, preprocessing.resize)))
    if preprocessing.bgr and pixels.shape[2] >= 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    values = _normalise(pixels, spec, preprocessing)
    return np.ascontiguousarray(np.moveaxis(values[np.newaxis], 3, axis), spec.dtype)


def _channel_axis(spec: InputSpec) -> int | None:
    shape = spec.shapes[0]
    if len(shape) != 4:
        return None
    return 3 if spec.dtype == np.uint8 and shape[3] in _MODES else channel_axis(shape)  # As --image leaves them.


def _resize(image: Image.Image, size: tuple[int, int], how: str | int) -> Image.Image:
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
