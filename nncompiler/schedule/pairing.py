"""Choose the groups that are computed on the way to the next one, by a `Pair`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf

from ..ir import Graph, Node, Precision
from ..ir.ops import Constant, Conv, IntegerConv, Pointwise, Sliding
from ..targets import Target
from . import algorithms
from .groups import Group
from .limits import most_tensors
from .vectors import VECTOR_FLOATS

Overrule = Callable[[Sequence[Node], bool], bool]  # Whether to join some nodes, given whether the cost model would.


def pair_groups(
    graph: Graph,
    groups: Sequence[Group],
    precisions: Mapping[Node, Precision],
    target: Target,
    overrule: Overrule | None = None,
) -> list[Group]:
    """The groups, with some moved into the next as its `producer`. The pairs that would save most choose first."""

    def saving_of(first: Node, second: Node) -> float:
        saving = algorithms.pair_saving(first, second, target, precisions[first])
        is_open = overrule and algorithms.pairs(first, second, target, precisions[first])
        if overrule and is_open and overrule((first, second), saving > 0) != (saving > 0):
            return 0 if saving > 0 else inf
        return saving

    offers = [
        (saving_of(first, second), producer, group)
        for producer, group in _neighbours(graph, groups)
        for first, second in [(producer.epilogue[0], group.epilogue[0])]
        if producer.tensors + group.tensors - 2 <= most_tensors(target)
        and precisions[first] is precisions[second] is not Precision.EXACT
    ]
    paired: dict[Group, Group | None] = {}
    for saving, producer, group in sorted(offers, key=lambda offer: -offer[0]):
        if saving > 0 and producer not in paired and group not in paired:
            paired |= {producer: None, group: replace(group, producer=producer)}
    return [found for group in groups if (found := paired.get(group, group))]


def _neighbours(graph: Graph, groups: Sequence[Group]) -> Iterator[tuple[Group, Group]]:
    """Each convolution whose result only a pointwise convolution reads, pixel for pixel, and that one."""
    convolutions = {group.anchor: group for group in groups if group.anchor and _is_plain(group.anchor)}
    for producer in convolutions.values():
        keeps_pixels = all(isinstance(node.op, Pointwise) for node in producer.epilogue[1:])
        if keeps_pixels and producer.root not in graph.results:
            user, *others = graph.users[producer.root]
            if not others and user in convolutions and _is_pointwise(user):
                yield producer, convolutions[user]


def _is_plain(node: Node) -> bool:
    is_float = type(node.op) is Conv and node.dtype in VECTOR_FLOATS
    return (is_float or isinstance(node.op, IntegerConv)) and isinstance(node.inputs[1].op, Constant)


def _is_pointwise(conv: Node) -> bool:
    return isinstance(conv.op, Conv) and conv.op.groups == 1 and set(conv.op.window) == {Sliding()}
