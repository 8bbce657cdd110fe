"""Enqueuing the same launches again and again, in as little of the host's time as can be."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import pyopencl as cl

from .errors import DeviceError
from .progress import Progress
from .sizes import tuple_getter

Enqueued = tuple[cl.Kernel, tuple[int], tuple[int] | None]  # What pyopencl's `enqueue_nd_range_kernel` takes.
_Extent = ctypes.c_size_t * 1


class Launch(NamedTuple):
    description: Mapping[str, Any]
    size: int | None  # The register that holds its global size, if that is live.
    scalars: Sequence[tuple[int, int]]  # Each live argument's number and register.


@cache
def _opencl_library() -> ctypes.CDLL | None:
    """pyopencl asks for an event with each launch, which costs a microsecond, and tries many types for each argument.

    So its OpenCL library is called directly, where that can be reached. pyopencl stays the way to a proper error.
    """
    try:
        library = ctypes.CDLL(cl._cl.__file__)
    except (OSError, AttributeError):
        return None
    return library if hasattr(library, "clEnqueueNDRangeKernel") else None


class _Watch:
    """A register that launches use. Calls that are made up once refer to its value, as a size or as an argument."""

    def __init__(self) -> None:
        self.size, self.scalar = _Extent(), ctypes.c_int32()
        self.setters: list[tuple[Any, ...]] = []

    def add_argument(self, kernel: cl.Kernel, number: int) -> None:
        if _opencl_library():
            handle, length = ctypes.c_void_p(kernel.int_ptr), ctypes.c_size_t(ctypes.sizeof(self.scalar))
            self.setters.append((handle, number, length, ctypes.byref(self.scalar)))
        else:
            self.setters.append((kernel, number, self.scalar))


class Launcher:
    """Consecutive launches, each with a kernel object of its own, which keeps its arguments."""

    def __init__(self, queue: cl.CommandQueue, launches: Sequence[Launch], kernels: Sequence[cl.Kernel]) -> None:
        self._queue = queue
        self.is_new = True  # Until its first run, which waits for each launch and shows progress.
        self._all: list[tuple[Any, ...]] = []  # The kernel, size and group, and the arguments of the direct call.
        watches: dict[int, _Watch] = {}
        handle = ctypes.c_void_p
        for (description, live_size, scalars), kernel in zip(launches, kernels, strict=True):
            for number, register in scalars:
                watches.setdefault(register, _Watch()).add_argument(kernel, number)
            if live_size is None:
                size = _Extent(description["global_size"])
            else:
                size = watches.setdefault(live_size, _Watch()).size
            group = (description["local_size"],) if description["local_size"] else None
            call = (
                handle(queue.int_ptr),
                handle(kernel.int_ptr),
                1,
                None,
                size,
                group and _Extent(*group),
                0,
                None,
                None,
            )
            self._all.append((kernel, size, group, call))
        self._watches = [(watch.size, watch.scalar, watch.setters) for watch in watches.values()]
        self._watched = tuple_getter(list(watches))
        self._unknown = (math.nan,) * len(watches)
        self._values: tuple[float, ...] = self._unknown
        library = _opencl_library()
        self._enqueue = library and library.clEnqueueNDRangeKernel
        self._set_argument: Any = library.clSetKernelArg if library else cl.Kernel.set_arg
        self._skip_empty()

    def _skip_empty(self) -> None:
        self._calls = [call for _, size, _, call in self._all if size[0]]
        self._leading = self._calls[:-1]
        self._last = next((launch for launch in reversed(self._all) if launch[1][0]), None)

    def launches(self) -> list[Enqueued]:
        """At the sizes of the latest update, which may be 0."""
        return [(kernel, (size[0],), group) for kernel, size, group, _ in self._all]

    def forget(self) -> None:
        """To be called by whoever else sets the kernels' live arguments."""
        self._values = self._unknown

    def _update(self, registers: Sequence[int]) -> None:
        """Take up those values that have changed."""
        values, previous = self._watched(registers), self._values
        if values == previous:
            return
        self._values = self._unknown  # In case this is interrupted.
        set_argument, may_skip_others = self._set_argument, False
        for value, old, (size, scalar, setters) in zip(values, previous, self._watches, strict=True):
            if value != old:
                size[0] = scalar.value = value
                if not (value > 0 and old > 0):
                    size[0], may_skip_others = max(value, 0), True
                for arguments in setters:
                    if status := set_argument(*arguments):
                        raise DeviceError(f"clSetKernelArg failed with status {status}")
        if may_skip_others:
            self._skip_empty()
        self._values = values

    def enqueue(self, registers: Sequence[int], wants_event: bool = False) -> cl.Event | None:
        """The last launch can bring an event, which spares the device a marker."""
        if self._watches:
            self._update(registers)
        enqueue = self._enqueue
        if self.is_new or not enqueue:
            return self._enqueue_slowly(0)
        for arguments in self._leading if wants_event else self._calls:
            if enqueue(*arguments):
                return self._enqueue_slowly(self._calls.index(arguments))
        if wants_event and self._last:
            kernel, size, group, _ = self._last
            return cl.enqueue_nd_range_kernel(self._queue, kernel, (size[0],), group)
        return None

    def _enqueue_slowly(self, first: int) -> cl.Event | None:
        launches, event = [launch for launch in self.launches() if launch[1][0]][first:], None
        with Progress("Preparing kernels", len(launches) * self.is_new) as progress:  # Some drivers compile only now.
            for launch in launches:
                event = cl.enqueue_nd_range_kernel(self._queue, *launch)
                if self.is_new:
                    event.wait()
                    progress.advance()
        self.is_new = False
        return event
