"""Weights that stay encoded: a Decode of constants, and the views of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from math import prod
from typing import Self

import numpy as np

from . import build
from .codes import CODES
from .graph import Node
from .live import symbols_in
from .ops import Broadcast, Cast, Constant, Decode, Reshape, Transpose, View
from .ops.encoded import is_decode
from .types import FLOAT32, INT8, UINT8, Array, Shape, replaced

FEWEST_ENCODED = 1024  # Elements. Fewer take too little room to be worth decoding at every call.
_LEAST_BLOCK = 8  # Elements to a scale, for scales that a model does not itself store so.


def is_read_in_place(node: Node) -> bool:
    """Whether its op, if it is applied to encoded weights, costs their reader next to nothing.

    A broadcast does not count: it may follow the batch size, so nothing after it is constant yet.
    """
    is_float_cast = isinstance(node.op, Cast) and node.dtype.kind == "f" and node.dtype.itemsize <= 4
    return (isinstance(node.op, View) or is_float_cast) and not (isinstance(node.op, Broadcast) or symbols_in(node.op))


def decodes_behind(*nodes: Node) -> list[Node] | None:
    """Those that `nodes` are views of, if they are all weights, encoded or plain."""
    pending, seen = list(nodes), dict[Node, None]()
    while pending:
        if (node := pending.pop()) in seen or isinstance(node.op, Constant):
            continue
        if not (is_decode(node) or is_read_in_place(node)):
            return None
        seen[node] = None
        pending += node.inputs
    return list(filter(is_decode, seen))


def is_weight(node: Node) -> bool:
    return isinstance(node.op, Constant) or bool(decodes_behind(node))


def arrays_of(decode: Node) -> list[Array]:
    """Its codes, and what it has for each block."""
    return list(map(_array, decode.inputs))


def stored_bytes(node: Node) -> int:
    """The room that a weight takes. Any other tensor takes none."""
    decodes = decodes_behind(node) or ()
    return sum(x.type.nbytes for x in (node, *(x for y in decodes for x in y.inputs)) if isinstance(x.op, Constant))


def compact_zeros(code: str, zeros: Array) -> Array:
    """As one if they are all the same, and as bytes if they are whole, which kernels subtract for free."""
    zeros = zeros.reshape(-1)[:1].reshape([1] * zeros.ndim) if np.all(zeros == zeros.flat[0]) else zeros
    whole = zeros.astype(FLOAT32).clip(-128, 255).astype(int).astype(INT8 if CODES[code].is_signed else UINT8)
    return whole if np.array_equal(whole, zeros) else zeros


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != 1]


@dataclass(frozen=True)
class Stored:
    """A Decode, with its axes in any order, with any of extent 1 added or dropped, and perhaps rounded to half.

    Some work on that can be done on the Decode's inputs instead.
    """

    node: Node
    op: Decode
    inputs: tuple[Node, ...]
    order: tuple[int, ...]  # For each axis of `node` that is longer than 1, the Decode's.

    @classmethod
    def of(cls, node: Node) -> Self | None:
        if isinstance(node.op, Decode) and is_decode(node):
            return cls(node, node.op, node.inputs, tuple(_long_axes(node.shape)))
        is_view = isinstance(node.op, Reshape | Transpose | Cast) and is_read_in_place(node)
        if not (is_view and (inner := cls.of(x := node.inputs[0]))):
            return None
        long = _long_axes(node.shape)
        match node.op:
            case Transpose(order):
                return replace(inner, node=node, order=tuple(inner.axis(order[axis]) for axis in long))
            case Cast() if x.dtype != FLOAT32:
                return None
            case _ if [node.shape[axis] for axis in long] == [x.shape[axis] for axis in _long_axes(x.shape)]:
                return replace(inner, node=node)
            case _ if inner.is_bare and list(inner.order) == sorted(inner.order):
                ones = (1,) * node.rank
                inputs = inner.inputs[0], *(build.reshape(each, ones) for each in inner.inputs[1:])
                return cls(node, Decode(inner.op.code, node.shape, ones), inputs, tuple(long))
        return None

    @property
    def scales(self) -> Node:
        return self.inputs[1]

    @property
    def is_plain(self) -> bool:
        """Whether it has one level of scales, and no offsets."""
        return len(self.inputs) == 3

    @property
    def is_bare(self) -> bool:
        """Whether one scale and one zero point serve it all."""
        return self.is_plain and self.inputs[1].size == self.inputs[2].size == 1

    @property
    def largest(self) -> float:
        return self.op.largest(*map(_array, self.inputs))

    def axis(self, own: int) -> int:
        return self.order[_long_axes(self.node.shape).index(own)]

    def _rebuilt(self, op: Decode, inputs: Sequence[Node], shape: Shape) -> Node:
        short = [axis for axis in range(len(op.shape)) if axis not in self.order]
        return build.reshape(build.transpose(build.cast(op(*inputs), self.node.dtype), (*short, *self.order)), shape)

    def for_each_block(self, x: Node) -> Node | None:
        """A finite float32 constant that broadcasts against the node, laid out as the scales are, if it can be."""
        if not self.is_plain:
            return None
        if not (isinstance(x.op, Constant) and x.dtype == self.node.dtype == FLOAT32 and np.isfinite(x.op.value).all()):
            return None
        shape, own = (1,) * (self.node.rank - x.rank) + x.shape, [1] * len(self.op.shape)
        for axis in _long_axes(shape):
            if shape[axis] != self.node.shape[axis] or self.op.block[self.axis(axis)] != 1:
                return None
            own[self.axis(axis)] = shape[axis]
        lines = build.reshape(x, [shape[axis] for axis in _long_axes(self.node.shape)])
        is_few = np.prod(np.maximum(own, self.scales.shape)) * _LEAST_BLOCK <= self.node.size
        return build.reshape(build.transpose(lines, np.argsort(self.order)), own) if is_few else None

    def scaled(self, factors: Node) -> Node | None:
        """node * factors"""
        each = self.for_each_block(factors)
        codes, scales, zeros, *_ = self.inputs
        return each and self._rebuilt(self.op, (codes, build.cast(scales, FLOAT32) * each, zeros), self.node.shape)

    def shifted(self, terms: Node) -> Node | None:
        """node + terms, if no scale has been applied yet."""
        each = self.for_each_block(terms)
        codes, scales, zeros, *_ = self.inputs
        if not each or scales.op != Constant(np.ones(scales.shape, scales.dtype)):
            return None
        zeros = build.constant(compact_zeros(self.op.code, _array(build.cast(zeros, FLOAT32) - each)))
        return self._rebuilt(self.op, (codes, scales, zeros), self.node.shape)

    def kind(self, axis: int) -> object:
        """Equal for those that can be joined along `axis`. None if this one cannot."""
        if (extent := self.node.shape[axis]) == 1:
            return None
        own, each = self.axis(axis), self.inputs[1:]
        for x, block in zip(each, self.op.blocks(len(each)), strict=True):
            if extent % block[own] or x.size // x.shape[own] * extent // block[own] * _LEAST_BLOCK > self.node.size:
                return None
        return self.op.code, self.op.levels, self.order, own, *(x.dtype for x in (self.node, *self.inputs))

    @classmethod
    def joined(cls, parts: Sequence[Self], axis: int) -> Node:
        """Those of one `kind`, as one."""
        first, own = parts[0], parts[0].axis(axis)
        op, code = first.op, first.op.numbers

        def join(position: int, block: Shape) -> Node:
            arrays = [part.inputs[position] for part in parts]
            if arrays[0].shape[own] == 1 and all(x.op == arrays[0].op for x in arrays):
                return arrays[0]
            whole = tuple(np.max([x.shape for x in arrays], 0))
            shapes = (replaced(whole, own, part.op.shape[own] // block[own]) for part in parts)
            return build.constant(np.concatenate(list(map(np.broadcast_to, map(_array, arrays), shapes)), own))

        if prod(op.shape[:own]) == 1 and all(part.node.size % code.group == 0 for part in parts):
            codes = np.concatenate([_array(part.inputs[0]) for part in parts])
        else:
            codes = code.pack(np.concatenate([code.unpack(_array(x.inputs[0]), x.op.shape) for x in parts], own))
        inputs = build.constant(codes), *starmap(join, enumerate(op.blocks(len(first.inputs) - 1), 1))
        extent = sum(part.op.shape[own] for part in parts)
        joined = replace(op, shape=replaced(op.shape, own, extent))
        return first._rebuilt(joined, inputs, replaced(first.node.shape, axis, extent))


def _array(x: Node) -> Array:
    assert isinstance(x.op, Constant)
    return x.op.value
