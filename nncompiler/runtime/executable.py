"""A bundle's plans on one queue: checks a call's inputs, and sees it through the plans that serve it.

The compiler's own tools use this in place of Model. They may read `plans`, and launch those that they have prepared.

The device stands idle from the start of a call until its first launch. So that stretch is written in plain loops, with
few calls, and whatever can wait comes after the flush.
"""

import contextlib
import os
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools

from .building import cpu_flags
from .bundle import Prebuilt, open_file, read_kernels, read_programs
from .devices import prepare_device, refuse_fork, select_device, shared_context, unfit
from .errors import BundleError, DeviceError, InputError, RunnerError
from .forms import load_form
from .memory import ALIGNMENT, finish
from .plans import Plan
from .pocl import is_pocl_cpu
from .routes import Route, Router
from .sizes import Shape, tuple_getter
from .slots import AnyArray
from .state import State, StateLayout, StateMemory, callers_ports, memory_of
from .warming import warm_plan

_MOST_ROUTES = 1024  # That are remembered.


class TensorSpec(NamedTuple):
    """An input or output as the source model declares it. An open extent is its name, or None."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]


def tensor_specs(manifest: Mapping[str, Any], side: str) -> tuple[TensorSpec, ...]:
    """The "inputs" or "outputs" that a caller sees."""
    ports = [manifest[side][number] for number in callers_ports(manifest, side)]
    return tuple(TensorSpec(port["name"], tuple(port["shape"]), np.dtype(port["dtype"])) for port in ports)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    refuse_fork()
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"the device failed to load the model: {error}") from error


@_loading()
def open_queue(
    device: str | None, queue: cl.CommandQueue | None = None, prebuilt: Container[str] = ()
) -> cl.CommandQueue:
    if queue is None:
        queue = cl.CommandQueue(shared_context(select_device(device, prebuilt)))
    elif device is not None:
        raise DeviceError("give a device or a queue, not both")
    elif queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise DeviceError("the queue must be in-order: each kernel depends on those before it")
    prepare_device(queue.device)
    return queue


class Executable(contextlib.AbstractContextManager["Executable"]):
    def __init__(
        self,
        queue: cl.CommandQueue,
        manifest: dict[str, Any],
        sources: Mapping[str, str],
        weights: BinaryIO,
        prebuilt: Mapping[str, Prebuilt] | None = None,
        form: str | None = None,
    ) -> None:
        with _loading():
            manifest, self._programs, self._weights = load_form(queue, manifest, sources, weights, prebuilt, form)
        self.queue, self.manifest = queue, manifest
        self.form: str | None = manifest.get("name")
        self.inputs, self.outputs = tensor_specs(manifest, "inputs"), tensor_specs(manifest, "outputs")
        self.plans = [Plan(queue, description, manifest) for description in manifest["plans"]]
        self._router = Router(self.plans, manifest)
        self._routes: dict[object, Route] = {}
        self._has_long: bool = manifest["target"]["has_long"]
        self.layout = StateLayout(queue, manifest)
        self._carried = tuple_getter([tensor.output for tensor in self.layout.tensors])
        self._spare: StateMemory | None = None  # For the calls that bring no state.
        self._pool = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue))
        self._lock = threading.Lock()  # Keeps `close` from taking the plans while a call chooses among them.
        self._process, self._is_open = os.getpid(), True

    @classmethod
    def read(
        cls, queue: cl.CommandQueue, directory: Path, manifest: dict[str, Any], form: str | None = None
    ) -> "Executable":
        sources, needed = read_kernels(directory, manifest), manifest.get("programs_need", "").split()
        has_instructions = not needed or cpu_flags(queue.device).issuperset(needed)
        prebuilt = read_programs(directory, manifest) if has_instructions else {}
        try:
            with open_file(directory, "weights.bin") as weights:
                return cls(queue, manifest, sources, weights, prebuilt, form)
        except OSError as error:
            raise BundleError(f"cannot read {directory / 'weights.bin'}: {error.strerror}") from None

    @property
    def place(self) -> str:
        """For messages: the device, and the form if it has a name."""
        return self.queue.device.name.strip() + (f", in the form {self.form!r}" if self.form else "")

    def close(self) -> None:
        if not self._is_open or self._process != os.getpid():
            return
        with self._lock, contextlib.ExitStack() as turns:
            if not self._is_open:
                return
            self._is_open = False
            for plan in self._all_plans():
                turns.enter_context(plan.lock)
            try:
                finish(self.queue)  # On a CPU, kernels may still be using memory that NumPy is about to free.
            except cl.Error as error:
                raise DeviceError(f"{self.queue.device.name.strip()} failed to finish its work: {error}") from error
            finally:
                self._release()

    def _all_plans(self) -> list[Plan]:
        return self.plans

    def _release(self) -> None:
        self.plans, self._weights, self._spare = [], {}, None
        self._routes.clear()
        self._pool.stop_holding()
        del self._programs, self._router

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(self, inputs: Mapping[str, Any], state: State | None = None) -> dict[str, Any]:
        names = [spec.name for spec in self.inputs]
        if not isinstance(inputs, Mapping):
            raise InputError(f"run() takes a dict with the keys {names}; call the model to pass inputs by position")
        if inputs.keys() != set(names):
            raise InputError(f"the model's inputs are {names}, but it was given {list(inputs)}")
        outputs = self._run([inputs[name] for name in names], state)
        return {spec.name: output for spec, output in zip(self.outputs, outputs, strict=True)}

    def call(self, inputs: Sequence[Any], state: State | None = None) -> Any:
        if len(inputs) != len(self.inputs):
            names = [spec.name for spec in self.inputs]
            raise InputError(f"the model takes {len(names)} input(s), {names}, but it was given {len(inputs)}")
        outputs = self._run(inputs, state)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def borrow_host_arrays(self) -> None:
        """Spare NumPy arrays their copies, where the driver is known to work directly in the memory that it is lent."""
        if is_pocl_cpu(self.queue.device):
            for plan in self.plans:
                plan.borrow_host_arrays(self.manifest.get("input_alignment", ALIGNMENT))

    def new_state(self, seed: int = 0) -> State:
        self.check_open()
        return State(self.layout, seed)

    def warm_up(self) -> None:
        self.check_open()
        try:
            state = self._spare_state()
            for plan in self.plans:
                with state.lock, plan.lock:
                    self.prepare(plan)
                    warm_plan(plan, state)
            finish(self.queue)
        except cl.Error as error:
            raise self._failure(error) from error

    def built_programs(self) -> list[tuple[str, list[str], cl.Program]]:
        return list(self._programs.built())

    def runs(self, shapes: Mapping[str, Shape]) -> list[Plan]:
        """The plans that serve inputs of these shapes, in order. A batch with no plan of its own takes several."""
        self.check_open()
        route = self.route(tuple(tuple(shapes[spec.name]) for spec in self.inputs), None)
        return [leg.run.plan for leg in route.legs for _ in leg.starts]

    def route(self, given: tuple[Shape, ...], held: tuple[Shape, ...] | None) -> Route:
        """For the shapes of a caller's inputs, and those of the state if it has any yet."""
        shapes = given + held if held else given
        route = self._routes.get(shapes)
        if route is None:
            with self._lock:
                self.check_open()
                if len(self._routes) >= _MOST_ROUTES:
                    self._routes.clear()
                route = self._routes[shapes] = self._router.route(given, held)
        return route

    def _failure(self, error: cl.Error) -> DeviceError:
        device, target = self.queue.device.name.strip(), self.manifest["target"]["name"]
        return DeviceError(f"{device} failed to run this bundle, compiled for target {target!r}: {error}")

    def _run(self, given: Sequence[Any], state: State | None) -> list[AnyArray]:
        self.check_open()
        inputs, shapes, pool = self._admit(given)
        memory = None if state is None else memory_of(state, self.layout)
        try:
            if self.layout.tensors:
                memory = memory or self._spare_state()
                with memory.lock:
                    if state is None:
                        memory.reset()
                    route = self.route(shapes, memory.progress[0])
                    outputs, events = self._enqueue(route, inputs, pool, memory)
            else:
                route = self.route(shapes, None)
                outputs, events = self._enqueue(route, inputs, pool, None)
            if pool is not None:
                self._submit(outputs, events[-1] if events else cl.enqueue_marker(self.queue))
                for slot in route.plan.returned.values():
                    slot.restock()
            elif events:
                cl.wait_for_events(events)
        except cl.Error as error:
            raise self._failure(error) from error
        return outputs

    def _admit(self, given: Sequence[Any]) -> tuple[list[AnyArray], tuple[Shape, ...], cl_tools.MemoryPool | None]:
        """The inputs as arrays, their shapes, and the pool for the outputs if those are to stay on the device."""
        inputs, shapes, pool = [], [], None
        for number, array in enumerate(given):
            spec = self.inputs[number]
            if isinstance(array, cl_array.Array):
                pool = self._pool
                if array.queue is not self.queue and array.queue != self.queue:
                    raise InputError(f"input {spec.name!r} is not on the model's queue: create it on model.queue")
                if not array.flags.c_contiguous:
                    raise InputError(f"input {spec.name!r} is not contiguous in C order: pass a contiguous copy")
            else:
                array = np.asarray(array, order="C")
            if array.dtype != spec.dtype:
                advice = f"convert it with .astype(numpy.{spec.dtype})"
                raise InputError(f"input {spec.name!r} must be {spec.dtype}, not {array.dtype}: {advice}")
            inputs.append(array)
            shapes.append(array.shape)
        return inputs, tuple(shapes), pool

    def _spare_state(self) -> StateMemory:
        with self._lock:
            self.check_open()
            self._spare = self._spare or StateMemory(self.layout, 0)
            return self._spare

    def _enqueue(
        self, route: Route, inputs: Sequence[AnyArray], pool: cl_tools.MemoryPool | None, state: StateMemory | None
    ) -> tuple[list[AnyArray], list[cl.Event]]:
        """The outputs, and the events after which they are ready.

        Plans share no memory that they write, so a call holds only the plan that it is using.
        """
        if pool is not None:
            self._follow(inputs)
        if not self._has_long:
            self._check_ranges(route, inputs)
        shapes = route.outputs
        outputs: list[AnyArray] = []
        events: list[cl.Event] = []
        if shapes is not None:
            for number, slot in route.plan.returned.items():
                outputs.append(slot.result(shapes[number], pool))
        for run, starts, rows in route.legs:
            plan = run.plan
            for row in starts:
                with plan.lock:
                    if not (plan.is_prepared and self._is_open):
                        self.prepare(plan)
                    if state:
                        if state.progress[0] is None:
                            state.start(run.inputs)
                        plan.bind_state(state)
                    try:
                        plan.feed(run, inputs, row, rows, events)
                        if shapes is None:
                            shapes, outputs = plan.enqueue_open(pool, events)
                        else:
                            plan.enqueue(outputs, row, rows, events, is_marked=pool is not None)
                    finally:
                        plan.end_loans()
        if state:
            state.advance(self._carried(shapes or ()))
        return outputs, events

    def _follow(self, inputs: Sequence[AnyArray]) -> None:
        """Wait on the device for the inputs' events. Those of another queue may never start unless it is flushed."""
        elsewhere = []
        for array in inputs:
            for event in array.events if isinstance(array, cl_array.Array) else ():
                queue = event.command_queue  # A user event has none.
                if queue != self.queue:
                    elsewhere.append(event)
                    if queue:
                        queue.flush()
        if elsewhere:
            cl.enqueue_barrier(self.queue, wait_for=elsewhere)

    def _submit(self, outputs: Sequence[Any], done: cl.Event) -> None:
        """Start the work, and give the outputs its last event, by which pyopencl orders their use on other queues."""
        self.queue.flush()
        for array in outputs:
            array.add_event(done)

    def check_open(self) -> None:
        if not self._is_open or self._process != os.getpid():
            refuse_fork()
            raise RunnerError("the model has been closed")

    def prepare(self, plan: Plan) -> None:
        self.check_open()
        if not plan.is_prepared:
            try:
                plan.prepare(self._programs, self._weights)
            except DeviceError as reason:
                raise unfit(self.queue.device, self.manifest, reason) from None

    def _check_ranges(self, route: Route, inputs: Sequence[AnyArray]) -> None:
        """Kernels with no 64-bit integers are exact only within these ranges. A device array has to be read back."""
        for number, (spec, array) in enumerate(zip(self.inputs, inputs, strict=True)):
            ranges = [found for leg in route.legs if (found := leg.run.plan.given[number].range)]
            if ranges and array.size:
                low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
                values = array.get() if isinstance(array, cl_array.Array) else array
                if int(values.min()) < low or int(values.max()) > high:
                    raise InputError(
                        f"input {spec.name!r} must lie between {low} and {high}, "
                        "because the bundle's target has no 64-bit integers"
                    )
