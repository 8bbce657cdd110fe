"""Move the pointwise ops before a product, such as a batch norm or a gate, into the loads of its left matrix."""

from dataclasses import replace

from ..ir import Node
from ..ir.ops import Cast, Constant, Elementwise, View
from ..ir.scopes import Scopes
from ..ir.sizes import typical
from ..ir.types import FLOAT32
from ..targets import Target
from . import algorithms, cost
from .algorithms import Algorithm
from .groups import Group
from .limits import most_tensors
from .lowering import Schedule

_CHEAP = ("add", "sub", "mul", "neg", "max", "min")  # Each tile across the product repeats them.
_MOST_OPS = 5


def form_prologues(schedule: Schedule, *, target: Target) -> Schedule:
    """Wherever the cost model expects that to beat a launch of their own."""
    graph, chosen, storage = schedule.graph, dict(schedule.algorithms), dict(schedule.storage)
    products = {group.anchor: group for group in schedule.groups if group.anchor in chosen and not group.producer}
    homes, new = Scopes(graph).of, dict[Group, Group | None]()
    for group in filter(_is_light, schedule.groups if target.matrix_unit else ()):
        node, *others = graph.users[group.root] or [group.root]
        taker = None if others or group.root in graph.results else products.get(node)
        if not taker or group.root in node.inputs[1:] or homes[taker.root] is not homes[group.root]:
            continue
        fits = taker.tensors + group.tensors - 2 <= most_tensors(target)
        if fits and (best := _best_with_prologue(node, chosen[node], schedule, target)):
            traffic = 2 * typical(storage[group.root].buffer.type.nbytes)
            is_chained = bool(target.chain_groups) and cost.is_brief(1, traffic, 0, target)
            apart = cost.launch_seconds(target, is_chained) + cost.weight_seconds(traffic, target)
            if best.expected_seconds(target) < apart + chosen[node].expected_seconds(target):
                new |= {group: None, taker: replace(taker, members=[*taker.members, *group.members])}
                chosen[node] = best
                del storage[group.root]
    groups = [kept for group in schedule.groups if (kept := new.get(group, group))]
    return replace(schedule, groups=groups, algorithms=chosen, storage=storage)


def _is_light(group: Group) -> bool:
    """A few cheap ops on floats, which read one large tensor."""
    steps = [node for node in group.members if not isinstance(node.op, View | Cast)]
    is_cheap = all(isinstance(node.op, Elementwise) and node.op.function in _CHEAP for node in steps)
    read = {x for node in group.members for x in node.inputs if x not in group.members}
    large = [x for x in read if not isinstance(x.op, Constant) and 2 * typical(x.size) > typical(group.root.size)]
    return is_cheap and 0 < len(steps) <= _MOST_OPS and len(large) == 1 and group.root.dtype == FLOAT32


def _best_with_prologue(node: Node, chosen: Algorithm, schedule: Schedule, target: Target) -> Algorithm | None:
    """Among those of the kind that was chosen, which the user may have asked for."""
    legal = algorithms.candidates(node, target, chosen.name, schedule.precisions[node])
    found = (own for one in legal if type(one) is type(chosen) and (own := one.with_prologue(target)))
    return min(found, key=lambda one: one.expected_seconds(target), default=None)
