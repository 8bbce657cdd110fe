"""The distinct contractions of a compile, and the candidates that are worth trying for each."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..codegen.kernel import Launch
from ..driver.options import Options
from ..ir import Node
from ..ir.ops import Input
from ..passes.attention import Attention
from ..schedule import algorithms
from ..schedule.algorithms import Algorithm
from ..schedule.algorithms.direct import Direct
from ..schedule.builder import KernelBuilder
from ..schedule.groups import Group

_HOPELESS = 2.5  # Times the best prediction.


@dataclass
class Problem:
    """A contraction with its epilogue. `groups` has every layer that poses it, by its anchor."""

    key: str
    builder: KernelBuilder
    options: Options
    groups: dict[Node, Group] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return list(self.groups)

    def candidates_for(self, node: Node) -> list[Algorithm]:
        if producer := self.groups[node].producer:
            return [*algorithms.pairs(producer.epilogue[0], node, self.builder.target, self.options.precision)]
        return algorithms.candidates(node, self.builder.target, self.options.conv, self.options.precision)

    @cached_property
    def candidates(self) -> list[Algorithm]:
        return self.candidates_for(self.nodes[0])

    @property
    def predicted_seconds(self) -> float:
        return len(self.nodes) * self.candidates[0].seconds(self.builder.target)

    def shortlist(self, count: int) -> list[Algorithm]:
        """The best predictions, preferring each time one that has a setting which none before it has."""
        target = self.builder.target
        left = [c for c in self.candidates if c.seconds(target) <= _HOPELESS * self.candidates[0].seconds(target)]
        chosen: list[Algorithm] = []
        seen: set[tuple[str, int | str]] = set()
        while left and len(chosen) < count:
            wants_novelty = len(chosen) % 3 == 2
            novel = (number for number, c in enumerate(left) if not seen.issuperset(c.settings.items()))
            chosen.append(left.pop(next(novel, 0) if wants_novelty else 0))
            seen.update(chosen[-1].settings.items())
        return chosen

    def find(self, node: Node, settings: object) -> Algorithm | None:
        return (
            next((found for found in self.candidates_for(node) if found.settings == settings), None)
            if settings
            else None
        )

    def launches(self, candidate: Algorithm) -> list[Launch]:
        builder = self.builder.fresh()
        candidate.emit(builder)
        return builder.launches

    @cached_property
    def reference(self) -> list[Launch]:
        """The op's own definition, which shares no tiling with any candidate."""
        builder = self.builder.fresh()
        for part in [builder.producer, builder] if builder.group.producer else [builder]:
            Direct(part.group.epilogue[0], "fp32").emit(part)
        return builder.launches


def find_problems(builders: Iterable[KernelBuilder], precisions: Mapping[Node, str], options: Options) -> list[Problem]:
    """The one that is predicted to take the most time comes first."""
    problems: dict[str, Problem] = {}
    for builder in builders:
        node = builder.group.anchor
        if node and node in precisions and not isinstance(node.op, Attention):
            own = replace(options, precision=precisions[node])
            nodes = (step for part in builder.group.parts for step in part.epilogue)
            steps = [(step.op, [(isinstance(x.op, Input), x.type) for x in step.inputs]) for step in nodes]
            identity = steps, builder.result.buffer.type.dtype, own.precision, own.conv, builder.target
            key = hashlib.sha256(repr(identity).encode()).hexdigest()
            problems.setdefault(key, Problem(key, builder, own)).groups[node] = builder.group
    return sorted(problems.values(), key=lambda problem: -problem.predicted_seconds)
