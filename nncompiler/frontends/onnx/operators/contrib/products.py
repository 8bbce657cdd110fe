"""Layers that multiply 8-bit matrices."""

from typing import Any

from .....ir import Node, build, nn, require
from .....ir.build import cast
from .....ir.types import FLOAT32
from ..arguments import Lowering
from ..quantization import dequantize, dynamic_quantize, integer_matmul, real_scale, scaled_sums
from ..recurrent import lstm
from ..signatures import forwards_to
from .attention import self_attention
from .fused import biased
from .quantized import quantized_like


def matmul_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    scaled = scaled_sums(integer_matmul(a, b, a_zero, b_zero), real_scale(a_scale) * real_scale(b_scale))
    return cast(biased(scaled, bias), a_scale.dtype)


def dynamic_matmul(a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None) -> Node:
    steps, scale, zero = dynamic_quantize(a)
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
    unidirectional: bool = False,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> list[Node]:
    parts = nn.split(matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias), -1, [1, 1, 1])
    return self_attention(parts, past, None, mask, num_heads, unidirectional, mask_filter_value, scale)


@forwards_to(lstm)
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
        steps = build.transpose(steps, (0, 2, 1))
        step = nn.stretched(nn.with_rank(scale, 3), cast(steps, FLOAT32))
        return nn.dequantise(steps, step, nn.stretched(nn.with_rank(zero, 3), steps))

    def rounded(values: Node) -> Node:
        return dequantize(*dynamic_quantize(values))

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
    require(bool(scale) == bool(zero), "its result needs both a scale and a zero point, or neither")
    left, right = (build.transpose(x, (1, 0) if flag else (0, 1)) for x, flag in ((a, transA), (b, transB)))
    y = scaled_sums(
        biased(integer_matmul(left, right, a_zero, b_zero), bias), alpha * real_scale(a_scale) * real_scale(b_scale)
    )
    return quantized_like(a, y, scale, zero) if scale else y


OPERATORS: dict[str, Lowering] = {
    "DynamicQuantizeLSTM": dynamic_lstm,
    "DynamicQuantizeMatMul": dynamic_matmul,
    "MatMulIntegerToFloat": matmul_to_float,
    "QAttention": attention,
    "QGemm": gemm,
}
