"""Compute only the slice of a dense layer that the model goes on to read, such as a classifier's one token."""

from ..ir import Graph, Node
from ..ir.live import symbols_in
from ..ir.ops import MatMul, Pointwise, Reduce, Slice, Transpose
from ..ir.sizes import Counter, typical
from ..ir.stored import is_weight
from ..ir.transform import transform, with_inputs
from .canonical import canonicalise


def trim_to_slices(graph: Graph) -> Graph:
    kept = _near_products(graph, _wanted_slices(graph))

    def trim(old: Node, inputs: list[Node]) -> Node:
        if isinstance(old.op, Slice) and old.inputs[0] in kept:
            return inputs[0]
        if old not in kept:
            return with_inputs(old, inputs)
        cuts = (None if x in kept else _slice_read(old, position, kept) for position, x in enumerate(old.inputs))
        return old.op(*(cut(x) if cut else x for cut, x in zip(cuts, inputs, strict=True)))

    return canonicalise(transform(graph, trim)) if kept else graph


def _wanted_slices(graph: Graph) -> dict[Node, Slice]:
    """The nodes of which every reader takes the same slice, and which can compute that slice alone."""
    wanted: dict[Node, Slice] = {}
    for node in reversed(graph.nodes):
        is_dense = isinstance(node.op, MatMul) and is_weight(node.inputs[1])
        if (is_dense or isinstance(node.op, Pointwise | Reduce | Transpose)) and node not in graph.results:
            readers = (
                (user, position) for user in graph.users[node] for position, x in enumerate(user.inputs) if x is node
            )
            cut, *others = {_slice_read(user, position, wanted) for user, position in readers}
            is_for_one_trip = any(isinstance(symbol, Counter) for symbol in symbols_in(cut))
            if cut and not (others or is_for_one_trip) and 0 < typical(cut.count) < typical(node.shape[cut.axis]):
                wanted[node] = cut
    return wanted


def _slice_read(node: Node, position: int, wanted: dict[Node, Slice]) -> Slice | None:
    """What `node` needs of one input, unless that is all of it."""
    if isinstance(node.op, Slice):
        return node.op
    if cut := wanted.get(node):
        for axis, extent in enumerate(node.inputs[position].shape):
            if extent != 1 and node.op.carry(node, position, axis) == cut.axis:
                return Slice(axis, cut.start, cut.step, cut.count)
    return None


def _near_products(graph: Graph, wanted: dict[Node, Slice]) -> dict[Node, Slice]:
    """Those that others of them connect to a product. The rest would gain little, and might leave an epilogue."""
    kept: dict[Node, Slice] = {}
    pending = [node for node in wanted if isinstance(node.op, MatMul)]
    while pending:
        if (node := pending.pop()) in wanted and node not in kept:
            kept[node] = wanted[node]
            pending += [*node.inputs, *graph.users[node]]
    return kept
