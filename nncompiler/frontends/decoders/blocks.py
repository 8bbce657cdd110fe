"""GGUF's tensor types as encoded weights. The codes are put in order, and never widened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from ...ir import Array, Node, build, require
from ...ir.codes import CODES
from ...ir.interpreter import static_value
from ...ir.ops import Decode
from ...ir.types import FLOAT32, UINT8, ceil_div

_CHUNK = 1 << 18  # Bytes, whose codes fit the cache.

Read = Callable[[Array], Array]  # From a vector of blocks to something that each has, in order.


def _bytes(blocks: Array, name: str) -> Array:
    return np.ascontiguousarray(blocks[name]).view(UINT8)


def _striped(name: str, bits: int, span: int) -> Read:
    """Each `span` bytes of a field hold that many numbers in their lowest `bits`, as many in the next, and so on."""

    def read(blocks: Array) -> Array:
        packed = _bytes(blocks, name)
        numbers = np.empty((packed.size // span, 8 // bits), f"V{span}")
        for stripe in range(8 // bits):
            numbers[:, stripe] = (packed >> stripe * bits & (1 << bits) - 1).view(numbers.dtype)
        return numbers.reshape(-1).view(UINT8)

    return read


def _bits(name: str) -> Read:
    return lambda blocks: np.unpackbits(_bytes(blocks, name), bitorder="little")


def _as(name: str, dtype: str) -> Read:
    return lambda blocks: _bytes(blocks, name).view(dtype)


def _sixes(which: int) -> Read:
    """Twelve bytes hold eight scales (0) and eight minima (1) of six bits. The last four of each are in two pieces."""

    def read(blocks: Array) -> Array:
        words = _bytes(blocks, "s").view("<u4").reshape(-1, 3)
        first, nibbles = words[:, which], words[:, 2] >> 4 * which & 0x0F0F0F0F
        return np.stack([first & 0x3F3F3F3F, nibbles | first >> 2 & 0x30303030], 1).view(UINT8)

    return read


_D, _M = _as("d", "<f2"), _as("m", "<f2")
_NIBBLES, _K_NIBBLES = _striped("q", 4, 16), _striped("q", 4, 32)
_K_SCALES, _K_OFFSETS = (_sixes(0), _D), (_sixes(1), lambda blocks: -_M(blocks))


@dataclass(frozen=True)
class BlockType:
    """An element is (code - zero) * scale + offset. Scales and offsets have a level for each of `lengths`."""

    code: str
    fields: Mapping[str, int] = field(default_factory=dict)  # The bytes of each, in order. A float has none.
    planes: Sequence[Read] = ()  # The codes, or their low four bits and the rest.
    zero: int = 0
    scales: Sequence[Read] = (_D,)
    offsets: Sequence[Read] = ()
    lengths: Sequence[int] = (32,)

    @property
    def layout(self) -> np.dtype[np.void]:
        return np.dtype([(name, f"V{size}") for name, size in self.fields.items()])

    def arrays(self, rows: Array) -> list[Array]:
        """The packed codes, then each level of the scales and of the offsets, with a row for each of `rows`."""
        blocks = np.ascontiguousarray(rows).reshape(-1).view(self.layout)
        numbers = reduce(lambda low, high: low | high * UINT8.type(16), (read(blocks) for read in self.planes))
        found = CODES[self.code].pack(numbers), *(read(blocks) for read in (*self.scales, *self.offsets))
        return [array.reshape(len(rows), -1) for array in found]


TYPES = {
    "F32": BlockType("float32"),
    "F16": BlockType("float16"),
    "BF16": BlockType("bfloat16"),
    "Q8_0": BlockType("int8", {"d": 2, "q": 32}, [_as("q", "u1")]),
    "Q4_0": BlockType("uint4", {"d": 2, "q": 16}, [_NIBBLES], zero=8),
    "Q4_1": BlockType("uint4", {"d": 2, "m": 2, "q": 16}, [_NIBBLES], offsets=[_M]),
    "Q5_0": BlockType("uint5", {"d": 2, "h": 4, "q": 16}, [_NIBBLES, _bits("h")], zero=16),
    "Q5_1": BlockType("uint5", {"d": 2, "m": 2, "h": 4, "q": 16}, [_NIBBLES, _bits("h")], offsets=[_M]),
    "Q4_K": BlockType("uint4", {"d": 2, "m": 2, "s": 12, "q": 128}, [_K_NIBBLES], 0, _K_SCALES, _K_OFFSETS, (32, 256)),
    "Q5_K": BlockType(
        "uint5",
        {"d": 2, "m": 2, "s": 12, "h": 32, "q": 128},
        [_K_NIBBLES, _striped("h", 1, 32)],
        scales=_K_SCALES,
        offsets=_K_OFFSETS,
        lengths=(32, 256),
    ),
    "Q6_K": BlockType(
        "uint6",
        {"q": 128, "h": 64, "s": 16, "d": 2},
        [_striped("q", 4, 64), _striped("h", 2, 32)],
        zero=32,
        scales=[_as("s", "i1"), _D],
        lengths=(16, 256),
    ),
}


def _stacked(kind: BlockType, parts: Sequence[Array]) -> list[Array]:
    """The `arrays` of all the rows, of which only a few are unpacked at once."""
    rows, done, step = sum(map(len, parts)), 0, ceil_div(_CHUNK, parts[0].shape[1])
    arrays = [np.empty((rows, x.shape[1]), x.dtype) for x in kind.arrays(parts[0][:1])]
    for chunk in (part[start : start + step] for part in parts for start in range(0, len(part), step)):
        for array, piece in zip(arrays, kind.arrays(chunk), strict=True):
            array[done : done + len(chunk)] = piece
        done += len(chunk)
    return arrays


def matrix(type_name: str, parts: Sequence[Array]) -> Node:
    """The rows of all the parts, which are bytes [rows, bytes of a row], as one Decode."""
    kind, width = TYPES[type_name], parts[0].shape[1]
    bits, zeros = CODES[kind.code].bits, np.full((1, 1), kind.zero, UINT8)
    size, length = (kind.layout.itemsize, kind.lengths[-1]) if kind.fields else (bits // 8, 1)
    require(all(part.shape[1] == width for part in parts), "matrices that are stacked have rows of different lengths")
    require(all(part.size for part in parts), "a matrix is empty")
    require(width % size == 0, f"a row of {width} bytes is not whole blocks of {type_name}")
    shape = sum(map(len, parts)), width // size * length
    if kind.fields:
        codes, scales, *rest = _stacked(kind, parts)
        op = Decode(kind.code, shape, *((1, length) for length in kind.lengths))
    else:
        codes = np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)
        op, scales, rest = Decode(kind.code, shape, (1, 1)), np.ones((1, 1), FLOAT32), []
    return op(*map(build.constant, (codes.reshape(-1), scales, zeros, *rest)))


def dequantised(type_name: str, raw: Array) -> Array:
    """The float32 values of bytes whose last axis is a row. For small tensors."""
    values = static_value(matrix(type_name, [raw.reshape(-1, raw.shape[-1])]))
    assert values is not None
    return values.reshape(*raw.shape[:-1], -1)
