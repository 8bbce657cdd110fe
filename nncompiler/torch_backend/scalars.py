"""Keep arithmetic on Python's floats on the host.

A float that changes between calls reaches a graph as a float64 scalar. Many devices have no such type, and in float32
an expression like `1 - beta**step` would lose most of its digits. So the device is sent only what comes of it.
"""

from collections.abc import Collection

import numpy as np

from ..ir import Graph, Node
from ..ir.graph import postorder
from ..ir.live import symbols_in
from ..ir.ops import Constant, Input
from ..ir.transform import transform, with_inputs


def split_off_scalars(graph: Graph, on_host: Collection[str]) -> tuple[Graph, Graph]:
    """The host's part of `graph` and the device's, given the names of the inputs and outputs that are on the host.

    Those outputs of the first that are not outputs of `graph` are inputs of the second.
    """
    scalars = _find_scalars(graph, {x for name, x in graph.inputs.items() if name in on_host})
    finished = {name: x for name, x in graph.outputs.items() if name in on_host and x in scalars}
    rest = Graph(graph.inputs, {name: x for name, x in graph.outputs.items() if name not in finished}, graph.layers)
    needed = postorder(rest.outputs.values(), known=scalars)
    border = dict.fromkeys([*(x for node in needed for x in node.inputs), *rest.outputs.values()])
    sent = {f"scalar {number}": x for number, x in enumerate(filter(scalars.__contains__, border))}
    return Graph(graph.inputs, finished | sent), _with_inputs_for(rest, sent) if sent else rest


def _find_scalars(graph: Graph, given: Collection[Node]) -> set[Node]:
    """The scalars that come from those in `given` alone, by way of float64."""
    known, found = set[Node](), set[Node]()
    for node in graph.nodes:
        operands = [x for x in node.inputs if not isinstance(x.op, Constant)]
        if node.size == 1 and not symbols_in(node.op) and (node in given or (operands and known.issuperset(operands))):
            known.add(node)
            if node.dtype == np.float64 or found.intersection(operands):
                found.add(node)
    return found


def _with_inputs_for(graph: Graph, nodes: dict[str, Node]) -> Graph:
    added = {name: Input(name, x.type)() for name, x in nodes.items()}
    new = {nodes[name]: x for name, x in added.items()}

    def read(old: Node, rebuilt: Node) -> Node:
        return new.get(old, rebuilt)

    fed = transform(graph, lambda node, inputs: with_inputs(node, list(map(read, node.inputs, inputs))))
    outputs = {name: read(graph.outputs[name], x) for name, x in fed.outputs.items()}
    return Graph({**fed.inputs, **added}, outputs, fed.layers)
