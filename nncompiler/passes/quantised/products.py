"""Multiply bytes as they are, and pay for their zero points afterwards.

    sum((x - a) * (w - b)) == sum(x * w) - a * sum(w) - b * sum(x - a)

Weights are usually constant and symmetric, and then all but the first term is one constant for each channel. The terms
may wrap around, as long as the result does not.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...ir import Monoid, Node, build, nn
from ...ir.ops import Constant, Conv, IntegerConv, IntegerMatMul, MatMul
from ...ir.ranges import count_terms
from ...ir.sizes import is_live
from ...ir.types import FLOAT32, INT8, INT32
from ..rewrite import Uses
from .factors import Factor, find_factor


def multiply_bytes(node: Node, uses: Uses) -> Node | None:
    """A product of dequantised tensors, or of int32 ones that are bytes less their zero points."""
    if type(node.op) not in (Conv, MatMul) or node.dtype not in (FLOAT32, INT32):
        return None
    every = tuple(range(-node.rank, 0))
    left, right = (every, every[1:]) if isinstance(node.op, Conv) else ((-1,), (-2,))
    if not ((x := find_factor(node.inputs[0], left)) and (w := find_factor(node.inputs[1], right))):
        return None
    if node.dtype == FLOAT32 and _may_overflow(node, w, right):
        return None
    w = w.signed()
    if not isinstance(node.op, Conv):
        (sums, excess), scale = _matmul(x, w), w.scale
    elif x.zero_is_a_level or not any(axis.before or axis.after for axis in node.op.window):
        (sums, excess), scale = _conv(node.op, x, w), w.scale and _by_channel(w.scale)
    else:
        return None
    if x.scale and scale:
        return nn.dequantise(sums, x.scale * scale, excess)
    return sums - excess if x.has_zero or w.has_zero else sums


def _may_overflow(product: Node, w: Factor, summed: tuple[int, ...]) -> bool:
    """Whether the true sums may pass int32, where those of floats would not."""
    weight = 255 * count_terms(product)
    match w.levels.op, w.zero.op:
        case Constant(levels), Constant(zero) if 255 * weight >= 2**31:
            weight = abs(levels - zero).sum(summed, np.int64).max()
    return 255 * weight >= 2**31


def _total(levels: Node, axes: Iterable[int]) -> Node:
    return build.reduce(Monoid.SUM, build.cast(levels, INT32), axes)


def _matmul(x: Factor, w: Factor) -> tuple[Node, Node]:
    """The sums of the levels, and by how much they are too large."""
    excess = x.zero * _total(w.levels, [-2]) if x.has_zero else build.constant(0, INT32)
    if w.has_zero:
        excess += w.zero * (_total(x.levels, [-1]) - x.zero * x.levels.shape[-1])
    return IntegerMatMul()(x.levels, w.levels), excess


def _conv(op: Conv, x: Factor, w: Factor) -> tuple[Node, Node]:
    """The same. Padding stands for the zero point, so it is made explicit unless that is 0."""
    image, window, filters, excess = x.levels, op.window, w.levels, build.constant(0, INT32)
    if x.has_zero:
        pads = [(0, 0), (0, 0), *((axis.before, axis.after) for axis in window)]
        image = build.pad(image, pads, fill=build.cast(x.zero, image.dtype))
        window = tuple(replace(axis, before=0, after=0) for axis in window)
        excess = x.zero * _by_channel(_total(filters, range(1, filters.rank)))
    conv, count = IntegerConv(window, op.groups), filters.shape[0]
    if w.has_zero:
        shape = (op.groups, *filters.shape[1:])
        ones = (
            build.broadcast(build.constant(1, INT8), shape) if is_live(*shape) else build.constant(np.ones(shape, INT8))
        )
        sums = conv(image, ones)
        sums = sums if op.groups in (1, count) else nn.repeat(sums, [count // op.groups, *[1] * len(window)])
        excess += _by_channel(w.zero) * (sums - x.zero * (filters.size // count))
    return conv(image, filters), excess


def _by_channel(each: Node) -> Node:
    """What goes with each filter, to go with each channel of the result."""
    return build.move_axis(each, 0, 1) if each.rank > 1 else each
