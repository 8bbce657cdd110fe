"""Check and time the candidates for one group on a device."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from math import sqrt
from statistics import median

import numpy as np
import pyopencl as cl

from ..codegen.kernels import KERNEL_NAME, print_kernel
from ..codegen.types import memory_type
from ..ir import Array, DType
from ..ir.sizes import typical
from ..ir.types import BYTES, arithmetic_dtype
from ..schedule.launch import Body, Launch
from ..schedule.storage import Buffer
from ..templates import environment

Build = Callable[[str], cl.Program]

_NOISE = 250_007  # Random elements, repeated to fill a buffer. A prime, so that no two rows are alike.
_PARTIAL_SUMS = 1 << 17
_FEWEST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 3, 15, 0.003


@cache
def _noise(dtype: DType) -> Array:
    """Bytes are levels, and take every value. Wider integers may be indices, and are zero."""
    random = np.random.default_rng(0)
    if dtype in BYTES:
        return random.integers(256, size=_NOISE, dtype=np.uint8).view(dtype)
    return (random.standard_normal(_NOISE) * (arithmetic_dtype(dtype).kind == "f")).astype(dtype)


def _set_arguments(kernel: cl.Kernel, *arguments: cl.Buffer | np.int32) -> None:
    for number, argument in enumerate(arguments):
        kernel.set_arg(number, argument)


class Bench:
    """`reference` computes `result` from the group's inputs, which get random values. Live extents are typical."""

    def __init__(self, queue: cl.CommandQueue, build: Build, reference: Sequence[Launch[Body]], result: Buffer) -> None:
        self._queue, self._build, self._result = queue, build, result
        self._constants: dict[Hashable, cl.Buffer] = {}
        tensors = {buffer for launch in reference for buffer in launch.buffers if not buffer.constant}
        self._tensors = {buffer: self._allocate(buffer.nbytes) for buffer in tensors}
        for buffer in tensors:
            self._scramble(buffer)
        self._run(self._bind(reference)[0])
        self._expected, self._tensors[result] = self._tensors[result], self._allocate(result.nbytes)

    def measure(self, launches: Sequence[Launch[Body]]) -> tuple[float, list[float]]:
        """The relative error against the reference, and the seconds that each launch keeps the device busy."""
        kernels, _scratch = self._bind(launches)
        self._scramble(self._result)
        self._run(kernels)
        error = self._error()
        runs: list[list[float]] = []
        while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and sum(map(sum, runs)) < _ENOUGH_SECONDS):
            runs.append(self._run(kernels))
        return error, [median(times) for times in zip(*runs, strict=True)]

    def _allocate(self, size: int) -> cl.Buffer:
        return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)

    def _upload(self, array: Array) -> cl.Buffer:
        return cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ascontiguousarray(array))

    def _scramble(self, buffer: Buffer) -> None:
        """The same values every time."""
        memory, first = self._tensors[buffer], _noise(buffer.type.dtype)[: buffer.length]
        cl.enqueue_copy(self._queue, memory, first)
        done = first.nbytes
        while count := min(done, buffer.nbytes - done):
            cl.enqueue_copy(self._queue, memory, memory, src_offset=0, dst_offset=done, byte_count=count)
            done += count

    def _bind(
        self, launches: Sequence[Launch[Body]]
    ) -> tuple[list[tuple[cl.Kernel, Launch[Body]]], dict[Buffer, cl.Buffer]]:
        """Kernels with their arguments set, and the scratch memory that must outlive them."""
        scratch: dict[Buffer, cl.Buffer] = {}

        def memory(buffer: Buffer) -> cl.Buffer:
            if constant := buffer.constant:
                if constant.key not in self._constants:
                    self._constants[constant.key] = self._upload(np.concatenate(list(constant.pieces()), None))
                return self._constants[constant.key]
            if buffer not in self._tensors and buffer not in scratch:
                scratch[buffer] = self._allocate(buffer.nbytes)
            return self._tensors[buffer] if buffer in self._tensors else scratch[buffer]

        kernels = []
        for launch in launches:
            kernel = cl.Kernel(self._build(print_kernel(launch.code, launch.grid.work_group)), KERNEL_NAME)
            tensors = [x for buffer, base in launch.buffers.items() for x in (memory(buffer), np.int32(base))]
            _set_arguments(kernel, *tensors, *(np.int32(typical(value)) for value in launch.scalars.values()))
            kernels.append((kernel, launch))
        return kernels, scratch

    def _run(self, kernels: Sequence[tuple[cl.Kernel, Launch[Body]]]) -> list[float]:
        events = []
        for kernel, launch in kernels:
            group = (launch.grid.work_group,) if launch.grid.work_group else None
            events.append(cl.enqueue_nd_range_kernel(self._queue, kernel, (typical(launch.grid.size),), group))
        cl.wait_for_events(events)
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def _error(self) -> float:
        type = self._result.type.with_shape(map(typical, self._result.type.shape))
        source = (
            environment().get_template("tuning/compare.cl.j2").render(type=memory_type(type.dtype), dtype=type.dtype)
        )
        sums = np.empty((min(_PARTIAL_SUMS, type.size), 2), np.float32)
        memory = self._allocate(sums.nbytes)
        compare = cl.Kernel(self._build(source), "compare")
        _set_arguments(compare, self._tensors[self._result], self._expected, np.int32(type.size), memory)
        cl.enqueue_nd_range_kernel(self._queue, compare, (len(sums),), None)
        cl.enqueue_copy(self._queue, sums, memory)
        distance, size = sums.sum(0, np.float64)
        return sqrt(distance / max(size, 1e-30))
