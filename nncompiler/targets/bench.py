"""Time a device's arithmetic and memory, with the kernels in templates/peak."""

import time

import numpy as np
import pyopencl as cl

from ..runtime import errors, programs
from ..runtime.memory import allocate
from ..templates import environment
from .target import Target
from .timer import duration, has_timer, profiling_queue, repeat_for

_LAUNCH_SECONDS = 0.01  # Long beside the cost of a launch, and far below any watchdog's patience.
_SMALLEST_BUFFER, _LARGEST_BUFFER = 256 << 20, 1 << 30
_SEEDS = 1024
_GPU_WORK_GROUP = 256
_GROUPS_PER_UNIT = 16
_WARP = 32
_MMA_DEPTHS = {"f16": 16, "tf32": 8}  # The k of an m16n8 instruction.


class Bench:
    """Every kernel's result is checked, so that work which a compiler has removed is never counted."""

    def __init__(self, device: cl.Device, target: Target, seconds: float) -> None:
        """Each kernel runs for about `seconds`, and its best launch counts. The target's speeds are not read."""
        self.queue, self.target, self.seconds = profiling_queue(device), target, seconds

    def multiply_adds(self, scalar: str) -> float:
        """Operations a second in `float` or `half`, at the better of a GPU's likely widths."""
        on_cpu, on_gpu = ([16], [2, 8]) if scalar == "half" else ([self.target.vector_width], [1, 4])
        widths = on_cpu if self.target.is_cpu else on_gpu
        chains, unroll = 12, 16  # Enough chains to hide the latency of two pipes, and few enough for 16 registers.
        kernels = {n: self._build("arithmetic", scalar=scalar, width=n, chains=chains, unroll=unroll) for n in widths}
        return max(self._rate(kernel, width, chains * unroll) for width, kernel in kernels.items())

    def tensor_cores(self, operand: str) -> float | None:
        """None if the instruction does not build, as on cards before Ampere."""
        depth, chains, unroll = _MMA_DEPTHS[operand], 8, 4
        try:
            kernel = self._build("mma", operand=operand, depth=depth, chains=chains, unroll=unroll)
        except cl.Error:
            return None
        return self._rate(kernel, 16 * 8 // _WARP, chains * unroll * depth)

    def bandwidth(self, *, is_copy: bool) -> float:
        """Bytes read and written a second, on buffers far larger than the caches."""
        device = self.queue.device
        width, run = (self.target.vector_width, 4096) if self.target.is_cpu else (4, 2 if is_copy else 16)
        kernel = self._build("bandwidth", width=width, run=run, is_copy=is_copy)
        group = self._work_group(kernel)
        wanted = min(max(8 * self.target.shared_cache, _SMALLEST_BUFFER), _LARGEST_BUFFER)
        items = min(wanted, device.max_mem_alloc_size, device.global_mem_size // 4) // (4 * width * run * group) * group
        read, written = items * run * width, items * width * (run if is_copy else 1)
        source, result = self._filled(read, 1), self._filled(written, 0)
        kernel.set_args(source, result)
        seconds = self._best(kernel, items, group)
        self._verify(kernel, result, 1 if is_copy else run)
        return 4 * (read + written) / seconds

    def _rate(self, kernel: cl.Kernel, lanes: int, per_step: int) -> float:
        """Operations a second. In each step, each of a work-item's `lanes` results gains 1 for each multiply-add."""
        group = self._work_group(kernel)
        items = group * self.target.compute_units * _GROUPS_PER_UNIT
        seeds, counts, steps = self._filled(_SEEDS, 0), self._filled(items * lanes, 0), 2
        kernel.set_args(seeds, counts, np.float32(1), np.float32(1), np.int32(steps))
        self._launch(kernel, items, group)
        self._verify(kernel, counts, steps * per_step)
        while steps < 1 << 24 and self._launch(kernel, items, group) < _LAUNCH_SECONDS / 2:
            steps *= 2
            kernel.set_arg(4, np.int32(steps))
        return 2 * items * lanes * steps * per_step / self._best(kernel, items, group)

    def _build(self, name: str, **context: object) -> cl.Kernel:
        source = environment().get_template(f"peak/{name}.cl.j2").render(seeds=_SEEDS, **context)
        return cl.Kernel(programs.Programs(self.queue, {}).program(source), name)

    def _work_group(self, kernel: cl.Kernel) -> int:
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        return 1 if self.target.is_cpu else min(_GPU_WORK_GROUP, self.target.max_work_group, limit)

    def _filled(self, floats: int, value: float) -> cl.Buffer:
        buffer = allocate(self.queue, 4 * floats)
        cl.enqueue_fill_buffer(self.queue, buffer, np.full(1, value, np.float32), 0, buffer.size).wait()
        return buffer

    def _launch(self, kernel: cl.Kernel, items: int, group: int) -> float:
        started = time.perf_counter()
        event = cl.enqueue_nd_range_kernel(self.queue, kernel, (items,), (group,))
        event.wait()
        return duration(event) if has_timer(self.queue.device) else time.perf_counter() - started

    def _best(self, kernel: cl.Kernel, items: int, group: int) -> float:
        return min(self._launch(kernel, items, group) for _ in repeat_for(self.seconds, at_least=3))

    def _verify(self, kernel: cl.Kernel, result: cl.Buffer, expected: int) -> None:
        values = np.empty(result.size // 4, np.float32)
        cl.enqueue_copy(self.queue, values, result)
        if not (values == expected).all():
            wrong = f"gave {values[values != expected][0]} in place of {expected}"
            raise errors.DeviceError(
                f"{self.target.name} cannot be measured: the {kernel.function_name} kernel {wrong}"
            )
