"""Layers on quantised tensors, and on weights that are packed into a few bits."""

from collections.abc import Callable
from operator import add, mul
from typing import Any

import numpy as np

from .....ir import Monoid, Node, build, nn, require
from .....ir.build import cast, elementwise, where
from .....ir.nn.indexing import take
from .....ir.types import FLOAT32, ceil_div
from ..arguments import Lowering, counted
from ..quantization import dequantize, integer_matmul, quantize
from ..recurrent import lstm
from ..windows import average_pool
from .attention import self_attention
from .fused import biased, embed_layer_norm

UINT8 = np.dtype(np.uint8)


# Layers between a dequantisation and a quantisation


def _real(x: Node, scale: Node, zero: Node | None) -> Node:
    require(x.dtype.kind in "iu" and scale.size == 1, "it takes integers, with one scale for each tensor")
    return dequantize(x, scale, zero)


def _like(x: Node, y: Node, scale: Node, zero: Node | None) -> Node:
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
        return _like(a, function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero)

    return lowering


def sigmoid(x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None) -> Node:
    return _like(x, nn.sigmoid(_real(x, x_scale, x_zero)), scale, zero)


def leaky_relu(
    x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None, *, alpha: float = 0.01
) -> Node:
    return _like(x, nn.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero)


def softmax(
    x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node, *, opset: int, axis: int = -1
) -> Node:
    axes = [axis] if opset >= 13 else range(build.normalize_axis(axis, x.rank), x.rank)
    return _like(x, nn.softmax(_real(x, x_scale, x_zero), axes), scale, zero)


def global_average_pool(
    x: Node, x_scale: Node, x_zero: Node, scale: Node, zero: Node, *, channels_last: int = 0
) -> Node:
    axes = range(1, x.rank - 1) if channels_last else nn.spatial_axes(x)
    return _like(x, nn.mean(_real(x, x_scale, x_zero), axes), scale, zero)


def pool(
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Node:
    channels = -1 if channels_last else 1
    pooled = average_pool(build.move_axis(_real(x, x_scale, x_zero), channels, 1), **window)
    return _like(x, build.move_axis(pooled, 1, channels), scale, zero)


def concat(scale: Node, zero: Node, *triples: Node, axis: int) -> Node:
    require(len(triples) % 3 == 0, "each of its parts needs a scale and a zero point")
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return build.concat([_like(zero, part, scale, zero) for part in parts], axis)


def embed(
    ids: Node,
    segments: Node,
    words: Node,
    positions: Node,
    segment_table: Node,
    gamma: Node,
    beta: Node,
    mask: Node | None,
    *parameters: Node,
    epsilon: float = 1e-12,
) -> list[Node]:
    """`parameters` are the scales of its five weights, and then their zero points."""
    scales, zeros = counted(parameters, 10, "scales and zero points")[:5], parameters[5:]
    words, positions, segment_table, gamma, beta = map(
        _real, (words, positions, segment_table, gamma, beta), scales, zeros
    )
    return embed_layer_norm(ids, segments, words, positions, segment_table, gamma, beta, mask, epsilon=epsilon)


def quantize_linear(x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1) -> Node:
    return quantize(x, scale, zero, axis=axis)


def dequantize_linear(x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1) -> Node:
    require(x.dtype.kind in "iu", f"it cannot dequantise {x.dtype}")
    return dequantize(x, scale, zero, axis=axis)


# Products of 8-bit matrices


def _sums(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    require(all(x.dtype.kind in "iu" and x.dtype.itemsize == 1 for x in (a, b)), "it multiplies only 8-bit integers")
    return integer_matmul(a, b, a_zero, b_zero)


def matmul_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    scaled = nn.affine(cast(_sums(a, b, a_zero, b_zero), FLOAT32), nn.widen(a_scale) * nn.widen(b_scale))
    return cast(biased(scaled, bias), a_scale.dtype)


def _quantized_to_fit(x: Node) -> tuple[Node, Node, Node]:
    """`x` in the 255 steps that span its values and zero, with their scale and their zero point."""
    require(x.dtype == FLOAT32, f"it cannot quantise {x.dtype}")
    low, high = (
        elementwise(monoid.value, build.reduce(monoid, x, range(x.rank), keepdims=False), 0)
        for monoid in (Monoid.MIN, Monoid.MAX)
    )
    scale = where(elementwise("eq", low, high), 1, (high - low) / 255)
    zero = quantize(0 - low, scale)
    return quantize(x, scale, zero), scale, zero


def dynamic_matmul(a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None) -> Node:
    steps, scale, zero = _quantized_to_fit(a)
    return matmul_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


def attention(
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> list[Node]:
    parts = nn.split(matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias), -1, [1, 1, 1])
    return self_attention(parts, past, None, mask, num_heads, unidirectional, mask_filter_value, scale)


def dynamic_lstm(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None,
    lengths: Node | None,
    hidden: Node | None,
    memory: Node | None,
    peepholes: Node | None,
    w_scale: Node,
    w_zero: Node,
    r_scale: Node,
    r_zero: Node,
    **attributes: Any,
) -> list[Node]:
    """Whatever meets a weight is rounded to 8 bits first: the whole input at once, and the state at each step."""

    def weights(steps: Node, scale: Node, zero: Node) -> Node:
        steps = cast(build.transpose(steps, (0, 2, 1)), FLOAT32)
        return nn.affine(steps - nn.stretched(nn.with_rank(zero, 3), steps), nn.with_rank(scale, 3))

    def rounded(values: Node) -> Node:
        return dequantize(*_quantized_to_fit(values))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return lstm(rounded(x), w, r, bias, lengths, hidden, memory, peepholes, before_product=rounded, **attributes)


def gemm(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    """With no scale for its result, that is float."""
    left, right = (build.transpose(x, (1, 0) if flag else (0, 1)) for x, flag in ((a, transA), (b, transB)))
    y = nn.affine(cast(biased(_sums(left, right, a_zero, b_zero), bias), FLOAT32), a_scale * b_scale * alpha)
    return _like(a, y, scale, zero) if scale else y


# Packed weights


def _unpacked(x: Node, bits: int, count: int) -> Node:
    """The first `count` numbers along the last axis. Each byte holds several, from its low bits up."""
    require(x.dtype == UINT8 and x.rank and bits in (2, 4, 8), f"it cannot unpack {bits}-bit numbers from {x.type}")
    require(count * bits <= 8 * x.shape[-1], f"{x.shape[-1]} bytes do not hold {count} numbers of {bits} bits")
    shifted = elementwise("shr", build.unsqueeze(x, [-1]), build.constant(range(0, 8, bits), UINT8))
    return build.slice_axis(nn.flatten(elementwise("bitand", shifted, 2**bits - 1), -2), -1, 0, count)


def _from_blocks(steps: Node, scales: Node, zeros: Node, block_size: int) -> Node:
    """Dequantise rows that have a scale and a zero point for each block."""
    require(block_size > 0 and scales.dtype.kind == "f", "it needs blocks, with a floating-point scale for each")
    *rows, count = steps.shape
    require(scales.shape == (*rows, ceil_div(count, block_size)), "it needs one scale for each block")
    padded = build.pad(steps, [(0, 0)] * len(rows) + [(0, -count % block_size)])
    blocks = cast(build.reshape(padded, (*scales.shape, block_size)), FLOAT32)
    values = nn.affine(blocks - nn.stretched(build.unsqueeze(zeros, [-1]), blocks), build.unsqueeze(scales, [-1]))
    return cast(build.slice_axis(nn.flatten(values, -2), -1, 0, count), scales.dtype)


def _from_packed(packed: Node, scales: Node, zeros: Node | None, bits: int, block_size: int, count: int) -> Node:
    """Rows of `count` numbers. Zero points are packed too unless they are float, and by default lie mid-range."""
    steps = _unpacked(packed, bits, count)
    if zeros and zeros.dtype.kind != "f":
        zeros = _unpacked(zeros, bits, scales.shape[-1])
    return _from_blocks(steps, scales, zeros or build.constant(2 ** (bits - 1)), block_size)


def matmul_n_bits(
    a: Node,
    b: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # It lets an implementation round `a`, which this one does not.
) -> Node:
    require(groups is None, "'g_idx' is not supported")
    b, scales = build.reshape(b, (N, -1)), build.reshape(scales, (N, -1))
    weights = _from_packed(b, scales, zeros and build.reshape(zeros, (N, -1)), bits, block_size, K)
    return biased(build.matmul(a, build.transpose(weights, (1, 0))), bias)


def gather_blocks(
    table: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """Only the rows that are picked are unpacked, so the table stays small."""
    fits = table.rank == scales.rank > 1 and gather_axis == 0 and quantize_axis in (-1, table.rank - 1) and bits > 0
    require(fits, "it supports only rows that are picked along the first axis and quantised along the last")
    rows, scales, zeros = take(table, indices, 0), take(scales, indices, 0), zeros and take(zeros, indices, 0)
    if table.dtype == np.int8:  # It had a 4-bit type, and is unpacked already.
        return _from_blocks(rows, scales, zeros or build.constant(0), block_size)
    return _from_packed(rows, scales, zeros, bits, block_size, table.shape[-1] * 8 // bits)


OPERATORS: dict[str, Lowering] = {
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLSTM": dynamic_lstm,
    "DynamicQuantizeMatMul": dynamic_matmul,
    "GatherBlockQuantized": gather_blocks,
    "MatMulIntegerToFloat": matmul_to_float,
    "MatMulNBits": matmul_n_bits,
    "QAttention": attention,
    "QEmbedLayerNormalization": embed,
    "QGemm": gemm,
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
