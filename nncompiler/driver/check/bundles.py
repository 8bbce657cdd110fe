"""Run a new bundle against the IR interpreter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ...bundle.manifest import unchained
from ...ir import Array, CompileError, Graph, Precision, Shape, blame, require
from ...ir.interpreter import interpret
from ...ir.printer import format_shapes
from ...runtime.bundle import read_manifest
from ...runtime.errors import InputError
from ...runtime.executable import Executable, open_queue
from ...runtime.plans import Plan
from ...runtime.state import State
from ..compilation import Compilation, Trial, Variant
from .culprits import Replay, first_difference, poison
from .layers import check_layers, is_quantised
from .measures import MARGIN, interpret_roughly, local_error, relative_error
from .trials import next_trial, seeded_trials

_LOUDEST_FLOAT, _LOUDEST_HALF = 1e5, 64  # The wide-ranged inputs, beside the others.
_CALLS = 3  # On one state. It is checked through what the later ones give.


class _Call(NamedTuple):
    trial: Trial
    expected: Mapping[str, Array]


def check_bundle(unit: Compilation, *, directory: Path, precision: Precision, device: str | None) -> Compilation:
    """Each plan is compared with its graph as that was imported, in the form that the device takes."""
    queue, errors = open_queue(device), list[float]()
    with Executable.read(queue, directory, read_manifest(directory)) as executable, ExitStack() as others:
        apart = cache(lambda: others.enter_context(Executable.read(queue, directory, unchained(executable.manifest))))
        form = unit.forms[executable.form] if executable.form else unit
        for variant, plan in zip(form.variants, executable.plans, strict=True):
            assert variant.imported
            own = {precision.for_operands(node.dtype) for node in variant.imported.nodes} | {precision}
            checker = _Checker(form, executable, apart, variant.imported, max(one.bound for one in own))
            executable.prepare(plan)
            loudest = _LOUDEST_HALF if Precision.FP16 in own else _LOUDEST_FLOAT
            for calls in _sequences(variant, loudest, partial(_serves, executable, plan)):
                errors += checker.errors(calls)
    require(errors, "--check found no inputs that the model takes: give it some with --check-inputs")
    return replace(unit, checked=(executable.place, max(errors)))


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
    executable: Executable
    apart: Callable[[], Executable]  # The same with its chains taken apart.
    reference: Graph
    tolerance: float

    def errors(self, calls: Sequence[_Call]) -> Iterator[float]:
        """The largest of each call. Raises CompileError for one that is too large."""
        state, held = self.executable.new_state(), dict[str, Array]()
        for number, call in enumerate(calls):
            trial, so_far = call.trial, [earlier.trial for earlier in calls[: number + 1]]
            place = f"check failed: for {trial.name}, {format_shapes(trial.feeds)}"
            place += f" in call {number + 1}" * (len(calls) > 1)
            try:
                actual = _run(self.executable, trial, state)
            except InputError as reason:
                require(trial.is_extreme, f"{place}, the bundle refuses them: {reason}")
                return
            if is_quantised(self.reference):
                trial = replace(trial, feeds=trial.feeds | held)
                with blame(place):
                    outputs, error = check_layers(self.reference, self._replay(so_far), trial, actual, self.tolerance)
                held = {input: outputs[output] for output, input in self.reference.state.items()}
                yield error
                continue
            errors = _errors(actual, call, self.reference, self.tolerance)
            for name, error in errors.items():
                if error > self.tolerance:
                    culprit = first_difference(self._replay(so_far), trial.feeds, self.tolerance)
                    raise CompileError(f"{place}, output {name!r} is off by {error:.1e}; {culprit}")
            yield max(errors.values(), default=0.0)

    def _replay(self, trials: Sequence[Trial]) -> Replay:
        """Of the last of these calls on a new state."""
        apart = self.apart()
        state = apart.new_state()
        for trial in trials:
            _run(apart, trial, state)
        shapes = tuple(trials[-1].feeds[port.name].shape for port in self.unit.inputs)
        fits = [(number, fit) for number, plan in enumerate(apart.plans) if (fit := plan.fit(shapes)) is not None]
        number, registers = max(fits, key=lambda pair: apart.plans[pair[0]].is_preferred(pair[1]))
        return Replay(self.unit.plans[number], apart.plans[number], registers, state)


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
        if error > tolerance and (not rough() or error <= MARGIN * local_error(rough()[name], expected)):
            error = 0.0 if call.trial.is_extreme else relative_error(value, expected)
        errors[name] = error
    return errors
