"""Check and time the candidates for one group on a device, with its caches as a run of the model leaves them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from math import sqrt
from pathlib import Path

import numpy as np
import pyopencl as cl

from ..codegen.types import memory_type
from ..ir import Array, DType
from ..ir.sizes import typical
from ..ir.types import BYTES, arithmetic_dtype, round_up
from ..runtime import memory
from ..schedule.storage import Buffer
from ..targets.timer import require_timer
from ..templates import environment
from .recipes import Memory, Recipe, Scratch
from .rig import Rig

_NOISE = 250_007  # Random elements, repeated to fill a buffer. A prime, so that no two rows are alike.
_PARTIAL_SUMS = 1 << 17
_SECTOR = 32  # Bytes. No cache fetches fewer.
_WORK_GROUP = 128
_TICK = 1e-9


@cache
def _noise(dtype: DType) -> Array:
    """Bytes are levels, and take every value. Wider integers may be indices, and are zero."""
    random = np.random.default_rng(0)
    if dtype in BYTES:
        return random.integers(256, size=_NOISE, dtype=np.uint8).view(dtype)
    return (random.standard_normal(_NOISE) * (arithmetic_dtype(dtype).kind == "f")).astype(dtype)


@cache
def touch_source() -> str:
    return environment().get_template("tuning/touch.cl.j2").render(stride=_SECTOR // 4)


@cache
def _compare_source(dtype: DType) -> str:
    return environment().get_template("tuning/compare.cl.j2").render(type=memory_type(dtype), dtype=dtype)


def _set_arguments(kernel: cl.Kernel, *arguments: cl.Buffer | cl.Image | np.int32) -> None:
    for number, argument in enumerate(arguments):
        kernel.set_arg(number, argument)


class Tools:
    """What all benches share. Between two runs of a layer, the others take `traffic` bytes through the cache."""

    def __init__(self, rig: Rig, traffic: int) -> None:
        require_timer(rig.device)
        self.queue = cl.CommandQueue(rig.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.programs = rig.programs
        self._traffic = max(min(traffic, 2 * rig.own.shared_cache, rig.device.max_mem_alloc_size // 2), _SECTOR)
        self._kernels: dict[str, cl.Kernel] = {}

    def _kernel(self, name: str, source: str) -> cl.Kernel:
        if source not in self._kernels:
            self._kernels[source] = cl.Kernel(self.programs.program(source), name)
        return self._kernels[source]

    def allocate(self, size: int) -> cl.Buffer:
        return memory.allocate(self.queue, size)

    def upload(self, array: Array) -> cl.Buffer:
        buffer = self.allocate(array.nbytes)
        cl.enqueue_copy(self.queue, buffer, array)
        return buffer

    @cached_property
    def _others(self) -> cl.Buffer:
        return self.upload(np.ones(self._traffic, np.uint8))

    def _launch(self, kernel: cl.Kernel, items: int, *arguments: cl.Buffer | np.int32) -> None:
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        group = min(_WORK_GROUP, limit)
        _set_arguments(kernel, *arguments)
        cl.enqueue_nd_range_kernel(self.queue, kernel, (round_up(items, group),), (group,))

    def stir_caches(self, inputs: Iterable[cl.Buffer]) -> None:
        """A layer's weights were last read a whole run ago, and its inputs have just been written."""
        touch = self._kernel("touch", touch_source())
        for buffer in (self._others, *inputs):
            if count := min(buffer.size, self._traffic) // _SECTOR:
                self._launch(touch, count, buffer, np.int32(count), np.int32(0))

    def relative_error(self, actual: cl.Buffer, expected: cl.Buffer, dtype: DType, count: int) -> float:
        items = max(min(_PARTIAL_SUMS, count), 1)
        sums = np.zeros((items + _WORK_GROUP, 2), np.float32)
        compare, partial = self._kernel("compare", _compare_source(dtype)), self.upload(sums)
        self._launch(compare, items, actual, expected, np.int32(count), partial)
        cl.enqueue_copy(self.queue, sums, partial)
        distance, size = sums.sum(0, np.float64)
        return sqrt(distance / max(size, 1e-30))


class Bound:
    """A recipe that is ready to run. It holds the memory that its kernels point at."""

    def __init__(self, tools: Tools, recipe: Recipe, place: Callable[[Memory], cl.Buffer]) -> None:
        self.recipe, self._queue = recipe, tools.queue
        self._buffers = {own: place(own) for own in {own for kernel in recipe for own, _ in kernel.tensors}}
        self._kernels = tools.programs.kernels([kernel.name for kernel in recipe])
        self._images: list[cl.Image] = []
        for built, kernel in zip(self._kernels, recipe, strict=True):
            pairs = zip(kernel.tensors, kernel.pixels, strict=True)
            tensors = [x for (own, base), pixel in pairs for x in (self._argument(own, pixel), np.int32(base))]
            _set_arguments(built, *tensors, *map(np.int32, kernel.scalars))

    def _argument(self, own: Memory, pixel: int) -> cl.Buffer | cl.Image:
        if not pixel:
            return self._buffers[own]
        self._images.append(memory.image_over(self._queue, self._buffers[own], pixel))
        return self._images[-1]

    def run(self) -> list[float]:
        """The seconds that each launch keeps the device busy."""
        events = [
            cl.enqueue_nd_range_kernel(self._queue, built, (own.size,), (own.work_group,) if own.work_group else None)
            for built, own in zip(self._kernels, self.recipe, strict=True)
        ]
        self._queue.finish()
        return [max(event.profile.end - event.profile.start, 1) * _TICK for event in events]


class Bench:
    """`reference` computes `tensors[0]` from the group's inputs, which get random values. Live extents are typical."""

    def __init__(self, tools: Tools, reference: Recipe, tensors: Sequence[Buffer]) -> None:
        self._tools, self._types = tools, tensors
        self._tensors: dict[int, cl.Buffer] = {}
        self._weights: dict[Path, cl.Buffer] = {}
        self.bind(reference).run()
        self._expected = self._tensor(0)
        del self._tensors[0]
        self.drop_weights()

    @property
    def size(self) -> int:
        """The bytes that it holds from one race to the next."""
        return int(self._expected.size + sum(buffer.size for buffer in self._tensors.values()))

    def bind(self, recipe: Recipe) -> Bound:
        return Bound(self._tools, recipe, self._place)

    def drop_weights(self) -> None:
        self._weights.clear()

    def error(self, bound: Bound) -> float:
        """Of one run, relative to the reference."""
        type = self._types[0].type
        self._scramble(0, self._tensor(0))
        bound.run()
        count = type.with_shape(map(typical, type.shape)).size
        return self._tools.relative_error(self._tensor(0), self._expected, type.dtype, count)

    def time(self, bound: Bound) -> list[float]:
        self._tools.stir_caches(buffer for number, buffer in self._tensors.items() if number)
        return bound.run()

    def _place(self, own: Memory) -> cl.Buffer:
        if isinstance(own, Scratch):
            return self._tools.allocate(own.size)
        if isinstance(own, int):
            return self._tensor(own)
        if own not in self._weights:
            self._weights[own] = self._tools.upload(np.fromfile(own, np.uint8))
        return self._weights[own]

    def _tensor(self, number: int) -> cl.Buffer:
        if number not in self._tensors:
            self._tensors[number] = self._tools.allocate(self._types[number].nbytes)
            self._scramble(number, self._tensors[number])
        return self._tensors[number]

    def _scramble(self, number: int, buffer: cl.Buffer) -> None:
        """The same values every time."""
        queue, own = self._tools.queue, self._types[number]
        first = _noise(own.type.dtype)[: own.length]
        cl.enqueue_copy(queue, buffer, first)
        done = first.nbytes
        while count := min(done, own.nbytes - done):
            cl.enqueue_copy(queue, buffer, buffer, src_offset=0, dst_offset=done, byte_count=count)
            done += count
