"""Give every tensor of a plan its place: in an arena, among the weights, or in a caller's own buffer."""

from collections.abc import Sequence

from ..ir.types import round_up
from ..targets import Target
from .launch import Body, Launch
from .memory import Lifetime, peak_bytes, plan_memory
from .plan import Argument, Call, PlacedPlan, Plan, Read
from .storage import ALIGNMENT, Buffer, Space
from .weights import WeightFile


def place_tensors(plan: Plan[Body], *, target: Target, weights: WeightFile) -> PlacedPlan[Body]:
    lifetimes = _lifetimes(plan.launches)
    arenas = plan_memory(list(lifetimes.values()), target.max_allocation)
    places = dict(zip(lifetimes, arenas.places, strict=True))

    def argument(buffer: Buffer, base: int) -> Argument:
        index, offset = weights.place(buffer.constant) if buffer.constant else places.get(buffer, (buffer.port, 0))
        span = range(offset, offset + buffer.nbytes)
        return Argument(buffer.space, index, offset // buffer.type.dtype.itemsize + base, span)

    measured = {node: symbol for symbol, node in plan.graph.measures.items()}
    calls = []
    for step in plan.steps:
        for launch in step.launches:
            arguments = tuple(map(argument, launch.buffers, launch.buffers.values()))
            symbol = measured.get(step.group.root) if launch is step.launches[-1] else None
            read = Read(symbol, argument(step.result.buffer, step.result.offset)) if symbol else None
            calls.append(Call(launch, arguments, step.algorithm, step.layers, read=read))
    return PlacedPlan(plan, calls, arenas.sizes, places, peak_bytes(list(lifetimes.values())))


def _lifetimes(launches: Sequence[Launch[Body]]) -> dict[Buffer, Lifetime]:
    found: dict[Buffer, Lifetime] = {}
    for number, launch in enumerate(launches):
        for buffer in launch.buffers:
            if buffer.space is Space.ARENA:
                first = found[buffer].first if buffer in found else number
                found[buffer] = Lifetime(round_up(buffer.nbytes, ALIGNMENT), first, number)
    return found
