"""The launches of one graph: first by the groups that they compute, and then with their tensors in place."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from ..ir import Graph, blame
from ..ir.scopes import Scope
from ..ir.sizes import Measured
from .groups import Group
from .launch import Code, Launch, Other
from .storage import Buffer, Space, Tensor


@dataclass(frozen=True)
class Step(Generic[Code]):
    """The launches that compute one group."""

    group: Group
    layers: tuple[str, ...]
    algorithm: str
    result: Tensor
    launches: Sequence[Launch[Code]]


@dataclass(frozen=True)
class Plan(Generic[Code]):
    graph: Graph
    steps: Sequence[Step[Code]]

    @property
    def launches(self) -> list[Launch[Code]]:
        return [launch for step in self.steps for launch in step.launches]

    def flat_map(self, change: Callable[[Launch[Code]], Iterable[Launch[Other]]]) -> "Plan[Other]":
        """With each launch replaced by any number of others. An error names the layer."""
        steps = []
        for step in self.steps:
            with blame(self.graph.describe(step.group.anchor or step.group.root)):
                launches = [new for old in step.launches for new in change(old)]
            steps.append(Step(step.group, step.layers, step.algorithm, step.result, launches))
        return Plan(self.graph, steps)


@dataclass(frozen=True)
class Argument:
    """A tensor in its place: `offset` elements into the buffer number `index` of a space."""

    space: Space
    index: int
    offset: int = 0
    span: range = range(0)  # Its bytes.

    @property
    def memory(self) -> tuple[Space, int]:
        return self.space, self.index

    def overlaps(self, other: "Argument") -> bool:
        return self.memory == other.memory and self.span.start < other.span.stop and other.span.start < self.span.stop


class Read(NamedTuple):
    symbol: Measured
    source: Argument


@dataclass(frozen=True)
class Call(Generic[Code]):
    """A launch whose tensors have their places."""

    launch: Launch[Code]
    arguments: tuple[Argument, ...]
    algorithm: str = "chain"
    layers: tuple[str, ...] = ()
    links: "Sequence[Call[Code] | Repeat[Code]]" = ()  # What a chain stands for.
    read: Read | None = None  # A number that it computes, and that the runner waits for.

    def with_launch(self, launch: Launch[Other], links: "Sequence[Call[Other] | Repeat[Other]]") -> "Call[Other]":
        return Call(launch, self.arguments, self.algorithm, self.layers, links, self.read)


@dataclass(frozen=True)
class Repeat(Generic[Code]):
    """The calls of a scope, which a runner makes as often as that says."""

    scope: Scope
    calls: "Sequence[Call[Code] | Repeat[Code]]"


def each_call(calls: Iterable[Call[Code] | Repeat[Code]]) -> Iterator[Call[Code]]:
    for call in calls:
        yield from each_call(call.calls) if isinstance(call, Repeat) else [call]


@dataclass(frozen=True)
class PlacedPlan(Generic[Code]):
    plan: Plan[object]
    calls: Sequence[Call[Code] | Repeat[Code]]
    arenas: Sequence[int]
    places: Mapping[Buffer, tuple[int, int]]  # The arena and the byte offset of each intermediate buffer.
    peak_bytes: int
    zeroed: int | None = None  # An arena that must hold zeros before the first run.
