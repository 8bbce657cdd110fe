"""Have the parts of a concatenation stored straight into their places, so that it needs no kernel."""

from ..ir import Graph, Node
from ..ir.ops import Concat, Control, InPlaceConcat, Pointwise, Reshape, Slice, View
from ..ir.scopes import Scopes
from ..ir.transform import transform, with_inputs

_WIDEST_CONCAT = 8


def nest_joins(graph: Graph) -> Graph:
    """concat(a, b, c) == concat(concat(a, b), c), where the model has that shorter join too.

    A part can lie in only one join. Nested, the growing joins of a dense block are all views of the last one.
    """
    homes = Scopes(graph).of
    done: dict[Node, Node] = {}

    def nest(old: Node, inputs: list[Node]) -> Node:
        if type(old.op) is not Concat:
            return with_inputs(old, inputs)
        runs = (
            (other, start)
            for end in (old.inputs[0], old.inputs[-1])
            for other in graph.users[end]
            if other in done and other.op == old.op and homes.get(other) is homes.get(old)
            for start in (0, len(inputs) - len(other.inputs))
            if len(other.inputs) < len(inputs) and old.inputs[start : start + len(other.inputs)] == other.inputs
        )
        if run := max(runs, key=lambda run: len(run[0].inputs), default=None):
            inner, start = run
            inputs[start : start + len(inner.inputs)] = [done[inner]]
        done[old] = with_inputs(old, inputs)
        return done[old]

    return transform(graph, nest)


def concat_in_place(graph: Graph, *, fuse: bool) -> Graph:
    """Turn a join into an InPlaceConcat where that saves a copy, or where it has too many parts for one kernel."""
    graph = nest_joins(graph) if fuse else graph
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
