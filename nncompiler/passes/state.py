"""Keep state where it is: a concatenation onto it becomes a write at its end."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir import Graph, Node
from ..ir.ops import Concat, InPlaceConcat
from ..ir.transform import transform, with_inputs
from .legalise import copy


def _growing_axis(graph: Graph, output: str) -> int | None:
    """-1 if the output is its input unchanged, and None if it is computed anew."""
    old, new = graph.inputs[graph.state[output]], graph.outputs[output]
    if sum(graph.outputs[other] is new for other in graph.state) > 1:
        return None
    return -1 if new is old else new.op.axis if isinstance(new.op, Concat) and new.inputs[0] is old else None


def state_in_place(graphs: Sequence[Graph]) -> list[Graph]:
    """One state serves all the plans that have any, so they must agree on how it lies."""
    axes = {name: {_growing_axis(graph, name) for graph in graphs if graph.state} for name in graphs[0].state}
    kept = {name for name, found in axes.items() if len(found) == 1 and None not in found}
    return [_in_place(graph, kept & graph.state.keys()) for graph in graphs]


def _in_place(graph: Graph, kept: set[str]) -> Graph:
    joins = {graph.outputs[name] for name in kept}

    def append(node: Node, inputs: list[Node]) -> Node:
        if node in joins and isinstance(node.op, Concat):
            return InPlaceConcat(node.op.axis)(inputs[0], *map(copy, inputs[1:]))
        return with_inputs(node, inputs)

    return replace(transform(graph, append), in_place=frozenset(kept)) if kept else graph
