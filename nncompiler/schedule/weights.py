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
    """Constants are packed, written and forgotten one at a time, so that memory never holds two copies of a model."""

    def __init__(self, stream: BinaryIO, largest_segment: int) -> None:
        self._stream, self._largest_segment = stream, largest_segment
        self.segments: list[int] = []
        self.checksum = 0
        self._by_recipe: dict[Hashable, tuple[Array, Place]] = {}
        self._by_content: dict[bytes, Place] = {}

    def place(self, constant: Weights) -> Place:
        recipe = constant.key
        if recipe not in self._by_recipe:
            data = np.ascontiguousarray(constant.evaluate()).reshape(-1).view(np.uint8).data
            digest = hashlib.sha256(data).digest()
            if digest not in self._by_content:
                self._by_content[digest] = self._append(data)
            self._by_recipe[recipe] = constant.value, self._by_content[digest]  # Holding the value keeps its id taken.
        return self._by_recipe[recipe][1]

    def _append(self, data: memoryview) -> Place:
        padding = bytes(-len(data) % ALIGNMENT)
        if not self.segments or self.segments[-1] + len(data) + len(padding) > self._largest_segment:
            self.segments.append(0)
        place = len(self.segments) - 1, self.segments[-1]
        for piece in (data, padding):
            self._stream.write(piece)
            self.checksum = zlib.crc32(piece, self.checksum)
            self.segments[-1] += len(piece)
        return place
