"""Decode an image file as a viewer would show it: upright, with 8 bits a channel, and on an opaque background."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ..common import CommandError, warn

_FAINT = 16  # A difference of fewer levels than this, out of 256, is hardly seen.
_WHITE_IS_ZERO = 0  # One of TIFF's photometric interpretations.
_WHOLE_IN_FIRST_FRAME = ("MPO", "PSD")  # The other frames are a camera's previews, or layers.


def decode(path: Path, mode: str, background: str | None = None) -> Image.Image:
    """The image in mode L, RGB or RGBA. Only the last keeps its transparency."""
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is stored sideways.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file, Image.open(file) as stored:
            if getattr(stored, "is_animated", False) and stored.format not in _WHOLE_IN_FIRST_FRAME:
                warn(path, "it has several frames or pages, and only the first is read")
            image = _in_bytes(stored, path).convert("RGBA")
    except UnidentifiedImageError:
        raise CommandError("this is not a .npy file, a .npz file or an image that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise CommandError(getattr(error, "strerror", None) or f"the image cannot be decoded: {error}") from None
    return image if mode == "RGBA" else _flatten(image, background, path).convert(mode)


def _in_bytes(stored: Image.Image, path: Path) -> Image.Image:
    """The upright image, with 8 bits a channel."""
    is_deep = ";16" in str(getattr(stored, "tile", ""))  # Pillow drops the low byte of colours as it loads them.
    image = ImageOps.exif_transpose(stored) or stored
    if image.mode == "F":
        raise CommandError("its pixels are floating point, with no agreed range: give a .npy file")
    if image.mode.startswith("I"):
        image, is_deep = _narrow_grey(image, getattr(stored, "tag_v2", {}), path), True
    if is_deep and np.asarray(image.convert("RGB")).max() < _FAINT:
        warn(path, "it uses so little of its 16-bit range that it is nearly black: stretch it, or give a .npy file")
    return image


def _narrow_grey(image: Image.Image, tags: dict[int, object], path: Path) -> Image.Image:
    """Pillow's own conversion would clip every level above 255, and not scale it."""
    levels = np.asarray(image)
    if levels.min() < 0 or levels.max() > 0xFFFF:
        raise CommandError("its pixels are negative or need over 16 bits, with no agreed range: give a .npy file")
    bits = 12 if tags.get(TiffImagePlugin.BITSPERSAMPLE) == (12,) else 16
    if 0 < levels.max() <= 0xFF:
        warn(path, "its pixels have more than 8 bits but none is above 255, so 255 is taken for white")
        bits = 8
    grey = (levels >> (bits - 8)).astype(np.uint8)
    narrow = Image.fromarray(~grey if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else grey)
    if "transparency" in image.info:
        narrow.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return narrow


def _flatten(image: Image.Image, background: str | None, path: Path) -> Image.Image:
    """The colour that is stored under a transparent pixel is arbitrary, and most often black, like the ink."""

    def over(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    least, most = image.getchannel("A").getextrema()
    if least == 0xFF:
        return image
    if most == 0 and _contrast(image.convert("RGB")):
        warn(path, "every pixel is transparent, so its alpha channel is ignored")
        return image
    flat = over(background or "white")
    if not background and _contrast(flat) < _FAINT <= _contrast(dark := over("black")):
        warn(path, "it would vanish on white, so its transparent parts are black: --background chooses")
        return dark
    return flat


def _contrast(image: Image.Image) -> int:
    return int(np.ptp(np.asarray(image), axis=(0, 1)).max())
