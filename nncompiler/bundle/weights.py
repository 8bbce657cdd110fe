"""weights.bin: every packed constant once, aligned, in segments that each fit one device buffer."""

import hashlib
import zlib
from collections.abc import Hashable
from typing import Any, BinaryIO

import numpy as np

from ..ir import Array
from ..schedule.storage import ALIGNMENT, PackedConstant

Place = tuple[int, int]  # A segment, and a byte offset within it.


class WeightFile:
    """Constants are packed, written and forgotten one at a time, so that memory never holds two copies of a model."""

    def __init__(self, stream: BinaryIO, largest_segment: int) -> None:
        self._stream, self._largest_segment = stream, largest_segment
        self._segments: list[int] = []
        self._checksum = 0
        self._by_recipe: dict[Hashable, tuple[Array, Place]] = {}
        self._by_content: dict[bytes, Place] = {}

    def place(self, constant: PackedConstant) -> Place:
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
        if not self._segments or self._segments[-1] + len(data) + len(padding) > self._largest_segment:
            self._segments.append(0)
        place = len(self._segments) - 1, self._segments[-1]
        for piece in (data, padding):
            self._stream.write(piece)
            self._checksum = zlib.crc32(piece, self._checksum)
            self._segments[-1] += len(piece)
        return place

    def describe(self) -> dict[str, Any]:
        return {"segments": self._segments, "crc32": self._checksum}
