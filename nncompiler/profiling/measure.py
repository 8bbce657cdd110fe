"""Measure one bundle at one set of input shapes, in this process."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from ..ir import Array, DType, Shape
from ..runtime import model as runner
from .clock import driver_errors, duration, profiling_queue, repeat_for, time_calls
from .results import Batch, Memory, Work

if TYPE_CHECKING:
    from templates.python.plans import Plan

_PRODUCTS = ("gemm", "matmul", "attention")  # In the names of kernels that multiply matrices.


@dataclass(frozen=True)
class Case:
    bundle: Path
    shapes: Mapping[str, Shape]
    batch: int

    @property
    def manifest(self) -> dict[str, Any]:
        """Only a runner that has opened the bundle vouches for it."""
        manifest: dict[str, Any] = json.loads((self.bundle / "manifest.json").read_bytes())
        return manifest


def start(case: Case, device: str | None) -> tuple[runner.Model, dict[str, Array], float]:
    """A model that has run once, its inputs, and how long it took to open and to run."""
    started = time.perf_counter()
    model = runner.Model(device, bundle=case.bundle)
    opened = time.perf_counter() - started
    feeds = _feeds(model, case)
    started = time.perf_counter()
    model.run(feeds)
    return model, feeds, opened + time.perf_counter() - started


def time_to_start(case: Case, device: str | None) -> float:
    return start(case, device)[-1]


def measure(case: Case, device: str | None, seconds: float, by_kernel: bool) -> tuple[Batch, float]:
    """The figures for a case, and the time that it took to start."""
    model, feeds, startup = start(case, device)
    with driver_errors():
        total, on_device, transfers = time_calls(_calls(model, case, feeds), seconds)
        batch = Batch(case.batch, case.shapes, total, on_device, transfers, _memory(model, case), None, ())
        if by_kernel:
            queue = profiling_queue(model.queue.device)
            del model  # The device may not have room for two.
            batch = replace(batch, work=time_kernels(case, queue, seconds / 2))
    return batch, startup


def _feeds(model: runner.Model, case: Case) -> dict[str, Array]:
    """Zeros would flatter a device that is limited by power. Wide integers, often indices or masks, are 0 or 1."""
    random = np.random.default_rng(0)

    def draw(shape: Shape, dtype: DType) -> Array:
        if dtype.kind == "f":
            return np.asarray(random.random(shape, np.float32), dtype)
        return np.asarray(random.integers(256 if dtype == np.uint8 else 2, size=shape, dtype=np.uint8), dtype)

    return {spec.name: draw(case.shapes[spec.name], spec.dtype) for spec in model.inputs}


def _calls(model: runner.Model, case: Case, feeds: Mapping[str, Array]) -> list[Callable[[], object]]:
    """A whole run, its launches alone, and its copies alone."""
    queue, plans = model.queue, _runs(model, case)
    inputs, outputs = (
        [(array, cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, array.nbytes)) for array in side if array.size]
        for side in (feeds.values(), model.run(feeds).values())
    )

    def launches() -> None:
        for plan in plans:
            plan.launch()
        queue.finish()

    def copies() -> None:
        events = [cl.enqueue_copy(queue, buffer, array, is_blocking=False) for array, buffer in inputs]
        events += [cl.enqueue_copy(queue, array, buffer, is_blocking=False) for array, buffer in outputs]
        queue.finish()  # Dropping an event sooner would wait for its copy.

    copies()
    return [lambda: model.run(feeds), launches, copies]


def _runs(model: runner.Model, case: Case) -> list["Plan"]:
    """The plans that serve a case, in order. A batch with no plan of its own takes several."""
    plans, rows = model._plans_for(tuple(case.shapes[spec.name] for spec in model.inputs))
    return [plan for plan, _ in model._deal(plans, rows)]


def _memory(model: runner.Model, case: Case) -> Memory:
    plans = set(_runs(model, case))
    return Memory(
        sum(case.manifest["weights"]["segments"]),
        sum(size for plan in plans for size in plan.description["arenas"]),
        sum(slot.size for plan in plans for slot in (*plan.inputs, *plan.outputs)),
    )


def time_kernels(case: Case, queue: cl.CommandQueue, seconds: float) -> list[Work]:
    """Launches are timed within whole runs, so that each finds the caches as the one before it left them."""
    model = runner.Model(queue=queue, bundle=case.bundle)
    model.run(_feeds(model, case))  # Builds the kernels, and leaves the inputs bound to them.
    plans = _runs(model, case)
    launches = [launch for plan in plans for launch in plan.launches or ()]
    rounds = []
    for _ in repeat_for(seconds, at_least=5):
        events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in launches]
        queue.finish()
        rounds.append(list(map(duration, events)))
    described = [launch for plan in plans for launch in plan.description["launches"]]
    return _gather(described, list(map(median, zip(*rounds, strict=True))))


def _gather(launches: Sequence[Mapping[str, Any]], seconds: Sequence[float]) -> list[Work]:
    """Launches of one kernel for the same layers, such as the chunks of a Winograd convolution, count as one.

    A launch's bytes are those of all its tensors, so launches that share their tensors count them once between them.
    """
    groups: dict[object, list[int]] = {}
    for number, launch in enumerate(launches):
        groups.setdefault((launch["kernel"], *(launch["layers"] or [number])), []).append(number)
    return [
        Work(
            kernel=(first := launches[numbers[0]])["kernel"],
            layers=tuple(first["layers"]),
            algorithm=first["algorithm"],
            is_product=any(word in first["kernel"] for word in _PRODUCTS),
            launches=len(numbers),
            flops=sum(launches[number]["flops"] for number in numbers),
            bytes=sum({str(launches[number]["tensors"]): launches[number]["bytes"] for number in numbers}.values()),
            seconds=sum(seconds[number] for number in numbers),
        )
        for numbers in groups.values()
    ]
