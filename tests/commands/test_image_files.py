"""Images as programs save them, against the pixels that a viewer shows."""

import numpy as np
import pytest
from PIL import Image

from nncompiler.cli.common import CommandError
from nncompiler.cli.running.decoding import decode

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY, ALPHA = RGB[..., 0], RGB[::-1, :, 1]
DEEP = GREY.astype(np.uint16) * 257
INK = np.where(GREY > 128, 255, 0).astype(np.uint8)
ORIENTATION, PHOTOMETRIC = 0x0112, 0x0106


def image(*channels, mode=None):
    pixels = np.dstack(channels) if len(channels) > 1 else channels[0]
    return Image.frombytes(mode, (8, 6), pixels.tobytes()) if mode else Image.fromarray(pixels)


def on_white(colours, alpha):
    opacity = alpha[..., None] / 255
    return np.rint(np.atleast_3d(colours) * opacity + 255 * (1 - opacity))


def indexed():
    """RGB, with an entry of the palette for each pixel."""
    result = image(np.arange(48, dtype=np.uint8).reshape(6, 8), mode="P")
    result.putpalette(RGB.tobytes())
    return result


def without_first(pixels):
    """With the colour of the first pixel as the transparent one."""
    return on_white(pixels, 255 * np.atleast_3d(pixels != pixels[0, 0]).any(2))


@pytest.fixture
def read(tmp_path, capsys):
    def call(name, stored, options=None, mode="RGB"):
        stored.save(tmp_path / name, **options or {})
        return np.atleast_3d(decode(tmp_path / name, mode)), capsys.readouterr().err

    return call


CLEAR = {
    "rgba.png": (image(RGB, ALPHA), {}, on_white(RGB, ALPHA)),
    "rgba.tiff": (image(RGB, ALPHA), {}, on_white(RGB, ALPHA)),
    "rgba.webp": (image(RGB, ALPHA), {"lossless": True}, on_white(RGB, ALPHA)),
    "la.png": (image(GREY, ALPHA), {}, on_white(GREY, ALPHA)),
    "ink.png": (image(0 * RGB, INK), {}, 255 - INK),
    "blank.png": (image(0 * RGB, 0 * INK), {}, 255),
    "palette.png": (indexed(), {"transparency": ALPHA.tobytes()}, on_white(RGB, ALPHA)),
    "palette.gif": (indexed(), {"transparency": 0}, without_first(RGB)),
    "keyed.png": (image(RGB), {"transparency": tuple(RGB[0, 0].tolist())}, without_first(RGB)),
    "keyed_grey.png": (image(GREY), {"transparency": int(GREY[0, 0])}, without_first(GREY)),
    "keyed_deep.png": (image(DEEP), {"transparency": int(DEEP[0, 0])}, without_first(GREY)),
    "bilevel.tiff": (image(INK > 0), {}, INK),
    "cmyk.tiff": (image(255 - RGB, 0 * GREY, mode="CMYK"), {}, RGB),
    "deep.png": (image(DEEP), {}, GREY),
    "deep.pgm": (image(DEEP.astype(np.int32)), {}, GREY),
    "big_endian.tiff": (image(DEEP.astype(">u2")), {}, GREY),
    "negative.tiff": (image(~DEEP), {"tiffinfo": {PHOTOMETRIC: 0}}, GREY),
    "wide.tiff": (image(DEEP.astype(np.int32)), {}, GREY),
    "turned.tiff": (image(np.rot90(RGB)), {"tiffinfo": {ORIENTATION: 6}}, RGB),
    "turned_deep.tiff": (image(np.rot90(DEEP)), {"tiffinfo": {ORIENTATION: 6}}, GREY),
}
AMBIGUOUS = {
    "chalk.png": (image(0 * RGB + 255, INK), {}, INK, "vanish on white"),
    "unused_alpha.tga": (image(RGB, 0 * ALPHA), {}, RGB, "alpha channel is ignored"),
    "bytes.png": (image(GREY.astype(np.uint16)), {}, GREY, "255 is taken for white"),
    "bytes.tiff": (image(GREY.astype(np.int32)), {}, GREY, "255 is taken for white"),
    "twelve_bits.png": (image(DEEP >> 4), {}, GREY >> 4, "nearly black"),
    "pages.tiff": (image(RGB), {"save_all": True, "append_images": [image(~RGB)]}, RGB, "only the first"),
}


@pytest.mark.parametrize("name", CLEAR)
def test_a_clear_file_is_read_without_a_word(name, read):
    stored, options, expected = CLEAR[name]
    pixels, said = read(name, stored, options)
    assert pixels.shape == RGB.shape and (pixels == np.atleast_3d(expected)).all() and not said


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_choice_is_announced(name, read):
    stored, options, expected, doubt = AMBIGUOUS[name]
    pixels, said = read(name, stored, options)
    assert (pixels == np.atleast_3d(expected)).all() and doubt in said and name in said


def test_inputs_of_one_and_four_channels(read):
    assert (read("la.png", image(GREY, ALPHA), mode="L")[0] == on_white(GREY, ALPHA)).all()
    assert (read("rgba.png", image(RGB, ALPHA), mode="RGBA")[0] == np.dstack([RGB, ALPHA])).all()
    assert (read("lab.tiff", Image.new("LAB", (8, 6), (255, 128, 128)), mode="L")[0] >= 254).all()


@pytest.mark.parametrize("pixels", [GREY / np.float32(255), GREY.astype(np.int32) << 20, GREY - np.int32(100)])
def test_an_unknown_range_is_refused(pixels, read):
    with pytest.raises(CommandError, match="no agreed range"):
        read("x.tiff", image(pixels))
