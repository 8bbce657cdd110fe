"""`--check`: run a new bundle against the IR interpreter, and name the first layer that differs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from .bundle.links import unchained
from .codegen.plan import Plan
from .codegen.storage import Space, Tensor
from .ir import Array, CompileError, Graph, Node
from .ir.interpreter import interpret, trace
from .ir.types import FLOAT16, format_shape
from .options import Options
from .runtime import model as runner

if TYPE_CHECKING:
    from templates.python.plans import Plan as RunnerPlan

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2}


def relative_error(actual: Array, expected: Array) -> float:
    """‖actual - expected‖ / ‖expected‖, or infinity if shapes, integers, NaNs or infinities differ at all."""
    if actual.shape != expected.shape:
        return float("inf")
    finite = np.isfinite(expected) if expected.dtype.kind == "f" else np.zeros(expected.shape, bool)
    if not (np.array_equal(actual[~finite], expected[~finite], equal_nan=True) and np.isfinite(actual[finite]).all()):
        return float("inf")
    wanted = expected[finite].astype(np.float64)
    distance = float(np.linalg.norm(actual[finite] - wanted))
    return distance and distance / max(float(np.linalg.norm(wanted)), 1e-300)


def seeded_inputs(graph: Graph) -> dict[str, Array]:
    """Floats are normal, bytes span their range, and wider integers, which are often indices or masks, are 0 or 1."""
    random = np.random.default_rng(0)

    def draw(node: Node) -> Array:
        if node.dtype.kind == "f":
            return np.asarray(random.standard_normal(node.shape), node.dtype)
        is_byte = node.dtype.itemsize == 1 and node.dtype.kind != "b"
        return np.asarray(random.integers(256 if is_byte else 2, size=node.shape)).astype(node.dtype)

    return {name: draw(node) for name, node in graph.inputs.items()}


def poison(plan: "RunnerPlan") -> None:
    """Fill a prepared plan's arenas with NaN, so that a read of something unwritten shows."""
    for arena in plan.arenas:
        cl.enqueue_fill_buffer(plan.queue, arena, np.full(4, 0xFF, np.uint8), 0, arena.size)


def check_bundle(
    directory: Path, plans: Sequence[Plan], references: Sequence[Graph], options: Options
) -> tuple[str, float]:
    """The device's name and the largest error, against each plan's graph as it was imported."""
    model = runner.Model(options.device, bundle=directory)
    largest = 0.0
    for number, (plan, loaded, reference) in enumerate(zip(plans, model._plans, references, strict=True)):
        feeds = seeded_inputs(reference)
        has_half = any(node.dtype == FLOAT16 for node in reference.nodes)
        tolerance = TOLERANCES["fp16" if has_half else options.precision]
        model._prepare(loaded)
        poison(loaded)
        actual = model.run(feeds)
        for name, expected in interpret(reference, feeds).items():
            error = relative_error(actual[name], expected)
            largest = max(largest, error)
            if error > tolerance:
                shapes = " ".join(f"{port}={format_shape(value.shape)}" for port, value in feeds.items())
                model = runner.Model(options.device, bundle=directory)
                apart = model._plans[number]
                apart.description = unchained(apart.description)
                model.run(feeds)
                culprit = _first_difference(plan, apart, feeds, tolerance)
                raise CompileError(f"check failed: for {shapes}, output {name!r} is off by {error:.1e}; {culprit}")
    return model.queue.device.name.strip(), largest


def _first_difference(plan: Plan, loaded: "RunnerPlan", feeds: Mapping[str, Array], tolerance: float) -> str:
    """Run the plan again a step at a time, on the inputs that it still holds."""
    steps = {step.group.root: step for step in plan.steps}
    launches = iter(loaded.launches or ())
    poison(loaded)
    for node, expected in trace(plan.graph, feeds):
        if step := steps.get(node):
            for _ in step.launches:
                cl.enqueue_nd_range_kernel(loaded.queue, *next(launches))
            error = relative_error(_read(step.result, plan, loaded), expected)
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
