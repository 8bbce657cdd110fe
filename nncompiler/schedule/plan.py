"""Turn the groups of one graph into a plan: a flat list of launches, and the memory that they use."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from ..codegen.kernel import Launch
from ..ir import Graph, Node, TensorType, blame
from ..ir.ops import Contraction, Reduce, Serial, View
from ..ir.types import FLOAT16, round_up
from ..passes.legalise import InPlaceConcat
from ..targets import Target
from . import serial
from .algorithms import Algorithm
from .builder import KernelBuilder
from .groups import Group
from .layout import Layout
from .memory import Lifetime, peak_bytes, plan_memory
from .storage import ALIGNMENT, Buffer, Space, Tensor


@dataclass(frozen=True)
class Step:
    """The launches that compute one group."""

    group: Group
    layers: tuple[str, ...]
    algorithm: str
    launches: list[Launch]
    result: Tensor


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: list[Step]
    arenas: list[int]
    places: dict[Buffer, tuple[int, int]]  # The arena and the byte offset of each intermediate buffer.
    peak_bytes: int


def make_plan(
    graph: Graph,
    layout: Layout,
    groups: Sequence[Group],
    target: Target,
    choose: Callable[[Node], Algorithm],
    halves: Container[Node] = (),
) -> Plan:
    stored = assign_storage(graph, layout, groups, halves)
    position = {node: number for number, node in enumerate(graph.nodes)}
    steps = []
    for group in groups:
        builder = KernelBuilder(group, stored, target)
        with blame(graph.describe(group.anchor or group.root)):
            algorithm = _emit(builder, layout, choose)
        members = (node for part in group.parts for node in part.members)
        layers = graph.layers_of(sorted(members, key=position.__getitem__))
        steps.append(Step(group, layers, algorithm, builder.launches, stored[group.root]))

    lifetimes = _lifetimes([launch for step in steps for launch in step.launches])
    arenas = plan_memory(list(lifetimes.values()), target.max_allocation)
    places = dict(zip(lifetimes, arenas.places, strict=True))
    return Plan(graph, steps, arenas.sizes, places, peak_bytes(list(lifetimes.values())))


def assign_storage(
    graph: Graph, layout: Layout, groups: Sequence[Group], halves: Container[Node]
) -> dict[Node, Tensor]:
    """Inputs and outputs are row-major, as callers have them. The parts of an InPlaceConcat lie inside it."""
    stored: dict[Node, Tensor] = {}
    for space, ports in ((Space.INPUT, graph.inputs), (Space.OUTPUT, graph.outputs)):
        for port, (name, node) in enumerate(ports.items()):
            with blame(f"{space} {name!r}"):
                stored[node] = Tensor.over(Buffer(space, node.type, port))
    roots = {part.root for group in groups for part in group.parts}
    for node in reversed(graph.nodes):
        if node not in stored and (node in roots or isinstance(node.op, InPlaceConcat)):
            with blame(graph.describe(node)):
                type = TensorType(FLOAT16, node.shape) if node in halves else node.type
                stored[node] = Tensor.over(Buffer(Space.ARENA, type), layout[node])
        if isinstance(node.op, InPlaceConcat):
            start = 0
            for part in node.inputs:
                stored[part] = stored[node].part(node.op.axis, start, part.shape)
                start += part.shape[node.op.axis]
    return stored


def _emit(builder: KernelBuilder, layout: Layout, choose: Callable[[Node], Algorithm]) -> str:
    """Generate a group's launches, and return the name of their algorithm."""
    anchor, members = builder.group.anchor, builder.group.members
    if anchor and isinstance(anchor.op, Contraction):
        algorithm = choose(anchor)
        algorithm.emit(builder)
        return algorithm.name
    if anchor and isinstance(anchor.op, Serial):
        return serial.emit(builder, anchor, layout[anchor])
    if anchor:
        builder.loop_over_anchor("window", layout[anchor.inputs[0]])
        return "window"
    is_copy = all(isinstance(node.op, View) for node in members)
    name = "reduce" if any(isinstance(node.op, Reduce) for node in members) else "copy" if is_copy else "elementwise"
    builder.loop_over_root(name)
    return name


def _lifetimes(launches: Sequence[Launch]) -> dict[Buffer, Lifetime]:
    found: dict[Buffer, Lifetime] = {}
    for number, launch in enumerate(launches):
        for buffer in launch.buffers:
            if buffer.space is Space.ARENA:
                first = found[buffer].first if buffer in found else number
                found[buffer] = Lifetime(round_up(buffer.type.nbytes, ALIGNMENT), first, number)
    return found
