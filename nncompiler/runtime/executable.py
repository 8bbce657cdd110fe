"""A bundle's plans on one queue: checks inputs, and deals their rows out over the plans.

The compiler's own tools use this in place of Model. They may read `plans`, and launch those that they have prepared.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools

from .bundle import open_file, read_kernels
from .devices import check_requirements, refuse_fork, select_device, shared_context, unfit
from .errors import BundleError, DeviceError, InputError, RunnerError
from .memory import load_weights
from .plans import AnyArray, Plan
from .pocl import prepare_pocl
from .programs import Programs
from .shapes import wrong_shapes


class TensorSpec(NamedTuple):
    """An input or output as the source model declares it. An open extent is its name, or None."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]


def tensor_specs(ports: Sequence[Mapping[str, Any]]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(port["name"], tuple(port["shape"]), np.dtype(port["dtype"])) for port in ports)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    refuse_fork()
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the device failed to load the model: {error}") from error


@_loading()
def open_queue(device: str | None, queue: cl.CommandQueue | None = None) -> cl.CommandQueue:
    if queue is None:
        queue = cl.CommandQueue(shared_context(select_device(device)))
    elif device is not None:
        raise DeviceError("give a device or a queue, not both")
    elif queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise DeviceError("the queue must be in-order: each kernel depends on those before it")
    prepare_pocl(queue.device)
    return queue


class Executable(contextlib.AbstractContextManager["Executable"]):
    def __init__(
        self, queue: cl.CommandQueue, manifest: dict[str, Any], sources: Mapping[str, str], weights: BinaryIO
    ) -> None:
        self.queue, self.manifest = queue, manifest
        self.inputs, self.outputs = tensor_specs(manifest["inputs"]), tensor_specs(manifest["outputs"])
        with _loading():
            check_requirements(queue.device, manifest)
            self._weights = load_weights(queue, weights, manifest["weights"])
        self._programs = Programs(queue, sources, manifest["target"]["kernels_per_program"])
        self.plans = [Plan(queue, description, manifest) for description in manifest["plans"]]
        self._exact = {tuple(slot.shape for slot in plan.inputs): plan for plan in self.plans}
        self._pool = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue))
        self._lock = threading.Lock()  # Keeps `close` from taking the plans while a call chooses among them.
        self._process, self._is_open = os.getpid(), True

    @classmethod
    def read(cls, queue: cl.CommandQueue, directory: Path, manifest: dict[str, Any]) -> "Executable":
        sources = read_kernels(directory, manifest)
        try:
            with open_file(directory, "weights.bin") as weights:
                return cls(queue, manifest, sources, weights)
        except OSError as error:
            raise BundleError(f"cannot read {directory / 'weights.bin'}: {error.strerror}") from None

    def close(self) -> None:
        if not self._is_open or self._process != os.getpid():
            return
        with self._lock, contextlib.ExitStack() as turns:
            if not self._is_open:
                return
            self._is_open = False
            for plan in self.plans:
                turns.enter_context(plan.lock)
            try:
                self.queue.finish()  # On a CPU, kernels may still be using memory that NumPy is about to free.
            except cl.Error as error:
                raise DeviceError(f"{self.queue.device.name.strip()} failed to finish its work: {error}") from error
            finally:
                self.plans, self._exact, self._weights = [], {}, []
                self._pool.stop_holding()
                del self._programs

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        names = [spec.name for spec in self.inputs]
        if not isinstance(inputs, Mapping):
            raise InputError(f"run() takes a dict with the keys {names}; call the model to pass inputs by position")
        if inputs.keys() != set(names):
            raise InputError(f"the model's inputs are {names}, but it was given {list(inputs)}")
        outputs = self._run([inputs[name] for name in names])
        return {spec.name: output for spec, output in zip(self.outputs, outputs, strict=True)}

    def call(self, inputs: Sequence[Any]) -> Any:
        if len(inputs) != len(self.inputs):
            names = [spec.name for spec in self.inputs]
            raise InputError(f"the model takes {len(names)} input(s), {names}, but it was given {len(inputs)}")
        outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def runs(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Plan]:
        """The plans that serve inputs of these shapes, in order. A batch with no plan of its own takes several."""
        return [plan for plan, _ in self._deal(*self._plans_for(tuple(shapes[spec.name] for spec in self.inputs)))]

    def _run(self, given: Sequence[Any]) -> list[AnyArray]:
        self.check_open()
        inputs = [self._checked(spec, value) for spec, value in zip(self.inputs, given, strict=True)]
        pool = self._pool if any(isinstance(array, cl_array.Array) for array in inputs) else None
        try:
            with self._lock:
                self.check_open()
                plans, rows = self._plans_for(tuple([array.shape for array in inputs]))
            if pool is not None:
                self._follow(inputs)
            if not self.manifest["target"]["has_long"]:
                self._check_ranges(plans, inputs)
            outputs, copies = self._enqueue(plans, rows, inputs, pool)
            if pool is not None:
                self._submit(outputs)
            elif copies:
                cl.wait_for_events(copies)
        except cl.Error as error:
            device, target = self.queue.device.name.strip(), self.manifest["target"]["name"]
            raise DeviceError(f"{device} failed to run this bundle, compiled for target {target!r}: {error}") from error
        return outputs

    def _enqueue(
        self, plans: list[Plan], rows: int, inputs: Sequence[AnyArray], pool: cl_tools.MemoryPool | None
    ) -> tuple[list[AnyArray], list[cl.Event]]:
        """The outputs, and the copies that must finish before those on the host are ready.

        Plans share no memory that they write, so a call holds only the plan that it is using.
        """
        if plans[0].counts.size:
            with plans[0].lock:
                self.prepare(plans[0])
                return plans[0].enqueue_counted(inputs, pool)
        outputs = [slot.result(slot.shape_for(rows), pool) for slot in plans[0].outputs]
        copies = []
        for plan, row in self._deal(plans, rows):
            with plan.lock:
                self.prepare(plan)
                copies += plan.enqueue(inputs, outputs, row)
        return outputs, copies

    def _follow(self, inputs: Sequence[AnyArray]) -> None:
        """Wait on the device for the inputs' events. Those of another queue may never start unless it is flushed."""
        events = [event for array in inputs if isinstance(array, cl_array.Array) for event in array.events]
        if elsewhere := [event for event in events if event.command_queue != self.queue]:
            for event in elsewhere:
                if queue := event.command_queue:  # A user event has none.
                    queue.flush()
            cl.enqueue_barrier(self.queue, wait_for=elsewhere)

    def _submit(self, outputs: Sequence[Any]) -> None:
        """Start the work, and give the outputs an event, by which pyopencl orders their use on other queues."""
        done = cl.enqueue_marker(self.queue)
        for array in outputs:
            array.add_event(done)
        self.queue.flush()

    def check_open(self) -> None:
        if not self._is_open or self._process != os.getpid():
            refuse_fork()
            raise RunnerError("the model has been closed")

    def prepare(self, plan: Plan) -> None:
        self.check_open()
        if plan.launches is None:
            try:
                plan.prepare(self._programs, self._weights)
            except DeviceError as reason:
                raise unfit(self.queue.device, self.manifest, reason) from None

    def _checked(self, spec: TensorSpec, value: Any) -> AnyArray:
        array: AnyArray = value if isinstance(value, cl_array.Array) else np.asarray(value, order="C")
        if array.dtype != spec.dtype:
            advice = f"convert it with .astype(numpy.{spec.dtype})"
            raise InputError(f"input {spec.name!r} must be {spec.dtype}, not {array.dtype}: {advice}")
        if isinstance(array, cl_array.Array):
            if array.queue != self.queue:
                raise InputError(f"input {spec.name!r} is not on the model's queue: create it on model.queue")
            if not array.flags.c_contiguous:
                raise InputError(f"input {spec.name!r} is not contiguous in C order: pass a contiguous copy")
        return array

    def _check_ranges(self, plans: list[Plan], inputs: Sequence[AnyArray]) -> None:
        """Kernels with no 64-bit integers are exact only within these ranges. A device array has to be read back."""
        for number, (spec, array) in enumerate(zip(self.inputs, inputs, strict=True)):
            ranges = [found for plan in plans if (found := plan.inputs[number].range)]
            if ranges and array.size:
                low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
                values = array.get() if isinstance(array, cl_array.Array) else array
                if int(values.min()) < low or int(values.max()) > high:
                    raise InputError(
                        f"input {spec.name!r} must lie between {low} and {high}, "
                        "because the bundle's target has no 64-bit integers"
                    )

    def _plans_for(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[Plan], int]:
        """The plans that can serve inputs of these shapes, and how many rows those have."""
        if plan := self._exact.get(shapes):
            return [plan], plan.batch or 1
        plans = [plan for plan in self.plans if plan.rows_of(shapes) is not None]
        rows = plans[0].rows_of(shapes) if plans else None
        if rows is not None and (rows or all(slot.is_batched for slot in plans[0].outputs)):
            return sorted(plans, key=lambda plan: plan.batch or 1), rows
        raise wrong_shapes([spec.name for spec in self.inputs], shapes, self.plans)

    @staticmethod
    def _deal(plans: list[Plan], rows: int) -> Iterator[tuple[Plan, int]]:
        """Each run and its first row: the largest plan that would be more than half full, else the smallest."""
        row = 0
        while row < rows:
            left = rows - row
            enough = next((plan for plan in plans if (plan.batch or 1) >= left), plans[-1])
            if 2 * left <= (enough.batch or 1):
                enough = plans[max(plans.index(enough) - 1, 0)]
            yield enough, row
            row += enough.batch or 1
