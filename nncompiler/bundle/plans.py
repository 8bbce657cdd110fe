"""One plan as the manifest has it: its ports, and its launches with the steps that follow its live extents."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..ir import Graph, Node
from ..ir.live import conditions_of, dimensions_of, symbols_in
from ..ir.ops import BoundedCast, Loop
from ..ir.scopes import Scope, Scopes
from ..ir.sizes import Condition, Extent, is_live, minimum
from ..schedule.launch import Launch
from ..schedule.plan import Argument, Call, PlacedPlan, Repeat, each_call
from .kernels import KernelFiles
from .registers import Instruction, Registers, Step, Value


def describe_plan(
    placed: PlacedPlan[str],
    batched_inputs: Collection[str],
    batched_outputs: Collection[str],
    when: Extent,
    files: KernelFiles,
) -> dict[str, Any]:
    graph, writer = placed.plan.graph, _Writer(placed.plan.graph, files)
    registers, ports = writer.registers, list(graph.inputs)
    dims = [
        {"name": symbol.name, "low": symbol.extents[0], "high": symbol.extents[-1], "step": symbol.step}
        | {"flag": symbol.flag, "size": registers.define(symbol, registers.entry)}
        | {"input": ports.index(name), "axis": axis}
        for symbol, (name, axis) in dimensions_of(graph).items()
    ]
    steps = writer.steps(placed.calls, Scopes(graph).top)
    plan = {
        "inputs": [writer.port(graph, node, name in batched_inputs) for name, node in graph.inputs.items()],
        "outputs": [writer.port(graph, node, name in batched_outputs) for name, node in graph.outputs.items()],
        "arenas": placed.arenas,
        "peak_bytes": placed.peak_bytes,
    }
    if placed.zeroed is not None:
        plan["zeroed"] = [placed.zeroed]
    if registers.count:
        plan |= {"dims": dims, "entry": registers.entry} | ({"when": registers.value(when)} if when else {})
    if count := writer.add_costs():
        plan["sizes"] = count
    return plan | {"launches": _tidied(steps)}


class _Writer:
    def __init__(self, graph: Graph, files: KernelFiles) -> None:
        self.registers, self._graph, self._files = Registers(), graph, files
        self._counts = {node: symbol for symbol, node in graph.measures.items() if isinstance(node.op, Loop)}
        self._launches: list[tuple[Step, Launch[str]]] = []

    def port(self, graph: Graph, node: Node, is_batched: bool) -> dict[str, Any]:
        limits = next((user.op.range for user in graph.users[node] if isinstance(user.op, BoundedCast)), None)
        optional = {"range": limits, "bound": is_live(*node.shape) and node.type.bound.shape}
        shape = tuple(map(self.registers.value, node.shape))
        return {"shape": shape, "batched": is_batched} | {key: value for key, value in optional.items() if value}

    def steps(self, calls: Sequence[Call[str] | Repeat[str]], scope: Scope) -> list[Step]:
        """Each of the scope's conditions is checked as soon as it can be, and so before any launch relies on it."""
        waiting = self._conditions(scope)

        def checks() -> Iterator[Step]:
            for slack, condition in list(waiting.items()):
                if self.registers.knows(slack):
                    del waiting[slack]
                    parts = (part if self.registers.knows(part) else "?" for part in condition.message)  # type: ignore[arg-type]
                    yield self.registers.check(Condition(slack, tuple(parts)))

        steps = list(checks())
        for call in calls:
            if isinstance(call, Repeat):
                steps += [*self._loop(call), *checks()]
            elif isinstance(loop := next(iter(call.links), None), Repeat):
                steps += [*self._chained_loop(call, loop), *checks()]
            else:
                steps.append(self._launch(call))
                if call.read:
                    steps += [*self.registers.read(call.read.symbol, _tensor(call.read.source)), *checks()]
        assert not waiting
        return steps

    def _conditions(self, scope: Scope) -> dict[Extent, Condition]:
        found: dict[Extent, Condition] = {}
        for node in (item for item in scope.items if isinstance(item, Node)):
            for slack, message in conditions_of(node):
                found.setdefault(slack, Condition(slack, (f"{self._graph.describe(node)}: ", *message)))
        return found

    def _while(self, scope: Scope, body: Callable[[], list[Step]]) -> tuple[list[Step], Value]:
        """Steps that run the body for each trip, and the number of trips that they make."""
        registers, counter, start = self.registers, scope.counter, list[Instruction]()
        trips = minimum(scope.trips, counter.most if counter else 1)
        left, made = registers.fresh(), registers.define(counter, start) if counter else registers.fresh()
        before = [[left, "add", registers.value(trips), 0], [made, "add", 0, 0]]
        steps = body()
        end = scope.loop.op if scope.repeats and scope.loop else None
        later = (trips - end.counter.size - 1) * end.goes_on if isinstance(end, Loop) else 0
        after = [[left, "add", registers.value(later), 0], [made, "add", {"size": made}, 1]]
        loop = {"while": {"size": left}, "launches": [{"compute": start}, *steps, {"compute": after}]}
        return [{"compute": before}, loop], {"size": made}

    def _counted(self, scope: Scope, made: Value) -> list[Step]:
        """If the number of a loop's trips is an extent, it needs no read."""
        if scope.loop not in self._counts:
            return []
        following: list[Instruction] = []
        following.append([self.registers.define(self._counts[scope.loop], following), "add", made, 0])
        return [{"compute": following}]

    def _loop(self, loop: Repeat[str]) -> list[Step]:
        steps, made = self._while(loop.scope, lambda: self.steps(loop.calls, loop.scope))
        return steps + self._counted(loop.scope, made)

    def _chained_loop(self, call: Call[str], loop: Repeat[str]) -> list[Step]:
        """No kernel can refuse its inputs, so the checks of all the trips come first."""
        scope, checks = loop.scope, partial(self.steps, [], loop.scope)
        assert scope.counter
        varies = scope.counter in symbols_in(tuple(self._conditions(scope).values()))
        steps = self._while(scope, checks)[0] if varies else checks()
        chain = self._launch(replace(call, links=()))
        chain["links"], _ = self._while(scope, lambda: list(map(self._launch, each_call(loop.calls))))
        made = self.registers.value(minimum(scope.trips, scope.counter.most))
        return [*steps, chain, *self._counted(scope, made)]

    def _launch(self, call: Call[str]) -> Step:
        """A chain lists its links as launches too, so that tools can run them one by one."""
        launch, value = call.launch, self.registers.value
        step: Step = {
            "kernel": self._files.name(launch, call.layers),
            "global_size": value(launch.grid.size),
            "local_size": launch.grid.work_group or None,
            "tensors": list(map(_tensor, call.arguments)),
            "scalars": list(map(value, launch.scalars.values())),
            "algorithm": call.algorithm,
            "layers": call.layers,
            "flops": 0,
            "bytes": 0,
        } | ({"links": list(map(self._launch, each_call(call.links)))} if call.links else {})
        self._launches.append((step, launch))
        return step

    def add_costs(self) -> int:
        """They come last, so that no run computes what only they need. Returns how many registers the plan takes."""
        count = self.registers.count
        for step, launch in self._launches:
            aside = self.registers.aside()
            step.update(flops=aside.value(launch.flops), bytes=aside.value(launch.bytes))
            step.update({"costs": aside.entry} if aside.entry else {})
            count = max(count, aside.count)
        return count


def _tidied(steps: list[Step]) -> list[Step]:
    """Without the lists of instructions that stayed empty."""
    inner = ({key: _tidied(step[key]) for key in ("launches", "links") if key in step} for step in steps)
    return [step | own for step, own in zip(steps, inner, strict=True) if step.get("compute", True)]


def _tensor(argument: Argument) -> dict[str, Any]:
    return {"space": argument.space.value, "index": argument.index, "offset": argument.offset}
