"""Measure one bundle at one set of input shapes, in this process."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyopencl as cl

from ..bundle.manifest import unchained
from ..ir import Array, DType, Shape
from ..ir.types import BYTES
from ..runtime.bundle import read_manifest
from ..runtime.executable import Executable, open_queue
from ..runtime.plans import Run
from ..runtime.state import State, memory_of
from ..runtime.walking import Due, Stepper, follow, value_of
from ..targets.timer import duration, profiling_queue, repeat_for, require_timer
from .clock import driver_errors, time_calls
from .results import Batch, Memory, Work

_PRODUCTS = ("gemm", "matmul", "attention")  # In the names of kernels that multiply matrices.


@dataclass(frozen=True)
class Case:
    bundle: Path
    shapes: Mapping[str, Shape]
    batch: int
    dims: Mapping[str, int] = field(default_factory=dict)
    held: tuple[Shape, ...] | None = None  # The shapes of the state before each call. With None, it is new.


def start(case: Case, device: str | None) -> tuple[Executable, "_Call", float]:
    """A model that has run once, that call, and how long it took to open and to run."""
    started = time.perf_counter()
    model = Executable.read(open_queue(device), case.bundle, read_manifest(case.bundle))
    opened = time.perf_counter() - started
    call = _Call(model, case)
    started = time.perf_counter()
    call()
    return model, call, opened + time.perf_counter() - started


def time_to_start(case: Case, device: str | None) -> float:
    model, _, seconds = start(case, device)
    model.close()
    return seconds


def measure(case: Case, device: str | None, seconds: float, by_kernel: bool) -> tuple[Batch, float]:
    """The figures for a case, and the time that it took to start."""
    model, call, startup = start(case, device)
    with driver_errors(), model:
        total, on_device, transfers = time_calls(_calls(model, case, call), seconds)
        batch = Batch(case.batch, case.shapes, total, on_device, transfers, _memory(model, case), None, (), case.dims)
    if by_kernel:  # Only now, as the device may not have room for two models.
        batch = replace(batch, work=time_kernels(case, model.queue.device, seconds / 2))
    return batch, startup


def _feeds(model: Executable, case: Case) -> dict[str, Array]:
    """Zeros would flatter a device that is limited by power. Wide integers, often indices or masks, are 0 or 1."""
    random = np.random.default_rng(0)

    def draw(shape: Shape, dtype: DType) -> Array:
        if dtype.kind == "f":
            return np.asarray(random.random(shape, np.float32), dtype)
        return np.asarray(random.integers(256 if dtype in BYTES else 2, size=shape, dtype=np.uint8)).astype(dtype)

    return {spec.name: draw(case.shapes[spec.name], spec.dtype) for spec in model.inputs}


class _Call:
    """The same call each time. A state starts as zeros, and is put back to the case's shapes before each."""

    def __init__(self, model: Executable, case: Case) -> None:
        self.feeds, self._model, self._held = _feeds(model, case), model, case.held
        self._state: State | None = None
        if case.held:
            self._state = model.new_state()
            self._memory = memory_of(self._state, model.layout)
            with driver_errors():
                self._memory.start(_runs(model, case)[0].inputs)

    def __call__(self) -> dict[str, Array]:
        if self._state:
            self._memory.progress = self._held, 0
        return self._model.run(self.feeds, self._state)


def _runs(model: Executable, case: Case) -> list[Run]:
    route = model.route(tuple(case.shapes[spec.name] for spec in model.inputs), case.held)
    return [leg.run for leg in route.legs for _ in leg.starts]


def _calls(model: Executable, case: Case, call: _Call) -> list[Callable[[], object]]:
    """A whole run, its launches alone, and its copies alone."""
    queue, runs = model.queue, _runs(model, case)
    inputs, outputs = (
        [(array, cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, array.nbytes)) for array in side if array.size]
        for side in (call.feeds.values(), call().values())
    )

    def launches() -> None:
        for run in runs:
            run.plan.registers = run.registers
            run.plan.launch()
        queue.finish()

    def copies() -> None:
        events = [cl.enqueue_copy(queue, buffer, array, is_blocking=False) for array, buffer in inputs]
        events += [cl.enqueue_copy(queue, array, buffer, is_blocking=False) for array, buffer in outputs]
        queue.finish()  # Dropping an event sooner would wait for its copy.

    copies()
    return [call, launches, copies]


def _memory(model: Executable, case: Case) -> Memory:
    plans = {run.plan for run in _runs(model, case)}
    state = sum(tensor.size * (1 if tensor.is_in_place else 2) for tensor in model.layout.tensors)
    return Memory(
        sum(model.manifest["weights"]["segments"]),
        sum(size for plan in plans for size in plan.description["arenas"]),
        sum(slot.size for plan in plans for slot in (*plan.given, *plan.returned.values())) + state,
    )


def time_kernels(case: Case, device: cl.Device, seconds: float) -> list[Work]:
    """Launches are timed within whole runs, so that each finds the caches as the one before it left them."""
    apart = unchained(read_manifest(case.bundle))
    require_timer(device)
    with driver_errors(), Executable.read(profiling_queue(device), case.bundle, apart) as model:
        call = _Call(model, case)
        call()  # Builds the kernels, and leaves the inputs and the state bound to them.
        launches = [launch for run in _runs(model, case) for launch in _record(run)]
        rounds = []
        for _ in repeat_for(seconds, at_least=5):
            events = [stepper.enqueue(due) for stepper, due, _ in launches]
            model.queue.finish()
            rounds.append(list(map(duration, events)))
    return _gather([described for *_, described in launches], list(map(median, zip(*rounds, strict=True))))


def _record(run: Run) -> Iterator[tuple[Stepper, Due, Mapping[str, Any]]]:
    """Make a run, and give each launch that it comes to, once for each trip of a loop, with its live costs."""
    plan = run.plan
    stepper, registers = Stepper(plan), plan.enter(plan.extents_in(run.inputs))
    for due in stepper.walk(registers):
        stepper.enqueue(due)
        follow(due.description.get("costs", ()), registers)
        costs = {name: value_of(due.description[name], registers) for name in ("flops", "bytes")}
        yield stepper, due, {**due.description, **costs, "identity": id(due.description)}


def _gather(launches: Sequence[Mapping[str, Any]], seconds: Sequence[float]) -> list[Work]:
    """Launches of one kernel for the same layers, such as the chunks of a Winograd convolution, count as one."""
    groups: dict[object, list[tuple[Mapping[str, Any], float]]] = {}
    for launch, spent in zip(launches, seconds, strict=True):
        groups.setdefault((launch["kernel"], *(launch["layers"] or [launch["identity"]])), []).append((launch, spent))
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
