"""Measure one bundle at one set of input shapes, in this process."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyopencl as cl

from ..bundle.manifest import unchained
from ..ir import Array, DType, Shape
from ..runtime.bundle import read_manifest
from ..runtime.executable import Executable, open_queue
from .clock import driver_errors, duration, profiling_queue, repeat_for, time_calls
from .results import Batch, Memory, Work

_PRODUCTS = ("gemm", "matmul", "attention")  # In the names of kernels that multiply matrices.


@dataclass(frozen=True)
class Case:
    bundle: Path
    shapes: Mapping[str, Shape]
    batch: int


def start(case: Case, device: str | None) -> tuple[Executable, dict[str, Array], float]:
    """A model that has run once, its inputs, and how long it took to open and to run."""
    started = time.perf_counter()
    model = Executable.read(open_queue(device), case.bundle, read_manifest(case.bundle))
    opened = time.perf_counter() - started
    feeds = _feeds(model, case)
    started = time.perf_counter()
    model.run(feeds)
    return model, feeds, opened + time.perf_counter() - started


def time_to_start(case: Case, device: str | None) -> float:
    model, _, seconds = start(case, device)
    model.close()
    return seconds


def measure(case: Case, device: str | None, seconds: float, by_kernel: bool) -> tuple[Batch, float]:
    """The figures for a case, and the time that it took to start."""
    model, feeds, startup = start(case, device)
    with driver_errors(), model:
        total, on_device, transfers = time_calls(_calls(model, case, feeds), seconds)
        batch = Batch(case.batch, case.shapes, total, on_device, transfers, _memory(model, case), None, ())
    if by_kernel:  # Only now, as the device may not have room for two models.
        batch = replace(batch, work=time_kernels(case, model.queue.device, seconds / 2))
    return batch, startup


def _feeds(model: Executable, case: Case) -> dict[str, Array]:
    """Zeros would flatter a device that is limited by power. Wide integers, often indices or masks, are 0 or 1."""
    random = np.random.default_rng(0)

    def draw(shape: Shape, dtype: DType) -> Array:
        if dtype.kind == "f":
            return np.asarray(random.random(shape, np.float32), dtype)
        return np.asarray(random.integers(256 if dtype == np.uint8 else 2, size=shape, dtype=np.uint8), dtype)

    return {spec.name: draw(case.shapes[spec.name], spec.dtype) for spec in model.inputs}


def _calls(model: Executable, case: Case, feeds: Mapping[str, Array]) -> list[Callable[[], object]]:
    """A whole run, its launches alone, and its copies alone."""
    queue, plans = model.queue, model.runs(case.shapes)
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


def _memory(model: Executable, case: Case) -> Memory:
    plans = set(model.runs(case.shapes))
    return Memory(
        sum(model.manifest["weights"]["segments"]),
        sum(size for plan in plans for size in plan.description["arenas"]),
        sum(slot.size for plan in plans for slot in (*plan.inputs, *plan.outputs)),
    )


def time_kernels(case: Case, device: cl.Device, seconds: float) -> list[Work]:
    """Launches are timed within whole runs, so that each finds the caches as the one before it left them."""
    apart = unchained(read_manifest(case.bundle))
    with driver_errors(), Executable.read(profiling_queue(device), case.bundle, apart) as model:
        plans = model.runs(case.shapes)
        model.run(_feeds(model, case))  # Builds the kernels, and leaves the inputs bound to them.
        launches = [launch for plan in plans for launch in plan.launches or ()]
        rounds = []
        for _ in repeat_for(seconds, at_least=5):
            events = [cl.enqueue_nd_range_kernel(model.queue, *launch) for launch in launches]
            model.queue.finish()
            rounds.append(list(map(duration, events)))
    described = [launch for plan in plans for launch in plan.description["launches"]]
    return _gather(described, list(map(median, zip(*rounds, strict=True))))


def _gather(launches: Sequence[Mapping[str, Any]], seconds: Sequence[float]) -> list[Work]:
    """Launches of one kernel for the same layers, such as the chunks of a Winograd convolution, count as one."""
    groups: dict[object, list[tuple[Mapping[str, Any], float]]] = {}
    for number, (launch, spent) in enumerate(zip(launches, seconds, strict=True)):
        groups.setdefault((launch["kernel"], *(launch["layers"] or [number])), []).append((launch, spent))
    return [_work([launch for launch, _ in group], sum(spent for _, spent in group)) for group in groups.values()]


def _work(launches: Sequence[Mapping[str, Any]], seconds: float) -> Work:
    first = launches[0]
    return Work(
        kernel=first["kernel"],
        layers=tuple(first["layers"]),
        algorithm=first["algorithm"],
        is_product=any(word in first["kernel"] for word in _PRODUCTS),
        launches=len(launches),
        flops=sum(launch["flops"] for launch in launches),
        bytes=sum(launch["bytes"] for launch in launches),
        seconds=seconds,
    )
