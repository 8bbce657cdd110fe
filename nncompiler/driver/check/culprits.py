"""Name the first layer of a plan that differs from the interpreter."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
import pyopencl as cl

from ...ir import Array
from ...ir.interpreter import Trace
from ...ir.live import bind
from ...ir.sizes import Symbol
from ...runtime.plans import Plan
from ...runtime.walking import Stepper
from ...schedule.plan import PlacedPlan
from ...schedule.storage import Space, Tensor
from .measures import local_error


def poison(plan: Plan) -> None:
    """Fill a prepared plan's arenas with NaN, so that a read of something unwritten shows."""
    for arena in plan.arenas:
        cl.enqueue_fill_buffer(plan.queue, arena, np.full(4, 0xFF, np.uint8), 0, arena.size)


def first_difference(
    placed: PlacedPlan[str], loaded: Plan, registers: list[int], feeds: Mapping[str, Array], tolerance: float
) -> str:
    """Run the plan again a step at a time, from its `registers` after entry, on the inputs that it still holds."""
    graph, steps = placed.plan.graph, {step.group.root: step for step in placed.plan.steps}
    stepper, trace = Stepper(loaded), Trace(graph, feeds)
    launches = stepper.walk(registers)
    poison(loaded)
    for node, expected in trace:
        if step := steps.get(node):
            for due in islice(launches, sum(bind(launch.grid.size, trace.known) > 0 for launch in step.launches)):
                stepper.enqueue(due)
            actual = _read(step.result, trace.known, placed, loaded)
            if actual is not None and (error := local_error(actual, expected)) > tolerance:
                layers = ", ".join(map(repr, step.layers))
                return f"the first layer that differs is {layers} ({step.algorithm}), by {error:.1e}"
    if graph.state:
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
