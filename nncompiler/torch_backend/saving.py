"""What is stored for the backward pass, and in which layout."""

from collections.abc import Collection

from ..ir import Graph, Node, Op, build
from ..ir.ops import Broadcast, Cast, Rearrangement, Slice
from ..ir.transform import transform, with_inputs
from ..ir.types import BOOL, UINT8
from ..schedule.layout import Order, choose_layout


def strip_views(node: Node) -> tuple[Node, tuple[Op, ...]]:
    """The node worth storing, and the ops that the backward pass can apply to it for free."""
    views: list[Op] = []
    while isinstance(node.op, Rearrangement | Slice | Broadcast) or _widens(node):
        views.insert(0, node.op)
        node = node.inputs[0]
    return node, tuple(views)


def _widens(node: Node) -> bool:
    return isinstance(node.op, Cast) and (node.dtype.itemsize > node.inputs[0].dtype.itemsize or _is_mask(node))


def _is_mask(cast: Node) -> bool:
    return (cast.inputs[0].dtype, cast.dtype) == (UINT8, BOOL)


def keep_layouts(graph: Graph, names: Collection[str]) -> tuple[Graph, dict[str, Order]]:
    """Outputs are row-major, so the named ones are transposed into the order that their kernels prefer.

    Their other readers see them through the opposite transpose, so that each is still stored only once.
    """
    layout, saved = choose_layout(graph), {graph.outputs[name] for name in names}
    stored: dict[Node, Node] = {}

    def present(node: Node, inputs: list[Node]) -> Node:
        if node not in saved or not node.inputs:
            return with_inputs(node, inputs)
        stored[node] = build.transpose(with_inputs(node, inputs), layout[node])
        return build.transpose(stored[node], inverse(layout[node]))

    new = transform(graph, present)
    outputs = {**new.outputs, **{name: stored.get(graph.outputs[name], new.outputs[name]) for name in names}}
    return Graph(new.inputs, outputs, new.layers), {name: layout[graph.outputs[name]] for name in names}


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))
