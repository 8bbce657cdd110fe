"""Compute only the slice of a dense layer that the model goes on to read, such as a classifier's one token."""

from ..ir import Graph, Node, build
from ..ir.live import symbols_in
from ..ir.ops import MatMul, Pointwise, Reduce, Reshape, Slice, Transpose
from ..ir.sizes import Counter, typical
from ..ir.stored import is_weight
from ..ir.transform import transform, with_inputs
from .canonical import canonicalise
from .cuts import Cut


def trim_to_slices(graph: Graph) -> Graph:
    kept = _near_products(graph, _wanted_cuts(graph))

    def trim(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, Slice) and old.inputs[0] in kept:
            return inputs[0]
        if old not in kept:
            return with_inputs(old, inputs)
        cuts = (None if x in kept else _cut_read(old, position, kept) for position, x in enumerate(old.inputs))
        parts = [cut.take(x) if cut else x for cut, x in zip(cuts, inputs, strict=True)]
        return build.reshape(parts[0], kept[old].shape_in(old.shape)) if type(old.op) is Reshape else old.op(*parts)

    return canonicalise(transform(graph, trim)) if kept else graph


def _may_trim(node: Node, graph: Graph) -> bool:
    """Inference keeps its attention whole, to be fused, and its reshapes, through which the batch is followed."""
    if isinstance(node.op, MatMul):
        return graph.is_training or is_weight(node.inputs[1])
    return isinstance(node.op, Pointwise | Reduce | Transpose) or (graph.is_training and type(node.op) is Reshape)


def _wanted_cuts(graph: Graph) -> dict[Node, Cut]:
    """The nodes of which every reader takes the same slice, and which can compute that slice alone."""
    wanted: dict[Node, Cut] = {}
    for node in reversed(graph.nodes):
        if _may_trim(node, graph) and node not in graph.results:
            readers = (
                (user, position) for user in graph.users[node] for position, x in enumerate(user.inputs) if x is node
            )
            cut, *others = {_cut_read(user, position, wanted) for user, position in readers}
            if not cut or others or not 0 < typical(cut.count) < typical(cut.extent):
                continue
            is_for_one_trip = any(isinstance(symbol, Counter) for symbol in symbols_in((cut.start, cut.count)))
            is_lost = type(node.op) is Reshape and not cut.reshaped(node.shape, node.inputs[0].shape)
            if not (is_for_one_trip or is_lost):
                wanted[node] = cut
    return wanted


def _cut_read(node: Node, position: int, wanted: dict[Node, Cut]) -> Cut | None:
    """What `node` needs of one input, unless that is all of it."""
    shape, cut = node.inputs[position].shape, wanted.get(node)
    if isinstance(node.op, Slice):
        return Cut.of(node.op, shape)
    return cut and (cut.reshaped(node.shape, shape) if type(node.op) is Reshape else cut.of_operand(node, position))


def _near_products(graph: Graph, wanted: dict[Node, Cut]) -> dict[Node, Cut]:
    """Those that others of them connect to a product. The rest would gain little, and might leave an epilogue."""
    kept: dict[Node, Cut] = {}
    pending = [node for node in wanted if isinstance(node.op, MatMul)]
    while pending:
        if (node := pending.pop()) in wanted and node not in kept:
            kept[node] = wanted[node]
            pending += [*node.inputs, *graph.users[node]]
    return kept
