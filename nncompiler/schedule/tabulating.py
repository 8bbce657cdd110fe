"""On a CPU, a costly function of one byte is a table of its 256 values, as with a quantised sigmoid."""

import numpy as np

from ..ir import Graph, Node, build
from ..ir.interpreter import interpret
from ..ir.ops import Constant, Elementwise, Pointwise
from ..ir.scalar import TRANSCENDENTAL
from ..ir.transform import with_inputs
from ..ir.types import BYTES, INT32
from .groups import Group


def as_lookup(group: Group) -> Node | None:
    """A gather that equals the group's root, if the group is such a function."""
    members = group.members
    sources = {x for node in members for x in node.inputs if x not in members and not _is_scalar(x)}
    is_costly = any(isinstance(node.op, Elementwise) and node.op.function in TRANSCENDENTAL for node in members)
    if not (is_costly and len(sources) == 1 and all(isinstance(node.op, Pointwise) for node in members)):
        return None
    if (x := sources.pop()).dtype not in BYTES or not x.rank:
        return None
    limits = np.iinfo(x.dtype)
    every = build.constant(np.arange(limits.min, limits.max + 1).reshape(-1, *[1] * (x.rank - 1)), x.dtype)

    def on_every(node: Node) -> Node:
        if node not in done:
            done[node] = with_inputs(node, [on_every(operand) for operand in node.inputs])
        return done[node]

    done = {x: every}
    table = interpret(Graph({}, {"": on_every(group.root)}), {})[""]
    return build.gather(build.constant(table.ravel()), build.cast(x, INT32) - limits.min, 0)


def _is_scalar(node: Node) -> bool:
    return isinstance(node.op, Constant) and node.size == 1
