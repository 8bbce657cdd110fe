"""Layers whose weights are packed into a few bits, with a scale for each block."""

import numpy as np

from .....ir import Node, build, nn, ops, require
from .....ir.build import cast, elementwise
from .....ir.nn.indexing import take
from .....ir.types import FLOAT32, ceil_div
from ..arguments import Lowering
from .fused import biased

UINT8 = np.dtype(np.uint8)


def _unpacked(x: Node, bits: int, count: int) -> Node:
    """The first `count` numbers along the last axis. Each byte holds several, from its low bits up."""
    require(x.dtype == UINT8 and x.rank and bits in (2, 4, 8), f"it cannot unpack {bits}-bit numbers from {x.type}")
    require(count * bits <= 8 * x.shape[-1], f"{x.shape[-1]} bytes do not hold {count} numbers of {bits} bits")
    shifted = elementwise("shr", build.unsqueeze(x, [-1]), build.constant(range(0, 8, bits), UINT8))
    return build.slice_axis(nn.flatten(elementwise("bitand", shifted, 2**bits - 1), -2), -1, 0, count)


def _from_blocks(steps: Node, scales: Node, zeros: Node, block_size: int, code: str) -> Node:
    """Dequantise rows that have a scale and a zero point for each block."""
    require(block_size > 0 and scales.dtype.kind == "f", "it needs blocks, with a floating-point scale for each")
    *rows, count = steps.shape
    require(scales.shape == (*rows, ceil_div(count, block_size)), "it needs one scale for each block")
    arrays = [
        x.op.value
        for x in (steps, scales, build.reshape(zeros, zeros.shape or [1] * steps.rank))
        if isinstance(x.op, ops.Constant)
    ]
    if len(arrays) == 3 and steps.size:
        return nn.decode(code, arrays[0], arrays[1], arrays[2], (*[1] * len(rows), block_size))
    padded = build.pad(steps, [(0, 0)] * len(rows) + [(0, -count % block_size)])
    blocks = cast(build.reshape(padded, (*scales.shape, block_size)), FLOAT32)
    values = nn.affine(blocks - nn.stretched(build.unsqueeze(zeros, [-1]), blocks), build.unsqueeze(scales, [-1]))
    return build.slice_axis(nn.flatten(values, -2), -1, 0, count)


def _from_packed(packed: Node, scales: Node, zeros: Node | None, bits: int, block_size: int, count: int) -> Node:
    """Rows of `count` numbers. Zero points are packed too unless they are float, and by default lie mid-range."""
    steps = _unpacked(packed, bits, count)
    if zeros and zeros.dtype.kind != "f":
        zeros = _unpacked(zeros, bits, scales.shape[-1])
    return _from_blocks(steps, scales, zeros or build.constant(2 ** (bits - 1), UINT8), block_size, f"uint{bits}")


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
) -> Node:
    require(groups is None, "'g_idx' is not supported")
    b, scales, zeros = (
        build.reshape(b, (N, -1)),
        build.reshape(scales, (N, -1)),
        zeros and build.reshape(zeros, (N, -1)),
    )
    weights = _from_packed(b, scales, zeros, bits, block_size, K)
    return biased(cast(build.matmul(nn.widen(a), build.transpose(weights, (1, 0))), a.dtype), bias)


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
        return cast(_from_blocks(rows, scales, zeros or build.constant(0), block_size, "int8"), scales.dtype)
    return cast(_from_packed(rows, scales, zeros, bits, block_size, table.shape[-1] * 8 // bits), scales.dtype)


OPERATORS: dict[str, Lowering] = {
    "GatherBlockQuantized": gather_blocks,
    "MatMulNBits": matmul_n_bits,
}
