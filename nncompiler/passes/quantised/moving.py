"""Move bytes about, in place of the floats that they stand for."""

import numpy as np

from ...ir import Monoid, Node, build, nn
from ...ir.ops import (
    Broadcast,
    Concat,
    Constant,
    Control,
    Dequantise,
    Elementwise,
    Gather,
    Pad,
    Quantise,
    Rearrangement,
    Slice,
    Window,
)
from ...ir.sizes import high
from ...ir.types import BYTES
from ..rewrite import Uses


def is_positive(scale: Node) -> bool:
    return isinstance(scale.op, Constant) and bool(np.all((scale.op.value > 0) & (scale.op.value < np.inf)))


def are_equal(a: Node, b: Node) -> bool:
    return a is b or (isinstance(a.op, Constant) and a.op == b.op)


def moved_inputs(node: Node) -> tuple[Node, ...]:
    """Its first few inputs, if each of its elements is one of theirs, and the same one after any rising function."""
    match node.op:
        case Control():
            return ()
        case Concat() | Pad():
            return node.inputs
        case Rearrangement() | Slice() | Broadcast() | Gather():
            return node.inputs[:1]
        case Window(Monoid.MAX, window):
            pads = [(axis, pad) for axis in window for pad in (axis.before, axis.after) if pad]
            may_see_only_padding = any(high(pad) >= axis.size or axis.dilation > 1 for axis, pad in pads)
            return () if may_see_only_padding else node.inputs
    return ()


def _is_uniform(node: Node) -> bool:
    """Whether a Quantise or a Dequantise is the same function for all elements."""
    return node.inputs[1].size == node.inputs[2].size == 1


def _like(model: Node, x: Node) -> Node:
    """What the uniform Quantise or Dequantise `model` makes of `x`."""
    apply = nn.quantise if isinstance(model.op, Quantise) else nn.dequantise
    return apply(x, *(build.reshape(parameter, ()) for parameter in model.inputs[1:]))


def _levels(part: Node, model: Node) -> Node | None:
    """Those that the Dequantise `model` would turn into `part`."""
    match part:
        case Node(Dequantise(), (levels, *parameters)) if all(map(are_equal, parameters, model.inputs[1:])):
            return levels
        case Node(Constant(fill)) if not part.rank and fill == 0 and is_positive(model.inputs[1]):
            return build.reshape(model.inputs[2], ())
    return None


def dequantise_late(node: Node, uses: Uses) -> Node | None:
    """A view, a maximum, padding or a join comes before a Dequantise of bytes."""
    match moved_inputs(node):
        case (Node(Dequantise(), (first, scale, _)) as model, *_) as parts if _is_uniform(model):
            levels = [found for part in parts if (found := _levels(part, model))]
            keeps_order = is_positive(scale) or not isinstance(node.op, Window)
            if first.dtype in BYTES and keeps_order and len(levels) == len(parts):
                return _like(model, node.op(*levels, *node.inputs[len(parts) :]))
    return None


def quantise_early(node: Node, uses: Uses) -> Node | None:
    """They come after a Quantise, which can then end the kernels that compute their inputs. So does a ReLU of them."""
    if not (isinstance(node.op, Quantise) and _is_uniform(node) and is_positive(node.inputs[1])):
        return None
    match x := node.inputs[0]:
        case _ if not uses.is_private(x):
            return None
        case Node(Elementwise("max" | "min"), (y, Node(Constant(bound)))) if moved_inputs(y) and uses.is_private(y):
            return None if np.isnan(bound).any() else x.op(*(_like(node, part) for part in x.inputs))
        case _ if parts := moved_inputs(x):
            return x.op(*(_like(node, part) for part in parts), *x.inputs[len(parts) :])
    return None


def merge_padding(node: Node, uses: Uses) -> Node | None:
    """The padding that a model spells out, and that of the convolution after it, are one copy."""
    match node:
        case Node(Pad(outer), (Node(Pad(inner), (x, own)), fill)) if x.dtype in BYTES and are_equal(own, fill):
            return Pad(tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(inner, outer, strict=True)))(x, fill)
    return None
