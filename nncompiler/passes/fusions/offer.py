"""What a fusion's rule gives, and the one sweep that applies any rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ...ir import Graph, Node
from ...ir.graph import Layers
from ...ir.transform import transform, with_inputs


@dataclass(frozen=True)
class Offer:
    fused: Node  # Its op is one of `ir.fused`.
    result: Node  # Takes the place of the node that was matched.
    origins: Mapping[Node, Sequence[Node]]  # The old nodes that each new one stands for.


# Takes an old node, its graph, and what has become of each node before it.
Fusion: TypeAlias = Callable[[Node, Graph, Mapping[Node, Node]], Offer | None]


def fuse(graph: Graph, *, rule: Fusion, accepts: Callable[[Node], bool]) -> Graph:
    """Take each offer whose fused node is accepted. Elsewhere the primitives stay, and every target can run those."""
    new: dict[Node, Node] = {}
    layers: dict[Node, Layers] = {}
    position = {node: number for number, node in enumerate(graph.nodes)}

    def visit(old: Node, inputs: list[Node]) -> Node:
        new[old] = with_inputs(old, inputs)
        if (offer := rule(old, graph, new)) and accepts(offer.fused):
            new[old] = offer.result
            for made, origins in offer.origins.items():
                layers[made] = graph.layers_of(sorted(origins, key=position.__getitem__))
        return new[old]

    result = transform(graph, visit)
    return replace(result, layers={**result.layers, **layers})
