"""Launching every kernel that a plan can need, since some drivers finish compiling a kernel only at its first launch.

A real run on zeros, at the smallest extents, launches most. The rest are found by walking the steps on the host, with
other extents and with assumed values for the reads. Each of those is launched alone, with arguments that have passed
the plan's checks, and on memory that is all zeros, so that no index that it loads is out of bounds.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import pyopencl as cl

from .errors import InputError
from .memory import clear
from .plans import Plan
from .pocl import is_pocl_cpu
from .progress import Progress
from .quirks import Pocl
from .state import StateMemory
from .steps import Listed, blocks_of
from .walking import Due, Stepper, walk

_LARGEST_READ = (1 << 31) - 1
_SCALES = [0, *(1 << power for power in range(17)), _LARGEST_READ]
_MIXED_TRIALS = 32
_ASSUMED_TRIPS = 2


def warm_plan(plan: Plan, state: StateMemory | None) -> None:
    """The plan must be prepared. Both are the caller's to lock, and the state's contents are lost."""
    buffers = _bind(plan, state)
    stepper, launched = Stepper(plan), set[object]()
    large = Pocl.LARGE_GRID if is_pocl_cpu(plan.queue.device) else _LARGEST_READ + 1
    blocks = list(blocks_of(plan.steps))
    names = {launch.description["kernel"] for block in blocks for launch in block.launches}
    progress = Progress("Preparing kernels", len(names))

    def variety(due: Due) -> object:
        """What a driver may compile for."""
        return due.description["kernel"], due.description["local_size"], due.size >= large

    def launch(due: Due) -> None:
        done = stepper.enqueue(due)
        if variety(due) not in launched:
            launched.add(variety(due))
            done.wait()
            if due.description["kernel"] in names:
                names.remove(due.description["kernel"])
                progress.advance()

    with progress:
        for buffer in buffers.values():
            clear(plan.queue, buffer)
        with contextlib.suppress(InputError):
            for due in stepper.walk(plan.enter([dim.nearest(1) for dim in plan.dims])):
                launch(due)
        for due in _possible_launches(plan) if "sizes" in plan.description else ():
            if variety(due) not in launched:
                places = {(tensor["space"], tensor["index"]) for tensor in due.description["tensors"]}
                for place in places & buffers.keys():
                    clear(plan.queue, buffers[place])
                group = due.description["local_size"]
                fewest = -(-(large if due.size >= large else 1) // group) * group if group else due.size
                launch(due._replace(size=fewest))
    for block in blocks:
        block.launcher.is_new = False


def _bind(plan: Plan, state: StateMemory | None) -> Mapping[tuple[str, int], cl.Buffer]:
    """Bind the plan to memory of its own, and return all of that by space and index."""
    buffers = {("arena", number): arena for number, arena in enumerate(plan.arenas)}
    if state:
        state.reset()
        plan.bind_state(state)
        buffers |= state.buffers()
    for space, slots in (("input", plan.inputs), ("output", plan.written)):
        for number, slot in enumerate(slots):
            if slot.arguments and (space, number) not in buffers:
                buffers[space, number] = slot.bind_own()
    return buffers


def _possible_launches(plan: Plan) -> Iterator[Due]:
    for extents, wish in _trials(len(plan.dims)):
        registers = plan.enter([dim.nearest(extent) for dim, extent in zip(plan.dims, extents, strict=True)])
        with contextlib.suppress(InputError):
            yield from walk(plan.listed, registers, partial(_assumed_read, wish), _ASSUMED_TRIPS)


def _trials(count: int) -> Iterator[tuple[list[int], Callable[[], int]]]:
    """Extents for that many dimensions, and what to wish of each read: all alike, then one apart, then mixed."""
    for scale in _SCALES:
        yield [scale] * count, partial(int, scale)
    for apart in range(count + 1):  # The last is the reads.
        for own, others in ((_LARGEST_READ, 1), (1, _LARGEST_READ)):
            *extents, read = [own if number == apart else others for number in range(count + 1)]
            yield extents, partial(int, read)
    chance = random.Random(0)
    for _ in range(_MIXED_TRIALS):
        yield chance.choices(_SCALES, k=count), partial(chance.choice, [0, chance.choice(_SCALES[1:])])


def _assumed_read(wish: Callable[[], int], listed: Listed, place: int, registers: list[int]) -> int:
    """A value near the wish that the checks after the read allow. If they set no limit, only 0 and 1 are safe."""

    def is_allowed(value: int) -> bool:
        trial = registers.copy()
        trial[listed[place]["read"]] = value
        try:
            next(walk(listed[place + 1 :], trial, lambda *_: 1, 1), None)
        except InputError:
            return False
        return True

    wished = wish()
    if is_allowed(_LARGEST_READ):
        return min(wished, 1)
    if is_allowed(wished):
        return wished
    low = next(filter(is_allowed, _SCALES), min(wished, 1))
    while low + 1 < wished:
        middle = (low + wished) // 2
        low, wished = (middle, wished) if is_allowed(middle) else (low, middle)
    return low
