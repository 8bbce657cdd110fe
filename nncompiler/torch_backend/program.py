"""A graph built for a device, run on buffers that the caller chooses afresh each time."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod

import numpy as np
import pyopencl as cl

from ..driver.options import Options
from ..ir import Graph
from ..runtime import errors
from ..runtime.executable import Executable
from ..runtime.progress import Progress
from .caching import compiled
from .memory import Block


class Program:
    """One plan, compiled in memory."""

    def __init__(self, graph: Graph, options: Options, queue: cl.CommandQueue) -> None:
        with Progress("Compiling graphs", 1):
            manifest, kernels, weights = compiled(graph, options)
        self._executable = Executable(queue, manifest, kernels, io.BytesIO(weights))
        (self._plan,) = self._executable.plans
        self._executable.prepare(self._plan)
        self._slots = [*self._plan.inputs, *self._plan.outputs]

    def bind(self, blocks: Sequence[Block | None]) -> None:
        """The inputs and then the outputs. An empty tensor has no block."""
        for slot, block in zip(self._slots, blocks, strict=True):
            if block:
                slot.borrow(block.buffer, block.token)

    def launch(self, blocks: Sequence[Block | None], extents: Mapping[str, int]) -> None:
        """Enqueue one run, given an extent for each dimension by its name."""
        self._executable.check_open()
        self.bind(blocks)
        own = [extents[dim.name] for dim in self._plan.dims]
        for number, slot in enumerate(self._plan.inputs):
            if slot.range and (block := blocks[number]):
                shape = self._plan.input_shapes(self._plan.enter(own))[number]
                self._check_range(block, np.empty(prod(shape), slot.dtype), *slot.range)
        self._plan.launch_at(own)

    def _check_range(self, block: Block, values: np.typing.NDArray[np.integer], low: int, high: int) -> None:
        cl.enqueue_copy(self._executable.queue, values, block.buffer)
        if int(values.min()) < low or int(values.max()) > high:
            reason = "the device has no such type"
            raise errors.InputError(f"{values.dtype} values must lie between {low} and {high}: {reason}")


@contextmanager
def running_on(queue: cl.CommandQueue) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise errors.DeviceError(f"{queue.device.name.strip()} failed to run the model: {error}") from error
