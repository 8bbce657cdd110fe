"""Check that a graph is well formed."""

from .errors import CompileError, blame, require
from .graph import KEY, Graph, Node, postorder
from .live import counters_of, dimensions_of, symbols_in
from .nn.random import KEY_TYPE
from .ops import Input
from .scopes import Scopes
from .sizes import Symbol, high, low
from .types import DTYPES, INT32, TensorType


def verify(graph: Graph) -> Graph:
    """Raise CompileError unless each node has the type that its op gives, and whatever it uses is there before it."""
    require(graph.outputs, "the graph has no outputs")
    for name, node in graph.inputs.items():
        require(node.op == Input(name, node.type), f"input {name!r} is not an input node of that name")
    for node in graph.nodes:
        with blame(graph.describe(node)):
            if node.dtype not in DTYPES:
                raise CompileError(f"tensors of type {node.dtype} are not supported")
            inferred = node.op.infer(*(operand.type for operand in node.inputs))
            if inferred != node.type:
                raise CompileError(f"its type is {node.type} but its op gives {inferred}")
            if isinstance(node.op, Input):
                require(graph.inputs.get(node.op.name) is node, f"input {node.op.name!r} is not declared")
    _verify_symbols(graph)
    _verify_state(graph)
    Scopes(graph)
    return graph


def _verify_symbols(graph: Graph) -> None:
    """The runners take the dimensions from the inputs, and then read the measures one by one."""
    known: set[Symbol] = {*dimensions_of(graph), *counters_of(graph)}
    seen: set[Node] = set()

    def reach(*roots: Node) -> None:
        for node in postorder(roots, known=seen):
            seen.add(node)
            if unknown := sorted(symbol.name for symbol in symbols_in(node.op) - known):
                cause = "which is neither a dimension of an input nor measured before it"
                raise CompileError(f"{graph.describe(node)}: it uses the extent {unknown[0]}, {cause}")

    reach(*graph.inputs.values())
    for symbol, source in graph.measures.items():
        require(source.type == TensorType(INT32, ()), f"{symbol} measures {source.type}, and not an int32 scalar")
        reach(source)
        known.add(symbol)
    reach(*graph.outputs.values())


def _verify_state(graph: Graph) -> None:
    require(len(set(graph.state.values())) == len(graph.state), "two outputs feed the same input")
    for output, input in graph.state.items():
        with blame(f"output {output!r} cannot feed input {input!r}"):
            require(output in graph.outputs and input in graph.inputs, "the graph does not have both")
            new, old = graph.outputs[output], graph.inputs[input]
            may_fit = all(low(a) <= high(b) and low(b) <= high(a) for a, b in zip(new.shape, old.shape, strict=False))
            require(may_fit and (new.dtype, new.rank) == (old.dtype, old.rank), f"{new.type} is never {old.type}")
    if KEY in graph.inputs or KEY in graph.outputs:
        is_key = graph.state.get(KEY) == KEY and graph.inputs[KEY].type == KEY_TYPE
        require(is_key, f"{KEY!r} must be state, of type {KEY_TYPE}")
