"""Weights through an image over their buffer, for a GPU whose texture path is its fastest.

A pixel is raw bits: four 32-bit channels, or four of 16 bits where a load takes only 8 bytes.
"""

from collections.abc import Mapping

from ..ir import DType
from ..ir.index import Affine
from ..ir.types import FLOAT32, HALVES, INT32
from ..schedule.storage import Buffer, PackedConstant

WIDEST_PIXEL = 16  # Bytes.
_PIXELS = WIDEST_PIXEL, 8


def pixel_for(offset: Affine, width: int, dtype: DType) -> int:
    """The bytes of the largest pixels of which this vector is a whole number, or 0."""
    if dtype not in (FLOAT32, INT32, *HALVES):
        return 0
    start, size = offset.alignment * dtype.itemsize, width * dtype.itemsize
    return next((pixel for pixel in _PIXELS if start % pixel == 0 == size % pixel), 0)


def as_images(pixels: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """Of a product's buffers, the packed weights that it reads only in whole pixels."""

    def is_packed(buffer: Buffer) -> bool:
        constant = buffer.constant
        return bool(constant) and not (isinstance(constant, PackedConstant) and len(constant.recipe.nodes) == 1)

    return {buffer: pixel for buffer, pixel in pixels.items() if pixel and is_packed(buffer)}
