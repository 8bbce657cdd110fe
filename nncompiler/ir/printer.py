"""Graphs as text, for people."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields

from .graph import Graph, Node, Op
from .live import dimensions_of
from .ops import Constant, Input
from .types import Array, format_range, format_shape

_SHOWN_ELEMENTS = 8


def _attributes(op: Op) -> list[str]:
    match op:
        case Input(name):
            return [repr(name)]
        case Constant(value):
            return [str(value.ravel().tolist()) if value.size <= _SHOWN_ELEMENTS else "..."]
    return [f"{field.name}={getattr(op, field.name)}" for field in fields(op)]


def format_graph(graph: Graph) -> str:
    """One line for each node, with its source layers as a comment, and one for each symbol and each state."""
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    lines = [f"dim {symbol.name} in {format_range(symbol.extents)}" for symbol in dimensions_of(graph)]
    measured = defaultdict(list)
    for symbol, source in graph.measures.items():
        measured[source].append(f"measure {symbol} = {names[source]} in {symbol.low}..{symbol.high}")
    for node in graph.nodes:
        arguments = ", ".join([*(names[operand] for operand in node.inputs), *_attributes(node.op)])
        layers = ", ".join(map(repr, graph.layers_of([node])))
        lines.append(f"{names[node]}: {node.type} = {type(node.op).__name__}({arguments}){layers and '  # '}{layers}")
        lines += measured.get(node, ())
    lines.append(f"return {', '.join(f'{name!r}: {names[node]}' for name, node in graph.outputs.items())}")
    lines += [f"state {output!r} -> {input!r}" for output, input in graph.state.items()]
    return "\n".join(lines)


def format_shapes(tensors: Mapping[str, Array] | Mapping[str, Node]) -> str:
    return " ".join(f"{name}={format_shape(tensor.shape)}" for name, tensor in tensors.items())
