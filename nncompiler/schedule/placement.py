"""Give every tensor of a plan its place: in an arena, among the weights, or in a caller's own buffer."""

from collections import defaultdict
from collections.abc import Iterator

from ..ir.scopes import Scope, Scopes
from ..ir.sizes import symbols_of
from ..ir.types import round_up
from ..targets import Target
from .launch import Body
from .memory import Lifetime, peak_bytes, plan_memory
from .plan import Argument, Call, PlacedPlan, Plan, Read, Repeat
from .storage import ALIGNMENT, Buffer, Space
from .weights import WeightFile


def place_tensors(plan: Plan[Body], *, target: Target, weights: WeightFile) -> PlacedPlan[Body]:
    scopes = Scopes(plan.graph)
    lifetimes = _lifetimes(plan, scopes)
    arenas = plan_memory(list(lifetimes.values()), target.largest_shared_buffer)
    places = dict(zip(lifetimes, arenas.places, strict=True))

    def argument(buffer: Buffer, base: int, pixel: int = 0) -> Argument:
        index, offset = weights.place(buffer.constant) if buffer.constant else places.get(buffer, (buffer.port, 0))
        span = range(offset, offset + buffer.nbytes)
        space, index = (Space.IMAGE, weights.image(index, pixel)) if pixel else (buffer.space, index)
        return Argument(space, index, offset // buffer.type.dtype.itemsize + base, span)

    measured = {node: symbol for symbol, node in plan.graph.measures.items()}
    steps = {step.group.root: step for step in plan.steps}

    def calls(scope: Scope) -> Iterator[Call[Body] | Repeat[Body]]:
        for item in scope.items:
            if isinstance(item, Scope):
                yield Repeat(item, list(calls(item)))
            elif step := steps.get(item):
                for launch in step.launches:
                    pixels = (tensor.pixel for tensor in launch.code.tensors)
                    arguments = tuple(map(argument, launch.buffers, launch.buffers.values(), pixels))
                    symbol = measured.get(item) if launch is step.launches[-1] else None
                    read = Read(symbol, argument(step.result.buffer, step.result.offset)) if symbol else None
                    yield Call(launch, arguments, step.algorithm, step.layers, read=read)

    return PlacedPlan(plan, list(calls(scopes.top)), arenas.sizes, places, peak_bytes(list(lifetimes.values())))


def _lifetimes(plan: Plan[Body], scopes: Scopes) -> dict[Buffer, Lifetime]:
    """What a loop reads from outside, and what its trips write to in turn, lasts for the whole of it."""
    found: dict[Buffer, Lifetime] = {}
    loops: dict[Scope, list[int]] = defaultdict(list)
    launches = ((scopes.of[step.group.root], launch) for step in plan.steps for launch in step.launches)
    for number, (home, launch) in enumerate(launches):
        for scope in home.path:
            loops[scope] += [number] * scope.repeats
        for buffer in launch.buffers:
            if buffer.space is Space.ARENA:
                first = found[buffer].first if buffer in found else number
                found[buffer] = Lifetime(round_up(buffer.nbytes, ALIGNMENT), first, number)
    for scope, numbers in loops.items():
        slots = {step.result.buffer for step in plan.steps if scope.counter in symbols_of(step.result.offset)}
        for buffer, life in found.items() if numbers else ():
            first, last = numbers[0], numbers[-1]
            is_temporary = first <= life.first and life.last <= last and buffer not in slots
            if life.first <= last and first <= life.last and not is_temporary:
                found[buffer] = Lifetime(life.size, min(life.first, first), max(life.last, last))
    return found
