"""Merge integer products of the same bytes, such as attention's queries, keys and values, with the steps after them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir import Graph, Node, build
from ...ir.graph import Layers, postorder
from ...ir.ops import Constant, Control, IntegerMatMul, Pointwise, Rearrangement, Reshape
from ...ir.scopes import Scopes
from ...ir.transform import transform, with_inputs
from .moving import are_equal

_DEEPEST = 6  # How far back the scales and the zero points of two products are compared.


def _are_alike(a: Node, b: Node, depth: int = _DEEPEST) -> bool:
    if are_equal(a, b):
        return True
    is_comparable = depth > 0 and a.op == b.op and len(a.inputs) == len(b.inputs) and not isinstance(a.op, Control)
    return is_comparable and all(_are_alike(*pair, depth - 1) for pair in zip(a.inputs, b.inputs, strict=True))


class _Family:
    """Products by constant matrices, side by side."""

    def __init__(self, products: Sequence[Node]) -> None:
        self.products = tuple(products)
        self.widths = [product.shape[-1] for product in products]
        weights = build.concat([product.inputs[1] for product in products], -1)
        self.joined = {self.products: IntegerMatMul()(products[0].inputs[0], weights)}

    def join(self, nodes: tuple[Node, ...], depth: int = _DEEPEST) -> Node | None:
        """A tensor that is to all the columns what each of `nodes` is to those of its own product."""
        first = nodes[0]
        if nodes in self.joined:
            return self.joined[nodes]
        if first.shape[-1:] in ((), (1,)) and all(_are_alike(first, node) for node in nodes):
            return first
        values = [x.op.value for x in nodes if isinstance(x.op, Constant) and x.shape[:-1] == first.shape[:-1]]
        if len(values) == len(nodes) and all(node.dtype == first.dtype for node in nodes):
            shapes = [(*first.shape[:-1], width) for width in self.widths]
            return build.constant(np.concatenate(list(map(np.broadcast_to, values, shapes)), -1))
        if not depth or any(node.op != first.op or node.dtype != first.dtype for node in nodes):
            return None
        if not (isinstance(first.op, Pointwise) or (isinstance(first.op, Reshape) and first.size == 1)):
            return None
        columns = list(zip(*(node.inputs for node in nodes), strict=True))
        inputs = [found for column in columns if (found := self.join(column, depth - 1))]
        if len(inputs) < len(columns):
            return None
        if isinstance(first.op, Pointwise):
            return build.pointwise(first.op, *inputs)
        return build.reshape(inputs[0], (*first.shape[:-1], -1))

    def follow(self, graph: Graph) -> tuple[Node, ...]:
        """The results of the last pointwise step that all the products share."""
        ends = self.products
        while all(len(graph.users[node]) == 1 and node not in graph.results for node in ends):
            steps = tuple(graph.users[node][0] for node in ends)
            is_step = all(isinstance(a.op, Pointwise) and a.shape == b.shape for a, b in zip(steps, ends, strict=True))
            if not (is_step and (whole := self.join(steps)) and whole.shape[-1] == sum(self.widths)):
                break
            ends, self.joined[steps] = steps, whole
        return ends


def _families(graph: Graph) -> list[_Family]:
    homes, found = Scopes(graph).of, defaultdict(list)
    for node in graph.nodes:
        match node:
            case Node(IntegerMatMul(), (x, Node(Constant()) as weights)) if set(weights.shape[:-2]) <= {1}:
                found[x.inputs[0] if isinstance(x.op, Reshape) else x, x.shape, homes.get(node)].append(node)
    return [_Family(products) for products in found.values() if len(products) > 1]


def merge_integer_siblings(graph: Graph) -> Graph:
    """Only layers that nothing but a view follows: the others would lose their epilogues."""
    parts: dict[Node, Node] = {}  # In terms of the old nodes.
    layers: dict[Node, Layers] = {}
    for family in _families(graph):
        ends, start = family.follow(graph), 0
        if all(x not in graph.results and all(isinstance(u.op, Rearrangement) for u in graph.users[x]) for x in ends):
            layers |= {whole: graph.layers_of(nodes) for nodes, whole in family.joined.items()}
            for end, width in zip(ends, family.widths, strict=True):
                parts[end], start = build.narrow(family.joined[ends], -1, start, width), start + width
                layers[parts[end]] = ()
    new: dict[Node, Node] = {}

    def replace_node(old: Node, _: list[Node]) -> Node:
        for node in postorder([parts.get(old, old)], known=new):
            new[node] = with_inputs(node, [new[x] for x in node.inputs])
        new[old] = new[parts.get(old, old)]
        return new[old]

    if not parts:
        return graph
    result = transform(graph, replace_node)
    return replace(result, layers={**result.layers, **{new[node]: names for node, names in layers.items()}})
