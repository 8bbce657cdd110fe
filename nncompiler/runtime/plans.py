"""Running one plan: a list of launches for one set of input shapes."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools
from numpy.typing import NDArray

from .devices import work_group_advice
from .errors import DeviceError
from .memory import ALIGNMENT, allocate
from .pocl import is_pocl_cpu
from .programs import Programs, Progress

AnyArray = NDArray[Any] | cl_array.Array
Launch = tuple[cl.Kernel, tuple[int], tuple[int] | None]


def _repeater(queue: cl.CommandQueue, launches: Sequence[Launch]) -> Callable[[], None]:
    """The cheapest way to enqueue the launches again.

    pyopencl asks for an event with each, which costs a microsecond. Where its OpenCL library can be reached, that is
    called directly. pyopencl stays the way to a proper error, and to any other library.
    """

    def enqueue_from(first: int = 0) -> None:
        for launch in launches[first:]:
            cl.enqueue_nd_range_kernel(queue, *launch)

    try:
        enqueue = ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel
    except (OSError, AttributeError):
        return enqueue_from
    handle, extent = ctypes.c_void_p, ctypes.c_size_t * 1
    calls = [
        (handle(queue.int_ptr), handle(kernel.int_ptr), 1, None, extent(*size), group and extent(*group), 0, None, None)
        for kernel, size, group in launches
    ]

    def enqueue_directly() -> None:
        for number, arguments in enumerate(calls):
            if enqueue(*arguments):
                enqueue_from(number)
                return

    return enqueue_directly


def _launches_for(device: cl.Device, listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A chain of single work-items is written for PoCL on a CPU. Any other device runs its links one by one."""
    if is_pocl_cpu(device):
        return listed
    return [link for launch in listed for link in (launch["local_size"] == 1 and launch.get("links")) or [launch]]


class Slot:
    """An input or output of a plan: the kernel arguments that refer to it, and a buffer of its own if it needs one."""

    def __init__(self, queue: cl.CommandQueue, description: dict[str, Any], dtype: np.dtype[Any]) -> None:
        self.queue, self.dtype = queue, dtype
        self.shape: tuple[int, ...] = tuple(description["shape"])
        self.is_batched: bool = description["batched"]
        self.range: list[int] | None = description.get("range")
        self.open_axes: list[int] = description.get("open_axes", [])  # Along these, `shape` is only a bound.
        self.size = int(np.prod(self.shape, dtype=np.int64)) * dtype.itemsize
        self.arguments: list[tuple[cl.Kernel, int, int]] = []  # Each with its own offset into the tensor.
        self._own: cl.Buffer | None = None
        self._is_own_bound = False
        self._offset: int | None = None
        self._specimen: cl_array.Array | None = None
        is_on_cpu = queue.device.type & cl.device_type.CPU
        self._unsuitable_flags = cl.mem_flags.WRITE_ONLY | (cl.mem_flags.USE_HOST_PTR if is_on_cpu else 0)

    def shape_for(self, rows: int) -> tuple[int, ...]:
        return (rows, *self.shape[1:]) if self.is_batched else self.shape

    def result(self, shape: tuple[int, ...], pool: cl_tools.MemoryPool | None) -> AnyArray:
        """A new array for this output: on the host, or on the device if there is a pool to take it from."""
        if pool is None:
            return np.empty(shape, self.dtype)
        specimen = self._specimen  # Another thread may replace it.
        if specimen is None or specimen.shape != shape:
            specimen = self._specimen = cl_array.Array(self.queue, shape, self.dtype, allocator=pool)
        result: cl_array.Array = cl_array.empty_like(specimen)  # Several times faster than the constructor.
        return result

    def _window(self, array: AnyArray, row: int) -> tuple[int, int]:
        """The start and the length, in bytes, of the part of `array` that this run covers."""
        start = row * (self.size // self.shape[0]) if self.is_batched else 0
        return start, min(self.size, array.nbytes - start)

    def point_at(self, buffer: Any, offset: int) -> None:
        for kernel, number, _ in self.arguments:
            kernel.set_arg(number, buffer)
        if offset != self._offset:
            for kernel, number, base in self.arguments:
                kernel.set_arg(number + 1, np.int32(offset // self.dtype.itemsize + base))
            self._offset = offset

    def _suits_kernels(self, memory: Any) -> bool:
        """Kernels need aligned memory that they may read. A CPU works directly in what a caller lends to a buffer.

        Shared virtual memory never suits: on NVIDIA, a kernel that has been given some stops working once it is freed.
        """
        return isinstance(memory, cl.MemoryObjectHolder) and not memory.flags & self._unsuitable_flags

    def bind(self, array: AnyArray, row: int) -> bool:
        """Point the kernels at `array` itself if they can use it in place, and say whether they can."""
        start, length = self._window(array, row)
        if not self.arguments:
            return True
        if isinstance(array, cl_array.Array) and length == self.size:
            offset = array.offset + start
            is_in_reach = (offset + length) // self.dtype.itemsize < 1 << 31
            if offset % ALIGNMENT == 0 and is_in_reach and self._suits_kernels(array.base_data):
                self._is_own_bound = False
                self.point_at(array.base_data, offset)
                return True
        self.bind_own()
        return False

    def bind_own(self) -> None:
        if self._own is None:
            self._own = allocate(self.queue, self.size)
        if not self._is_own_bound:
            self.point_at(self._own, 0)
            self._is_own_bound = True

    def copy(self, array: AnyArray, row: int, *, is_input: bool) -> cl.Event:
        """Enqueue the copy between `array` and the slot's own buffer. Rows that an input lacks become zeros."""
        start, length = self._window(array, row)
        own = self._own
        assert own is not None
        if is_input and length < self.size:
            cl.enqueue_fill_buffer(self.queue, own, np.zeros(1, np.uint8), length, self.size - length)
        if isinstance(array, cl_array.Array):
            data: Any = array.base_data
            if not isinstance(data, cl.MemoryObjectHolder):  # No command copies shared virtual memory to a buffer.
                data = data.as_buffer(self.queue.context)
            if is_input:
                return cl.enqueue_copy(self.queue, own, data, src_offset=array.offset + start, byte_count=length)
            return cl.enqueue_copy(self.queue, data, own, dst_offset=array.offset + start, byte_count=length)
        host = array if length == array.nbytes else array.reshape(-1).view(np.uint8)[start : start + length]
        if is_input:
            return cl.enqueue_copy(self.queue, own, host, is_blocking=False)
        return cl.enqueue_copy(self.queue, host, own, is_blocking=False)


class Plan:
    """Its kernels are built, and its memory is taken, when it first runs."""

    def __init__(self, queue: cl.CommandQueue, description: dict[str, Any], manifest: dict[str, Any]) -> None:
        def slots(side: str) -> list[Slot]:
            pairs = zip(description[side], manifest[side], strict=True)
            return [Slot(queue, own, np.dtype(declared["dtype"])) for own, declared in pairs]

        self.queue, self.description = queue, description
        self.inputs, self.outputs = slots("inputs"), slots("outputs")
        count = sum(len(slot.open_axes) for slot in self.outputs)
        self.counts = Slot(queue, {"shape": [count], "batched": False}, np.dtype(np.int32))  # Their true extents.
        self.written = [*self.outputs, self.counts]
        self.batch = next((slot.shape[0] for slot in self.inputs if slot.is_batched), None)
        self.lock = threading.Lock()  # Guards the slots and what follows, and keeps a run's commands in order.
        self.arenas: list[cl.Buffer] = []
        self.launches: list[Launch] | None = None
        self._repeat: Callable[[], None] | None = None

    def rows_of(self, shapes: Sequence[tuple[int, ...]]) -> int | None:
        """How many rows inputs of these shapes have, if they differ from this plan's in nothing else."""
        rows: set[int] = set()
        for slot, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(slot.shape) or shape[slot.is_batched :] != slot.shape[slot.is_batched :]:
                return None
            rows.update(shape[: slot.is_batched])
        return rows.pop() if len(rows) == 1 else None

    def prepare(self, programs: Programs, weights: list[cl.Buffer]) -> None:
        device = self.queue.device
        listed = _launches_for(device, self.description["launches"])
        kernels = programs.kernels([launch["kernel"] for launch in listed])
        self.arenas = [allocate(self.queue, size) for size in self.description["arenas"]]
        buffers, slots = {"weights": weights, "arena": self.arenas}, {"input": self.inputs, "output": self.written}
        launches = []
        for launch, kernel in zip(listed, kernels, strict=True):
            group = launch["local_size"]
            limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
            if group and group > limit:
                reason = f"kernel {launch['kernel']} needs work-groups of {group}, and its limit is {limit}"
                raise DeviceError(f"{reason}: {work_group_advice(limit)}")
            for number, tensor in enumerate(launch["tensors"]):
                if tensor["space"] in slots:
                    slots[tensor["space"]][tensor["index"]].arguments.append((kernel, 2 * number, tensor["offset"]))
                else:
                    kernel.set_arg(2 * number, buffers[tensor["space"]][tensor["index"]])
                    kernel.set_arg(2 * number + 1, np.int32(tensor["offset"]))
            for number, value in enumerate(launch["scalars"], 2 * len(launch["tensors"])):
                kernel.set_arg(number, np.int32(value))
            launches.append((kernel, (launch["global_size"],), (group,) if group else None))
        self.launches = launches

    def _feed(self, inputs: Sequence[AnyArray], row: int) -> list[cl.Event]:
        pairs = zip(self.inputs, inputs, strict=True)
        return [slot.copy(array, row, is_input=True) for slot, array in pairs if not slot.bind(array, row)]

    def enqueue(self, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray], row: int) -> list[cl.Event]:
        """Enqueue one run, on the rows from `row` on. Returns the copies, which the caller must see finish."""
        copies = self._feed(inputs, row)
        staged = [(slot, array) for slot, array in zip(self.outputs, outputs, strict=True) if not slot.bind(array, row)]
        self.launch()
        return copies + [slot.copy(array, row, is_input=False) for slot, array in staged]

    def enqueue_counted(
        self, inputs: Sequence[AnyArray], pool: cl_tools.MemoryPool | None
    ) -> tuple[list[AnyArray], list[cl.Event]]:
        """Run a plan that has open axes, and wait for their extents. Returns new outputs, and the copies into them."""
        copies = self._feed(inputs, 0)
        for slot in self.written:
            if slot.arguments:
                slot.bind_own()
        self.launch()
        counts = np.empty(self.counts.shape, self.counts.dtype)
        self.counts.copy(counts, 0, is_input=False).wait()
        extents, outputs = iter(counts.tolist()), []
        for slot in self.outputs:
            shape = tuple(next(extents) if axis in slot.open_axes else n for axis, n in enumerate(slot.shape))
            outputs.append(slot.result(shape, pool))
            if outputs[-1].size:
                copies.append(slot.copy(outputs[-1], 0, is_input=False))
        return outputs, copies

    def launch(self) -> None:
        queue, enqueue, launches = self.queue, cl.enqueue_nd_range_kernel, self.launches or []
        if self._repeat:
            self._repeat()
            return
        progress = Progress("Preparing kernels", len(launches))  # Some drivers compile only now.
        for kernel, size, group in launches:
            enqueue(queue, kernel, size, group).wait()
            progress.advance()
        self._repeat = _repeater(queue, launches)
