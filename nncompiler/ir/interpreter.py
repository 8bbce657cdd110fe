"""Run a graph with NumPy: the reference for kernels, and the engine of constant folding."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .errors import require
from .graph import Graph, Node, postorder
from .ops import Constant, Contraction, Input
from .types import Array, TensorType


def evaluate(node: Node, arrays: Sequence[Array]) -> Array:
    """The value of one node, given the values of its inputs."""
    is_empty_sum = isinstance(node.op, Contraction) and any(array.size == 0 for array in arrays)
    if is_empty_sum or node.size == 0:
        return np.zeros(node.shape, node.dtype)
    with np.errstate(all="ignore"):
        return np.asarray(node.op.evaluate(*arrays)).astype(node.dtype, copy=False)


def trace(graph: Graph, feeds: Mapping[str, Array]) -> Iterator[tuple[Node, Array]]:
    """Each node with its value. Values are dropped as soon as nothing later needs them."""
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input):
            value = feeds[node.op.name]
            given = TensorType(value.dtype, value.shape)
            require(given == node.type, f"input {node.op.name!r} is {node.type}, not {given}")
        else:
            value = evaluate(node, [values[operand] for operand in node.inputs])
        for operand in dict.fromkeys(node.inputs):
            if graph.users[operand][-1] is node:
                del values[operand]
        values[node] = value
        yield node, value


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    results = {node: value for node, value in trace(graph, feeds) if node in graph.results}
    return {name: results[node] for name, node in graph.outputs.items()}


def static_value(node: Node) -> Array | None:
    """The value of a node that depends on no input, else None."""
    if isinstance(node.op, Constant):
        return node.op.value
    if any(isinstance(source.op, Input) for source in postorder([node])):
        return None
    return interpret(Graph({}, {"": node}), {})[""]
