"""The programs for one kind of batch: one for its first shapes, and others for ranges once those have varied."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...driver.options import Options
from ...frontends.pytorch.graphs import results
from ...frontends.pytorch.symbols import Symbols, allowed_range, symbol_of
from ...ir import Precision
from ...ir.sizes import high
from ...runtime.progress import Progress
from ..memory import Memory
from ..program import Program
from ..ranges import NEEDS_FIXED_SIZES, Ranges, warn_of_fixed_sizes
from .batches import Axis, Batch
from .graph import StepGraph, step_graph
from .setup import Setup, Subject
from .tracing import Trace, trace

_PROGRAMS_KEPT = 8
_LARGEST_BANK = 1 << 30  # Bytes.


@contextmanager
def _without_collections() -> Iterator[None]:
    """A compile makes millions of objects and few cycles, and each full collection would visit PyTorch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Settings(NamedTuple):
    options: Options
    clip_norm: float | None
    memory: Memory


@dataclass(frozen=True, eq=False)
class CompiledStep:
    trace: Trace
    step: StepGraph
    program: Program
    symbols: dict[str, tuple[Axis, int]]  # Where each is found, and its bound.
    scales_loss: bool

    @property
    def loss(self) -> Any:
        """As a fake tensor."""
        return results(self.trace.module)[0].meta["val"]

    def sizes(self, batch: Batch) -> dict[str, int]:
        return {name: batch.shapes[number][axis] for name, ((number, axis), _) in self.symbols.items()}

    def serves(self, batch: Batch) -> bool:
        is_within = all(size <= self.symbols[name][1] for name, size in self.sizes(batch).items())
        return is_within and self.trace.holds_for(batch)


@dataclass
class Family:
    subject: Subject
    setup: Setup
    settings: Settings
    _ranges: Ranges | None = field(default_factory=Ranges)  # Until the model proves to need fixed sizes.
    _programs: list[CompiledStep] = field(default_factory=list)  # The oldest first, whose sizes are the narrowest.
    served: dict[Any, CompiledStep] = field(default_factory=dict)

    def serving(self, batch: Batch, *, explores: bool) -> CompiledStep:
        if batch.shapes not in self.served:
            found = next((x for x in self._programs if x.serves(batch)), None) or self._add(batch, explores)
            self.served[batch.shapes] = found
        return self.served[batch.shapes]

    def _add(self, batch: Batch, explores: bool) -> CompiledStep:
        sizes = {(number, axis): size for number, shape in enumerate(batch.shapes) for axis, size in enumerate(shape)}
        varying = [axis for axis, size in sizes.items() if self._ranges and self._ranges.varies(_name(axis), size)]
        try:
            made = self._compile(batch, varying, explores)
        except NEEDS_FIXED_SIZES as reason:
            if not varying:
                raise
            made, self._ranges = self._compile(batch, [], explores), None
            warn_of_fixed_sizes(reason)
        kept = [old for old in self._programs if not _is_outgrown(old, made)]
        self._programs, self.served = [*kept[1 - _PROGRAMS_KEPT :], made], {}
        return made

    @_without_collections()
    def _compile(self, batch: Batch, varying: Sequence[Axis], explores: bool) -> CompiledStep:
        options, clip_norm, memory = self.settings
        is_half = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.float16
        scales_loss = is_half or options.precision is Precision.FP16
        with Progress("Tracing the step", 2) as progress:
            traced = trace(self.subject, self.setup, batch, varying, explores=explores)
            progress.advance()
            places, extents = {}, {}
            for number, axis in varying:
                size = traced.batch[number].shape[axis]
                if self._ranges and (symbol := symbol_of(size)) is not None and symbol.name not in extents:
                    extents[symbol.name] = self._ranges.extent(_name((number, axis)), *allowed_range(size), symbol.name)
                    places[symbol.name] = (number, axis), high(extents[symbol.name])
            step = step_graph(
                traced,
                self.setup,
                Symbols(extents),
                self.subject.optimiser.param_groups,
                clip_norm=clip_norm,
                scales_loss=scales_loss,
                most_bytes=min(memory.queue.device.max_mem_alloc_size // 2, _LARGEST_BANK),
            )
        return CompiledStep(traced, step, Program(step.graph, options, memory.queue), places, scales_loss)


def _name(axis: Axis) -> str:
    return "axis {1} of tensor {0}".format(*axis)


def _is_outgrown(old: CompiledStep, new: CompiledStep) -> bool:
    """Whether a wider range has taken its place, so that its memory may go."""
    same = bool(old.symbols) and [x[0] for x in old.symbols.values()] == [x[0] for x in new.symbols.values()]
    return same and [x[1] for x in old.symbols.values()] != [x[1] for x in new.symbols.values()]
