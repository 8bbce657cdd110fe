"""From a graph to launches, a decision at a time: storage and groups, then algorithms, then their tiling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..ir import DType, Graph, Node, Precision, TensorType, blame
from ..ir.ops import Contraction, InPlaceConcat, Reduce, Serial, View
from ..targets import Target
from . import algorithms, serial, windows
from .algorithms import Algorithm
from .builder import KernelBuilder
from .carrying import store_loops
from .groups import Group, partition
from .launch import Template
from .layout import Layout, choose_layout
from .limits import most_tensors
from .multiplies.unit import unit_for
from .pairing import Overrule, pair_groups
from .plan import Plan, Step
from .rounding import choose_rounding
from .staging import stage_rows
from .storage import Buffer, Space, Tensor


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    layout: Layout
    storage: Mapping[Node, Tensor]
    precisions: Mapping[Node, Precision]  # Of each contraction.
    groups: Sequence[Group]
    algorithms: Mapping[Node, Algorithm] = field(default_factory=dict)  # For each contraction that anchors a group.


def form_groups(graph: Graph, *, target: Target, precision: Precision, fuse: bool) -> Schedule:
    half_arithmetic = target.half_arithmetic and not (target.is_cpu or unit_for(precision, target))
    rounding, layout = choose_rounding(graph, precision, half_arithmetic=half_arithmetic), choose_layout(graph)
    groups = partition(graph, layout, fuse=fuse, most_tensors=most_tensors(target))
    stored = _store_ports(graph, layout, rounding.halves)
    groups = store_loops(graph, layout, groups, stored)
    _store_others(graph, layout, groups, rounding.halves, stored)
    return Schedule(graph, layout, stored, rounding.products, groups)


def form_pairs(schedule: Schedule, *, target: Target, overrule: Overrule | None = None) -> Schedule:
    return replace(schedule, groups=pair_groups(schedule.graph, schedule.groups, schedule.precisions, target, overrule))


def choose_algorithms(schedule: Schedule, *, target: Target, conv: str) -> Schedule:
    def choose(node: Node, producer: Group | None) -> Algorithm:
        if producer:
            return algorithms.pairs(producer.epilogue[0], node, target, schedule.precisions[node])[0]
        return algorithms.choose(node, target, conv, schedule.precisions[node])

    anchors = {g.anchor: g.producer for g in schedule.groups if g.anchor and isinstance(g.anchor.op, Contraction)}
    return replace(schedule, algorithms={node: choose(node, producer) for node, producer in anchors.items()})


def form_rows(schedule: Schedule, *, target: Target) -> Schedule:
    def stages_left(product: Node) -> bool:
        return schedule.algorithms[product].stages_left

    groups, unstored = stage_rows(schedule.graph, schedule.groups, stages_left, most_tensors(target))
    return replace(schedule, groups=groups, storage={x: y for x, y in schedule.storage.items() if x not in unstored})


def lower(schedule: Schedule, *, target: Target) -> Plan[Template]:
    graph, steps = schedule.graph, []
    position = {node: number for number, node in enumerate(graph.nodes)}
    for group in schedule.groups:
        builder = KernelBuilder(group, schedule.storage, target)
        with blame(graph.describe(group.anchor or group.root)):
            algorithm = _lower_group(builder, schedule)
        members = sorted((node for part in group.parts for node in part.members), key=position.__getitem__)
        steps.append(Step(group, graph.layers_of(members), algorithm, builder.result, builder.launches))
    return Plan(graph, steps)


def _lower_group(builder: KernelBuilder, schedule: Schedule) -> str:
    """Add a group's launches, and return the name of their algorithm."""
    anchor, members = builder.group.anchor, builder.group.members
    if anchor and (algorithm := schedule.algorithms.get(anchor)):
        algorithm.lower(builder)
        return algorithm.name
    if anchor and isinstance(anchor.op, Serial):
        return serial.lower(builder, anchor, schedule.layout[anchor])
    if anchor:
        windows.lower(builder, anchor, schedule.layout[anchor.inputs[0]])
        return "window"
    is_copy = all(isinstance(node.op, View) for node in members)
    name = "reduce" if any(isinstance(node.op, Reduce) for node in members) else "copy" if is_copy else "elementwise"
    builder.loop_over_root(name)
    return name


def _store_ports(graph: Graph, layout: Layout, halves: Mapping[Node, DType]) -> dict[Node, Tensor]:
    """Inputs and outputs are row-major, as callers have them."""
    stored: dict[Node, Tensor] = {}
    for space, ports in ((Space.INPUT, graph.inputs), (Space.OUTPUT, graph.outputs)):
        for port, (name, node) in enumerate(ports.items()):
            with blame(f"{space} {name!r}"):
                stored.setdefault(node, Tensor.over(Buffer(space, node.type, port)))
    for name in graph.in_place:
        node, port = graph.outputs[name], list(graph.inputs).index(graph.state[name])
        type = TensorType(halves.get(node, node.dtype), node.shape)
        stored[node] = Tensor.over(Buffer(Space.INPUT, type, port), layout[node])
    return stored


def _store_others(
    graph: Graph, layout: Layout, groups: Sequence[Group], halves: Mapping[Node, DType], stored: dict[Node, Tensor]
) -> None:
    """The parts of an InPlaceConcat lie inside it, and so does the state that one appends to."""
    roots = {part.root for group in groups for part in group.parts}
    for node in reversed(graph.nodes):
        if node not in stored and (node in roots or isinstance(node.op, InPlaceConcat)):
            with blame(graph.describe(node)):
                type = TensorType(halves.get(node, node.dtype), node.shape)
                stored[node] = Tensor.over(Buffer(Space.ARENA, type), layout[node])
        if isinstance(node.op, InPlaceConcat):
            start = 0
            for part in node.inputs:
                stored[part] = stored[node].part(node.op.axis, start, part.shape)
                start += part.shape[node.op.axis]
