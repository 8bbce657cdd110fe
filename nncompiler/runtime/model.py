"""The model: checks inputs, and deals their rows out over the plans."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools

from .bundle import read_kernels, read_manifest
from .devices import check_requirements, claim_process, refuse_fork, select_device, shared_context, unfit
from .errors import DeviceError, InputError, RunnerError
from .memory import load_weights
from .pickling import Reference
from .plans import AnyArray, Plan
from .pocl import prepare_pocl
from .programs import Programs
from .shapes import wrong_shapes

_Model = TypeVar("_Model", bound="Model")


class TensorSpec(NamedTuple):
    """An input or output as the source model declares it. An open extent is its name, or None."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]


def _open_queue(device: str | None, queue: cl.CommandQueue | None) -> cl.CommandQueue:
    if queue is None:
        queue = cl.CommandQueue(shared_context(select_device(device)))
    elif device is not None:
        raise DeviceError("give a device or a queue, not both")
    elif queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise DeviceError("the queue must be in-order: each kernel depends on those before it")
    prepare_pocl(queue.device)
    return queue


class Model:
    """A compiled model on one OpenCL device.

    `device` is "gpu", "cpu", "platform:device" indices or part of a name. Its default is $NNCOMPILER_DEVICE, or else
    the strongest GPU, or else a CPU. Give `queue` instead to run on a command queue of your own.

    Any number of threads may call one model. A pickle holds only the bundle's path and the choice of device.
    """

    _is_open = False

    def __init__(
        self,
        device: str | None = None,
        *,
        queue: cl.CommandQueue | None = None,
        bundle: str | os.PathLike[str] | None = None,
    ) -> None:
        self._read(Path(__file__).parent if bundle is None else Path(bundle))
        self._open(device, queue)

    def _read(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._manifest = manifest = read_manifest(self._directory)
        self.inputs, self.outputs = (
            tuple(TensorSpec(port["name"], tuple(port["shape"]), np.dtype(port["dtype"])) for port in manifest[side])
            for side in ("inputs", "outputs")
        )

    def _open(self, device: str | None, queue: cl.CommandQueue | None) -> None:
        refuse_fork()
        manifest, sources = self._manifest, read_kernels(self._directory, self._manifest)
        try:
            self.queue = _open_queue(device, queue)
            check_requirements(self.queue.device, manifest)
            self._weights = load_weights(self.queue, self._directory, manifest["weights"])
        except cl.Error as error:
            raise DeviceError(f"the device failed to load the model: {error}") from error
        self._device_spec = device if queue is None else queue.device.name.strip()
        self._programs = Programs(self.queue, sources, manifest["target"]["kernels_per_program"])
        self._plans = [Plan(self.queue, description, manifest) for description in manifest["plans"]]
        self._exact = {tuple(slot.shape for slot in plan.inputs): plan for plan in self._plans}
        self._pool = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(self.queue))
        self._lock = threading.Lock()  # Keeps `close` from taking the plans while a call chooses among them.
        self._process = os.getpid()
        self._is_open = True

    def close(self) -> None:
        """Wait for the work that is queued, and release the model's memory. Outputs stay valid."""
        if not self._is_open or self._process != os.getpid():
            return
        with self._lock, contextlib.ExitStack() as turns:
            if not self._is_open:
                return
            self._is_open = False
            for plan in self._plans:
                turns.enter_context(plan.lock)
            try:
                self.queue.finish()  # On a CPU, kernels may still be using memory that NumPy is about to free.
            except cl.Error as error:
                raise DeviceError(f"{self.queue.device.name.strip()} failed to finish its work: {error}") from error
            finally:
                self._plans, self._exact, self._weights = [], {}, []
                self._pool.stop_holding()
                del self._programs

    def __del__(self) -> None:
        if os is not None:  # An interpreter that is exiting may have cleared this module already.
            self.close()

    def __enter__(self: _Model) -> _Model:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Reference(type(self)),), self.__getstate__()

    def __copy__(self: _Model) -> _Model:
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __getstate__(self) -> tuple[str, str | None]:
        return str(self._directory), self._device_spec

    def __setstate__(self, state: tuple[str, str | None]) -> None:
        """In a forked worker the error waits for the first call: a pool hangs if its workers fail to unpickle."""
        directory, self._device_spec = state
        self._read(Path(directory))
        if claim_process() == os.getpid():
            self._open(self._device_spec, None)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs by name, for inputs by name.

        NumPy arrays give NumPy arrays. pyopencl arrays on `self.queue` give pyopencl arrays, without waiting,
        unless the shape of an output depends on the data.
        """
        names = [spec.name for spec in self.inputs]
        if not isinstance(inputs, Mapping):
            raise InputError(f"run() takes a dict with the keys {names}; call the model to pass inputs by position")
        if inputs.keys() != set(names):
            raise InputError(f"the model's inputs are {names}, but it was given {list(inputs)}")
        outputs = self._run([inputs[name] for name in names])
        return {spec.name: output for spec, output in zip(self.outputs, outputs, strict=True)}

    def __call__(self, *inputs: Any) -> Any:
        """Like `run`, by position: returns the output, or a tuple if there are several."""
        if len(inputs) != len(self.inputs):
            names = [spec.name for spec in self.inputs]
            raise InputError(f"the model takes {len(names)} input(s), {names}, but it was given {len(inputs)}")
        outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, given: Sequence[Any]) -> list[AnyArray]:
        self._check_open()
        inputs = [self._checked(spec, value) for spec, value in zip(self.inputs, given, strict=True)]
        pool = self._pool if any(isinstance(array, cl_array.Array) for array in inputs) else None
        try:
            with self._lock:
                self._check_open()
                plans, rows = self._plans_for(tuple([array.shape for array in inputs]))
            if pool is not None:
                self._follow(inputs)
            if not self._manifest["target"]["has_long"]:
                self._check_ranges(plans, inputs)
            outputs, copies = self._enqueue(plans, rows, inputs, pool)
            if pool is not None:
                self._submit(outputs)
            elif copies:
                cl.wait_for_events(copies)
        except cl.Error as error:
            device, target = self.queue.device.name.strip(), self._manifest["target"]["name"]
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
                self._prepare(plans[0])
                return plans[0].enqueue_counted(inputs, pool)
        outputs = [slot.result(slot.shape_for(rows), pool) for slot in plans[0].outputs]
        copies = []
        for plan, row in self._deal(plans, rows):
            with plan.lock:
                self._prepare(plan)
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

    def _check_open(self) -> None:
        if not self._is_open or self._process != os.getpid():
            refuse_fork()
            raise RunnerError("the model has been closed")

    def _prepare(self, plan: Plan) -> None:
        self._check_open()
        if plan.launches is None:
            try:
                plan.prepare(self._programs, self._weights)
            except DeviceError as reason:
                raise unfit(self.queue.device, self._manifest, reason) from None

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
        plans = [plan for plan in self._plans if plan.rows_of(shapes) is not None]
        rows = plans[0].rows_of(shapes) if plans else None
        if rows is not None and (rows or all(slot.is_batched for slot in plans[0].outputs)):
            return sorted(plans, key=lambda plan: plan.batch or 1), rows
        raise wrong_shapes([spec.name for spec in self.inputs], shapes, self._plans)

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
