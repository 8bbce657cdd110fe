"""Layers with a filter. Images are [batch, channels, *spatial], and a window has one entry for each spatial axis."""

from collections.abc import Sequence
from dataclasses import replace

from .. import ops
from ..build import apply, expect_extent, matmul, transpose
from ..errors import require
from ..graph import Node
from ..ops import Sliding
from ..sizes import is_live, maximum
from ..types import ceil_div, format_shape
from .operands import per_channel


def split_padding(axis: Sliding, amount: int, *, odd_first: bool = False) -> Sliding:
    """`axis` with `amount` of padding shared between its two ends. An odd cell goes last, unless `odd_first`."""
    before = ceil_div(amount, 2) if odd_first else amount // 2
    return replace(axis, before=before, after=amount - before)


def same_padding(axis: Sliding, extent: int, *, odd_first: bool = False) -> Sliding:
    """`axis` padded so that it gives ceil(extent / stride) outputs."""
    reach = (ceil_div(extent, axis.stride) - 1) * axis.stride + axis.span
    return split_padding(axis, maximum(reach - extent, 0), odd_first=odd_first)


def _convolve(op: ops.Conv | ops.ConvTranspose, x: Node, weights: Node, bias: Node | None) -> Node:
    shape = format_shape(weights.shape)
    require(not is_live(*weights.shape), f"its weights must have a fixed shape, not {shape}")
    if x.rank == weights.rank > 1 and is_live(x.shape[1]):
        channels = weights.shape[1] * op.groups if isinstance(op, ops.Conv) else weights.shape[0]
        x = expect_extent(x, 1, channels, f"weights {shape} do not fit input {format_shape(x.shape)}")
    y = apply(op, x, weights)
    return y if bias is None else y + per_channel(bias, y)


def conv(x: Node, weights: Node, bias: Node | None, window: Sequence[Sliding], groups: int = 1) -> Node:
    """Weights are [out channels, in channels per group, *kernel]."""
    return _convolve(ops.Conv(tuple(window), groups), x, weights, bias)


def conv_transpose(x: Node, weights: Node, bias: Node | None, window: Sequence[Sliding], groups: int = 1) -> Node:
    """Weights are [in channels, out channels per group, *kernel]. Output padding is a smaller, or negative, `after`."""
    return _convolve(ops.ConvTranspose(tuple(window), groups), x, weights, bias)


def linear(x: Node, weights: Node, bias: Node | None = None) -> Node:
    """A fully connected layer over the last axis. Weights are [outputs, inputs]."""
    y = matmul(x, transpose(weights, (1, 0)))
    return y if bias is None else y + bias
