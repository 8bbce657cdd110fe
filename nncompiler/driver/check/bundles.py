"""Run a new bundle against the IR interpreter, and name the first layer that differs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyopencl as cl

from ...bundle.manifest import unchained
from ...ir import Array, CompileError, Graph, Precision
from ...ir.interpreter import interpret, trace
from ...ir.printer import format_shapes
from ...ir.types import FLOAT16
from ...runtime.bundle import read_manifest
from ...runtime.executable import Executable, open_queue
from ...runtime.plans import Plan
from ...schedule.plan import PlacedPlan
from ...schedule.storage import Space, Tensor
from ..compilation import Compilation, Trial
from .measures import interpret_roughly, local_error, relative_error
from .trials import seeded_trials

_LOUDEST_FLOAT, _LOUDEST_HALF = 1e5, 64  # The wide-ranged inputs, beside the others.
_MARGIN = 4  # Over the error of one rough run, which is only a sample.


def poison(plan: Plan) -> None:
    """Fill a prepared plan's arenas with NaN, so that a read of something unwritten shows."""
    for arena in plan.arenas:
        cl.enqueue_fill_buffer(plan.queue, arena, np.full(4, 0xFF, np.uint8), 0, arena.size)


def check_bundle(unit: Compilation, *, directory: Path, precision: Precision, device: str | None) -> Compilation:
    """Each plan is compared with its graph as that was imported."""
    queue, manifest, largest = open_queue(device), read_manifest(directory), 0.0
    with Executable.read(queue, directory, manifest) as executable:
        for number, (variant, placed) in enumerate(zip(unit.variants, unit.plans, strict=True)):
            reference, loaded = variant.imported, executable.plans[number]
            assert reference
            own = Precision.FP16 if any(node.dtype == FLOAT16 for node in reference.nodes) else precision
            loudest = _LOUDEST_HALF if own.storage == FLOAT16 else _LOUDEST_FLOAT
            executable.prepare(loaded)
            for trial in (*variant.trials, *seeded_trials(reference, loudest)):
                poison(loaded)
                for name, error in _errors(executable.run(trial.feeds), reference, trial, own.bound).items():
                    largest = max(largest, error)
                    if error > own.bound:
                        with Executable.read(queue, directory, unchained(manifest)) as apart:
                            apart.run(trial.feeds)
                            culprit = _first_difference(placed, apart.plans[number], trial.feeds, own.bound)
                        raise CompileError(
                            f"check failed: for {trial.name}, {format_shapes(trial.feeds)}, output {name!r} is off by "
                            f"{error:.1e}; {culprit}"
                        )
    return replace(unit, checked=(queue.device.name.strip(), largest))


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


def _first_difference(placed: PlacedPlan[str], loaded: Plan, feeds: Mapping[str, Array], tolerance: float) -> str:
    """Run the plan again a step at a time, on the inputs that it still holds."""
    steps = {step.group.root: step for step in placed.plan.steps}
    launches = iter(loaded.launches or ())
    poison(loaded)
    for node, expected in trace(placed.plan.graph, feeds):
        if step := steps.get(node):
            for _ in step.launches:
                cl.enqueue_nd_range_kernel(loaded.queue, *next(launches))
            error = local_error(_read(step.result, placed, loaded), expected)
            if error > tolerance:
                layers = ", ".join(map(repr, step.layers))
                return f"the first layer that differs is {layers} ({step.algorithm}), by {error:.1e}"
    return "every kernel agrees with the simplified graph, so merging layers changed the result: try --no-fuse"


def _read(tensor: Tensor, placed: PlacedPlan[str], loaded: Plan) -> Array:
    buffer = tensor.buffer
    host = np.empty(buffer.type.size, buffer.type.dtype)
    if buffer.space is Space.OUTPUT:
        loaded.written[buffer.port].copy(host, 0, is_input=False).wait()
    else:
        arena, offset = placed.places[buffer]
        cl.enqueue_copy(loaded.queue, host, loaded.arenas[arena], src_offset=offset)
    strides = [stride * host.itemsize for stride in tensor.strides]
    return np.lib.stride_tricks.as_strided(host[tensor.offset :], tensor.shape, strides)
