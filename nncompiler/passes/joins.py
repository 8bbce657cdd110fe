"""Have the parts of a concatenation stored straight into their places, so that it needs no kernel."""

from ..ir import Graph, Node
from ..ir.ops import Concat, Control, InPlaceConcat, Pointwise, Reshape, Slice, View
from ..ir.scopes import Scopes
from ..ir.transform import transform, with_inputs

_WIDEST_CONCAT = 8


def concat_in_place(graph: Graph, *, fuse: bool) -> Graph:
    """Turn a join into an InPlaceConcat where that saves a copy, or where it has too many parts for one kernel."""

    homes = Scopes(graph).of

    def can_move(part: Node, join: Node) -> bool:
        """Whether `part` has a kernel of its own, and nothing else relies on where it lies."""
        is_computed = bool(part.inputs) and (isinstance(part.op, Concat) or not isinstance(part.op, View))
        if isinstance(part.op, Control) or homes.get(part) is not homes.get(join):
            return False
        if isinstance(part.op, Pointwise) and all(isinstance(x.op, Slice) for x in part.inputs):
            return False  # As in a rotary embedding: whatever reads the join computes it for nothing.
        is_claimed = any(isinstance(user.op, Concat | Reshape) for user in graph.users[part] if user is not join)
        return is_computed and not is_claimed and part not in graph.results and join.inputs.count(part) == 1

    def assemble(node: Node, inputs: list[Node]) -> Node:
        if type(node.op) is not Concat:
            return with_inputs(node, inputs)
        movable = [fuse and can_move(part, node) for part in node.inputs]
        if len(inputs) <= _WIDEST_CONCAT and movable.count(False) > 1:
            return with_inputs(node, inputs)
        runs: list[tuple[bool, list[Node]]] = []
        for part, moves in zip(inputs, movable, strict=True):
            if moves or not runs or runs[-1][0] or len(runs[-1][1]) == _WIDEST_CONCAT:
                runs.append((moves, []))
            runs[-1][1].append(part)
        parts = [run[0] if moves else node.op(*run) for moves, run in runs]
        return InPlaceConcat(node.op.axis)(*parts)

    return transform(graph, assemble)
