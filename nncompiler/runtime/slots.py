"""Bringing a caller's arrays and a plan's kernels together: in place where that can be, and else by a copy."""

import contextlib
import math
from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools
from numpy.typing import NDArray

from .memory import ALIGNMENT, FEWEST_ELEMENTS, aligned_bytes, allocate
from .sizes import Shape

AnyArray = NDArray[Any] | cl_array.Array
_MOST_STOCKED = 1 << 20  # Bytes. A larger output takes so long to compute that its allocation does not count.

_LEAST_LOAN = 32 << 10  # Fewer bytes are copied sooner than a buffer is made of them.


class Slot:
    """An input or output of a plan: the kernel arguments that refer to it, and a buffer of its own if it needs one.

    Where a method takes `row` and `rows`, a run covers that many rows of a batch from `row` on, or all if `rows` is 0.
    """

    def __init__(self, queue: cl.CommandQueue, description: dict[str, Any], dtype: np.dtype[Any]) -> None:
        self.queue, self.dtype = queue, dtype
        self.shape: Shape = tuple(description.get("bound") or description["shape"])  # The largest that it takes.
        self.is_batched: bool = description["batched"]
        self.range: list[int] | None = description.get("range")
        self.open_axes: list[int] = description.get("open_axes", [])  # In version 1, in place of a bound.
        self.size = math.prod(self.shape) * dtype.itemsize
        self.arguments: list[tuple[cl.Kernel, int, int]] = []  # Each with its own offset into the tensor.
        self.host_alignment = 0  # Unless it is 0, kernels work directly in NumPy arrays that start at a multiple of it.
        self.loan: cl.Buffer | None = None  # The array that they are working in.
        self._least_size = FEWEST_ELEMENTS * dtype.itemsize if "bound" in description else 1
        self._own: cl.Buffer | None = None
        self._is_own_bound = False
        self._lender: object = None
        self._offset: int | None = None
        self._specimen: cl_array.Array | None = None
        self._stock: deque[cl_array.Array] = deque(maxlen=1)  # The next result. Threads take it without a lock.
        self._reach = dtype.itemsize << 31  # Kernels count elements in an int.
        is_on_cpu = queue.device.type & cl.device_type.CPU
        self._unsuitable_flags = cl.mem_flags.WRITE_ONLY | (cl.mem_flags.USE_HOST_PTR if is_on_cpu else 0)

    def result(self, shape: Shape, pool: cl_tools.MemoryPool | None) -> AnyArray:
        """A new array for this output: on the host, or on the device if there is a pool to take it from."""
        if pool is None:
            if self.host_alignment and (size := math.prod(shape) * self.dtype.itemsize) >= _LEAST_LOAN:
                return aligned_bytes(size, self.host_alignment).view(self.dtype).reshape(shape)
            return np.empty(shape, self.dtype)
        try:
            if (stocked := self._stock.pop()).shape == shape:
                return stocked
        except IndexError:
            pass
        specimen = self._specimen  # Another thread may replace it.
        if specimen is None or specimen.shape != shape:
            specimen = self._specimen = cl_array.Array(self.queue, shape, self.dtype, allocator=pool)
        result: cl_array.Array = cl_array.empty_like(specimen)  # Several times faster than the constructor.
        return result

    def restock(self) -> None:
        """Make another device array like the latest result, while the device is busy. The next call may want it."""
        specimen = self._specimen
        if specimen is not None and specimen.nbytes <= _MOST_STOCKED:
            with contextlib.suppress(cl.Error):
                self._stock.append(cl_array.empty_like(specimen))

    def _window(self, array: AnyArray, row: int, rows: int) -> tuple[int, int, int]:
        """In bytes: the start and the length of the part of `array` that a run covers, and the padding after it."""
        if not (rows and self.is_batched):
            return 0, array.nbytes, 0
        each, present = array.nbytes // array.shape[0], min(rows, array.shape[0] - row)
        return row * each, present * each, (rows - present) * each

    def point_at(self, buffer: Any, offset: int) -> None:
        self._is_own_bound, self._lender = False, None
        for kernel, number, _ in self.arguments:
            kernel.set_arg(number, buffer)
        if offset != self._offset:
            for kernel, number, base in self.arguments:
                kernel.set_arg(number + 1, np.int32(offset // self.dtype.itemsize + base))
            self._offset = offset

    def borrow(self, buffer: cl.Buffer, lender: object) -> None:
        """Point at `buffer`, which is always the same for one `lender`. The slot does not keep it alive."""
        if lender is not self._lender:
            self.point_at(buffer, 0)
            self._lender = lender

    def bind(self, array: AnyArray, row: int, rows: int) -> bool:
        """Point the kernels at `array` itself if they can use it in place, and say whether no copy is needed.

        Kernels need aligned memory that they may read. A CPU works directly in what a caller lends to a buffer.
        Shared virtual memory never suits: on NVIDIA, a kernel that has been given some stops working once it is freed.
        """
        if not self.arguments:
            return True
        if isinstance(array, cl_array.Array):
            start, length, padding = self._window(array, row, rows) if rows else (0, array.nbytes, 0)
            memory, offset = array.base_data, array.offset + start
            fits = length >= self._least_size and not (padding or offset % ALIGNMENT) and offset + length < self._reach
            if fits and isinstance(memory, cl.MemoryObjectHolder) and not memory.flags & self._unsuitable_flags:
                self.point_at(memory, offset)
                return True
        elif self.host_alignment and array.nbytes >= _LEAST_LOAN:
            start, length, padding = self._window(array, row, rows)
            if length >= self._least_size and not padding and (array.ctypes.data + start) % self.host_alignment == 0:
                access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
                part = array.reshape(-1).view(np.uint8)[start : start + length]
                self.loan = cl.Buffer(self.queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=part)
                self.point_at(self.loan, 0)
                return True
        self.bind_own()
        return not array.size

    def end_loan(self) -> None:
        """Wait for the kernels that work in a caller's array, if any do, and let go of it."""
        if self.loan:
            self.queue.finish()
            self.loan = None
            self.bind_own()

    def bind_own(self) -> cl.Buffer:
        if self._own is None:
            self._own = allocate(self.queue, max(self.size, self._least_size))
        if not self._is_own_bound:
            self.point_at(self._own, 0)
            self._is_own_bound = True
        return self._own

    def copy(self, array: AnyArray, row: int = 0, rows: int = 0, *, is_input: bool) -> cl.Event:
        """Enqueue the copy between `array` and the slot's own buffer. Rows that an input lacks become zeros."""
        start, length, padding = self._window(array, row, rows)
        own = self._own
        assert own is not None
        if is_input and padding:
            cl.enqueue_fill_buffer(self.queue, own, np.zeros(1, np.uint8), length, padding)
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
