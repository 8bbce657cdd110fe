"""Run a plan one layer at a time, and name the first that differs from the interpreter."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
import pyopencl as cl

from ...ir import Array, Node
from ...ir.interpreter import Trace
from ...ir.live import bind
from ...ir.sizes import Symbol
from ...runtime.plans import Plan
from ...runtime.state import State
from ...runtime.walking import Stepper
from ...schedule.plan import PlacedPlan
from ...schedule.storage import Space, Tensor
from .measures import local_error


def poison(plan: Plan) -> None:
    """Fill a prepared plan's arenas with NaN, so that a read of something unwritten shows. Counters stay zero."""
    for arena in (x for number, x in enumerate(plan.arenas) if number not in plan.description.get("zeroed", ())):
        cl.enqueue_fill_buffer(plan.queue, arena, np.full(4, 0xFF, np.uint8), 0, arena.size)


class Replay:
    """Runs a plan again a step at a time, from its `registers` after entry, on the inputs that it still holds."""

    def __init__(self, placed: PlacedPlan[str], loaded: Plan, registers: list[int], state: State) -> None:
        self.graph, self._placed, self._loaded = placed.plan.graph, placed, loaded
        self._steps = {step.group.root: step for step in placed.plan.steps}
        self._state = state  # The plan is bound to its memory, which must stay alive.
        self._stepper = Stepper(loaded)
        self._launches = self._stepper.walk(registers)
        poison(loaded)

    def result(self, node: Node, known: Mapping[Symbol, int]) -> Array | None:
        """Run the step, if any, that stores `node`, and read that back. Nodes must come in the order of a Trace."""
        if not (step := self._steps.get(node)):
            return None
        for due in islice(self._launches, sum(bind(launch.grid.size, known) > 0 for launch in step.launches)):
            self._stepper.enqueue(due)
        return _read(step.result, known, self._placed, self._loaded)

    def blame(self, node: Node) -> str:
        step = self._steps[node]
        return f"the first layer that differs is {', '.join(map(repr, step.layers))} ({step.algorithm})"


def first_difference(replay: Replay, feeds: Mapping[str, Array], tolerance: float) -> str:
    trace = Trace(replay.graph, feeds)
    for node, expected in trace:
        actual = replay.result(node, trace.known)
        if actual is not None and (error := local_error(actual, expected)) > tolerance:
            return f"{replay.blame(node)}, by {error:.1e}"
    if replay.graph.state:
        return "the layers that can be read back agree, so either the state is wrong or --no-fuse will help"
    return "every kernel agrees with the simplified graph, so merging layers changed the result: try --no-fuse"


def _read(tensor: Tensor, known: Mapping[Symbol, int], placed: PlacedPlan[str], loaded: Plan) -> Array | None:
    """Unless it is state."""
    buffer = tensor.buffer
    host = np.empty(buffer.length, buffer.type.dtype)
    if buffer in placed.places:
        arena, offset = placed.places[buffer]
        cl.enqueue_copy(loaded.queue, host, loaded.arenas[arena], src_offset=offset)
    elif buffer.space is Space.OUTPUT and loaded.written[buffer.port] in (*loaded.returned.values(), loaded.counts):
        loaded.written[buffer.port].copy(host, 0, is_input=False).wait()
    else:
        return None
    start, shape, strides = bind((tensor.offset, tensor.shape, tensor.strides), known)
    return np.lib.stride_tricks.as_strided(host[start:], shape, [stride * host.itemsize for stride in strides])
