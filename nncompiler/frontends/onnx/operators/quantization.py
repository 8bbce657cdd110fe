"""Quantised tensors, and products of them. Sums of products are exact."""

from functools import reduce
from operator import add
from typing import Any

import numpy as np

from ....ir import DType, Node, build, nn, require
from ....ir.build import cast, elementwise
from ....ir.ops import Constant
from ....ir.sizes import high, is_live
from ....ir.types import FLOAT32, INT32, ceil_div, format_shape
from ..tensors import element_type
from .arguments import Table
from .signatures import forwards_to
from .windows import conv

_EXACT_IN_FLOAT = 1 << 24


def _spread(parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or a zero point for the whole of `x`, for each slice along `axis`, or for each block along it."""
    if parameter.size == 1 and not (block_size and parameter.rank):
        return build.reshape(parameter, ())
    axis = build.normalize_axis(axis, x.rank)
    extent, mismatch = x.shape[axis], f"a parameter of shape {format_shape(parameter.shape)} does not fit"
    if not block_size:
        fits = parameter.rank == 1 and (parameter.size == extent or is_live(parameter.size, extent))
        require(fits, f"{mismatch} axis {axis} of {format_shape(x.shape)}")
        return nn.with_rank(build.stretch(parameter, [extent]), x.rank - axis)
    blocks = (*x.shape[:axis], ceil_div(extent, block_size), *x.shape[axis + 1 :])
    require(block_size > 0, f"{mismatch} blocks of {block_size}")
    parameter = build.expect(parameter, blocks, f"{mismatch} {format_shape(x.shape)} in such blocks")
    return build.gather(parameter, build.positions(extent) / min(block_size, max(high(extent), 1)), axis)


def _centered(x: Node, zero: Node | None) -> Node:
    if zero is None:
        return cast(x, INT32)
    require(zero.dtype == x.dtype, f"a zero point of type {zero.dtype} does not fit {x.dtype}")
    return cast(x, INT32) - nn.stretched(zero, cast(x, INT32))


def _saturated(steps: Node, zero: Node | None, dtype: DType) -> Node:
    rounded = elementwise("rint", steps)
    rounded = rounded if zero is None else rounded + nn.stretched(zero, rounded)
    return cast(nn.clip(rounded, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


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
    dividend, divisor = (nn.widen(cast(value, real)) for value in (x, _spread(scale, x, axis, block_size)))
    return _saturated(nn.widen(cast(dividend / divisor, real)), zero and _spread(zero, x, axis, block_size), dtype)


def dequantize(
    x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    require(dtype.kind == "f", f"it cannot dequantise to {dtype}")
    origin = zero and _spread(zero, x, axis, block_size)
    steps = (x - origin if origin else x) if x.dtype.kind == "f" else cast(_centered(x, origin), FLOAT32)
    return cast(steps * cast(_spread(scale, x, axis, block_size), FLOAT32), dtype)


def _by_row(parameter: Node) -> Node:
    """A vector that goes with the left matrix has one value for each row."""
    return build.unsqueeze(parameter, [1]) if parameter.rank == 1 and high(parameter.size) > 1 else parameter


def _magnitude(centered: Node) -> int:
    """A bound on the differences of 8-bit values that `centered` holds."""
    return int(np.abs(centered.op.value).max(initial=1)) if isinstance(centered.op, Constant) else 255


def integer_matmul(a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    """Floats have the fast kernels, and are exact as long as no sum outgrows their significand."""
    left, right = _centered(a, a_zero and _by_row(a_zero)), _centered(b, b_zero)
    inner = max(b.rank - 2, 0)
    mismatch = f"cannot multiply {format_shape(a.shape)} by {format_shape(b.shape)}"
    require(a.rank and b.rank, mismatch)
    left = build.expect_extent(left, a.rank - 1, right.shape[inner], mismatch)
    depth = max(high(left.shape[-1]), 1)
    run = ceil_div(depth, ceil_div(depth, _EXACT_IN_FLOAT // (_magnitude(left) * _magnitude(right))))
    left, right = cast(left, FLOAT32), cast(right, FLOAT32)
    products = (
        build.matmul(build.slice_axis(left, -1, at, at + run), build.slice_axis(right, inner, at, at + run))
        for at in range(0, depth, run)
    )
    return reduce(add, (cast(product, INT32) for product in products))


def _requantized(total: Node, scale: Node, y_scale: Node, y_zero: Node) -> Node:
    steps = nn.affine(cast(total, FLOAT32), scale / nn.widen(y_scale))
    return _saturated(steps, y_zero, y_zero.dtype)


def quantized_matmul(
    a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, y_scale: Node, y_zero: Node
) -> Node:
    require(a.rank > 1 or a_scale.size == 1, "a vector has only one scale")
    require(b.rank > 1 or a_scale.size == b_scale.size == 1, "a product with a vector takes one scale for each operand")
    scale = nn.widen(_by_row(a_scale)) * nn.widen(b_scale)
    return _requantized(integer_matmul(a, b, a_zero, b_zero), scale, _by_row(y_scale), _by_row(y_zero))


@forwards_to(conv)
def integer_conv(x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None, **window: Any) -> Node:
    """Padding stands for the zero point, so it comes after that is taken off."""
    x_zero, w_zero = x_zero and build.reshape(x_zero, ()), w_zero and _spread(w_zero, w, 0)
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
    scale = build.reshape(x_scale, ()) * _spread(w_scale, total, 1)
    return _requantized(total, scale, build.reshape(y_scale, ()), build.reshape(y_zero, ()))


OPERATORS: Table = {
    "ConvInteger": integer_conv,
    "DequantizeLinear": dequantize,
    "MatMulInteger": integer_matmul,
    "QLinearConv": quantized_conv,
    "QLinearMatMul": quantized_matmul,
    "QuantizeLinear": quantize,
}
