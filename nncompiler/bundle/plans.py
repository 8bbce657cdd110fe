"""One plan as the manifest has it: its ports, and its launches with the steps that follow its live extents."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..ir import Graph, Node
from ..ir.live import conditions_of, dimensions_of
from ..ir.ops import BoundedCast
from ..ir.sizes import Condition, Extent, is_live
from ..schedule.launch import Launch
from ..schedule.plan import Argument, Call, PlacedPlan
from .kernels import KernelFiles
from .registers import Registers, Step


def describe_plan(
    placed: PlacedPlan[str],
    batched_inputs: Collection[str],
    batched_outputs: Collection[str],
    when: Extent,
    files: KernelFiles,
) -> dict[str, Any]:
    graph, writer = placed.plan.graph, _Writer(files)
    registers, ports = writer.registers, list(graph.inputs)
    dims = [
        {"name": symbol.name, "low": symbol.extents[0], "high": symbol.extents[-1], "step": symbol.step}
        | {"flag": symbol.flag, "size": registers.define(symbol, registers.entry)}
        | {"input": ports.index(name), "axis": axis}
        for symbol, (name, axis) in dimensions_of(graph).items()
    ]
    steps = writer.steps(placed.calls, graph)
    plan = {
        "inputs": [writer.port(graph, node, name in batched_inputs) for name, node in graph.inputs.items()],
        "outputs": [writer.port(graph, node, name in batched_outputs) for name, node in graph.outputs.items()],
        "arenas": placed.arenas,
        "peak_bytes": placed.peak_bytes,
    }
    if registers.count:
        plan |= {"dims": dims, "entry": registers.entry} | ({"when": registers.value(when)} if when else {})
    if count := writer.add_costs():
        plan["sizes"] = count
    return plan | {"launches": [step for step in steps if step.get("compute", True)]}


class _Writer:
    def __init__(self, files: KernelFiles) -> None:
        self.registers, self._files = Registers(), files
        self._launches: list[tuple[Step, Launch[str]]] = []

    def port(self, graph: Graph, node: Node, is_batched: bool) -> dict[str, Any]:
        limits = next((user.op.range for user in graph.users[node] if isinstance(user.op, BoundedCast)), None)
        optional = {"range": limits, "bound": is_live(*node.shape) and node.type.bound.shape}
        shape = tuple(map(self.registers.value, node.shape))
        return {"shape": shape, "batched": is_batched} | {key: value for key, value in optional.items() if value}

    def steps(self, calls: Sequence[Call[str]], graph: Graph) -> list[Step]:
        """Each of the graph's conditions is checked as soon as it can be, and so before any launch relies on it."""
        waiting = _conditions(graph)

        def checks() -> Iterator[Step]:
            for slack, condition in list(waiting.items()):
                if self.registers.knows(slack):
                    del waiting[slack]
                    parts = (part if self.registers.knows(part) else "?" for part in condition.message)  # type: ignore[arg-type]
                    yield self.registers.check(Condition(slack, tuple(parts)))

        steps = list(checks())
        for call in calls:
            steps.append(self._launch(call))
            if call.read:
                steps += self.registers.read(call.read.symbol, _tensor(call.read.source))
                steps += checks()
        assert not waiting
        return steps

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
        } | ({"links": list(map(self._launch, call.links))} if call.links else {})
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


def _conditions(graph: Graph) -> dict[Extent, Condition]:
    found: dict[Extent, Condition] = {}
    for node in graph.nodes:
        for slack, message in conditions_of(node):
            found.setdefault(slack, Condition(slack, (f"{graph.describe(node)}: ", *message)))
    return found


def _tensor(argument: Argument) -> dict[str, Any]:
    return {"space": argument.space.value, "index": argument.index, "offset": argument.offset}
