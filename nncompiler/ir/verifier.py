"""Check that a graph is well formed."""

from .errors import CompileError, blame, require
from .graph import COUNTS, Graph
from .ops import Input
from .types import INT32, TensorType


def verify(graph: Graph) -> Graph:
    """Raise CompileError unless every node has the type that its op gives and every input is declared."""
    require(graph.outputs, "the graph has no outputs")
    for name, node in graph.inputs.items():
        require(node.op == Input(name, node.type), f"input {name!r} is not an input node of that name")
    if graph.open_axes:
        _verify_counts(graph)
    for node in graph.nodes:
        with blame(graph.describe(node)):
            inferred = node.op.infer(*(operand.type for operand in node.inputs))
            if inferred != node.type:
                raise CompileError(f"its type is {node.type} but its op gives {inferred}")
            if isinstance(node.op, Input):
                require(graph.inputs.get(node.op.name) is node, f"input {node.op.name!r} is not declared")
    return graph


def _verify_counts(graph: Graph) -> None:
    *names, last = graph.outputs
    wanted = TensorType(INT32, (sum(map(len, graph.open_axes.values())),))
    require(last == COUNTS and graph.outputs[last].type == wanted, "the last output does not count the open axes")
    require([name for name in names if name in graph.open_axes] == list(graph.open_axes), "open axes are out of order")
    for name, axes in graph.open_axes.items():
        is_valid = axes and list(axes) == sorted(set(axes) & set(range(graph.outputs[name].rank)))
        require(is_valid, f"the open axes of output {name!r} are invalid")
