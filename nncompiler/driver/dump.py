"""With NNCOMPILER_DEBUG set, what each stage gives is printed to standard error, and each graph is verified."""

import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from ..ir import Graph, TensorType
from ..ir.live import dimensions_of
from ..ir.printer import format_graph
from ..ir.types import format_range, format_shape
from ..ir.verifier import verify
from ..schedule.launch import Body, Launch, Template
from ..schedule.lowering import Schedule
from ..schedule.plan import Call, PlacedPlan, Plan, Repeat
from .compilation import Compilation

T = TypeVar("T")


def dumped(stage: str, value: T) -> T:
    if os.environ.get("NNCOMPILER_DEBUG"):
        print(f"# after {stage}", *_lines(value), "", sep="\n", file=sys.stderr)
    return value


def _lines(value: Any) -> Iterator[str]:
    match value:
        case Compilation(bundle=bundle) if bundle:
            yield from (f"requires {bundle.manifest['requires']}", f"kernels {', '.join(bundle.kernels)}")
        case Compilation():
            for number, plan in enumerate(value.plans):
                yield from (f"## plan {number}", *_lines(plan))
        case Graph():
            yield from (f"{symbol.name} in {format_range(symbol.extents)}" for symbol in dimensions_of(value))
            yield format_graph(value)
            for symbol, node in value.measures.items():
                yield f"{symbol} in {symbol.low}..{symbol.high} is read from %{value.nodes.index(node)}"
            yield from (f"{output!r} feeds {input!r}" for output, input in value.state.items())
            verify(value)
        case Schedule():
            yield from _groups(value)
        case Plan():
            for step in value.steps:
                yield f"{step.algorithm} for {', '.join(map(repr, step.layers))}"
                yield from (f"  {line}" for launch in step.launches for line in _launch(launch))
        case PlacedPlan():
            yield f"arenas of {list(value.arenas)} bytes"
            yield from (line for call in value.calls for line in _call(call))
        case _:  # A source.
            yield from (f"input {port.name!r}: {port.dtype} {format_shape(port.shape or ())}" for port in value.inputs)


def _groups(schedule: Schedule) -> Iterator[str]:
    """Nodes have the numbers that they had in the last graph."""
    names = {node: f"%{number}" for number, node in enumerate(schedule.graph.nodes)}
    for group in schedule.groups:
        tensor, anchor = schedule.storage[group.root], group.anchor
        members = " then ".join(" ".join(names[node] for node in part.members) for part in group.parts)
        stored = TensorType(tensor.buffer.type.dtype, tensor.shape)
        yield f"{names[group.root]}: {stored} in order {tensor.order} = {members}"
        if anchor and anchor in schedule.precisions:
            chosen = schedule.algorithms.get(anchor)
            yield f"  {names[anchor]} in {schedule.precisions[anchor]}" + (f" by {chosen.settings}" if chosen else "")


def _launch(launch: Launch[object]) -> Iterator[str]:
    grid, code = launch.grid, launch.code
    yield f"{launch.stem} on {grid.groups} x {grid.work_group or 'any'} work-items: {launch.how} {launch.scalars or ''}"
    if isinstance(code, Template):
        yield f"  from {code.name}"
    elif isinstance(code, Body):
        tensors = (f"{t.name} {b.space} {b.type}" for t, b in zip(code.tensors, launch.buffers, strict=True))
        yield f"  {', '.join(tensors)}; {code.local_bytes} bytes of local memory"
    elif isinstance(code, str):
        yield code


def _call(call: Call[object] | Repeat[object]) -> Iterator[str]:
    if isinstance(call, Repeat):
        yield f"up to {call.scope.trips} times"
        yield from (f"    {line}" for inner in call.calls for line in _call(inner))
        return
    yield from _launch(call.launch)
    yield f"  at {', '.join(f'{a.space}{a.index}+{a.offset}' for a in call.arguments)}"
    yield from (f"    {line}" for link in call.links for line in _call(link))
