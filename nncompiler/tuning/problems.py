"""The distinct contractions of a compile, and the candidates of each."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from ..schedule.storage import Buffer, Tensor
from ..targets import Target
from .decisions import Decisions, Settings

_SIZE_AND_SPEEDS = ("compute_units", "gflops", "bandwidth_gb", "shared_cache")


@dataclass
class Problem:
    """A contraction with its epilogue. `groups` has every layer that poses it, by its anchor."""

    key: str
    builder: KernelBuilder
    storage: Mapping[Node, Tensor]
    precision: Precision
    conv: str
    views: Sequence[Target]
    groups: dict[Node, Group] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return list(self.groups)

    def candidates_for(self, node: Node, target: Target) -> list[Algorithm]:
        if producer := self.groups[node].producer:
            return [*algorithms.pairs(producer.epilogue[0], node, target, self.precision)]
        return algorithms.candidates(node, target, self.conv, self.precision)

    @cached_property
    def candidates(self) -> list[Algorithm]:
        """Each that any view offers, with the cost model's pick first."""
        distinct: dict[object, Algorithm] = {}
        for found in (found for view in self.views for found in self.candidates_for(self.nodes[0], view)):
            distinct.setdefault(frozenset(found.settings.items()), found)
        return list(distinct.values())

    def find(self, node: Node, settings: Settings) -> Algorithm | None:
        candidates = (found for view in self.views for found in self.candidates_for(node, view))
        return next((found for found in candidates if stored_settings(found) == settings), None)

    @cached_property
    def tensors(self) -> dict[Buffer, int]:
        """A number for each buffer of the plan. The result's is 0."""
        buffers = dict.fromkeys([self.builder.result.buffer, *(tensor.buffer for tensor in self.storage.values())])
        return {buffer: number for number, buffer in enumerate(buffers)}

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


def views_of(target: Target, own: Target) -> list[Target]:
    """The target, and then the same with the size and speeds of the device that `own` describes, if it has others.

    Their limits are the same, so what is legal for one is legal for both. But each thinks other tiles worth listing.
    """
    if own.is_cpu != target.is_cpu or own.compute_units == target.compute_units:
        return [target]
    return [target, replace(target, **{name: getattr(own, name) for name in _SIZE_AND_SPEEDS})]


def find_problems(schedules: Iterable[Schedule], views: Sequence[Target], conv: str) -> list[Problem]:
    """Stored results are found by their keys."""
    target, problems = views[0], dict[str, Problem]()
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
            problem = Problem(key, builder, schedule.storage, precision, conv, views)
            problems.setdefault(key, problem).groups[node] = group
    return list(problems.values())


def take_winners(schedule: Schedule, number: int, decisions: Decisions, views: Sequence[Target], conv: str) -> Schedule:
    """With the winners for the algorithms of plan `number`. A layer that has none keeps the cost model's choice."""
    problems = {problem.key: problem for problem in find_problems([schedule], views, conv)}
    won = {
        node: found
        for key, winner in decisions.winners_among(problems, number).items()
        for node in problems[key].nodes
        if (found := problems[key].find(node, winner.settings))
    }
    return replace(schedule, algorithms={node: won.get(node, old) for node, old in schedule.algorithms.items()})
