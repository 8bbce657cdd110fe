"""Run a graph with NumPy: the reference for kernels, and the engine of constant folding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from .errors import blame, require
from .graph import Graph, Node, postorder
from .live import bind, dimensions_of, symbols_in
from .ops import Constant, Contraction, Input
from .sizes import Symbol
from .types import Array, TensorType

Perturb = Callable[[Node, Array], Array]  # Changes each value before anything reads it.


def evaluate(node: Node, arrays: Sequence[Array]) -> Array:
    """The value of one node, given the values of its inputs."""
    is_empty_sum = isinstance(node.op, Contraction) and any(array.size == 0 for array in arrays)
    if is_empty_sum or node.size == 0:
        return np.zeros(node.shape, node.dtype)
    with np.errstate(all="ignore"):
        return np.asarray(node.op.evaluate(*arrays)).astype(node.dtype, copy=False)


def dimensions_in(graph: Graph, feeds: Mapping[str, Array]) -> dict[Symbol, int]:
    found: dict[Symbol, int] = {}
    for symbol, (name, axis) in dimensions_of(graph).items():
        require(feeds[name].ndim > axis, f"input {name!r} is {graph.inputs[name].type}, and has too few axes")
        require((extent := feeds[name].shape[axis]) in symbol.extents, f"{symbol.name} cannot be {extent}")
        found[symbol] = extent // symbol.step
    return found


def _fixed(node: Node, arrays: Sequence[Array], known: Mapping[Symbol, int]) -> Node:
    """The node as a plan for this one shape would have it."""
    return bind(node.op, known)(*(Input("", TensorType(array.dtype, array.shape))() for array in arrays))


def trace(graph: Graph, feeds: Mapping[str, Array], perturb: Perturb | None = None) -> Iterator[tuple[Node, Array]]:
    """Each node with its value. Values are dropped as soon as nothing later needs them."""
    values: dict[Node, Array] = {}
    known = dimensions_in(graph, feeds)
    for node in graph.nodes:
        if isinstance(node.op, Input):
            value = feeds[node.op.name]
            given = TensorType(value.dtype, value.shape)
            require(given == bind(node.type, known), f"input {node.op.name!r} is {node.type}, not {given}")
        else:
            arrays = [values[operand] for operand in node.inputs]
            with blame(graph.describe(node)) if known else nullcontext():
                value = evaluate(_fixed(node, arrays, known) if known else node, arrays)
        for symbol in (symbol for symbol, source in graph.measures.items() if source is node):
            known[symbol] = int(value)
            for condition in symbol.conditions(int(value)):
                require(condition.slack >= 0, str(condition))
        for operand in dict.fromkeys(node.inputs):
            if graph.users[operand][-1] is node:
                del values[operand]
        values[node] = value = perturb(node, value) if perturb else value
        yield node, value


def interpret(graph: Graph, feeds: Mapping[str, Array], perturb: Perturb | None = None) -> dict[str, Array]:
    results = {node: value for node, value in trace(graph, feeds, perturb) if node in graph.results}
    return {name: results[node] for name, node in graph.outputs.items()}


def static_value(node: Node) -> Array | None:
    """The value of a node that depends on no input and no live extent, else None."""
    if isinstance(node.op, Constant):
        return node.op.value
    if any(isinstance(source.op, Input) or symbols_in(source.op) for source in postorder([node])):
        return None
    return interpret(Graph({}, {"": node}), {})[""]
