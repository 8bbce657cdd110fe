"""Check that a graph is well formed."""

from .errors import CompileError, blame, require
from .graph import Graph
from .ops import Input


def verify(graph: Graph) -> None:
    """Raise CompileError unless every node has the type that its op gives and every input is declared."""
    require(graph.outputs, "the graph has no outputs")
    for name, node in graph.inputs.items():
        require(node.op == Input(name, node.type), f"input {name!r} is not an input node of that name")
    for node in graph.nodes:
        with blame(graph.describe(node)):
            inferred = node.op.infer(*(operand.type for operand in node.inputs))
            if inferred != node.type:
                raise CompileError(f"its type is {node.type} but its op gives {inferred}")
            if isinstance(node.op, Input):
                require(graph.inputs.get(node.op.name) is node, f"input {node.op.name!r} is not declared")
