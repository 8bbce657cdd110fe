"""Run a new bundle against the IR interpreter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...bundle.manifest import unchained
from ...ir import Array, CompileError, Graph, Precision, Shape, blame, require
from ...ir.interpreter import interpret
from ...ir.printer import format_shapes
from ...ir.types import FLOAT16
from ...runtime.bundle import read_manifest
from ...runtime.errors import InputError
from ...runtime.executable import Executable, open_queue
from ...runtime.plans import Plan
from ...runtime.state import State
from ..compilation import Compilation, Trial, Variant
from .culprits import first_difference, poison
from .measures import interpret_roughly, local_error, relative_error
from .trials import next_trial, seeded_trials

_LOUDEST_FLOAT, _LOUDEST_HALF = 1e5, 64  # The wide-ranged inputs, beside the others.
_MARGIN = 4  # Over the error of one rough run, which is only a sample.
_CALLS = 3  # On one state. It is checked through what the later ones give.


class _Call(NamedTuple):
    trial: Trial
    expected: Mapping[str, Array]


def check_bundle(unit: Compilation, *, directory: Path, precision: Precision, device: str | None) -> Compilation:
    """Each plan is compared with its graph as that was imported."""
    queue, errors = open_queue(device), list[float]()
    with Executable.read(queue, directory, read_manifest(directory)) as executable:
        for variant, plan in zip(unit.variants, executable.plans, strict=True):
            assert variant.imported
            own = Precision.FP16 if any(node.dtype == FLOAT16 for node in variant.imported.nodes) else precision
            checker = _Checker(unit, directory, executable, variant.imported, own.bound)
            executable.prepare(plan)
            loudest = _LOUDEST_HALF if own.storage == FLOAT16 else _LOUDEST_FLOAT
            for calls in _sequences(variant, loudest, partial(_serves, executable, plan)):
                errors += checker.errors(calls)
    require(errors, "--check found no inputs that the model takes: give it some with --check-inputs")
    return replace(unit, checked=(queue.device.name.strip(), max(errors)))


def _serves(executable: Executable, plan: Plan, shapes: Mapping[str, Shape]) -> bool:
    try:
        return plan in executable.runs(shapes)
    except InputError:  # Running them will tell of it.
        return True


def _sequences(
    variant: Variant, loudest: float, serves: Callable[[Mapping[str, Shape]], bool]
) -> Iterator[list[_Call]]:
    """Each starts with a new state. Seeded inputs that the model refuses, as by passing a bound, are left out."""
    reference = variant.imported
    assert reference
    for trial in (trial for trial in variant.trials if serves({name: x.shape for name, x in trial.feeds.items()})):
        with blame(trial.name):
            calls = [_Call(trial, interpret(reference, trial.feeds))]
        yield calls
    following: Trial | None
    for first in seeded_trials(variant.graph, loudest, serves):
        calls, following = [], first
        with suppress(CompileError):
            while following and len(calls) < _CALLS:
                calls.append(_Call(following, interpret(reference, following.feeds)))
                following = next_trial(variant.graph, *calls[-1], seed=len(calls))
        yield calls


@dataclass(frozen=True)
class _Checker:
    unit: Compilation
    directory: Path
    executable: Executable
    reference: Graph
    tolerance: float

    def errors(self, calls: Sequence[_Call]) -> Iterator[float]:
        """The largest of each call. Raises CompileError for one that is too large."""
        state = self.executable.new_state()
        for number, call in enumerate(calls):
            trial = call.trial
            place = f"check failed: for {trial.name}, {format_shapes(trial.feeds)}"
            place += f" in call {number + 1}" * (len(calls) > 1)
            try:
                actual = _run(self.executable, trial, state)
            except InputError as reason:
                require(trial.is_extreme, f"{place}, the bundle refuses them: {reason}")
                return
            errors = _errors(actual, call, self.reference, self.tolerance)
            for name, error in errors.items():
                if error > self.tolerance:
                    culprit = self._culprit([earlier.trial for earlier in calls[: number + 1]])
                    raise CompileError(f"{place}, output {name!r} is off by {error:.1e}; {culprit}")
            yield max(errors.values(), default=0.0)

    def _culprit(self, trials: Sequence[Trial]) -> str:
        feeds = trials[-1].feeds
        with Executable.read(self.executable.queue, self.directory, unchained(self.executable.manifest)) as apart:
            state = apart.new_state()
            for trial in trials:
                _run(apart, trial, state)
            shapes = tuple(feeds[port.name].shape for port in self.unit.inputs)
            fits = [(number, fit) for number, plan in enumerate(apart.plans) if (fit := plan.fit(shapes)) is not None]
            number, registers = max(fits, key=lambda pair: apart.plans[pair[0]].is_preferred(pair[1]))
            return first_difference(self.unit.plans[number], apart.plans[number], registers, feeds, self.tolerance)


def _run(executable: Executable, trial: Trial, state: State) -> dict[str, Array]:
    for plan in executable.plans:
        poison(plan)
    return executable.run({spec.name: trial.feeds[spec.name] for spec in executable.inputs}, state)


def _errors(actual: Mapping[str, Array], call: _Call, reference: Graph, tolerance: float) -> dict[str, float]:
    """For each output. Ordinary inputs answer for their relative error. The rest counts unless rounding explains it."""

    @cache
    def rough() -> Mapping[str, Array]:
        try:
            return interpret_roughly(reference, call.trial.feeds, tolerance)
        except CompileError:  # Rounding took an extent past its bound.
            return {}

    errors = {}
    for name, value in actual.items():
        expected = call.expected[name]
        error = local_error(value, expected)
        if error > tolerance and (not rough() or error <= _MARGIN * local_error(rough()[name], expected)):
            error = 0.0 if call.trial.is_extreme else relative_error(value, expected)
        errors[name] = error
    return errors
