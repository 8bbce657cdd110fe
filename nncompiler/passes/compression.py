"""`--quantize`: encode the weights of a float model's large products and embeddings in blocks of a few bits."""

import hashlib
from dataclasses import dataclass, replace
from math import sqrt
from typing import NamedTuple

import numpy as np

from ..ir import Array, Graph, Node, build, nn
from ..ir.codes import CODES
from ..ir.interpreter import static_value
from ..ir.ops import Cast, Conv, ConvTranspose, Elementwise, Gather, MatMul, View
from ..ir.ops.encoded import is_decode
from ..ir.stored import decodes_behind, is_weight
from ..ir.types import FLOAT16, FLOAT32, UINT8
from .magnitudes import LARGEST_HALF
from .rewrite import transform, with_inputs

BLOCK = 32
_FEWEST = 4096  # Elements of a weight.
_SHORTEST = BLOCK // 2  # Terms along the summed axis. With fewer, as in a first or a depthwise layer, scales take over.
_LEAST_HALF_SCALE = 2.0**-20  # A smaller half has fewer than four bits.
_CHUNK = 2048  # Blocks, which fit the cache.


class Format(NamedTuple):
    code: str
    zero: int
    reaches: tuple[float, ...]  # The numbers of steps below zero at which a block's largest value is tried.


FORMATS = {
    "q8": Format("int8", 0, (128.0, 127.5, 127.0, 126.5, 126.0)),
    "q4": Format("uint4", 8, (9.0, 8.6, 8.3, 8.0, 7.7, 7.4, 7.0, 6.6)),
}


def _steps(blocks: Array, scales: Array, bits: int) -> Array:
    steps = blocks * np.divide(1, scales, np.zeros_like(scales), where=scales != 0)
    return np.asarray(np.rint(steps, steps).clip(-(1 << bits - 1), (1 << bits - 1) - 1, steps))


def _dots(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", a, b))[:, None]


def _best_scales(blocks: Array, format: Format) -> Array:
    """Of the scales that each reach rounds to and least squares then refines, the one that errs least.

    A scale takes the sign that puts the largest value below zero, where there is one step more.
    """
    peaks = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1)
    units = blocks / np.where(peaks == 0, 1, peaks)
    best, least = np.zeros_like(peaks), np.full_like(peaks, np.inf)
    for reach in format.reaches:
        steps = _steps(units, np.full_like(peaks, -1 / reach), CODES[format.code].bits)
        scales = _dots(units, steps) / np.maximum(_dots(steps, steps), 1)
        misses = units - steps * scales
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
    original: Node
    layer: str  # The first that reads it.
    squared_error: float
    squared_size: float

    @property
    def error(self) -> float:
        return sqrt(self.squared_error / self.squared_size) if self.squared_size else 0.0


def _encode(original: Node, rows: Array, format: Format, layer: str) -> _Encoding:
    """In blocks along the last axis."""
    *outer, length = rows.shape
    blocks = np.pad(rows, [*[(0, 0)] * len(outer), (0, -length % BLOCK)]).reshape(-1, BLOCK)
    chunks = [slice(start, start + _CHUNK) for start in range(0, len(blocks), _CHUNK)]
    scales = _in_storage(np.concatenate([_best_scales(blocks[chunk], format) for chunk in chunks]))
    numbers, error, size = np.empty(blocks.shape, np.int8), 0.0, 0.0
    for chunk in chunks:
        values, own = blocks[chunk], scales[chunk].astype(FLOAT32)
        steps = _steps(values, own, CODES[format.code].bits)
        numbers[chunk] = steps + format.zero
        error += np.square(values - steps * own, dtype=float).sum()
        size += np.square(values, dtype=float).sum()
    ones = (1,) * len(outer)
    arrays = (
        numbers.reshape(*outer, -1)[..., :length],
        scales.reshape(*outer, -1),
        np.full((*ones, 1), format.zero, UINT8),
    )
    return _Encoding(nn.decode(format.code, *arrays, (*ones, BLOCK)), original, layer, float(error), float(size))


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

    def __call__(self, graph: Graph) -> Graph:
        def compress(old: Node, inputs: list[Node]) -> Node:
            for position, x in enumerate(old.inputs):
                axis = _blocked_axis(old, position, graph)
                if axis is not None and _is_float_weight(x) and x.shape[axis] >= _SHORTEST and not is_weight(old):
                    inputs[position] = self._encoded(x, axis, graph.describe(old)) or inputs[position]
            return with_inputs(old, inputs)

        return transform(graph, compress)

    def _encoded(self, weights: Node, axis: int, layer: str) -> Node | None:
        """Unless they hold a NaN or an infinity."""
        moved = build.move_axis(weights, axis, -1)
        original = build.reshape(moved, [*([n for n in moved.shape[:-1] if n != 1] or [1]), moved.shape[-1]])
        rows = np.ascontiguousarray(static_value(original), FLOAT32)
        key = rows.shape, hashlib.sha256(rows.data).digest()
        if key not in self._encodings:
            if not np.isfinite(rows).all():
                return None
            self._encodings[key] = _encode(original, rows, FORMATS[self.format], layer)
        shared = self._encodings[key].decode
        own = build.cast(shared.op(*shared.inputs), weights.dtype)  # Each layer has a node of its own.
        return build.move_axis(build.reshape(own, moved.shape), -1, axis)

    def _used(self, graph: Graph) -> dict[Node, _Encoding]:
        """By their codes."""
        codes = {node.inputs[0] for node in graph.nodes if is_decode(node)}
        return {x: found for found in self._encodings.values() if (x := found.decode.inputs[0]) in codes}

    def restored(self, graph: Graph) -> Graph:
        """A graph that this gave, with the weights that it had before."""
        used = self._used(graph)

        def restore(old: Node, inputs: list[Node]) -> Node:
            found = used.get(old.inputs[0]) if old.inputs else None
            return Cast(FLOAT32)(found.original) if found else with_inputs(old, inputs)

        return transform(graph, restore)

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
