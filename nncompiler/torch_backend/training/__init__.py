"""`nncompiler.train_step`: forward, loss, backward, clipping and update as one program on the device."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import inf, isfinite
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import torch

from ...driver.options import Options
from ...frontends.pytorch.symbols import evaluate
from ...frontends.pytorch.tensors import widened
from ...ir import require
from ...runtime import devices
from ...runtime.memory import finish
from ..memory import memory_of
from ..program import running_on
from ..specialisation import KEY, draw_key
from .batches import Batch
from .compiled import CompiledStep, Family, Settings
from .graph import NUMBERS, REPORT, batch_port
from .optimisers import Rule, rules_of
from .residence import Residence
from .scaling import LossScale
from .setup import Setup, Subject, survey
from .tracing import Captured

_FAMILIES_KEPT = 4


class _Witness(NamedTuple):
    """All that a step takes for granted and that can change while no tensor is touched."""

    rules: Sequence[Rule] = ()
    settings: tuple[Any, ...] = ()
    identities: Sequence[int] = ()


def _sync_if_alive(reference: "weakref.ref[TrainStep]", *_: object) -> None:
    """Tensors that are on the device keep their step alive."""
    if step := reference():
        step.sync()


class TrainStep:
    """Call it with the model's inputs and then the target, for the loss. Keywords go to the model."""

    def __init__(self, model: Any, loss_function: Any, optimiser: Any, options: Options, clip_norm: Any) -> None:
        require(isinstance(model, torch.nn.Module), f"the model must be an nn.Module, not {type(model).__name__}")
        require(callable(loss_function), f"the loss function must be callable, not {type(loss_function).__name__}")
        is_valid = clip_norm is None or (isinstance(clip_norm, Real) and 0 < float(clip_norm) <= inf)
        require(is_valid, f"clip_norm must be a positive number or None, not {clip_norm!r}")
        rules_of(optimiser)
        self._subject = Subject(getattr(model, "_orig_mod", model), loss_function, optimiser, [])
        self._memory = memory_of(devices.select_device(options.device))
        self._settings = Settings(options, None if clip_norm in (None, inf) else float(clip_norm), self._memory)
        self._families: OrderedDict[Hashable, Family] = OrderedDict()
        self._residence: Residence | None = None
        self._latest: tuple[Hashable, Family] | None = None  # With the kind of batch, while there is a residence.
        self._witness = _Witness()  # As of the residence's first step.
        self._scale, self._lock = LossScale(), threading.RLock()
        hook = partial(_sync_if_alive, weakref.ref(self))
        optimiser.register_state_dict_pre_hook(hook)  # It would hand out its tensors without touching them.
        if self._subject.model is not model:  # That of torch.compile, which must find plain tensors when it is entered.
            model.register_forward_pre_hook(hook)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        batch, generator = Batch(arguments, keywords), torch.get_rng_state()
        with self._lock, running_on(self._memory.queue):
            try:
                return self._step(batch, generator)
            except Exception:
                torch.set_rng_state(generator)
                raise

    def sync(self) -> None:
        """Make the parameters, the buffers and the optimiser's state PyTorch's again, until the next step."""
        with self._lock, running_on(self._memory.queue):
            if self._residence:
                self._residence.end()
            self._residence = self._latest = None

    def _step(self, batch: Batch, generator: Any) -> Any:
        """It first tries the program that served last, and looks for changes only while the device is busy."""
        residence = self._residence
        compiled = self._latest and self._latest[0] == batch.kind and self._latest[1].served.get(batch.shapes)
        report = None
        if residence and compiled and self._can_try(compiled, residence):
            report = self._run(compiled, residence, batch, self._is_unchanged)
        while not (report and compiled and residence and self._stands(compiled, report)):
            compiled, residence = self._prepare(batch)
            torch.set_rng_state(generator)  # Only the run that stands has drawn from it.
            report = self._run(compiled, residence, batch, lambda: True)
        loss = torch.full(compiled.loss.shape, report[0], dtype=compiled.loss.dtype, device="cpu")
        self._subject.optimiser._opt_called = True  # Or a scheduler would warn that it has stepped first.
        residence.accept(self.sync)
        if residence.steps == 1:
            self._witness = self._observe()
        return loss

    def _can_try(self, compiled: CompiledStep, residence: Residence) -> bool:
        """Whether a run would at least find its buffers and its numbers."""
        return compiled.step.banks is residence.banks and rules_of(self._subject.optimiser) == self._witness.rules

    def _stands(self, compiled: CompiledStep, report: Sequence[float]) -> bool:
        loss, norm, *checks = report
        for check, holds in zip(compiled.step.checks, checks, strict=True):
            if not holds:
                raise check.error(check.message)
        return not compiled.scales_loss or self._scale.settles(isfinite(loss), isfinite(norm))

    def _observe(self) -> _Witness:
        subject = self._subject
        return _Witness(rules_of(subject.optimiser), subject.settings(), [*map(id, subject.parts() + subject.state())])

    def _is_unchanged(self) -> bool:
        residence = self._residence
        return bool(residence and residence.steps and self._observe() == self._witness and residence.versions_hold())

    def _prepare(self, batch: Batch, *, explores: bool = True) -> tuple[CompiledStep, Residence]:
        """The banks stay on the device if nothing has changed, and if the program for this batch has the same ones."""
        try:
            if (residence := self._residence) and self._is_unchanged():
                compiled = self._family(residence.setup, batch).serving(batch, explores=explores)
                if compiled.step.banks == residence.banks and self._residence:
                    residence.banks = compiled.step.banks  # So that the next step need not compare them.
                    return compiled, residence
            self.sync()
            setup = survey(self._subject)
            compiled = self._family(setup, batch).serving(batch, explores=explores)
        except Captured as captured:
            self._subject.captured.extend(captured.tensors)
            return self._prepare(batch, explores=False)
        self._residence = Residence(setup, self._subject.optimiser, compiled.step.banks, self._memory)
        return compiled, self._residence

    def _family(self, setup: Setup, batch: Batch) -> Family:
        if not self._latest or self._latest[0] != batch.kind:
            key = setup.key, self._subject.settings(), batch.kind
            self._families.setdefault(key, Family(self._subject, setup, self._settings))
            self._families.move_to_end(key)
            if len(self._families) > _FAMILIES_KEPT:
                self._families.popitem(last=False)
            self._latest = batch.kind, self._families[key]
        return self._latest[1]

    def _run(
        self, compiled: CompiledStep, residence: Residence, batch: Batch, is_valid: Callable[[], bool]
    ) -> list[float] | None:
        """The report, unless the run turns out not to be valid. Nothing has changed until it is accepted."""
        graph, sizes, memory = compiled.step.graph, compiled.sizes(batch), self._memory
        report = np.empty(graph.outputs[REPORT].shape, graph.outputs[REPORT].dtype)
        numbers = np.array([self._scale.value if compiled.scales_loss else 1, *residence.numbers()], report.dtype)
        given = {batch_port(number): widened(x.resolve_neg()).contiguous() for number, x in enumerate(batch.tensors)}
        given |= {name: torch.tensor(evaluate(x, sizes)).float() for name, x in compiled.step.reals.items()}
        given |= {NUMBERS: torch.from_numpy(numbers)} | ({KEY: draw_key()} if KEY in graph.inputs else {})
        names = [name for name in given if name in graph.inputs]
        with memory.lock:
            outputs = {REPORT: memory.pool.take(report.nbytes), **residence.blocks(is_next=True)}
            try:
                sent = dict(zip(names, memory.stream([given[name] for name in names]), strict=True))
                inputs = {**sent, **residence.blocks(is_next=False)}
                compiled.program.launch([*map(inputs.get, graph.inputs), *map(outputs.get, graph.outputs)], sizes)
                memory.queue.flush()
                following = *map(outputs.get, graph.inputs), *map(residence.blocks(is_next=False).get, graph.outputs)
                compiled.program.bind(following)  # Likely as the next step will have them, while the device is busy.
                if not is_valid():
                    return None
                cl.enqueue_copy(memory.queue, report, outputs[REPORT].buffer)
            finally:
                finish(memory.queue)
        return list(map(float, report))
