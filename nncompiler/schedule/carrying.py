"""Store what loops hand on, so that nothing is copied from one trip to the next.

A carried tensor has two slots, which the trips take in turn. If it is stacked as well, it has one for every trip.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace

from ..ir import Graph, Node, TensorType, blame, require
from ..ir.ops import Either, InPlaceConcat, Last, Loop, Stacked, Yield
from ..ir.ops.control import carried_pairs
from ..ir.scopes import Scopes
from ..ir.sizes import Extent
from ..ir.types import round_up
from .groups import Group
from .layout import Layout, Order, is_same_order
from .storage import Buffer, Space, Tensor

_SLOT_MULTIPLE = 64  # Elements. Any vector is then as well aligned in one slot as in the other.


def _within(buffer: Buffer, node: Node, order: Order, offset: Extent = 0) -> Tensor:
    return replace(Tensor.over(Buffer(Space.ARENA, node.type), order), buffer=buffer, offset=offset)


def _room(*nodes: Node) -> int:
    return max(Buffer(Space.ARENA, node.type).length for node in nodes)


def _of_yield(graph: Graph, loop: Node, handed: Node, order: Order) -> Iterator[tuple[Node, Tensor]]:
    """A Yield, and each node that is the same tensor at another time."""
    assert isinstance(loop.op, Loop)
    counter, users = loop.op.counter, graph.users[handed]
    carried = next((x for x, y in carried_pairs(loop) if y is handed), None)
    stacks = [user for user in users if isinstance(user.op, Stacked)]
    trips = {handed: counter.size + bool(carried)}  # How many have ended when each node has its value.
    if carried:
        trips |= {carried.inputs[0]: 0, carried: counter.size}
        trips |= {user: user.op.trips for user in users if isinstance(user.op, Last)}
    if stacks:
        require(all(x.type == handed.type for x in trips), "what it stacks differs between trips")
        buffer = Buffer(Space.ARENA, handed.type.with_shape((counter.most + bool(carried), *handed.shape)))
        yield from ((x, _within(buffer, x, order, count * handed.size)) for x, count in trips.items())
        rows = 0, *(axis + 1 for axis in order)
        yield from ((x, _within(buffer, x, rows, bool(carried) * handed.size)) for x in stacks)
    elif carried:
        slot = round_up(_room(*trips), _SLOT_MULTIPLE)
        buffer = Buffer(Space.ARENA, TensorType(handed.dtype, (2 * slot,)))
        slots = {x: count % 2 for x, count in trips.items()} | {handed: 1 - counter.size % 2}
        yield from ((x, _within(buffer, x, order, number * slot)) for x, number in slots.items())
    else:
        yield handed, Tensor.over(Buffer(Space.ARENA, handed.type), order)


def _of_either(node: Node, output: Tensor | None, order: Order) -> Iterator[tuple[Node, Tensor]]:
    """Both branches write where their result is read."""
    nodes = node, *node.inputs[1::2]
    buffer = output.buffer if output else Buffer(Space.ARENA, TensorType(node.dtype, (_room(*nodes),)))
    return ((x, _within(buffer, x, tuple(range(x.rank)) if output else order)) for x in nodes)


def _loop_tensors(graph: Graph, layout: Layout, outputs: Mapping[Node, Tensor]) -> dict[Node, Tensor]:
    found: dict[Node, Tensor] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Either | Loop):
            with blame(graph.describe(node)):
                if isinstance(node.op, Either):
                    require(found.keys().isdisjoint(node.inputs), "a branch yields to two results at once")
                    found.update(_of_either(node, outputs.get(node), layout[node]))
                for x in node.inputs:
                    if isinstance(x.op, Yield) and x not in found:
                        found.update(_of_yield(graph, node, x, layout[x]))
    return found


def store_loops(
    graph: Graph, layout: Layout, groups: Sequence[Group], stored: MutableMapping[Node, Tensor]
) -> list[Group]:
    """Add the tensors of loops to those that are `stored`, and return the groups that are still needed.

    A Yield needs no kernel of its own where the kernel before it can write into its slot.
    """
    stored.update(_loop_tensors(graph, layout, stored))
    homes, roots = Scopes(graph).of, {group.root for group in groups}

    def forwards(group: Group) -> bool:
        if not isinstance(group.root.op, Yield) or len(group.members) > 1:
            return False
        (x,), slot = group.root.inputs, stored[group.root]
        is_placed = x in stored or x in graph.results or any(isinstance(y.op, InPlaceConcat) for y in graph.users[x])
        is_written = (x in roots or isinstance(x.op, InPlaceConcat)) and homes[x] is homes[group.root]
        if is_placed or not is_written or not is_same_order(x, layout[x], slot.order):
            return False
        stored[x] = slot
        return True

    return [group for group in groups if not forwards(group)]
