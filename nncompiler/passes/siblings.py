"""Merge dense layers that read the same tensor, such as attention's queries, keys and values, into one product."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Graph, Node, build
from ..ir.ops import Constant, Elementwise, MatMul, Rearrangement, Reshape
from ..ir.scopes import Scopes
from ..ir.stored import Stored
from ..ir.transform import transform, with_inputs
from .magnitudes import stored_fit_half, weights_fit_half


@dataclass(frozen=True)
class _Dense:
    product: Node
    result: Node  # With its bias, if it has one.

    @property
    def bias(self) -> Node:
        """-0.0 is the number that changes nothing, not even a zero's sign."""
        width = self.product.shape[-1]
        if self.result is self.product:
            return build.constant(np.full(width, -0.0), self.product.dtype)
        return build.reshape(self.result.inputs[1], (width,))


def _as_dense(node: Node, graph: Graph) -> _Dense | None:
    """Only a layer that nothing but a view follows: the others would lose their epilogues."""
    if not (isinstance(node.op, MatMul) and node.dtype.kind == "f"):
        return None
    result = node
    match graph.users[node]:
        case [Node(Elementwise("add"), (_, Node(Constant()) as bias)) as biased] if node not in graph.results:
            result = biased if bias.size == bias.shape[-1] == node.shape[-1] else node
    is_viewed = result not in graph.results and all(isinstance(u.op, Rearrangement) for u in graph.users[result])
    return _Dense(node, result) if is_viewed and set(node.inputs[1].shape[:-2]) <= {1} else None


def _kind(weights: Node) -> object:
    """Equal for weights that can be joined and can share a precision. None for any others."""
    if isinstance(weights.op, Constant):
        return weights_fit_half(weights.op.value)
    if (stored := Stored.of(weights)) and (kind := stored.kind(weights.rank - 1)):
        return kind, stored_fit_half(stored)
    return None


def _joined(weights: list[Node]) -> Node:
    stored = [part for x in weights if (part := Stored.of(x))]
    return Stored.joined(stored, weights[0].rank - 1) if stored else build.concat(weights, -1)


def merge_siblings(graph: Graph) -> Graph:
    families: dict[object, list[_Dense]] = defaultdict(list)
    homes = Scopes(graph).of
    for node in graph.nodes:
        if (dense := _as_dense(node, graph)) and (kind := _kind(node.inputs[1])) is not None:
            x = node.inputs[0]
            source = x.inputs[0] if isinstance(x.op, Reshape) else x
            families[source, x.shape, kind, homes.get(node)].append(dense)
    family_of = {dense.result: family for family in families.values() if len(family) > 1 for dense in family}
    new: dict[Node, Node] = {}
    parts: dict[Node, Node] = {}
    layers: dict[Node, tuple[str, ...]] = {}

    def merge(family: list[_Dense], x: Node) -> None:
        whole = product = build.matmul(x, _joined([dense.product.inputs[1] for dense in family]))
        if any(dense.result is not dense.product for dense in family):
            whole = product + build.concat([dense.bias for dense in family], 0)
        layers[product] = layers[whole] = graph.layers_of(n for dense in family for n in (dense.product, dense.result))
        start = 0
        for dense in family:
            parts[dense.result] = build.slice_axis(whole, -1, start, start := start + dense.product.shape[-1])
            layers[parts[dense.result]] = ()

    def replace_node(old: Node, inputs: list[Node]) -> Node:
        if old in family_of and old not in parts:
            first = next(dense for dense in family_of[old] if dense.result is old)
            merge(family_of[old], new[first.product.inputs[0]])
        new[old] = parts.get(old) or with_inputs(old, inputs)
        return new[old]

    if not family_of:
        return graph
    result = transform(graph, replace_node)
    return replace(result, layers={**result.layers, **layers})
