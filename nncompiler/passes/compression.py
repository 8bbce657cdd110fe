"""`--quantize`: encode the weights of a float model's large products and embeddings in blocks of a few bits."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from ..ir import Array, Graph, Node, build
from ..ir.codes import CODES
from ..ir.interpreter import static_value
from ..ir.ops import Cast, Conv, ConvTranspose, Decode, Elementwise, Gather, MatMul, View
from ..ir.ops.encoded import is_decode
from ..ir.stored import arrays_of, compact_zeros, decodes_behind, is_weight
from ..ir.transform import transform, with_inputs
from ..ir.types import FLOAT16, FLOAT32, UINT8, ceil_div, round_up
from .magnitudes import LARGEST_HALF

BLOCK = 32
_FEWEST = 4096  # Elements of a weight.
_SHORTEST = BLOCK // 2  # Terms along the summed axis. With fewer, as in a first or a depthwise layer, scales take over.
_LEAST_HALF_SCALE = 2.0**-20  # A smaller half has fewer than four bits.
_CHUNK = 2048  # Blocks, which fit the cache.
_MOST_KEPT = 1 << 30  # Bytes of a file's matrices that stay in memory, to measure the loss of the outputs by.


class Format(NamedTuple):
    code: str
    zero: int
    reaches: tuple[float, ...]  # The numbers of steps below zero at which a block's largest value is tried.


FORMATS = {
    "q8": Format("int8", 0, (128.0, 127.5, 127.0, 126.5, 126.0)),
    "q4": Format("uint4", 8, (9.0, 8.6, 8.3, 8.0, 7.7, 7.4, 7.0, 6.6)),
}


def _steps(blocks: Array, factors: Array | float, bits: int) -> Array:
    steps = blocks * factors
    return np.asarray(np.rint(steps, steps).clip(-(1 << bits - 1), (1 << bits - 1) - 1, steps))


def _dots(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", a, b))


def _best_scales(blocks: Array, format: Format) -> Array:
    """For each column, of the scales that each reach rounds to and least squares then refines, the one that errs least.

    A scale takes the sign that puts the largest value below zero, where there is one step more.
    """
    lows, highs = blocks.min(0), blocks.max(0)
    peaks = np.where(highs > -lows, highs, lows)
    units = blocks / np.where(peaks == 0, 1, peaks)
    best, least = np.zeros_like(peaks), np.full_like(peaks, np.inf)
    for reach in format.reaches:
        steps = _steps(units, -reach, CODES[format.code].bits)
        scales = _dots(units, steps) / np.maximum(_dots(steps, steps), 1)
        misses = np.subtract(units, np.multiply(steps, scales, steps), steps)
        errors = _dots(misses, misses)
        best, least = np.where(errors < least, scales, best), np.minimum(errors, least)
    return np.asarray(best * peaks)


def _in_storage(scales: Array) -> Array:
    sizes = abs(scales[scales != 0])
    fits = not sizes.size or (sizes.max() <= LARGEST_HALF and np.median(sizes) >= _LEAST_HALF_SCALE)
    return scales.astype(FLOAT16) if fits else np.where(abs(scales) < np.finfo(FLOAT32).tiny, 0, scales)


@dataclass(frozen=True)
class _Encoding:
    decode: Node
    original: Node | None  # Unless there was no room to keep it.
    layer: str  # The first that reads it.
    squared_error: float
    squared_size: float

    @property
    def error(self) -> float:
        return sqrt(self.squared_error / self.squared_size) if self.squared_size else 0.0


def _encode(original: Node, rows: Callable[[int, int], Array], format: Format, layer: str) -> _Encoding | None:
    """In blocks along the last axis, unless it holds a NaN or an infinity. `rows` gives a range of those as float32."""
    *outer, length = original.shape
    code, count, step = CODES[format.code], prod(outer), round_up(ceil_div(_CHUNK * BLOCK, length), 2)

    def chunks() -> Iterator[Array]:
        for start in range(0, count, step):
            chunk = rows(start, min(start + step, count))
            yield (np.pad(chunk, [(0, 0), (0, -length % BLOCK)]) if length % BLOCK else chunk).reshape(-1, BLOCK)

    with np.errstate(invalid="ignore"):
        best = np.concatenate([_best_scales(np.ascontiguousarray(blocks.T), format) for blocks in chunks()])
    if not np.isfinite(best).all():
        return None
    scales = _in_storage(best).reshape(count, -1)
    codes, error, size = np.empty(code.nbytes(original.size), UINT8), 0.0, 0.0
    for start, blocks in zip(range(0, count, step), chunks(), strict=True):
        own = scales[start : start + step].astype(FLOAT32).reshape(-1, 1)
        steps = _steps(blocks, np.divide(1, own, np.zeros_like(own), where=own != 0), code.bits)
        numbers = (steps + format.zero).astype(np.int8).reshape(-1, round_up(length, BLOCK))[:, :length]
        codes[code.nbytes(start * length) : code.nbytes((start + step) * length)] = code.pack(numbers)
        error += np.square(blocks - steps * own, dtype=float).sum()
        size += np.square(blocks, dtype=float).sum()
    ones = (1,) * len(outer)
    arrays = codes, scales.reshape(*outer, -1), compact_zeros(format.code, np.full((*ones, 1), format.zero, UINT8))
    decode = Decode(format.code, original.shape, (*ones, BLOCK))(*map(build.constant, arrays))
    return _Encoding(decode, original, layer, float(error), float(size))


def _only_gates(node: Node, graph: Graph) -> bool:
    """Whether all that it does is multiply activations, as the rows of a table of sines do. No embedding is so used."""

    def gates(user: Node) -> bool:
        if isinstance(user.op, View | Cast):
            return _only_gates(user, graph)
        return user.op == Elementwise("mul") and any(x is not node and not is_weight(x) for x in user.inputs)

    return node not in graph.results and all(map(gates, graph.users[node]))


def _blocked_axis(node: Node, position: int, graph: Graph) -> int | None:
    """The axis of an input along which `node` sums, or along which the rows of an embedding lie."""
    rank = node.inputs[position].rank
    match node.op, position:
        case MatMul(), _:
            return rank - 1 - position
        case Conv(), 1:
            return 1
        case ConvTranspose(), 1:
            return 0
        case Gather(0, 0), 0 if rank == 2 and not _only_gates(node, graph):
            return 1
    return None


def _is_float_weight(x: Node) -> bool:
    is_wide = all(decode.inputs[0].size > decode.size for decode in decodes_behind(x) or ())
    return is_weight(x) and is_wide and x.dtype in (FLOAT16, FLOAT32) and x.size >= _FEWEST


class Compressor:
    """It encodes equal weights once, however many layers and imports of the model have them."""

    def __init__(self, format: str) -> None:
        self.format = format
        self._encodings: dict[object, _Encoding] = {}
        self._bytes_read = 0

    def __call__(self, graph: Graph) -> Graph:
        def compress(old: Node, inputs: list[Node]) -> Node:
            for position, x in enumerate(old.inputs):
                axis = _blocked_axis(old, position, graph)
                if axis is not None and _is_float_weight(x) and x.shape[axis] >= _SHORTEST and not is_weight(old):
                    inputs[position] = self._encoded(x, axis, graph.describe(old)) or inputs[position]
            return with_inputs(old, inputs)

        return transform(graph, compress)

    def matrix(self, weights: Node, layer: str) -> Node:
        """A Decode [outputs, inputs] that has just been read. A model that is encoded so is never whole in floats."""
        if not (_is_float_weight(weights) and weights.shape[1] >= _SHORTEST):
            return weights
        op, (codes, *each) = weights.op, arrays_of(weights)
        assert isinstance(op, Decode) and all(x.size == 1 for x in each)

        def rows(start: int, end: int) -> Array:
            part = replace(op, shape=(end - start, op.shape[1]))
            return part.evaluate(codes.reshape(op.shape[0], -1)[start:end].reshape(-1), *each)

        if not (found := _encode(weights, rows, FORMATS[self.format], f"layer {layer!r}")):
            return weights
        self._encodings[found.decode], self._bytes_read = found, self._bytes_read + codes.size
        if self._bytes_read > _MOST_KEPT:
            self._encodings = {key: replace(x, original=None) for key, x in self._encodings.items()}
        return found.decode

    def _encoded(self, weights: Node, axis: int, layer: str) -> Node | None:
        moved = build.move_axis(weights, axis, -1)
        original = build.reshape(moved, [*([n for n in moved.shape[:-1] if n != 1] or [1]), moved.shape[-1]])
        rows = np.ascontiguousarray(static_value(original), FLOAT32).reshape(-1, moved.shape[-1])
        key = original.shape, hashlib.sha256(rows.data).digest()
        if key not in self._encodings:
            if not (found := _encode(original, lambda start, end: rows[start:end], FORMATS[self.format], layer)):
                return None
            self._encodings[key] = found
        shared = self._encodings[key].decode
        own = build.cast(shared.op(*shared.inputs), weights.dtype)  # Each layer has a node of its own.
        return build.move_axis(build.reshape(own, moved.shape), -1, axis)

    def _used(self, graph: Graph) -> dict[Node, _Encoding]:
        """By their codes."""
        codes = {node.inputs[0] for node in graph.nodes if is_decode(node)}
        return {x: found for found in self._encodings.values() if (x := found.decode.inputs[0]) in codes}

    def restored(self, graph: Graph) -> Graph | None:
        """A graph that this gave, with the weights that it had before, if they were kept."""
        originals = {codes: found.original for codes, found in self._used(graph).items()}

        def restore(old: Node, inputs: list[Node]) -> Node:
            original = originals.get(old.inputs[0]) if old.inputs else None
            return Cast(FLOAT32)(original) if original else with_inputs(old, inputs)

        return transform(graph, restore) if all(originals.values()) else None

    def loss(self, graph: Graph) -> "Loss":
        """In the weights of a graph that this gave."""
        used = list(self._used(graph).values())
        if not used:
            return Loss(self.format)
        worst = max(used, key=lambda found: found.error)
        error, size = sum(x.squared_error for x in used), sum(x.squared_size for x in used)
        whole = replace(worst, squared_error=error, squared_size=size)
        return Loss(self.format, len(used), whole.error, (worst.layer, worst.error))


@dataclass(frozen=True)
class Loss:
    """What encoding cost. Each error is the norm of the difference over that of the float model's values."""

    format: str
    tensors: int = 0
    weights: float = 0.0
    worst: tuple[str, float] | None = None  # The layer whose weights err most.
    output: tuple[str, float] | None = None  # The output that does, on a seeded input.
