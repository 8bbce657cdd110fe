"""Run a graph with NumPy: the reference for kernels, and the engine of constant folding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod

import numpy as np

from .errors import require
from .graph import COUNTS, Graph, Node, postorder
from .ops import Constant, Contraction, Input
from .types import Array, TensorType

Perturb = Callable[[Node, Array], Array]  # Changes each value before anything reads it.


def evaluate(node: Node, arrays: Sequence[Array]) -> Array:
    """The value of one node, given the values of its inputs."""
    is_empty_sum = isinstance(node.op, Contraction) and any(array.size == 0 for array in arrays)
    if is_empty_sum or node.size == 0:
        return np.zeros(node.shape, node.dtype)
    with np.errstate(all="ignore"):
        return np.asarray(node.op.evaluate(*arrays)).astype(node.dtype, copy=False)


def trace(graph: Graph, feeds: Mapping[str, Array], perturb: Perturb | None = None) -> Iterator[tuple[Node, Array]]:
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
        values[node] = value = perturb(node, value) if perturb else value
        yield node, value


def interpret(graph: Graph, feeds: Mapping[str, Array], perturb: Perturb | None = None) -> dict[str, Array]:
    """The outputs as a runner gives them: with no padding, and without their counts."""
    results = {node: value for node, value in trace(graph, feeds, perturb) if node in graph.results}
    outputs = {name: results[node] for name, node in graph.outputs.items()}
    counts = iter(outputs.pop(COUNTS) if graph.open_axes else ())
    for name, axes in graph.open_axes.items():
        shape = [int(next(counts)) if axis in axes else bound for axis, bound in enumerate(outputs[name].shape)]
        outputs[name] = outputs[name].ravel()[: prod(shape)].reshape(shape)
    return outputs


def static_value(node: Node) -> Array | None:
    """The value of a node that depends on no input, else None."""
    if isinstance(node.op, Constant):
        return node.op.value
    if any(isinstance(source.op, Input) for source in postorder([node])):
        return None
    return interpret(Graph({}, {"": node}), {})[""]
