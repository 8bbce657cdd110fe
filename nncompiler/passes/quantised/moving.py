"""Move bytes about, in place of the floats that they stand for."""

import numpy as np

from ...ir import Monoid, Node, build, nn
from ...ir.ops import Broadcast, Concat, Constant, Dequantise, Gather, Pad, Quantise, Rearrangement, Slice, Window
from ...ir.sizes import high
from ..rewrite import Uses
from .requantising import requantised


def picks_elements(node: Node) -> bool:
    """Whether each of its elements is one of its first input's, and the same one after any rising function."""
    match node.op:
        case Window(Monoid.MAX, window):  # Unless a window may lie wholly in the padding.
            return all(
                high(pad) < axis.size and (axis.dilation == 1 or not pad)
                for axis in window
                for pad in (axis.before, axis.after)
            )
    return isinstance(node.op, Rearrangement | Slice | Broadcast | Gather)


def _has_one_scale(x: Node) -> bool:
    return isinstance(x.op, Dequantise) and x.inputs[0].dtype.itemsize == x.inputs[1].size == x.inputs[2].size == 1


def _dequantised_like(x: Node, levels: Node) -> Node:
    return nn.dequantise(levels, *(build.reshape(parameter, ()) for parameter in x.inputs[1:]))


def dequantise_late(node: Node, uses: Uses) -> Node | None:
    """A view, a maximum, padding or a join comes before a Dequantise that is the same for all elements."""
    if not (node.inputs and _has_one_scale(x := node.inputs[0])):
        return None
    levels, scale, zero = x.inputs
    is_rising = isinstance(scale.op, Constant) and bool(np.all(scale.op.value > 0))
    match node:
        case Node(Pad(), (_, Node(Constant(fill)))) if fill == 0 and is_rising:
            return _dequantised_like(x, node.op(levels, build.reshape(zero, ())))
        case Node(Concat(), parts) if all(_is_alike(x, part) for part in parts):
            return _dequantised_like(x, node.op(*(part.inputs[0] for part in parts)))
    if picks_elements(node) and (is_rising or not isinstance(node.op, Window)):
        return _dequantised_like(x, node.op(levels, *node.inputs[1:]))
    return None


def _is_alike(x: Node, other: Node) -> bool:
    pairs = zip(x.inputs[1:], other.inputs[1:], strict=False)
    return _has_one_scale(other) and all(a is b or (isinstance(a.op, Constant) and a.op == b.op) for a, b in pairs)


def quantise_parts(node: Node, uses: Uses) -> Node | None:
    """The parts of a join are quantised one by one, so that each can end the kernel that computes it."""
    match node:
        case Node(Quantise(), (Node(Concat(), parts) as join, scale, zero)) if scale.size == zero.size == 1:
            if uses.is_private(join):
                quantised = (node.op(part, scale, zero) for part in parts)
                return join.op(*(requantised(part, uses) or part for part in quantised))
    return None
