"""Float layers between a dequantisation and a quantisation."""

from collections.abc import Callable, Sequence
from math import prod
from operator import add, mul

from .....ir import Monoid, Node, build, nn, require
from ..arguments import Lowering
from ..quantization import dequantize, quantize
from ..windows import padded_window
from .fused import embed_layer_norm


def _real(x: Node, scale: Node, zero: Node | None) -> Node:
    require(x.dtype.kind in "iu" and scale.size == 1, "it takes integers, with one scale for each tensor")
    return dequantize(x, scale, zero)


def quantized_like(x: Node, y: Node, scale: Node, zero: Node | None) -> Node:
    """`y` quantised to the type of `x`."""
    require(scale.size == 1, "its result takes one scale")
    return quantize(y, scale, zero or build.constant(0, x.dtype))


def _binary(function: Callable[[Node, Node], Node]) -> Lowering:
    def lowering(
        a: Node,
        a_scale: Node,
        a_zero: Node | None,
        b: Node,
        b_scale: Node,
        b_zero: Node | None,
        scale: Node,
        zero: Node | None = None,
    ) -> Node:
        return quantized_like(a, function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero)

    return lowering


def sigmoid(x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None) -> Node:
    return quantized_like(x, nn.sigmoid(_real(x, x_scale, x_zero)), scale, zero)


def leaky_relu(
    x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None, *, alpha: float = 0.01
) -> Node:
    return quantized_like(x, nn.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero)


def softmax(
    x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node, *, opset: int, axis: int = -1
) -> Node:
    axes = [axis] if opset >= 13 else range(build.normalize_axis(axis, x.rank), x.rank)
    return quantized_like(x, nn.softmax(_real(x, x_scale, x_zero), axes), scale, zero)


def global_average_pool(
    x: Node, x_scale: Node, x_zero: Node, scale: Node, zero: Node, *, channels_last: int = 0
) -> Node:
    axes = range(1, x.rank - 1) if channels_last else nn.spatial_axes(x)
    return quantized_like(x, nn.mean(_real(x, x_scale, x_zero), axes), scale, zero)


def pool(
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    count_include_pad: int,
    ceil_mode: int,
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    channels_last: int = 0,
) -> Node:
    """Unlike AveragePool, it also counts as padding whatever overhangs because of `ceil_mode`."""
    channels = -1 if channels_last else 1
    image = build.move_axis(_real(x, x_scale, x_zero), channels, 1)
    window = padded_window(image, kernel_shape, strides, (), pads, auto_pad)
    if count_include_pad:
        pooled = nn.pool(Monoid.SUM, image, window, ceil_mode=bool(ceil_mode)) / prod(kernel_shape)
    else:
        pooled = nn.average_pool(image, window, ceil_mode=bool(ceil_mode))
    return quantized_like(x, build.move_axis(pooled, 1, channels), scale, zero)


def concat(scale: Node, zero: Node, *triples: Node, axis: int) -> Node:
    require(len(triples) % 3 == 0, "each of its parts needs a scale and a zero point")
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return build.concat([quantized_like(zero, part, scale, zero) for part in parts], axis)


def embed(
    ids: Node,
    segments: Node | None,
    words: Node,
    positions: Node,
    segment_table: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None,
    word_scale: Node,
    position_scale: Node,
    segment_scale: Node | None,
    gamma_scale: Node,
    beta_scale: Node,
    word_zero: Node,
    position_zero: Node,
    segment_zero: Node | None,
    gamma_zero: Node,
    beta_zero: Node,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    words, positions = _real(words, word_scale, word_zero), _real(positions, position_scale, position_zero)
    segment_table = segment_table and segment_scale and _real(segment_table, segment_scale, segment_zero)
    gamma, beta = _real(gamma, gamma_scale, gamma_zero), _real(beta, beta_scale, beta_zero)
    return embed_layer_norm(ids, segments, words, positions, segment_table, gamma, beta, mask, epsilon=epsilon)


def quantize_linear(x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1) -> Node:
    return quantize(x, scale, zero, axis=axis)


def dequantize_linear(x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1) -> Node:
    require(x.dtype.kind in "iu", f"it cannot dequantise {x.dtype}")
    return dequantize(x, scale, zero, axis=axis)


OPERATORS: dict[str, Lowering] = {
    "DequantizeLinear": dequantize_linear,
    "QEmbedLayerNormalization": embed,
    "QLinearAdd": _binary(add),
    "QLinearAveragePool": pool,
    "QLinearConcat": concat,
    "QLinearGlobalAveragePool": global_average_pool,
    "QLinearLeakyRelu": leaky_relu,
    "QLinearMul": _binary(mul),
    "QLinearSigmoid": sigmoid,
    "QLinearSoftmax": softmax,
    "QuantizeLinear": quantize_linear,
}
