"""Make a new graph from an old one, node by node."""

from collections.abc import Callable, Sequence

from .errors import blame
from .graph import Graph, Layers, Node, postorder


def with_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    return node if tuple(inputs) == node.inputs else node.op(*inputs)


def transform(graph: Graph, replace: Callable[[Node, list[Node]], Node]) -> Graph:
    """Replace each old node, given the replacements of its inputs. New nodes inherit its layers."""
    new: dict[Node, Node] = {}
    layers: dict[Node, Layers] = {}
    for node in graph.nodes:
        with blame(graph.describe(node)):
            new[node] = replace(node, [new[operand] for operand in node.inputs])
        for made in postorder([new[node]], known=layers):
            layers[made] = graph.layers.get(node, ()) if made.inputs else ()
    return graph.rebuilt(new, layers)
