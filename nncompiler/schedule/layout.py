"""Choose the order of every tensor's axes in memory.

Layout is a property of storage alone. Nodes keep their logical axes and kernels address memory through index
expressions, so a change of layout is folded into whichever load or store crosses it and never becomes a node.
"""

from typing import TypeAlias

from ..ir import Graph, Node
from ..ir.ops import Concat, Contraction, Convolution, Gather, Last, Loop, Pointwise, Reshape, Stacked, Transpose
from ..ir.ops.control import carried_pairs
from ..ir.sizes import high

Order: TypeAlias = tuple[int, ...]  # Axes from the outermost in memory to the innermost.
Layout: TypeAlias = dict[Node, Order]


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def is_same_order(node: Node, first: Order, second: Order) -> bool:
    own = {axis for axis, extent in enumerate(node.shape) if high(extent) > 1}
    return [axis for axis in first if axis in own] == [axis for axis in second if axis in own]


def is_row_major(node: Node, order: Order) -> bool:
    return is_same_order(node, order, row_major(node.rank))


def _keeps_channels_last(reshape: Node, layout: Layout) -> bool:
    """Whether it only regroups the pixels of such a tensor, as when an image becomes a sequence."""
    x = reshape.inputs[0]
    return min(x.rank, reshape.rank) > 2 and x.shape[:2] == reshape.shape[:2] and layout[x] == channels_last(x.rank)


def _growing_state(graph: Graph) -> Layout:
    """With the axis along which it grows outermost, nothing that a cache holds has to move."""
    return {
        node: (join.op.axis, *(axis for axis in range(join.rank) if axis != join.op.axis))
        for join in map(graph.outputs.__getitem__, graph.in_place)
        if isinstance(join.op, Concat)
        for node in (join, join.inputs[0])
    }


def _enlarged_results(graph: Graph) -> Layout:
    """A resize at the end of a model takes the row-major order of its output while the tensor is still small."""
    last: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Gather | Pointwise) and last.issuperset(graph.users[node]):
            last.add(node)
    gathers = (node for node in last if isinstance(node.op, Gather))
    return {x: row_major(x.rank) for x in gathers if high(x.size) > high(x.inputs[0].size)}


def choose_layout(graph: Graph) -> Layout:
    """Channels last around convolutions, passed on by every op that keeps its axes."""
    layout = _enlarged_results(graph) | _growing_state(graph)
    carried = {y: x for node in graph.nodes if isinstance(node.op, Loop) for x, y in carried_pairs(node)}
    for node in (node for node in graph.nodes if node not in layout):
        feeds_conv = any(isinstance(user.op, Convolution) and user.inputs[0] is node for user in graph.users[node])
        if node in carried:
            layout[node] = layout[carried[node]]
        elif isinstance(node.op, Last | Stacked):
            order = layout[node.inputs[1]]
            layout[node] = order if isinstance(node.op, Last) else (0, *(axis + 1 for axis in order))
        elif node.inputs and (feeds_conv or isinstance(node.op, Convolution)):
            layout[node] = channels_last(node.rank)
        elif isinstance(node.op, Transpose):
            layout[node] = tuple(node.op.order.index(axis) for axis in layout[node.inputs[0]])
        elif isinstance(node.op, Reshape) and _keeps_channels_last(node, layout):
            layout[node] = channels_last(node.rank)
        elif isinstance(node.op, Reshape | Contraction):
            layout[node] = row_major(node.rank)
        else:
            peers = [x for x in node.inputs if x.rank == node.rank and layout[x] != row_major(x.rank)]
            layout[node] = layout[max(peers, key=lambda x: high(x.size))] if peers else row_major(node.rank)
    return layout
