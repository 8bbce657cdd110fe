"""Pad the input of a shallow convolution ahead of it, on a CPU."""

from dataclasses import replace
from math import prod

from ..ir import Graph, Node, build
from ..ir.ops import Conv
from .rewrite import transform, with_inputs

_DEEPEST = 4
_FEWEST_TAPS, _FEWEST_PRODUCTS = 16, 1 << 20  # Below these the copy costs more than it saves.


def pad_shallow_convs(graph: Graph) -> Graph:
    """With three channels, testing each tap for padding costs more than multiplying it.

    The padded copy is small, has its channels last, and takes in whatever arithmetic comes before it.
    """

    def pad(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, Conv) and node.op.groups == 1 and inputs[0].shape[1] <= _DEEPEST:
            (x, w), window, taps = inputs, node.op.window, prod(node.op.kernel)
            if taps >= _FEWEST_TAPS and node.size * taps >= _FEWEST_PRODUCTS:
                padded = build.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in window)])
                return Conv(tuple(replace(axis, before=0, after=0) for axis in window))(padded, w)
        return with_inputs(node, inputs)

    return transform(graph, pad)
