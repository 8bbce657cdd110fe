"""Compute before broadcasting, so that a mask which an exporter expands is stored and read at its own size."""

from ..ir import Graph, Node, build
from ..ir.ops import Broadcast, Pointwise
from ..ir.ops.pointwise import broadcast_shape
from ..ir.transform import transform, with_inputs
from ..ir.types import Shape


def sink_broadcasts(graph: Graph) -> Graph:
    """f(broadcast(x), y) == broadcast(f(x, y)), where no operand varies along some axis of the result."""

    def sink(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, Pointwise) and all(_stretches_to(x, old.shape) for x in inputs):
            operands = list(map(unstretched, inputs))
            if broadcast_shape([x.shape for x in operands]) != old.shape:
                return Broadcast(old.shape)(build.apply(old.op, *operands))
        return with_inputs(old, inputs)

    return transform(graph, sink)


def unstretched(node: Node) -> Node:
    """Without the broadcasts that a pointwise op would do by itself."""
    while isinstance(node.op, Broadcast) and _stretches_to(node.inputs[0], node.shape):
        node = node.inputs[0]
    return node


def _stretches_to(x: Node, shape: Shape) -> bool:
    """For every value of the live extents."""
    return all(old in (1, new) for old, new in zip(x.shape, shape, strict=True))
