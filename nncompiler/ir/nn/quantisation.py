"""To and from quantised tensors. Scales and zero points broadcast against them."""

import numpy as np

from .. import ops
from ..build import constant, pointwise, reshape
from ..codes import CODES, FloatCode
from ..graph import Node
from ..stored import FEWEST_ENCODED, compact_zeros
from ..types import FLOAT32, UINT8, Array, Shape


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
    """`numbers` are the values that the code can hold, in any type."""
    if isinstance(kind := CODES[code], FloatCode):
        numbers = kind.numbers_of(numbers)
    inputs = kind.pack(numbers), scales, compact_zeros(code, zeros)
    return ops.Decode(code, numbers.shape, block)(*map(constant, inputs))


def widened_weights(code: str, numbers: Array) -> Node:
    """As float32. A large matrix or filter stays as small as it came."""
    if code not in CODES or code == "float32" or numbers.ndim < 2 or numbers.size < FEWEST_ENCODED:
        return constant(numbers, FLOAT32)
    ones = (1,) * numbers.ndim
    return decode(code, numbers, np.ones(ones, FLOAT32), np.zeros(ones, UINT8), ones)
