"""Move the group that computes a product's one row, such as a norm, into the kernels that stage that row anyway."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..ir import Graph, Monoid, Node
from ..ir.ops import Contraction, Rearrangement, Reduce
from ..ir.scopes import Scopes
from ..ir.types import FLOAT32
from .groups import Group

MOST_SUMS = 2  # As many as a layer norm has.


def stage_rows(
    graph: Graph, groups: Sequence[Group], stages_left: Callable[[Node], bool], most_tensors: int
) -> tuple[list[Group], set[Node]]:
    """The groups, and the roots that are no longer stored."""
    products = {g.anchor: g for g in groups if g.anchor and isinstance(g.anchor.op, Contraction) and not g.producer}
    products = {node: group for node, group in products.items() if stages_left(node)}
    if not products:
        return list(groups), set()
    homes, roots = Scopes(graph).of, {group.root for group in groups}
    new: dict[Group, Group | None] = {}

    def readers(node: Node) -> Iterator[Group | None]:
        """None stands for any other use."""
        yield from [None] * (node in graph.results)
        for user in graph.users[node]:
            if isinstance(user.op, Rearrangement) and user not in roots:
                yield from readers(user)
            else:
                yield products.get(user) if user.inputs.index(node) == 0 else None

    for group in filter(_is_row, groups):
        found = set(readers(group.root))
        takers = [x for x in found if x and homes[x.root] is homes[group.root]]
        if len(takers) == len(found) and all(x.tensors + group.tensors - 2 <= most_tensors for x in takers):
            new |= {group: None} | {x: replace(x, members=[*x.members, *group.members]) for x in takers}
    kept = [own for group in groups if (own := new.get(group, group))]
    return kept, {group.root for group in new if not new[group]}


def _is_row(group: Group) -> bool:
    """Its reductions, if any, are sums over as many elements as it has."""

    def is_whole_sum(node: Node) -> bool:
        is_sum = isinstance(node.op, Reduce) and node.op.monoid is Monoid.SUM and node.dtype == FLOAT32
        return is_sum and node.size == 1 and node.inputs[0].size == group.root.size

    return (
        not group.anchor
        and len(group.reductions) <= MOST_SUMS
        and all(is_whole_sum(node) for node, _ in group.reductions)
    )
