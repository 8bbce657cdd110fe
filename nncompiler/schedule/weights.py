"""The places of the weights: every packed constant once, aligned, in segments that each fit one device buffer."""

import hashlib
import zlib
from collections.abc import Hashable
from typing import BinaryIO

import numpy as np

from ..ir import Array
from ..schedule.storage import ALIGNMENT, Weights

Place = tuple[int, int]  # A segment, and a byte offset within it.


class WeightFile:
    """Constants are packed, written and forgotten piece by piece, so that memory never holds two copies of a model.

    Each form of a bundle has its own places, in one stream. `offsets` says where that holds what, by digest.
    """

    def __init__(self, stream: BinaryIO, largest_segment: int, offsets: dict[bytes, int]) -> None:
        self._stream, self._largest_segment, self._offsets = stream, largest_segment, offsets
        self.segments: list[int] = []
        self.extents: list[list[int]] = []  # The offset and size of each run of the stream that the segments join.
        self.images: dict[tuple[int, int], int] = {}  # The number of each, by its segment and the bytes of a pixel.
        self.checksum = 0
        self._by_recipe: dict[Hashable, tuple[Array, Place]] = {}
        self._by_content: dict[bytes, Place] = {}

    def place(self, constant: Weights) -> Place:
        recipe = constant.key
        if recipe not in self._by_recipe:
            self._by_recipe[recipe] = constant.value, self._append(constant)  # Holding the value keeps its id taken.
        return self._by_recipe[recipe][1]

    def image(self, segment: int, pixel: int) -> int:
        return self.images.setdefault((segment, pixel), len(self.images))

    def _append(self, constant: Weights) -> Place:
        """If the same bytes turn out to be in the file already, the new ones are taken back."""
        start, digest, checksum = self._stream.tell(), hashlib.sha256(), self.checksum
        for piece in constant.pieces():
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
            self._stream.write(data)
            digest.update(data)
            checksum = zlib.crc32(data, checksum)
        if (content := digest.digest()) in self._by_content:
            self._stream.truncate(self._stream.seek(start))
            return self._by_content[content]
        padding = bytes((start - self._stream.tell()) % ALIGNMENT)
        self._stream.write(padding)
        self.checksum, size = zlib.crc32(padding, checksum), self._stream.tell() - start
        if (offset := self._offsets.setdefault(content, start)) != start:
            self._stream.truncate(self._stream.seek(start))
        if not self.segments or self.segments[-1] + size > self._largest_segment:
            self.segments.append(0)
        if not self.segments[-1] or sum(self.extents[-1]) != offset:
            self.extents.append([offset, 0])
        self.extents[-1][1] += size
        self._by_content[content] = len(self.segments) - 1, self.segments[-1]
        self.segments[-1] += size
        return self._by_content[content]
