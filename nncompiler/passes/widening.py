"""Widen the hidden layer between two products to whole chunks, which a matrix unit copies instead of gathering."""

from dataclasses import replace

import numpy as np

from ..ir import Graph, Node, build
from ..ir.graph import Layers, postorder
from ..ir.ops import Conv, Elementwise, MatMul
from ..ir.transform import transform, with_inputs
from ..ir.types import replaced
from .canonical import is_constant

_CHUNK = 8  # Halves in 16 bytes.
_MOST_BETWEEN = 16  # Nodes.


def widen_hidden_layers(graph: Graph) -> Graph:
    """The new channels are set to zero and meet weights of zero, so they add nothing even beside an infinity."""
    new: dict[Node, Node] = {}
    layers: dict[Node, Layers] = {}

    def widen(old: Node, inputs: list[Node]) -> Node:
        new[old] = with_inputs(old, inputs)
        if not (_is_plain(old) and (hidden := _hidden_layer(old, graph))):
            return new[old]
        (first, *between), axis = hidden, _channel_axis(old)
        width, (x, w) = first.shape[axis], new[first].inputs
        wide = {first: first.op(x, _widened(w, 0 if isinstance(first.op, Conv) else w.rank - 1))}
        for node in between:
            operands = (wide.get(x) or (x if x.shape[axis] == 1 else _widened(x, axis)) for x in node.inputs)
            wide[node] = node.op(*operands)
        layers.update((made, graph.layers_of([node])) for node, made in wide.items())
        is_real = _widened(build.constant(np.ones(replaced((1,) * first.rank, axis, width), bool)), axis)
        w = _widened(inputs[1], 1 if isinstance(old.op, Conv) else old.rank - 2)
        new[old] = old.op(build.where(is_real, wide[hidden[-1]], 0), w)
        return new[old]

    result = transform(graph, widen)
    return replace(result, layers={**result.layers, **layers})


def _is_plain(node: Node) -> bool:
    is_dense = type(node.op) is MatMul or (type(node.op) is Conv and node.op.groups == 1)
    return is_dense and node.dtype.kind == "f" and is_constant(node.inputs[1])


def _channel_axis(product: Node) -> int:
    return 1 if isinstance(product.op, Conv) else product.rank - 1


def _hidden_layer(second: Node, graph: Graph) -> list[Node] | None:
    """The product before `second` and the activation between them, if that is ragged and nothing else reads it."""
    y = first = second.inputs[0]
    width = second.inputs[1].shape[1 if isinstance(second.op, Conv) else -2]
    if width < _CHUNK or width % _CHUNK == 0:
        return None
    while isinstance(first.op, Elementwise):
        first = next((x for x in first.inputs if not is_constant(x)), first.inputs[0])
    if not (_is_plain(first) and type(first.op) is type(second.op) and first.type == y.type):
        return None
    hidden, pending = {first}, [y]
    while pending and len(hidden) <= _MOST_BETWEEN:
        if (node := pending.pop()) not in hidden and not is_constant(node):
            if not isinstance(node.op, Elementwise) or node.type != y.type:
                return None
            hidden.add(node)
            pending += node.inputs
    is_private = all(x not in graph.results and {*hidden, second}.issuperset(graph.users[x]) for x in hidden)
    return [x for x in postorder([y], known=first.inputs) if x in hidden] if is_private and not pending else None


def _widened(constant: Node, axis: int) -> Node:
    return build.pad(constant, [(0, -n % _CHUNK if own == axis else 0) for own, n in enumerate(constant.shape)])
