"""Running one plan: the steps for one set of input shapes, or for a range of them."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.tools as cl_tools

from .devices import understates_kernel_limits, work_group_advice
from .errors import DeviceError
from .launches import Enqueued, Launcher
from .memory import ALIGNMENT, Weights, allocate, clear
from .programs import Programs
from .sizes import Registers, Shape, compute, dims_of, tuple_getter
from .slots import AnyArray, Slot
from .state import StateMemory, callers_ports
from .steps import Block, blocks_of, decode_steps, steps_for


class Run(NamedTuple):
    """All that follows for a plan from the shapes of its inputs. It is never changed, so any call may use it again."""

    plan: "Plan"
    registers: list[int]  # As they are when the first launch is due.
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...] | None  # Unless only running the steps can tell.


class Plan:
    """Its kernels are built, and its memory is taken, when it first runs."""

    def __init__(self, queue: cl.CommandQueue, description: dict[str, Any], manifest: dict[str, Any]) -> None:
        def slots(side: str) -> list[Slot]:
            pairs = zip(description[side], manifest[side], strict=True)
            return [Slot(queue, own, np.dtype(declared["dtype"])) for own, declared in pairs]

        def shapes(side: str) -> Callable[[Sequence[int]], tuple[Shape, ...]]:
            getters = [tuple_getter(list(map(registers.index, port["shape"]))) for port in description[side]]
            return lambda values: tuple([get(values) for get in getters])

        self.queue, self.description = queue, description
        self.inputs, self.outputs = slots("inputs"), slots("outputs")
        self.given = [self.inputs[number] for number in callers_ports(manifest, "inputs")]
        self.returned = {number: self.outputs[number] for number in callers_ports(manifest, "outputs")}
        count = sum(len(slot.open_axes) for slot in self.outputs)
        self.counts = Slot(queue, {"shape": [count], "batched": False}, np.dtype(np.int32))  # Their true extents.
        self.written = [*self.outputs, self.counts]

        registers = Registers(description.get("sizes", 0))
        self.dims, self.listed = dims_of(description), steps_for(queue.device, description["launches"])
        self.input_shapes, self._output_shapes = shapes("inputs"), shapes("outputs")
        self._entry = registers.code(description.get("entry", ()))
        self._when = registers.index(description.get("when", 0))
        self.steps, self._initial = decode_steps(self.listed, registers), registers.initial
        self._block = self.steps[0] if len(self.steps) == 1 and isinstance(self.steps[0], Block) else None

        self.batch = next((slot.shape[0] for slot in self.inputs if slot.is_batched), None)  # The most rows of a run.
        self._batch_dim = next((dim for dim in self.dims if dim.axis == 0 and self.inputs[dim.input].is_batched), None)

        self.lock = threading.Lock()  # Guards the slots and what follows, and keeps a run's commands in order.
        self.is_prepared = False
        self.arenas: list[cl.Buffer] = []
        self.registers = self._initial  # Those of the latest run.
        self._state_token: object = None
        self._borrowers: list[Slot] = []

    def borrow_host_arrays(self, input_alignment: int) -> None:
        """From now on, work directly in NumPy arrays. The slots then no longer hold the tensors of the latest run."""
        for slots, alignment in (self.given, input_alignment), (self.returned.values(), ALIGNMENT):
            for slot in slots:
                slot.host_alignment = alignment
                self._borrowers.append(slot)

    def end_loans(self) -> None:
        for slot in self._borrowers:
            slot.end_loan()

    def rows_for(self, wanted: int) -> int:
        """How many rows a run takes, padding included, if there are `wanted` to do."""
        return self._batch_dim.nearest(wanted) if self._batch_dim else self.batch or 1

    def enter(self, extents: Sequence[int]) -> list[int]:
        """The registers after `entry`, for an extent of each dimension."""
        registers = self._initial.copy()
        for dim, extent in zip(self.dims, extents, strict=True):
            registers[dim.size] = extent
        compute(self._entry, registers)
        return registers

    def extents_in(self, shapes: Sequence[Shape | None]) -> list[int]:
        """Of each dimension, for inputs of the right ranks. A state that is new has no shapes."""
        return [dim.extents[0] if (shape := shapes[dim.input]) is None else shape[dim.axis] for dim in self.dims]

    def fit(self, shapes: tuple[Shape | None, ...]) -> list[int] | None:
        """The registers after `entry`, if the plan serves inputs of these shapes."""
        try:
            extents = self.extents_in(shapes)
        except IndexError:
            return None
        for dim, extent in zip(self.dims, extents, strict=True):
            if extent not in dim.extents:
                return None
        registers = self.enter(extents)
        needed = self.input_shapes(registers)
        if needed == shapes or all(shape in (None, own) for shape, own in zip(shapes, needed, strict=True)):
            return registers
        return None

    def is_preferred(self, registers: Sequence[int]) -> bool:
        return registers[self._when] >= 0

    def settle(self, registers: list[int]) -> Run:
        """Go on from `fit` as far as can be done without the device."""
        inputs = self.input_shapes(registers)
        if self._block:
            self._block.evaluate(registers)
        are_known = not self.counts.size and (self._block or self.batch is not None)
        return Run(self, registers, inputs, self._output_shapes(registers) if are_known else None)

    def build(self, programs: Programs) -> list[tuple[Mapping[str, Any], cl.Kernel]]:
        """Each launch with a kernel of its own, provided that the driver allows it its work-groups."""
        listed = [launch.description for block in blocks_of(self.steps) for launch in block.launches]
        built = list(zip(listed, programs.kernels([launch["kernel"] for launch in listed]), strict=True))
        for launch, kernel in built:
            group = launch["local_size"]
            limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
            if group and group > limit and not understates_kernel_limits(self.queue.device):
                reason = f"kernel {launch['kernel']} needs work-groups of {group}, and its limit is {limit}"
                raise DeviceError(f"{reason}: {work_group_advice(limit)}")
        return built

    def prepare(self, programs: Programs, weights: Weights) -> None:
        built = self.build(programs)
        self.arenas = [allocate(self.queue, size) for size in self.description["arenas"]]
        for number in self.description.get("zeroed", ()):
            clear(self.queue, self.arenas[number])
        for launch, kernel in built:
            self._set_arguments(launch, kernel, weights)
        remaining = (kernel for _, kernel in built)
        for block in blocks_of(self.steps):
            block.launcher = Launcher(self.queue, block.launches, [next(remaining) for _ in block.launches])
        self.is_prepared = True

    def _set_arguments(self, launch: Mapping[str, Any], kernel: cl.Kernel, weights: Weights) -> None:
        """Those that never change."""
        buffers, slots = {**weights, "arena": self.arenas}, {"input": self.inputs, "output": self.written}
        for number, tensor in enumerate(launch["tensors"]):
            if tensor["space"] in slots:
                slots[tensor["space"]][tensor["index"]].arguments.append((kernel, 2 * number, tensor["offset"]))
            else:
                kernel.set_arg(2 * number, buffers[tensor["space"]][tensor["index"]])
                kernel.set_arg(2 * number + 1, np.int32(tensor["offset"]))
        for number, value in enumerate(launch["scalars"], 2 * len(launch["tensors"])):
            if isinstance(value, int):
                kernel.set_arg(number, np.int32(value))

    @property
    def launches(self) -> list[Enqueued] | None:
        """Once prepared: each launch that is listed, at the size and with the arguments that it last had."""
        if not self.is_prepared:
            return None
        return [launch for block in blocks_of(self.steps) for launch in block.launcher.launches()]

    def bind_state(self, state: StateMemory) -> None:
        was_bound, self._state_token = state.token is self._state_token, None
        state.bind(self.inputs, self.outputs, was_bound=was_bound)
        self._state_token = state.token

    def feed(self, run: Run, inputs: Sequence[AnyArray], row: int, rows: int, events: list[cl.Event]) -> None:
        """Begin a run, on rows as a slot counts them. Here and below, `events` gains those of the copies."""
        self.registers = run.registers
        for number, slot in enumerate(self.given):
            if not slot.bind(inputs[number], row, rows):
                events.append(slot.copy(inputs[number], row, rows, is_input=True))

    def enqueue(
        self, outputs: Sequence[AnyArray], row: int, rows: int, events: list[cl.Event], *, is_marked: bool
    ) -> None:
        """Enqueue the run that was fed, into `outputs`. If it `is_marked`, `events` ends with one for all of it."""
        staged = []
        for number, slot in enumerate(self.returned.values()):
            if not slot.bind(outputs[number], row, rows):
                staged.append((slot, outputs[number]))
        self.launch(events if is_marked and not staged else None)
        for slot, array in staged:
            events.append(slot.copy(array, row, rows, is_input=False))

    def enqueue_open(
        self, pool: cl_tools.MemoryPool | None, events: list[cl.Event]
    ) -> tuple[tuple[Shape, ...], list[AnyArray]]:
        """Enqueue a run whose steps decide the shapes of its outputs, marked. Returns those shapes, and new outputs."""
        rooms: dict[Slot, Any] = {}
        for slot in (*self.returned.values(), self.counts):
            if slot.arguments and slot.host_alignment and pool is None:
                rooms[slot] = slot.result(slot.shape, None)
                slot.bind(rooms[slot], 0, 0)
            elif slot.arguments:
                slot.bind_own()
        shapes = self._output_shapes(self.launch(None if pool is None else events))
        if self.counts.size:
            shapes = self._counted_shapes()
        outputs = []
        for number, slot in self.returned.items():
            if slot.loan:  # A result that fills little of its room must not keep all that alive.
                slot.end_loan()
                filled = rooms[slot].reshape(-1)[: math.prod(shapes[number])].reshape(shapes[number])
                outputs.append(filled if 4 * filled.nbytes >= slot.size else filled.copy())
                continue
            outputs.append(slot.result(shapes[number], pool))
            if outputs[-1].size:
                events.append(slot.copy(outputs[-1], is_input=False))
        return shapes, outputs

    def _counted_shapes(self) -> tuple[Shape, ...]:
        counts = np.empty(self.counts.shape, self.counts.dtype)
        self.counts.copy(counts, is_input=False).wait()
        extents = iter(counts.tolist())
        return tuple(
            tuple(next(extents) if axis in slot.open_axes else extent for axis, extent in enumerate(slot.shape))
            for slot in self.outputs
        )

    def launch_at(self, extents: Sequence[int]) -> None:
        """Enqueue the steps for an extent of each dimension, on what the slots are bound to."""
        registers = self.enter(extents)
        if self._block:
            self._block.evaluate(registers)
        self.registers = registers
        self.launch()

    def launch(self, events: list[cl.Event] | None = None) -> list[int]:
        """Enqueue the steps of the latest run, on what the slots are bound to. Returns the registers as they end.

        `events` gains one for the end of the steps.
        """
        registers, done = self.registers, None
        if block := self._block:
            done = block.launcher.enqueue(registers, events is not None)
        else:
            registers = registers.copy()
            for step in self.steps:
                step.run(registers, self.queue, self.arenas)
        if events is not None:
            events.append(done or cl.enqueue_marker(self.queue))
        return registers
