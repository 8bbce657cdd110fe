"""Small networks with seeded weights, which between them reach every family of kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ...ir import Graph, Monoid, Node, Port, Shape, TensorType, build, control, nn, ops
from ...ir.decoder import IDS, LOGITS, PAST, TOKENS, Decoder
from ...ir.nn.gradients import conv_data_gradient, conv_filter_gradient
from ...ir.sizes import Extent
from ...ir.types import FLOAT32, INT32, INT64

_HEADS, _HEAD_SIZE, _WIDTH = 4, 64, 256
_VOCABULARY, _CONTEXT = 1024, 96
_CODE_BLOCK = 32


def _window(size: int, stride: int = 1) -> list[ops.Sliding]:
    return [ops.Sliding(size, stride, before=size // 2, after=size // 2)] * 2


class _Layers:
    """Each is named, so that a failed check can say which went wrong. Weights keep activations near unit size."""

    def __init__(self, builder: build.GraphBuilder) -> None:
        self._builder, self._random = builder, np.random.default_rng(0)

    def named(self, name: str, x: Node) -> Node:
        self._builder.label(name, [x])
        return x

    def weights(self, *shape: int) -> Node:
        return build.constant(self._random.standard_normal(shape) / math.sqrt(math.prod(shape[1:])), FLOAT32)

    def codes(self, bits: int, rows: int, k: int) -> Node:
        """Weights in blocks, as a language model has them."""
        half, blocks = 1 << bits - 1, (rows, k // _CODE_BLOCK)
        scales = self._random.uniform(1, 2, blocks).astype(FLOAT32) / np.float32(half * math.sqrt(k))
        numbers = self._random.integers(0, 2 * half, (rows, k), np.uint8)
        return nn.decode(f"uint{bits}", numbers, scales, np.full((1, 1), half, np.uint8), (1, _CODE_BLOCK))

    def levels(self, *shape: int) -> Node:
        """Weights in bytes, as a quantised model has them."""
        scale = build.constant(1 / 64 / math.sqrt(math.prod(shape[1:])), FLOAT32)
        return nn.dequantise(build.constant(self._random.integers(-127, 128, shape, np.int8)), scale)

    def conv(self, x: Node, filters: int, size: int, stride: int = 1, groups: int = 1) -> Node:
        weights = self.weights(filters, x.shape[1] // groups, size, size)
        return self.named(
            f"conv {size}x{size}", nn.conv(x, weights, self.weights(filters), _window(size, stride), groups)
        )

    def dense(self, x: Node, width: int) -> Node:
        return self.named("dense", nn.linear(x, self.weights(width, x.shape[-1]), self.weights(width)))


Outputs = Mapping[str, Node]


@dataclass(frozen=True)
class Network:
    """A source, as a frontend would give it."""

    body: Callable[..., Outputs]  # Takes the layers, and then the inputs.
    inputs: tuple[Port, ...]
    output_shapes: Mapping[str, Shape] = field(default_factory=dict)

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        builder = build.GraphBuilder()
        inputs = [builder.input(port.name, TensorType(port.dtype, tuple(shapes[port.name]))) for port in self.inputs]
        outputs = self.body(_Layers(builder), *inputs)
        for name, output in outputs.items():
            builder.label(name, [output])
        return builder.finish(dict(outputs))


@dataclass(frozen=True)
class _LanguageModel(Network):
    decoder: Decoder = field(default=Decoder(_VOCABULARY, _CONTEXT))


def _floats(**shapes: tuple[int | str, ...]) -> tuple[Port, ...]:
    return tuple(Port(name, FLOAT32, shape) for name, shape in shapes.items())


def _resnet(layers: _Layers, x: Node) -> Outputs:
    x = layers.named("pool", nn.max_pool(nn.relu(layers.conv(x, 64, 7, stride=2)), _window(3, 2)))
    x = nn.relu(layers.conv(nn.relu(layers.conv(x, 64, 3)), 64, 1) + x)
    return {"scores": layers.dense(build.reshape(nn.mean(x, [2, 3]), (-1, 64)), 100)}


def _mobilenet(layers: _Layers, x: Node) -> Outputs:
    wide = nn.hard_swish(layers.conv(nn.clip(layers.conv(x, 96, 1), 0, 6), 96, 3, groups=96))
    narrow = layers.conv(wide * nn.sigmoid(layers.conv(nn.mean(wide, [2, 3]), 96, 1)), 24, 1)
    small = nn.relu(layers.conv(narrow, 24, 5, stride=2, groups=3))
    large = nn.conv_transpose(small, layers.weights(24, 8, 2, 2), None, [ops.Sliding(2, 2)] * 2)
    return {"joined": build.concat([narrow, large], 1)}


def _convolution(layers: _Layers, x: Node) -> Outputs:
    return {"y": nn.relu(layers.conv(x, x.shape[1], 3))}


def _pairs(layers: _Layers, x: Node) -> Outputs:
    x = nn.relu(layers.conv(nn.relu(layers.conv(x, 32, 3)), 96, 1))
    x = layers.conv(nn.relu(layers.conv(nn.relu(layers.conv(x, 96, 3, groups=96)), 24, 1)), 8, 3, stride=2)
    return {"y": x}


def _product(layers: _Layers, x: Node) -> Outputs:
    return {"y": layers.dense(x, x.shape[-1])}


def _heads(x: Node) -> Node:
    return build.transpose(build.reshape(x, (*x.shape[:2], _HEADS, _HEAD_SIZE)), (0, 2, 1, 3))


def _attention(queries: Node, keys: Node, values: Node, mask: Node | None = None) -> Node:
    scores = build.matmul(queries, build.move_axis(keys, -1, -2)) / math.sqrt(_HEAD_SIZE)
    mixed = build.matmul(nn.softmax(build.where(mask, scores, -math.inf) if mask else scores, [-1]), values)
    return build.reshape(build.transpose(mixed, (0, 2, 1, 3)), (mixed.shape[0], mixed.shape[2], _WIDTH))


def _transformer(layers: _Layers, x: Node) -> Outputs:
    normed = layers.named("norm", nn.layer_norm(x, layers.weights(_WIDTH), layers.weights(_WIDTH), [-1], 1e-5))
    mixed = layers.named("attention", _attention(*(_heads(layers.dense(normed, _WIDTH) * 0.5) for _ in range(3))))
    return {"y": x + layers.dense(nn.gelu(layers.dense(mixed, 2 * _WIDTH)), _WIDTH)}


def _language(bits: int, layers: _Layers, ids: Node, past_keys: Node, past_values: Node) -> Outputs:
    def dense(x: Node, width: int) -> Node:
        return layers.named("dense", nn.linear(x, layers.codes(bits, width, x.shape[-1])))

    def norm(x: Node) -> Node:
        return layers.named("norm", nn.rms_norm(x, layers.weights(_WIDTH) * 0.1 + 1, [-1], 1e-5))

    x, tokens = build.gather(layers.codes(bits, _VOCABULARY, _WIDTH), ids, 0), ids.shape[1]
    queries, keys, values = map(_heads, nn.cut(dense(norm(x), 3 * _WIDTH), -1, [_WIDTH] * 3))
    keys, values = build.concat([past_keys, keys], 2), build.concat([past_values, values], 2)
    mixed = layers.named("attention", _attention(queries, keys, values, ops.Band(tokens, keys.shape[2], 0)()))
    gate, up = nn.cut(dense(norm(x + mixed), 2 * _WIDTH), -1, [_WIDTH] * 2)
    last = build.squeeze(build.narrow(nn.swish(gate) * up, 1, tokens - 1, 1), [1])
    return {LOGITS: dense(last, _VOCABULARY), "present.key": keys, "present.value": values}


def _quantised(layers: _Layers, x: Node) -> Outputs:
    def rounded(x: Node, zero: int) -> Node:
        steps = build.constant(1 / 32, FLOAT32), build.constant(zero, np.uint8)
        return nn.dequantise(layers.named("levels", nn.quantise(x, *steps)), *steps)

    x = rounded(nn.relu(nn.conv(rounded(x, 128), layers.levels(64, 32, 3, 3), None, _window(3))), 0)
    x = rounded(nn.relu(nn.conv(x, layers.levels(64, 1, 3, 3), None, _window(3, 2), groups=64)), 0)
    return {"y": rounded(nn.conv(x, layers.levels(128, 64, 1, 1), None, _window(1)), 128)}


def _gradients(layers: _Layers, x: Node, dy: Node, w: Node) -> Outputs:
    window = _window(3, 2)
    return {"dx": conv_data_gradient(dy, w, window, 1, x.shape), "dw": conv_filter_gradient(x, dy, window, 1)}


def _functions(layers: _Layers, x: Node) -> Outputs:
    bounded = nn.clip(x, -8, 8)
    size, whole = build.elementwise("abs", bounded) + 0.5, build.cast(bounded * 64, INT32)
    return {
        **{name: build.elementwise(name, bounded) for name in ("exp", "tanh", "erf", "sin", "floor")},
        **{name: build.elementwise(name, size) for name in ("log", "sqrt")},
        "pow": build.elementwise("pow", size, bounded / size),
        "integers": build.elementwise("rem", whole * whole, 251),
        "transpose": build.move_axis(x, 0, 1),
    }


def _reductions(layers: _Layers, x: Node) -> Outputs:
    return {
        "softmax": nn.softmax(x, [1]),
        "norm": nn.rms_norm(x, layers.weights(x.shape[1]), [1], 1e-5),
        "columns": nn.total(x, [0]),
        "total": nn.total(x * x, [0, 1]),
    }


def _selection(layers: _Layers, x: Node, line: Node) -> Outputs:
    order, boxes = build.argsort(x, 1, x.shape[1]), build.constant(np.arange(x.shape[1])[None] % 37, FLOAT32)
    overlap = build.constant([[0.45]], FLOAT32)
    return {
        "sort": order,
        "long sort": build.argsort(line, 0, line.shape[0]),
        "top": build.take_along(x, build.argsort(x, 1, 5, descending=True), 1),
        "scan": build.scan(Monoid.SUM, x * x, 1),
        "scatter": build.scatter(x, build.elementwise("rem", order, 50), x, 1, Monoid.SUM),
        "suppress": build.apply(ops.Suppress(1, 10), x, boxes, boxes, boxes + 8, boxes + 8, overlap),
    }


def _recurrent(layers: _Layers, x: Node) -> Outputs:
    weights = layers.weights(x.shape[2], x.shape[2]) * 0.5

    def step(number: Extent, carried: Sequence[Node]) -> control.Trip:
        hidden = build.elementwise("tanh", control.row(x, number) + nn.linear(carried[0], weights))
        return control.Trip([hidden], [hidden])

    _, (rows,) = control.repeat(x.shape[0], [build.constant(np.zeros(x.shape[1:]), FLOAT32)], step)
    return {"y": rows}


RESNET = Network(_resnet, _floats(x=(2, 3, 96, 96)))
MOBILENET = Network(_mobilenet, _floats(x=(2, 16, 28, 28)))
TRANSFORMER = Network(_transformer, _floats(x=(2, 128, _WIDTH)))
OPEN_TRANSFORMER = Network(_transformer, _floats(x=(1, TOKENS, _WIDTH)))
QUANTISED = Network(_quantised, _floats(x=(2, 32, 28, 28)))
GRADIENTS = Network(_gradients, _floats(x=(4, 32, 16, 16), dy=(4, 64, 8, 8), w=(64, 32, 3, 3)))
FUNCTIONS = Network(_functions, _floats(x=(67, 131)))
REDUCTIONS = Network(_reductions, _floats(x=(130, 1000)))
SELECTION = Network(_selection, _floats(x=(3, 500), line=(150_000,)))
RECURRENT = Network(_recurrent, _floats(x=(80, 2, 64)))


def convolution(batch: int, channels: int, size: int) -> Network:
    return Network(_convolution, _floats(x=(batch, channels, size, size)))


def pairs(batch: int) -> Network:
    return Network(_pairs, _floats(x=(batch, 16, 112, 112)))


def product(rows: int, width: int) -> Network:
    return Network(_product, _floats(x=(rows, width)))


def language_model(bits: int) -> Network:
    cache = (Port(f"past.{kind}", FLOAT32, (1, _HEADS, PAST, _HEAD_SIZE)) for kind in ("key", "value"))
    return _LanguageModel(partial(_language, bits), (Port(IDS, INT64, (1, TOKENS)), *cache))
