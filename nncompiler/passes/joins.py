"""Have the parts of a concatenation stored straight into their places, so that it needs no kernel."""

from ..ir import Graph, Node, build
from ..ir.ops import (
    Concat,
    Contraction,
    Control,
    Elementwise,
    InPlaceConcat,
    Pointwise,
    Rearrangement,
    Reshape,
    Slice,
    View,
)
from ..ir.scopes import Scopes
from ..ir.sizes import is_live
from ..ir.transform import transform, with_inputs
from .broadcasts import unstretched
from .canonical import is_constant
from .rewrite import Uses, rewrite

_WIDEST_CONCAT = 8


def distribute_over_joins(graph: Graph) -> Graph:
    """f(concat(a, b), c) == concat(f(a, c1), f(b, c2)) for a constant c, where products can take f as an epilogue."""
    return rewrite(graph, [_distribute])


def _distribute(node: Node, uses: Uses) -> Node | None:
    """One part may be a constant, such as a class token. It takes a copy either way."""
    if not (isinstance(node.op, Elementwise) and all(map(is_constant, node.inputs[1:]))):
        return None
    join, *constants = node.inputs
    if not (type(join.op) is Concat and uses.is_private(join) and join.type == node.type):
        return None
    axis = join.op.axis
    computed = [part for part in join.inputs if not is_constant(unstretched(part))]
    if not (computed and len(join.inputs) <= len(computed) + 1 and all(_ends_epilogue(x, uses) for x in computed)):
        return None
    if is_live(join.shape[axis]) and any(c.shape[axis] != 1 for c in constants):
        return None
    parts, start = [], 0
    for part in join.inputs:
        own = (c if c.shape[axis] == 1 else build.narrow(c, axis, start, part.shape[axis]) for c in constants)
        parts.append(build.broadcast(build.apply(node.op, unstretched(part), *own), part.shape))
        start += part.shape[axis]
    return join.op(*parts)


def _ends_epilogue(node: Node, uses: Uses) -> bool:
    while uses.is_private(node) and isinstance(node.op, Elementwise | Rearrangement):
        if not all(map(is_constant, node.inputs[1:])) or node.size != node.inputs[0].size:
            return False
        node = node.inputs[0]
    return uses.is_private(node) and isinstance(node.op, Contraction)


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
    graph = nest_joins(distribute_over_joins(graph)) if fuse else graph
    homes = Scopes(graph).of

    def can_move(part: Node, join: Node) -> bool:
        """Whether `part` has a kernel of its own, and nothing else relies on where it lies."""
        is_gradient = graph.is_training and isinstance(part.op, Rearrangement) and len(join.inputs) > 1 == join.rank
        is_computed = bool(part.inputs) and (
            is_gradient or isinstance(part.op, Concat) or not isinstance(part.op, View)
        )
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
