"""The distinct contractions of a compile, and the candidates that are worth trying for each."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from ..codegen.bodies import print_body
from ..ir import Node, Precision
from ..ir.live import symbols_in
from ..ir.ops import Input, IntegerProduct
from ..ir.sizes import typical
from ..schedule import algorithms
from ..schedule.algorithms import Algorithm
from ..schedule.algorithms.direct import Direct
from ..schedule.algorithms.loaders import loader_for
from ..schedule.builder import KernelBuilder
from ..schedule.groups import Group
from ..schedule.launch import Body, Launch
from ..schedule.lowering import Schedule
from ..targets import Target

_HOPELESS = 2.5  # Times the best prediction.


@dataclass
class Problem:
    """A contraction with its epilogue. `groups` has every layer that poses it, by its anchor."""

    key: str
    builder: KernelBuilder
    precision: Precision
    conv: str
    groups: dict[Node, Group] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return list(self.groups)

    def candidates_for(self, node: Node) -> list[Algorithm]:
        if producer := self.groups[node].producer:
            return [*algorithms.pairs(producer.epilogue[0], node, self.builder.target, self.precision)]
        return algorithms.candidates(node, self.builder.target, self.conv, self.precision)

    @cached_property
    def candidates(self) -> list[Algorithm]:
        return self.candidates_for(self.nodes[0])

    @property
    def predicted_seconds(self) -> float:
        return len(self.nodes) * self.candidates[0].expected_seconds(self.builder.target)

    def shortlist(self, count: int) -> list[Algorithm]:
        """The best predictions, preferring each time one that has a setting which none before it has."""
        target = self.builder.target
        left = [
            c
            for c in self.candidates
            if c.expected_seconds(target) <= _HOPELESS * self.candidates[0].expected_seconds(target)
        ]
        chosen: list[Algorithm] = []
        seen: set[tuple[str, int | str]] = set()
        while left and len(chosen) < count:
            wants_novelty = len(chosen) % 3 == 2
            novel = (number for number, c in enumerate(left) if not seen.issuperset(c.settings.items()))
            chosen.append(left.pop(next(novel, 0) if wants_novelty else 0))
            seen.update(chosen[-1].settings.items())
        return chosen

    def find(self, node: Node, settings: object) -> Algorithm | None:
        candidates = self.candidates_for(node) if settings else ()
        return next((found for found in candidates if stored_settings(found) == settings), None)

    def launches(self, candidate: Algorithm) -> list[Launch[Body]]:
        builder = self.builder.fresh()
        candidate.lower(builder)
        return [print_body(launch, builder.target) for launch in builder.launches if typical(launch.grid.items)]

    @cached_property
    def reference(self) -> list[Launch[Body]]:
        """The op's own definition, which shares no tiling with any candidate."""
        builder = self.builder.fresh()
        for part in [builder.producer, builder] if builder.group.producer else [builder]:
            Direct(part.group.epilogue[0], Precision.FP32).lower(part)
        return [print_body(launch, builder.target) for launch in builder.launches if typical(launch.grid.items)]


def stored_settings(algorithm: Algorithm) -> dict[str, int | str]:
    """Under the names that tuning results use."""
    return {"squads" if name == "warpgroups" else name: value for name, value in algorithm.settings.items()}


def find_problems(schedules: Iterable[Schedule], target: Target, conv: str) -> list[Problem]:
    """The one that is predicted to take the most time comes first. Stored results are found by their keys."""
    problems: dict[str, Problem] = {}
    for schedule, group in ((one, group) for one in schedules for group in one.groups):
        node = group.anchor
        if node and isinstance(node.op, Direct.ops) and (precision := schedule.precisions[node]) is not Precision.EXACT:
            builder = KernelBuilder(group, schedule.storage, target)
            nodes = (step for part in group.parts for step in part.epilogue)
            steps = [(step.op, [(isinstance(x.op, Input), x.type) for x in step.inputs]) for step in nodes]
            identity: tuple[object, ...] = steps, builder.result.buffer.type.dtype, precision.value, conv, target
            live = sorted((symbol.name, symbol.low, symbol.high, symbol.typical) for symbol in symbols_in(node))
            identity += (live,) if live else ()
            encoded = loader_for(node, precision).encoded
            identity += (encoded.bits, encoded.run, encoded.nbytes) if encoded else ()
            identity += (target.dot_product,) if isinstance(node.op, IntegerProduct) else ()
            key = hashlib.sha256(repr(identity).encode()).hexdigest()
            problems.setdefault(key, Problem(key, builder, precision, conv)).groups[node] = group
    return sorted(problems.values(), key=lambda problem: -problem.predicted_seconds)
