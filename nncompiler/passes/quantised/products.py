"""Multiply bytes as they are, and pay for their zero points afterwards.

    sum((x - a) * (w - b)) == sum(x * w) - a * sum(w) - b * sum(x - a)

Weights are usually constant and symmetric, and then all but the first term is one constant for each channel.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...ir import Monoid, Node, build, nn
from ...ir.graph import Op
from ...ir.ops import (
    Cast,
    Constant,
    Conv,
    Decode,
    Dequantise,
    Elementwise,
    IntegerConv,
    IntegerMatMul,
    MatMul,
    Rearrangement,
    Reshape,
    Slice,
)
from ...ir.types import BYTES, FLOAT32, INT8, INT32, Array
from ..rewrite import Uses


@dataclass(frozen=True)
class _Factor:
    """(levels - zero) * scale. The zero point is int32, and a factor of integers has no scale."""

    levels: Node
    zero: Node
    scale: Node | None = None

    @property
    def has_zero(self) -> bool:
        return not isinstance(self.zero.op, Constant) or bool(self.zero.op.value.any())

    def is_even_along(self, *axes: int) -> bool:
        """Axes count from the end."""
        return all(x.rank < -axis or x.shape[axis] == 1 for x in (self.zero, self.scale) if x for axis in axes)

    def signed(self) -> "_Factor":
        if self.levels.dtype == INT8:
            return self
        return replace(self, levels=build.cast(build.cast(self.levels, INT32) - 128, INT8), zero=self.zero - 128)


def _compact(x: Array) -> Node:
    """With extent 1 wherever it does not vary."""
    for axis in range(x.ndim):
        first = x.take([0], axis)
        x = first if np.all(x == first) else x
    return build.constant(x)


def _stored_factor(node: Node) -> _Factor | None:
    """Encoded bytes, seen through any rearrangements and slices."""
    views: list[Op] = []
    while isinstance(node.op, Rearrangement | Slice):
        views.insert(0, node.op)
        node = node.inputs[0]
    match node:
        case Node(
            Decode("int8" | "uint8") as op, (Node(Constant(codes)), Node(Constant(scales)), Node(Constant(zeros)))
        ):
            parts = [op.numbers.unpack(codes, op.shape), op.spread(zeros), op.spread(scales)]
            for view in views:
                parts = [view.evaluate(np.broadcast_to(part, parts[0].shape)) for part in parts]
            zero, scale = map(_compact, parts[1:])
            return (
                _Factor(build.constant(parts[0]), build.cast(zero, INT32), build.cast(scale, FLOAT32))
                if zeros.dtype.kind != "f"
                else None
            )
    return None


def _constant_factor(values: Array, summed: tuple[int, ...]) -> _Factor | None:
    """Integers that have had their zero point taken off already. Any other that brings them into a byte will do."""
    least, most = values.min(summed, keepdims=True).astype(int), values.max(summed, keepdims=True).astype(int)
    zero = np.clip(0, -128 - least, 127 - most)
    fits = np.all(most - least < 256)
    return _Factor(build.constant(values + zero, INT8), _compact(zero.astype(INT32))) if fits else None


def _factor(node: Node, summed: tuple[int, ...]) -> _Factor | None:
    match node:
        case Node(Dequantise(), (levels, scale, zero)) if levels.dtype in BYTES and levels.shape == node.shape:
            return _Factor(levels, build.cast(zero, INT32), scale)
        case _ if node.dtype == FLOAT32:
            return _stored_factor(node)
        case Node(Constant(values)):
            return _constant_factor(values, summed)
        case Node(Cast(), (levels,)) if levels.dtype in BYTES:
            return _Factor(levels, build.constant(0, INT32))
        case Node(Elementwise("sub"), (x, zero)) if x.shape == node.shape and (found := _factor(x, summed)):
            return replace(found, zero=found.zero + zero if found.has_zero else zero)
        case Node(Reshape(), (x,)) if (found := _factor(x, summed)) and found.zero.size == 1:
            return _Factor(node.op(found.levels), build.reshape(found.zero, ()))
        case Node(Reshape(shape), (x,)) if shape[-x.rank :] == x.shape and (found := _factor(x, summed)):
            return replace(found, levels=node.op(found.levels))
    return None


def _total(levels: Node, axes: list[int]) -> Node:
    return build.reduce(Monoid.SUM, build.cast(levels, INT32), axes)


def _matmul(x: _Factor, w: _Factor) -> tuple[Node, Node]:
    """The sums of the levels, and by how much they are too large."""
    excess = x.zero * _total(w.levels, [-2]) if x.has_zero else build.constant(0, INT32)
    if w.has_zero:
        excess += w.zero * (_total(x.levels, [-1]) - x.zero * x.levels.shape[-1])
    return IntegerMatMul()(x.levels, w.levels), excess


def _conv(op: Conv, x: _Factor, w: _Factor) -> tuple[Node, Node]:
    """Padding stands for the zero point, so it is made explicit unless that is 0."""
    image, window, filters = x.levels, op.window, w.levels
    if x.has_zero:
        pads = [(0, 0), (0, 0), *((axis.before, axis.after) for axis in window)]
        image = build.pad(image, pads, fill=build.cast(x.zero, image.dtype))
        window = tuple(replace(axis, before=0, after=0) for axis in window)
    conv, count = IntegerConv(window, op.groups), filters.shape[0]
    excess = (
        x.zero * _by_channel(_total(filters, [*range(1, filters.rank)])) if x.has_zero else build.constant(0, INT32)
    )
    if w.has_zero:
        sums = conv(image, build.constant(np.ones((op.groups, *filters.shape[1:]), INT8)))
        sums = sums if op.groups in (1, count) else nn.repeat(sums, [count // op.groups, *[1] * len(window)])
        excess += _by_channel(w.zero) * (sums - x.zero * (filters.size // count))
    return conv(image, filters), excess


def _by_channel(each: Node) -> Node:
    """What goes with each filter, to go with each channel of the result."""
    return build.move_axis(each, 0, 1) if each.rank > 1 else each


def _fits_levels(x: _Factor) -> bool:
    """Whether a byte can hold its zero point, as padding must."""
    match x.zero.inputs[0] if isinstance(x.zero.op, Reshape) else x.zero:
        case Node(Constant(zero)):
            return bool(np.all(zero.astype(x.levels.dtype) == zero))
        case Node(Cast(), (zero,)):
            return zero.dtype == x.levels.dtype
    return False


def multiply_bytes(node: Node, uses: Uses) -> Node | None:
    """A product of dequantised tensors, or of int32 ones that are bytes less their zero points."""
    if type(node.op) not in (Conv, MatMul) or node.dtype not in (FLOAT32, INT32):
        return None
    every = tuple(range(-node.rank, 0))
    left, right = (every, every[1:]) if isinstance(node.op, Conv) else ((-1,), (-2,))
    x, w = _factor(node.inputs[0], left), _factor(node.inputs[1], right)
    if not (x and w and x.is_even_along(*left) and w.is_even_along(*right)):
        return None
    if isinstance(node.op, Conv):
        if not _fits_levels(x):
            return None
        (sums, excess), scale = _conv(node.op, x, w.signed()), w.scale and _by_channel(w.scale)
    else:
        (sums, excess), scale = _matmul(x, w.signed()), w.scale
    if x.scale and scale:
        return nn.dequantise(sums, x.scale * scale, excess)
    return sums - excess if x.has_zero or w.signed().has_zero else sums
