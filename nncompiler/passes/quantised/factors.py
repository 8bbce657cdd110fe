"""Find the bytes behind the operand of a product."""

from dataclasses import dataclass, replace

import numpy as np

from ...ir import Node, build
from ...ir.graph import Op
from ...ir.live import symbols_in
from ...ir.ops import Broadcast, Cast, Constant, Decode, Dequantise, Elementwise, Rearrangement, Reshape, Slice
from ...ir.types import BYTES, FLOAT32, INT8, INT32, Array, DType
from .signs import lowered


@dataclass(frozen=True)
class Factor:
    """(levels - zero) * scale. The zero point is int32, and a factor of integers has no scale."""

    levels: Node
    zero: Node
    scale: Node | None = None

    @property
    def has_zero(self) -> bool:
        return not isinstance(self.zero.op, Constant) or bool(self.zero.op.value.any())

    @property
    def zero_is_a_level(self) -> bool:
        """Whether one of its bytes can hold the zero point."""
        match self.zero.inputs[0] if isinstance(self.zero.op, Reshape) else self.zero:
            case Node(Constant(zero)):
                return bool(np.all(zero.astype(self.levels.dtype) == zero))
            case Node(Cast(), (zero,)):
                return zero.dtype == self.levels.dtype
        return False

    def is_even_along(self, axes: tuple[int, ...]) -> bool:
        return all(x.rank < -axis or x.shape[axis] == 1 for x in (self.zero, self.scale) if x for axis in axes)

    def signed(self) -> "Factor":
        return self if self.levels.dtype == INT8 else Factor(lowered(self.levels), self.zero - 128, self.scale)


def find_factor(node: Node, summed: tuple[int, ...]) -> Factor | None:
    """One whose scale and zero point are the same all along the `summed` axes, which count from the end."""
    found = _real_factor(node) if node.dtype == FLOAT32 else _integer_factor(node, summed)
    return found if found and found.is_even_along(summed) else None


def _real_factor(node: Node) -> Factor | None:
    match node:
        case Node(Dequantise(), (levels, scale, zero)) if levels.dtype in BYTES and levels.shape == node.shape:
            return Factor(levels, build.cast(zero, INT32), scale)
        case Node(Broadcast(shape), (x,)) if shape[-2:] == x.shape[-2:] and (found := _real_factor(x)):
            return replace(found, levels=node.op(found.levels))
    return _stored_factor(node)


def _stored_factor(node: Node) -> Factor | None:
    """Encoded bytes, seen through any rearrangements and slices."""
    views: list[Op] = []
    while isinstance(node.op, Rearrangement | Slice) and not symbols_in(node.op):
        views.insert(0, node.op)
        node = node.inputs[0]
    match node:
        case Node(
            Decode("int8" | "uint8") as op, (Node(Constant(codes)), Node(Constant(scales)), Node(Constant(zeros)))
        ):
            if zeros.dtype.kind != "f":
                levels = op.numbers.unpack(codes, op.shape)
                zero, scale = op.spread(zeros, op.block), op.spread(scales, op.block)
                for view in views:
                    levels, zero, scale = (
                        view.evaluate(np.broadcast_to(x, levels.shape)) for x in [levels, zero, scale]
                    )
                return Factor(build.constant(levels), _compact(zero, INT32), _compact(scale, FLOAT32))
    return None


def _integer_factor(node: Node, summed: tuple[int, ...]) -> Factor | None:
    match node:
        case Node(Constant(values)) if values.size:
            return _constant_factor(values, summed)
        case Node(Cast(), (levels,)) if levels.dtype in BYTES:
            return Factor(levels, build.constant(0, INT32))
        case Node(Elementwise("sub"), (x, zero)) if x.shape == node.shape and (found := _integer_factor(x, summed)):
            return Factor(found.levels, found.zero + zero if found.has_zero else zero)
        case Node(Reshape(shape), (x,)) if x.rank >= -min(summed) and shape[-x.rank :] == x.shape:
            if found := _integer_factor(x, summed):
                return replace(found, levels=node.op(found.levels))
        case Node(Rearrangement() | Slice() | Broadcast(), (x,)):
            if (found := _integer_factor(x, tuple(range(-x.rank, 0)))) and found.zero.size == 1:
                return Factor(node.op(found.levels), build.reshape(found.zero, ()))
    return None


def _constant_factor(values: Array, summed: tuple[int, ...]) -> Factor | None:
    """Integers that have had their zero point taken off already. Any other that brings them into a byte will do."""
    least, most = (extreme(values, summed, keepdims=True).astype(np.int64) for extreme in (np.min, np.max))
    if np.any(most - least > 255):
        return None
    zero = np.clip(0, -128 - least, 127 - most).astype(INT32)
    return Factor(build.constant(values + zero, INT8), _compact(zero, INT32))


def _compact(x: Array, dtype: DType) -> Node:
    """With extent 1 wherever it does not vary."""
    for axis in range(x.ndim):
        first = x[(slice(None),) * axis + (slice(1),)]
        x = first if not x.strides[axis] or np.all(x == first) else x
    return build.constant(x.astype(dtype))
