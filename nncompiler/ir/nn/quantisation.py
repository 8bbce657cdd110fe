"""To and from quantised tensors. Scales and zero points broadcast against them."""

import numpy as np

from .. import ops
from ..build import constant, pointwise, reshape
from ..codes import CODES
from ..graph import Node
from ..types import Array, Shape


def quantise(x: Node, scale: Node, zero: Node) -> Node:
    """To the type of the zero point."""
    return pointwise(ops.Quantise(), x, scale, zero)


def dequantise(levels: Node, scale: Node, zero: Node | None = None) -> Node:
    """A matrix or a filter of constant bytes stays as it is."""
    zero = zero or constant(0, levels.dtype)
    real = ops.Dequantise()(*(reshape(x, (1,) * (levels.rank - x.rank) + x.shape) for x in (levels, scale, zero)))
    match real.inputs:
        case Node(ops.Constant(codes)), Node(ops.Constant(scales)), Node(ops.Constant(zeros)):
            if codes.itemsize == 1 and codes.ndim > 1 and codes.size and codes.shape == real.shape:
                return decode(codes.dtype.name, codes, scales, zeros, (1,) * codes.ndim)
    return pointwise(ops.Dequantise(), *real.inputs)


def decode(code: str, numbers: Array, scales: Array, zeros: Array, block: Shape) -> Node:
    zeros = zeros.reshape(-1)[:1].reshape([1] * zeros.ndim) if np.ptp(zeros) == 0 else zeros
    inputs = CODES[code].pack(numbers), scales, zeros
    return ops.Decode(code, numbers.shape, block)(*map(constant, inputs))
