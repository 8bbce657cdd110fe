"""Quantised tensors, and products of them. Sums of products are exact."""

from typing import Any

import numpy as np

from ....ir import Monoid, Node, build, nn, require
from ....ir.build import cast, elementwise
from ....ir.codes import CODES
from ....ir.ops import Constant
from ....ir.sizes import high, is_live, typical
from ....ir.types import BYTES, FLOAT32, INT32, UINT8, ceil_div, format_shape
from ..tensors import element_type
from .arguments import Table
from .signatures import forwards_to
from .windows import conv


def _fitted(parameter: Node, x: Node, axis: int, block_size: int) -> Node:
    """A scale or a zero point for the whole of `x`, for each slice along `axis`, or for each block along it."""
    require(block_size >= 0, f"its block size cannot be {block_size}")
    if parameter.size == 1 and not (block_size and parameter.rank):
        return build.reshape(parameter, ())
    axis = build.normalize_axis(axis, x.rank)
    extent, mismatch = x.shape[axis], f"a parameter of shape {format_shape(parameter.shape)} does not fit"
    if not block_size:
        fits = parameter.rank == 1 and (parameter.size == extent or is_live(parameter.size, extent))
        require(fits, f"{mismatch} axis {axis} of {format_shape(x.shape)}")
        return nn.with_rank(build.stretch(parameter, [extent]), x.rank - axis)
    blocks = (*x.shape[:axis], ceil_div(extent, block_size), *x.shape[axis + 1 :])
    return build.expect(parameter, blocks, f"{mismatch} {format_shape(x.shape)} in blocks of {block_size}")


def _spread(parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """Ready to broadcast against `x`."""
    parameter = _fitted(parameter, x, axis, block_size)
    if not (block_size and parameter.rank):
        return parameter
    extent = x.shape[axis]
    return build.gather(parameter, build.positions(extent) / min(block_size, max(high(extent), 1)), axis)


def _single(parameter: Node, what: str) -> Node:
    require(high(parameter.size) == 1, f"it takes one {what}, not {parameter.size}")
    return build.reshape(parameter, ())


def real_scale(scale: Node) -> Node:
    require(scale.dtype.kind == "f", f"a scale must be floating point, not {scale.dtype}")
    return cast(scale, FLOAT32)


def _divisor(scale: Node) -> Node:
    if isinstance(scale.op, Constant):
        bad = scale.op.value[(scale.op.value == 0) | ~np.isfinite(scale.op.value)]
        require(not bad.size, f"it cannot quantise with a scale of {bad[:1].sum()}")
    return scale


def _centered(x: Node, zero: Node | None) -> Node:
    require(x.dtype in BYTES, f"it multiplies only 8-bit integers, not {x.dtype}")
    if zero is None:
        return cast(x, INT32)
    require(zero.dtype == x.dtype, f"a zero point of type {zero.dtype} does not fit {x.dtype}")
    return cast(x, INT32) - nn.stretched(zero, cast(x, INT32))


def _saturated(steps: Node, zero: Node) -> Node:
    return nn.quantise(cast(steps, FLOAT32), build.constant(1, FLOAT32), nn.stretched(zero, cast(steps, zero.dtype)))


def quantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Node:
    dtype = element_type(output_dtype) if output_dtype else np.dtype(np.uint8) if zero is None else zero.dtype
    require(dtype.kind in "iu" and dtype.itemsize <= 2, f"it cannot quantise to {dtype}")
    require(zero is None or zero.dtype == dtype, f"its zero point is not of type {dtype}")
    real = element_type(precision) if precision else scale.dtype if scale.dtype.kind == "f" else FLOAT32
    require(real.kind == "f", f"it cannot divide in {real}")
    dividend, divisor = (nn.widen(cast(value, real)) for value in (x, _spread(_divisor(scale), x, axis, block_size)))
    origin = _spread(zero, x, axis, block_size) if zero else build.constant(0, dtype)
    if real == FLOAT32:
        return nn.quantise(dividend, divisor, origin)
    return _saturated(elementwise("rint", cast(dividend / divisor, real)), origin)


def _require_finite(parameter: Node, what: str) -> None:
    if isinstance(parameter.op, Constant):
        bad = parameter.op.value[~np.isfinite(parameter.op.value)]
        require(not bad.size, f"it cannot dequantise with a {what} of {bad[:1].sum()}")


def dequantized(code: str, x: Node, scale: Node, zero: Node | None, axis: int, block_size: int) -> Node:
    """In float32. A constant matrix or filter stays encoded, in `code`, which can hold every element of `x`."""
    real = real_scale(scale)
    zero = zero or build.constant(0, x.dtype)
    _require_finite(scale, "scale")
    _require_finite(zero, "zero point")
    fitted = (_fitted(each, x, axis, block_size) for each in (scale, zero))
    match x.op, *(build.reshape(each, (1,) * (x.rank - each.rank) + each.shape).op for each in fitted):
        case Constant(numbers), Constant(scales), Constant(zeros) if code in CODES and x.rank > 1 and x.size:
            block = [1] * x.rank
            if block_size:
                block[build.normalize_axis(axis, x.rank)] = min(block_size, x.shape[axis])
            return nn.decode(code, numbers, scales, zeros, tuple(block))
    step, origin = _spread(real, x, axis, block_size), _spread(zero, x, axis, block_size)
    if origin.dtype.kind == "f":
        return (cast(x, FLOAT32) - cast(origin, FLOAT32)) * step
    return nn.dequantise(x, step, origin)


def dequantize(
    x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    require(dtype.kind == "f", f"it cannot dequantise to {dtype}")
    require(zero is None or zero.dtype == x.dtype, f"a zero point of type {zero and zero.dtype} does not fit {x.dtype}")
    return cast(dequantized(x.dtype.name, x, scale, zero, axis, block_size), dtype)


def dynamic_quantize(x: Node) -> list[Node]:
    """`x` in the 255 steps that span its values and zero, with their scale and their zero point.

    A kernel stores one tensor, so both ends of the range are found as one: the greatest of x and of -x.
    """
    require(x.dtype == FLOAT32, f"it cannot quantise {x.dtype}")
    lines = x if x.rank else build.reshape(x, [1])
    axis = max(reversed(range(lines.rank)), key=lambda axis: typical(lines.shape[axis]))
    signs = nn.with_rank(build.constant([1, -1], FLOAT32), 1 + lines.rank)
    peaks = build.reduce(Monoid.MAX, lines * signs, [1 + axis])
    reach, opposite = (
        elementwise("max", build.reduce(Monoid.MAX, each, range(1, peaks.rank)), 0)
        for each in (peaks, build.slice_axis(peaks, 0, None, None, -1))
    )
    span = reach + opposite
    step = build.where(elementwise("eq", span, 0), 1, span / 255)
    origin = cast(nn.quantise(reach, step, build.constant(0, UINT8)), FLOAT32)
    both = build.where(elementwise("lt", signs, 0), origin, step)
    scale, zero = (build.reshape(build.narrow(both, 0, at, 1), ()) for at in range(2))
    zero = cast(zero, UINT8)
    return [nn.quantise(x, scale, zero), scale, zero]


def _by_row(parameter: Node) -> Node:
    """A vector that goes with the left matrix has one value for each row."""
    return build.unsqueeze(parameter, [1]) if parameter.rank == 1 and high(parameter.size) > 1 else parameter


def integer_matmul(a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    return build.matmul(_centered(a, a_zero and _by_row(a_zero)), _centered(b, b_zero))


def scaled_sums(total: Node, scale: Node) -> Node:
    return nn.dequantise(total, nn.stretched(scale, cast(total, FLOAT32)))


def _requantized(total: Node, scale: Node, y_scale: Node, y_zero: Node) -> Node:
    return _saturated(scaled_sums(total, scale / real_scale(_divisor(y_scale))), y_zero)


def quantized_matmul(
    a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, y_scale: Node, y_zero: Node
) -> Node:
    require(a.rank > 1 or a_scale.size == 1, "a vector has only one scale")
    require(b.rank > 1 or a_scale.size == b_scale.size == 1, "a product with a vector takes one scale for each operand")
    scale = real_scale(_by_row(a_scale)) * real_scale(b_scale)
    return _requantized(integer_matmul(a, b, a_zero, b_zero), scale, _by_row(y_scale), _by_row(y_zero))


@forwards_to(conv)
def integer_conv(x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None, **window: Any) -> Node:
    """Padding stands for the zero point, so it comes after that is taken off."""
    x_zero, w_zero = x_zero and _single(x_zero, "zero point for its input"), w_zero and _spread(w_zero, w, 0)
    return conv(_centered(x, x_zero), _centered(w, w_zero), **window)


@forwards_to(conv)
def quantized_conv(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    y_scale: Node,
    y_zero: Node,
    bias: Node | None = None,
    **window: Any,
) -> Node:
    total = integer_conv(x, w, x_zero, w_zero, **window)
    total = total if bias is None else total + nn.per_channel(bias, total)
    scale = real_scale(_single(x_scale, "scale for its input")) * real_scale(_spread(w_scale, total, 1))
    y_scale, y_zero = _single(y_scale, "scale for its result"), _single(y_zero, "zero point for its result")
    return _requantized(total, scale, y_scale, y_zero)


OPERATORS: Table = {
    "ConvInteger": integer_conv,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "MatMulInteger": integer_matmul,
    "QLinearConv": quantized_conv,
    "QLinearMatMul": quantized_matmul,
    "QuantizeLinear": quantize,
}
