"""Run a new bundle against the IR interpreter, and name the first layer that differs."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from ...bundle.links import unchained
from ...ir import Array, CompileError, Graph
from ...ir.interpreter import interpret, trace
from ...ir.printer import format_shapes
from ...ir.types import FLOAT16
from ...runtime import model as runner
from ...schedule.plan import Plan
from ...schedule.storage import Space, Tensor
from ..options import Options
from .measures import TOLERANCES, interpret_roughly, local_error, relative_error
from .trials import Trial, seeded_trials

if TYPE_CHECKING:
    from ...runtime.plans import Plan as RunnerPlan

_LOUDEST = {"fp32": 1e5, "tf32": 1e5, "fp16": 64}  # The wide-ranged inputs, beside the others.
_MARGIN = 4  # Over the error of one rough run, which is only a sample.


def poison(plan: "RunnerPlan") -> None:
    """Fill a prepared plan's arenas with NaN, so that a read of something unwritten shows."""
    for arena in plan.arenas:
        cl.enqueue_fill_buffer(plan.queue, arena, np.full(4, 0xFF, np.uint8), 0, arena.size)


def check_bundle(
    directory: Path,
    plans: Sequence[Plan],
    references: Sequence[Graph],
    own: Sequence[Sequence[Trial]],
    options: Options,
) -> tuple[str, float]:
    """The device's name and the largest error, against each plan's graph as it was imported."""
    model = runner.Model(options.device, bundle=directory)
    largest = 0.0
    for number, (plan, loaded, reference) in enumerate(zip(plans, model._plans, references, strict=True)):
        precision = "fp16" if any(node.dtype == FLOAT16 for node in reference.nodes) else options.precision
        tolerance = TOLERANCES[precision]
        model._prepare(loaded)
        for trial in (*(own[number] if own else ()), *seeded_trials(reference, _LOUDEST[precision])):
            poison(loaded)
            errors = _errors(model.run(trial.feeds), reference, trial, tolerance)
            for name, error in errors.items():
                if error > tolerance:
                    model = runner.Model(options.device, bundle=directory)
                    apart = model._plans[number]
                    apart.description = unchained(apart.description)
                    model.run(trial.feeds)
                    raise CompileError(
                        f"check failed: for {trial.name}, {format_shapes(trial.feeds)}, output {name!r} is off by "
                        f"{error:.1e}; {_first_difference(plan, apart, trial.feeds, tolerance)}"
                    )
            largest = max([largest, *errors.values()])
    return model.queue.device.name.strip(), largest


def _errors(actual: Mapping[str, Array], reference: Graph, trial: Trial, tolerance: float) -> dict[str, float]:
    """For each output. Ordinary inputs answer for their relative error. The rest counts unless rounding explains it."""
    rough = cache(lambda: interpret_roughly(reference, trial.feeds, tolerance))
    errors = {}
    for name, expected in interpret(reference, trial.feeds).items():
        error = local_error(actual[name], expected)
        if error > tolerance and error <= _MARGIN * local_error(rough()[name], expected):
            error = 0.0 if trial.is_extreme else relative_error(actual[name], expected)
        errors[name] = error
    return errors


def _first_difference(plan: Plan, loaded: "RunnerPlan", feeds: Mapping[str, Array], tolerance: float) -> str:
    """Run the plan again a step at a time, on the inputs that it still holds."""
    steps = {step.group.root: step for step in plan.steps}
    launches = iter(loaded.launches or ())
    poison(loaded)
    for node, expected in trace(plan.graph, feeds):
        if step := steps.get(node):
            for _ in step.launches:
                cl.enqueue_nd_range_kernel(loaded.queue, *next(launches))
            error = local_error(_read(step.result, plan, loaded), expected)
            if error > tolerance:
                layers = ", ".join(map(repr, step.layers))
                return f"the first layer that differs is {layers} ({step.algorithm}), by {error:.1e}"
    return "every kernel agrees with the simplified graph, so merging layers changed the result: try --no-fuse"


def _read(tensor: Tensor, plan: Plan, loaded: "RunnerPlan") -> Array:
    buffer = tensor.buffer
    host = np.empty(buffer.type.size, buffer.type.dtype)
    if buffer.space is Space.OUTPUT:
        loaded.written[buffer.port].copy(host, 0, is_input=False).wait()
    else:
        arena, offset = plan.places[buffer]
        cl.enqueue_copy(loaded.queue, host, loaded.arenas[arena], src_offset=offset)
    strides = [stride * host.itemsize for stride in tensor.strides]
    return np.lib.stride_tricks.as_strided(host[tensor.offset :], tensor.shape, strides)
