"""Spare the shuffles of a windowed transformer, its rolls and its partitions into windows, launches of their own."""

from dataclasses import replace
from itertools import pairwise

from ..ir import Graph, Node, build
from ..ir.graph import Layers
from ..ir.ops import Concat, Constant, Contraction, Elementwise, Pointwise, Reduce, Reshape, Roll, Slice, Transpose
from ..ir.scopes import Scopes
from ..ir.sizes import is_live
from ..ir.transform import transform, with_inputs

_MOST_IN_NORM = 24  # Nodes.


def form_rolls(graph: Graph) -> Graph:
    """The end of a tensor joined to its start is a Roll. Unlike a join, that can be part of an epilogue."""

    def roll(old: Node, inputs: list[Node]) -> Node:
        match node := with_inputs(old, inputs):
            case Node(Concat(axis), (Node(Slice(_, start) as tail, (x,)), Node(Slice() as head, (other,)))):
                extent = x.shape[axis]
                is_cyclic = other is x and (tail, head) == (
                    Slice(axis, start, 1, extent - start),
                    Slice(axis, 0, 1, start),
                )
                if is_cyclic and not is_live(extent, start) and axis < x.rank - 1 and _is_computed(x):
                    return Roll(axis, extent - start)(x)
        return node

    return transform(graph, roll)


def _is_computed(x: Node) -> bool:
    while _is_shuffle(x):
        x = x.inputs[0]
    return isinstance(x.op, Elementwise | Contraction)


def _is_shuffle(node: Node) -> bool:
    return type(node.op) in (Reshape, Transpose, Roll)


def shuffle_before_norms(graph: Graph) -> Graph:
    """shuffle(norm(x)) == norm(shuffle(x)), if the shuffle moves whole rows.

    A kernel reduces the rows that it stores, and reads them from anywhere. So a shuffle is free before a norm, but
    takes a copy after it, unless the next kernel can undo it with strides.
    """
    homes, position = Scopes(graph).of, {node: number for number, node in enumerate(graph.nodes)}
    new: dict[Node, Node] = {}
    layers: dict[Node, Layers] = {}

    def move(old: Node, inputs: list[Node]) -> Node:
        new[old] = with_inputs(old, inputs)
        shuffles = _shuffles_up_to(old, graph)
        if _needs_a_copy(shuffles) and (found := _norm_up_to(shuffles[0].inputs[0], graph, position)):
            source, norm = found
            if all(homes.get(node) is homes.get(old) for node in (*norm, *shuffles)):
                moved = {source: new[source]}
                for shuffle in shuffles:
                    moved[source] = shuffle.op(moved[source])
                    layers[moved[source]] = graph.layers_of([shuffle])
                for node in norm:
                    op = Reduce(node.op.monoid, (old.rank - 1,)) if isinstance(node.op, Reduce) else node.op
                    moved[node] = op(*(moved.get(x) or _as_row(x, old.rank) for x in node.inputs))
                    layers[moved[node]] = graph.layers_of([node])
                new[old] = moved[norm[-1]]
        return new[old]

    result = transform(graph, move)
    return replace(result, layers={**result.layers, **layers})


def _moves_rows(node: Node) -> bool:
    match node.op:
        case Transpose(order):
            return order[-1:] == (node.rank - 1,)
        case Roll(axis):
            return axis < node.rank - 1
    return _is_shuffle(node) and node.rank > 0 and node.shape[-1:] == node.inputs[0].shape[-1:]


def _leads_on(node: Node, graph: Graph) -> bool:
    """Whether all that reads it is one shuffle of its rows."""
    return node not in graph.results and len(graph.users[node]) == 1 and _moves_rows(graph.users[node][0])


def _shuffles_up_to(last: Node, graph: Graph) -> list[Node]:
    """The whole run of shuffles of rows that ends here, if one does. Nothing else reads what goes into any."""
    shuffles: list[Node] = []
    if not _leads_on(last, graph):
        while _moves_rows(last) and _leads_on(last.inputs[0], graph):
            shuffles.insert(0, last)
            last = last.inputs[0]
    return shuffles


def _needs_a_copy(shuffles: list[Node]) -> bool:
    """A roll has no strides, and neither have axes that were transposed and then merged."""
    kinds = [type(node.op) for node in shuffles]
    return Roll in kinds or (Transpose, Reshape) in pairwise(kinds)


def _norm_up_to(y: Node, graph: Graph, position: dict[Node, int]) -> tuple[Node, list[Node]] | None:
    """The earliest tensor from which `y` is computed row by row, by way of reductions, and the nodes after it."""
    inside: list[Node] = []
    found, pending, has_new_reduction = None, {y}, False
    while pending and len(inside) < _MOST_IN_NORM:
        node = max(pending, key=position.__getitem__)
        is_private = node is y or (node not in graph.results and set(graph.users[node]) <= set(inside))
        is_reduction = isinstance(node.op, Reduce) and node.op.axes == (y.rank - 1,)
        if not (is_private and (is_reduction or isinstance(node.op, Pointwise))):
            break
        inside.insert(0, node)
        pending = pending - {node} | {x for x in node.inputs if not _is_constant_row(x)}
        has_new_reduction |= is_reduction
        if has_new_reduction and [x.shape for x in pending] == [y.shape]:
            found, has_new_reduction = (next(iter(pending)), inside.copy()), False
    return found


def _is_constant_row(node: Node) -> bool:
    return isinstance(node.op, Constant) and set(node.shape[:-1]) <= {1}


def _as_row(constant: Node, rank: int) -> Node:
    return build.reshape(constant, (*[1] * (rank - 1), constant.size))
