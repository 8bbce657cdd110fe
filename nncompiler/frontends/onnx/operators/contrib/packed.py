"""Layers whose weights are packed into a few bits, with a scale for each block."""

from .....ir import Node, Shape, build, nn, require
from .....ir.build import cast, elementwise
from .....ir.nn.indexing import take
from .....ir.types import UINT8, ceil_div, format_shape
from ..arguments import Lowering
from ..quantization import dequantized
from .fused import biased


def require_blocks(bits: int, block_size: int) -> None:
    require(bits in (2, 4, 8), f"its numbers must have 2, 4 or 8 bits, not {bits}")
    is_valid = block_size >= 16 and block_size.bit_count() == 1
    require(is_valid, f"its block size must be a power of two of at least 16, not {block_size}")


def _unpacked(x: Node, bits: int, count: int) -> Node:
    """The first `count` numbers along the last axis. Each byte holds several, from its low bits up."""
    shifted = elementwise("shr", build.unsqueeze(x, [-1]), build.constant(range(0, 8, bits), UINT8))
    return build.slice_axis(nn.flatten(elementwise("bitand", shifted, 2**bits - 1), -2), -1, 0, count)


def _shaped(x: Node, shape: Shape, what: str) -> Node:
    """It may come flat, or with its rows cut into blocks."""
    rows_fit = x.rank < 2 or build.may_match(x.shape[:1], shape[:1])
    fits = rows_fit and build.may_match([x.size], [x.type.with_shape(shape).size])
    require(fits, f"its {what} must be {format_shape(shape)} for such blocks, not {format_shape(x.shape)}")
    return build.reshape(x, shape)


def _from_packed(packed: Node, scales: Node, zeros: Node | None, bits: int, block_size: int, count: int) -> Node:
    """Rows of `count` numbers. Zero points are packed too unless they are float, and by default lie mid-range."""
    require(packed.dtype == UINT8, f"its packed weights must be uint8, not {packed.dtype}")
    rows, blocks = packed.shape[:-1], ceil_div(count, block_size)
    if zeros is None:
        zeros = build.constant(2 ** (bits - 1), UINT8)
    elif zeros.dtype.kind == "f":
        zeros = _shaped(zeros, (*rows, blocks), "zero points")
    else:
        require(zeros.dtype == UINT8, f"its zero points must be float, or packed into uint8, not {zeros.dtype}")
        zeros = _unpacked(_shaped(zeros, (*rows, ceil_div(blocks * bits, 8)), "packed zero points"), bits, blocks)
    scales = _shaped(scales, (*rows, blocks), "scales")
    return dequantized(f"uint{bits}", _unpacked(packed, bits, count), scales, zeros, -1, block_size)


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
    require(K > 0 and N > 0, f"K and N must be positive, not {K} and {N}")
    require(a.dtype.kind == "f", f"its input must be floating point, not {a.dtype}")
    require_blocks(bits, block_size)
    b = _shaped(b, (N, ceil_div(K, block_size) * block_size * bits // 8), "packed weights")
    weights = cast(_from_packed(b, scales, zeros, bits, block_size, K), a.dtype)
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
    """From a table of bytes. A kernel decodes only the rows that it picks."""
    fits = table.rank > 1 and gather_axis == 0 and quantize_axis in (-1, table.rank - 1)
    require(fits, "bytes can only be picked along the first axis, and quantised along the last")
    require_blocks(bits, block_size)
    rows = _from_packed(table, scales, zeros, bits, block_size, table.shape[-1] * 8 // bits)
    return cast(take(rows, indices, 0), scales.dtype)


OPERATORS: dict[str, Lowering] = {
    "GatherBlockQuantized": gather_blocks,
    "MatMulNBits": matmul_n_bits,
}
