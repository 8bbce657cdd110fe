"""A graph built for a device, run on buffers that the caller chooses afresh each time."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from ..driver.compilation import Compilation
from ..driver.options import Options
from ..driver.output import Output
from ..driver.stages import run
from ..ir import Graph
from ..runtime import errors
from ..runtime.executable import Executable
from .memory import Block


class Program:
    """One plan, compiled in memory."""

    def __init__(self, graph: Graph, options: Options, queue: cl.CommandQueue) -> None:
        with Output() as output:
            bundle = run(Compilation.of(graph), options, output, after="specialise", until="describe_bundle").bundle
            self._executable = Executable(queue, bundle.manifest, bundle.kernels, output.weights)
        (self._plan,) = self._executable.plans
        self._executable.prepare(self._plan)
        self._slots = [*self._plan.inputs, *self._plan.outputs]

    def launch(self, blocks: Sequence[Block | None]) -> None:
        """Enqueue one run, given the inputs and then the outputs. An empty tensor has no block."""
        self._executable.check_open()
        for slot, block in zip(self._slots, blocks, strict=True):
            if block:
                slot.point_at(block.buffer, 0)
                if slot.range:
                    self._check_range(block, slot.dtype, *slot.range)
        self._plan.launch()

    def _check_range(self, block: Block, dtype: "np.dtype[np.integer]", low: int, high: int) -> None:
        values = np.empty(block.buffer.size // dtype.itemsize, dtype)
        cl.enqueue_copy(self._executable.queue, values, block.buffer)
        if int(values.min()) < low or int(values.max()) > high:
            raise errors.InputError(f"{dtype} values must lie between {low} and {high}: the device has no such type")
