"""Compute once what a model computes several times, such as the mask that an exporter rebuilds for each layer."""

from collections.abc import Hashable

from ..ir import Graph, Node
from ..ir.ops import Constant, Input, View
from ..ir.scopes import Scopes
from ..ir.transform import transform, with_inputs

_LARGEST_COMPARED = 64  # Elements of a constant. Larger ones are equal only if they are the same node.


def share_equal_nodes(graph: Graph) -> Graph:
    """Equal views stay apart: they cost nothing, and one with many readers would be stored.

    So do nodes of different scopes, as one node for two branches would have to run even if neither is taken.
    """
    homes = Scopes(graph).of
    first: dict[Hashable, Node] = {}
    original: dict[Node, Node] = {}

    def share(old: Node, inputs: list[Node]) -> Node:
        node = with_inputs(old, inputs)
        if isinstance(node.op, Constant) and node.size <= _LARGEST_COMPARED:
            key: Hashable = node.type, node.op.value.tobytes()
        else:
            key = (
                (node.op, *(original[x] for x in inputs))
                if inputs
                else node
                if isinstance(node.op, Input | Constant)
                else node.op
            )
        original[node] = first.setdefault((key, homes.get(old) if inputs else None), node)
        return node if isinstance(node.op, View) or not inputs else original[node]

    return transform(graph, share)
