"""Find the nodes that some tensors need, and an order in which to lower them."""

from collections.abc import Collection, Sequence

from onnx import GraphProto, NodeProto

from ...ir import CompileError, require
from ..common.limits import require_nesting, require_node_count
from ..common.refusals import require_known_outputs
from .layer import describe, names
from .tensors import text


def reads(node: NodeProto, depth: int = 0) -> list[str]:
    """The tensors that a node needs: its inputs, and those that its subgraphs take from around them."""
    graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return [*filter(None, names(node.input)), *(name for graph in graphs for name in captured(graph, depth + 1))]


def captured(graph: GraphProto, depth: int = 1) -> list[str]:
    """The tensors that a subgraph uses but does not define."""
    require_nesting(depth)
    weights = [*graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]
    defined = {text(value.name) for values in (graph.input, weights) for value in values}
    defined.update(name for node in graph.node for name in names(node.output))
    used = [*(name for node in graph.node for name in reads(node, depth)), *(text(y.name) for y in graph.output)]
    return [name for name in dict.fromkeys(used) if name not in defined]


def _producers(nodes: Sequence[NodeProto], given: Collection[str]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, names(node.output)):
            if name in producers or name in given:
                raise CompileError(f"{describe(node)}: tensor {name!r} is defined twice")
            producers[name] = number
    return producers


def toposort(nodes: Sequence[NodeProto], given: Collection[str], wanted: Sequence[str]) -> list[NodeProto]:
    """The nodes that compute `wanted` from `given`, each after those that it reads."""
    require_node_count(len(nodes))
    producers = _producers(nodes, given)
    require_known_outputs(wanted, {*given, *producers})

    order: list[NodeProto] = []
    is_placed: dict[int, bool] = {}  # False while a node waits for its inputs.
    stack = [(producers[name], False) for name in reversed(wanted) if name in producers]
    while stack:
        number, is_ready = stack.pop()
        node = nodes[number]
        if is_ready:
            is_placed[number] = True
            order.append(node)
        elif number in is_placed:
            require(is_placed[number], f"{describe(node)}: it depends on its own result, so the graph has a cycle")
        else:
            is_placed[number] = False
            stack.append((number, True))
            for name in reversed(reads(node)):
                if name in producers:
                    stack.append((producers[name], False))
                elif name not in given:
                    raise CompileError(f"{describe(node)}: it reads tensor {name!r}, which nothing defines")
    return order
