"""The course of one `--tune`: whole plans, the layers of the best one, and then whole plans with their winners.

Plans come first because their choices decide which layers there are, and none is yet favoured by having been tuned.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from math import isnan
from pathlib import Path
from tempfile import TemporaryDirectory

import pyopencl as cl
from rich.console import Console
from rich.live import Live

from ..ir import CompileError, require
from ..runtime.errors import DeviceError
from ..targets import Target
from . import racing
from .bench import touch_source
from .decisions import Decisions, Value, Winner
from .layers import Layer, LayerTuner
from .plans import PlanTuner, untried
from .pool import BuildPool
from .problems import find_problems, views_of
from .rig import Rig
from .subject import Subject
from .winners import Verdict

_BUDGET_SECONDS = 300.0
_SHARE_OF_PLANS = 0.25  # Of the budget, before any layer is tuned.
_HEATS_KEPT_BACK = 1.3  # For the race of the layers' winners.


def find_decisions(subject: Subject, device: cl.Device, own: Target) -> Decisions:
    """The best that have beaten the untuned bundle, in this run or an earlier one. `own` describes the device."""
    budget, console = _budget(), Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    deadline = racing.now() + budget
    with ExitStack() as stack:
        live = Live(console=console, auto_refresh=False, transient=True)  # A thread would not survive the forks.
        if console.is_terminal:
            stack.enter_context(live)

        def report(status: str) -> None:
            if console.is_terminal:
                live.update(f"Tuning, {max(deadline - racing.now(), 0):.0f} s left: {status}", refresh=True)

        folder = Path(stack.enter_context(TemporaryDirectory(prefix="nncompiler-")))
        tuner = _Tuner(Rig(device, own, stack.enter_context(BuildPool(device)), folder, report), subject)
        try:
            tuner.run(deadline, budget)
        except (cl.Error, DeviceError) as error:  # In a reference, or in what had already run once.
            raise CompileError(f"cannot tune for target {subject.target.name!r} on {own.name}: {error}") from None
    for line in tuner.summary():
        console.print(line)
    return tuner.decisions


def _budget() -> float:
    text = os.environ.get("NNCOMPILER_TUNE_SECONDS")
    try:
        seconds = float(text or _BUDGET_SECONDS)
    except ValueError:
        raise CompileError(f"NNCOMPILER_TUNE_SECONDS must be a number, not {text!r}") from None
    require(not isnan(seconds), f"NNCOMPILER_TUNE_SECONDS must be a number, not {text!r}")
    return min(seconds, 1e9)


class _Tuner:
    def __init__(self, rig: Rig, subject: Subject) -> None:
        self._rig, self._subject, self._views = rig, subject, views_of(subject.target, rig.own)
        self._verdict = rig.store.recall_verdict(subject.key) or Verdict()
        self._known: dict[str, Layer] = {}  # Of any plan that has led.
        self._surveyed: Decisions | None = None
        self._keys: list[list[str]] = []  # Of the problems in each of its plans.
        self._is_raceable, self._rejected = True, 0

    def run(self, deadline: float, budget: float) -> None:
        self._survey()
        if self._is_finished or racing.now() >= deadline:
            return
        self._rig.report("the untuned plan")
        with PlanTuner(self._rig, self._subject, self._verdict) as plans:
            plans.order(self._winners, self._offered)
            self._rig.pool.build([touch_source()])  # Its processes start meanwhile.
            if not plans.field.start(deadline):
                self._is_raceable = racing.now() >= deadline
                return
            early = min(racing.now() + _SHARE_OF_PLANS * budget, deadline - 2 * plans.field.heat_seconds)
            if plans.field.room(early) and not self._are_layers_finished:
                self._run_plans(plans, early)
            while not self._is_finished:
                before, until = self._state(), deadline - _HEATS_KEPT_BACK * plans.field.heat_seconds
                if not self._are_layers_finished and racing.now() < until:
                    LayerTuner(self._rig, self._layers, self._subject.traffic).run(until)
                self._run_plans(plans, deadline)
                if self._state() == before or not plans.field.room(deadline):
                    return

    def _run_plans(self, plans: PlanTuner, deadline: float) -> None:
        plans.run(self._winners, self._digest, self._offered, deadline)
        self._rejected = len(plans.field.rejected)
        self._survey()

    def _survey(self) -> None:
        """Schedule the leading plan, which shows its layers and its choices."""
        if self._surveyed != (decisions := Decisions(self._verdict.leading)):
            self._surveyed, schedules = decisions, self._subject.schedule(decisions)
            found = [find_problems([schedule], self._views, self._subject.conv) for schedule in schedules]
            self._keys = [[problem.key for problem in problems] for problems in found]
            for problem in find_problems(schedules, self._views, self._subject.conv):
                if problem.key not in self._known:
                    self._known[problem.key] = Layer(problem, self._rig.store.recall(problem.key))

    @property
    def _layers(self) -> list[Layer]:
        """Those of the leading plan."""
        return [self._known[key] for key in dict.fromkeys(key for keys in self._keys for key in keys)]

    @property
    def _winners(self) -> dict[str, Winner]:
        """With those of layers that only an earlier leader had, since a change may bring them back."""
        own = {key: winner for key, layer in self._known.items() if (winner := layer.progress.winner)}
        return {**self._verdict.decisions.winners, **own}

    @property
    def _offered(self) -> dict[str, list[Value]]:
        decisions = Decisions(self._verdict.leading, self._winners)
        for number, keys in enumerate(self._keys):
            decisions.winners_among(keys, number)
        return {**(self._surveyed or decisions).offered, **decisions.offered}

    @property
    def _digest(self) -> str:
        """Of the leading plan's winners."""
        won = {layer.problem.key: winner.settings for layer in self._layers if (winner := layer.progress.winner)}
        return hashlib.sha256(json.dumps(won, sort_keys=True).encode()).hexdigest()

    @property
    def _are_layers_finished(self) -> bool:
        return all(layer.progress.is_finished for layer in self._layers)

    @property
    def _is_finished(self) -> bool:
        is_raced = self._verdict.raced == self._digest and not untried(self._offered, self._verdict)
        return is_raced and self._are_layers_finished

    def _state(self) -> object:
        """It changes with any progress."""
        counts = [(len(layer.progress.trials), len(layer.progress.failed)) for layer in self._layers]
        return counts, self._verdict.raced, len(self._verdict.tried)

    @property
    def decisions(self) -> Decisions:
        """Until a race says otherwise, an earlier release's winners are followed, as it followed them."""
        if self._verdict != Verdict():
            return Decisions(self._verdict.decisions.taken, self._verdict.decisions.winners)
        return Decisions({}, {key: x for key, x in self._winners.items() if not self._known[key].progress.is_searched})

    def summary(self) -> Iterator[str]:
        verdict, layers = self._verdict, self._layers
        if not self._is_raceable:
            yield "Not tuned: the model refuses seeded inputs, so its plans cannot be timed"
            return
        if verdict.seconds:
            gains = (f"{old / new:.2f}x ({old * 1e3:.3g} to {new * 1e3:.3g} ms)" for old, new in verdict.seconds)
            yield f"Tuning gained {', '.join(gains)}"
        elif verdict.decisions.winners:
            yield "Tuning replaced kernels that give wrong results on this device, so there is no gain to measure"
        elif verdict != Verdict() or self._is_finished:
            yield "Tuning found nothing faster than the cost model's plan"
        if self._rejected and (verdict.seconds or not verdict.decisions.winners):
            yield f"It rejected {self._rejected} plan(s) whose outputs were not those of the cost model's"
        if not self._is_finished:
            waiting = sum(not (layer.progress.winner or layer.progress.is_finished) for layer in layers)
            left = f"{waiting} of {len(layers)} layers untuned" if waiting else "more to try"
            yield f"Out of time with {left}; another --tune goes on from here"
