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
from .layout import Inlet

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.


@dataclass(frozen=True)
class Preparation:
    """The image flags of nnrun."""

    resize: str | int = "crop"  # Or "stretch", or the length to scale the shorter side to before cropping.
    background: str | None = None  # A colour, as Pillow spells it.
    bgr: bool = False
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()


def read_image(path: Path, inlet: Inlet, preparation: Preparation) -> Array:
    shape = inlet.shapes[0]
    axis = _channel_axis(inlet)
    if axis is None or shape[axis] not in _MODES or not (inlet.dtype.kind == "f" or inlet.dtype == np.uint8):
        taken = f"{inlet.dtype} {format_shape(shape)}"
        raise CommandError(f"input {inlet.name!r} is {taken}, which is not a batch of images: give a .npy file")
    image = decode(path, _MODES[shape[axis]], preparation.background)
    sizes = [(shape[3], shape[2]) if axis == 1 else (shape[2], shape[1]) for shape in inlet.shapes]
    size = min(sizes, key=lambda size: abs(log(size[0] / image.width)) + abs(log(size[1] / image.height)))
    pixels = np.atleast_3d(np.asarray(_resize(image, size, preparation.resize)))
    if preparation.bgr and pixels.shape[2] >= 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    values = _normalise(pixels, inlet, preparation)
    return np.ascontiguousarray(np.moveaxis(values[np.newaxis], 3, axis), inlet.dtype)


def _channel_axis(inlet: Inlet) -> int | None:
    shape = inlet.shapes[0]
    if len(shape) != 4:
        return None
    return 3 if inlet.dtype == np.uint8 and shape[3] in _MODES else channel_axis(shape)  # As --image leaves them.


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


def _normalise(pixels: Array, inlet: Inlet, preparation: Preparation) -> Array:
    mean, scale = preparation.mean, preparation.scale
    if inlet.dtype == np.uint8:
        if mean or scale:
            raise CommandError(f"input {inlet.name!r} takes the bytes as they are: drop --mean and --scale")
        return pixels
    for flag, values in (("--mean", mean), ("--scale", scale)):
        if len(values) not in (0, 1, pixels.shape[2]):
            raise CommandError(f"{flag} has {len(values)} values, and the input has {pixels.shape[2]} channel(s)")
    return np.asarray((pixels - np.array(mean or 0, np.float32)) * np.array(scale or 1, np.float32))
