"""A graph built for a device, run on buffers that the caller chooses afresh each time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyopencl as cl

from ..driver.compiler import write_bundle
from ..driver.options import Options
from ..driver.specialise import Variant
from ..frontends.saved import SavedModel
from ..ir import Graph
from ..runtime import errors, model
from .memory import Block


class Program(model.Model):
    """The runner of an ordinary bundle with one plan. It has read all its files by the time that they are deleted."""

    def __init__(self, graph: Graph, options: Options, queue: cl.CommandQueue) -> None:
        with tempfile.TemporaryDirectory(prefix="nncompiler-") as folder:
            write_bundle(SavedModel(graph), [Variant(graph, 0)], Path(folder), options)
            super().__init__(queue=queue, bundle=folder)
        (self.plan,) = self._plans
        self._prepare(self.plan)
        self._slots = [*self.plan.inputs, *self.plan.outputs]

    def __del__(self) -> None:
        """Every run has been waited for, so there is nothing to close."""

    def launch(self, blocks: Sequence[Block | None]) -> None:
        """Enqueue one run, given the inputs and then the outputs. An empty tensor has no block."""
        self._check_open()
        for slot, block in zip(self._slots, blocks, strict=True):
            if block:
                slot.point_at(block.buffer, 0)
                if slot.range:
                    self._check_range(block, slot.dtype, *slot.range)
        self.plan.launch()

    def _check_range(self, block: Block, dtype: "np.dtype[np.integer]", low: int, high: int) -> None:
        values = np.empty(block.buffer.size // dtype.itemsize, dtype)
        cl.enqueue_copy(self.queue, values, block.buffer)
        if int(values.min()) < low or int(values.max()) > high:
            raise errors.InputError(f"{dtype} values must lie between {low} and {high}: the device has no such type")
