"""Tune layers one by one, in batches: print on all cores, build on all cores, and then time on a quiet machine."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from math import inf
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pyopencl as cl

from ..ir import CompileError
from ..runtime.errors import DeviceError
from . import racing
from .bench import Bench, Bound, Tools
from .decisions import Winner
from .forks import Forks
from .problems import Problem, stored_settings
from .recipes import Recipe, RecipeWriter
from .rig import Rig
from .search import Point, Search, deal, frontiers
from .winners import Progress, Trial

_FOR_EACH_CORE = 4  # Candidates in a batch. A core that draws a slow build holds up the rest.
_SECONDS_FOR_EACH = 0.004  # That a race goes on for, once it has had its fewest rounds.
_GRACE = 1.0  # Seconds past the deadline, for timing what has been built.
_MOST_FILE_BYTES = 1 << 30
_REFERENCE = -1  # Stands among the numbers of candidates.

_log = logging.getLogger(__name__)


class Layer:
    """A problem, its search and the record of that."""

    def __init__(self, problem: Problem, progress: Progress) -> None:
        self.problem, self.progress = problem, progress
        self.recipes: dict[int, Recipe] = {}
        self.bench: Bench | None = None

    @cached_property
    def search(self) -> Search:
        """It goes on from the stored trials. An earlier release's winner is one more seed."""
        problem, progress = self.problem, self.progress
        points = [
            Point(stored_settings(found), tuple(map(found.expected_seconds, problem.views)))
            for found in problem.candidates
        ]
        known = [(trial["settings"], trial["score"]) for trial in progress.trials] + [(x, inf) for x in progress.failed]
        seconds = {n: score for settings, score in known for n, x in enumerate(points) if x.settings == settings}
        won = progress.winner and progress.winner.settings
        return Search(
            points, len(problem.nodes), seconds, next((n for n, x in enumerate(points) if x.settings == won), 0)
        )

    def record(self, runs: Mapping[int, Sequence[Sequence[float]]], scores: Mapping[int, Sequence[float]]) -> None:
        """Take in a race: for each candidate and round, the seconds of each launch, and those of the whole."""
        search, progress = self.search, self.progress
        if scores:
            fastest = min(scores, key=lambda number: median(scores[number]))
            search.best = racing.champion(scores, search.best if search.best in scores else fastest)
        search.seconds |= {number: median(own) for number, own in scores.items()}
        new = [self._trial(number, own) for number, own in runs.items()]
        progress.failed = [dict(search.points[n].settings) for n, seconds in search.seconds.items() if seconds == inf]
        outdated = [*progress.failed, *(trial["settings"] for trial in new)]
        progress.trials = [*(trial for trial in progress.trials if trial["settings"] not in outdated), *new]
        progress.is_searched, progress.winner = True, None
        if search.best in search.timed:
            rivals = search.points[0].settings, search.points[search.best].settings
            is_chained = any(trial["is_chained"] for trial in progress.trials if trial["settings"] in rivals)
            gain = search.seconds[0] / search.seconds[search.best] if 0 in search.timed else 1.0
            progress.winner = Winner(rivals[1], gain, is_chained, is_repair=search.seconds.get(0) == inf)

    def _trial(self, number: int, runs: Sequence[Sequence[float]]) -> Trial:
        point, recipe = self.search.points[number], self.recipes[number]
        multiply = getattr(self.problem.candidates[number].at_samples(self.problem.views[0])[0], "multiply", None)
        return {
            "settings": point.settings,
            "gemm": multiply and asdict(multiply.gemm),
            "layers": self.search.layers,
            "predicted": point.predicted[0],
            "launches": [[kernel.stem, median(own)] for kernel, *own in zip(recipe, *runs, strict=True)],
            "is_chained": any(kernel.is_chained for kernel in recipe),
            "score": self.search.seconds[number],
        }


class LayerTuner:
    def __init__(self, rig: Rig, layers: Sequence[Layer], traffic: int) -> None:
        """A run of the model takes `traffic` bytes through the cache."""
        self._tools = Tools(rig, traffic)
        self._rig, self._layers = rig, {layer.search: layer for layer in layers}
        self._numbers = {layer: number for number, layer in enumerate(layers)}

    def run(self, deadline: float) -> None:
        """Until no layer has anything left to try, or until no further batch would end by the deadline."""
        rig, layers = self._rig, list(self._numbers)
        with TemporaryDirectory(dir=rig.folder) as folder:
            writer = RecipeWriter(Path(folder), layers[0].problem.views[0])
            with Forks(partial(_print, writer, layers), rig.pool.count) as forks:
                size = 2 * rig.pool.count
                while (waiting := self._waiting()) and size and (started := racing.now()) < deadline:
                    timed = sum(len(layer.progress.trials) for layer in layers)
                    rig.report(f"{len(waiting)} layers to go, {timed} candidates timed")
                    batch = {self._layers[search]: own for search, own in deal(waiting, size).items()}
                    self._run_batch(batch, forks, deadline)
                    count, ended = sum(map(len, batch.values())), racing.now()
                    each = max(ended - started, 1e-9) / max(count, rig.pool.count)
                    size = int(min(_FOR_EACH_CORE * rig.pool.count, max(deadline - ended, 0) / each))
                    size *= size >= rig.pool.count / 2  # Fewer would take as long.
                    self._make_room(Path(folder))
        for layer in layers:
            layer.bench, layer.recipes = None, {}

    def _waiting(self) -> dict[Search, list[int]]:
        found = frontiers(list(self._layers))
        for search, layer in self._layers.items():
            if layer.progress.is_searched and layer.progress.is_finished != (not found[search]):
                layer.progress.is_finished = not found[search]
                self._rig.store.remember(layer.problem.key, layer.progress)
        return {search: own for search, own in found.items() if own}

    def _run_batch(
        self, batch: Mapping[Layer, list[int]], forks: Forks[tuple[int, int], Recipe], deadline: float
    ) -> None:
        """Each layer's best so far runs again, since only times from one race can be compared."""
        fields = {layer: list(dict.fromkeys([layer.search.best, *own])) for layer, own in batch.items()}
        due = [(layer, n) for layer, own in fields.items() for n in [_REFERENCE] * (not layer.bench) + own]
        due = [(layer, number) for layer, number in due if number not in layer.recipes]
        started = racing.now()
        printed = [forks.submit((self._numbers[layer], number)) for layer, number in due]
        for (layer, number), result in zip(due, printed, strict=True):
            if (recipe := result(deadline)) is None:
                return
            layer.recipes[number] = recipe
        building = racing.now()
        self._rig.build({kernel.name: kernel.source for layer, number in due for kernel in layer.recipes[number]})
        timing = racing.now()
        for layer, numbers in fields.items():
            if racing.now() < deadline + _GRACE:
                self._race(layer, numbers, deadline + _GRACE)
                self._rig.store.remember(layer.problem.key, layer.progress)
        spans = building - started, timing - building, racing.now() - timing
        _log.info("%d candidates took %.1f s to print, %.1f s to build and %.1f s to time", len(due), *spans)

    def _race(self, layer: Layer, numbers: Sequence[int], deadline: float) -> None:
        bench = layer.bench = layer.bench or Bench(self._tools, layer.recipes[_REFERENCE], list(layer.problem.tensors))
        runs: dict[int, list[list[float]]] = {}

        def score(number: int, bound: Bound) -> float:
            runs.setdefault(number, []).append(bench.time(bound))
            return sum(runs[number][-1]) + sum(kernel.overhead for kernel in bound.recipe)

        entrants = {}
        for number in numbers:
            if bound := self._checked(layer, bench, number):
                entrants[number] = partial(score, number, bound)
            else:
                layer.search.seconds[number] = inf
            if racing.now() >= deadline:
                break
        until = racing.now() + _SECONDS_FOR_EACH * len(entrants)
        scores = racing.race(entrants, until, kept=[layer.search.best])
        layer.record(runs, scores)
        bench.drop_weights()

    def _checked(self, layer: Layer, bench: Bench, number: int) -> Bound | None:
        """If it builds, runs and is right."""
        problem, recipe = layer.problem, layer.recipes[number]
        tolerance = problem.precision.for_operands(problem.builder.result.buffer.type.dtype).bound
        try:
            bound = bench.bind(recipe)
            return bound if recipe and bench.error(bound) <= tolerance else None
        except (cl.Error, DeviceError):
            return None

    def _make_room(self, folder: Path) -> None:
        """Whatever is dropped here is made again if it is needed."""
        held = 0
        for layer in self._numbers:
            size = layer.bench.size if layer.bench and not layer.progress.is_finished else inf
            if held + size <= self._rig.memory:
                held += int(size)
            else:
                layer.bench = None
        files = list(folder.iterdir())
        if sum(file.stat().st_size for file in files) > _MOST_FILE_BYTES:
            for file in files:
                file.unlink()
            for layer in self._numbers:
                layer.recipes.clear()


def _print(writer: RecipeWriter, layers: Sequence[Layer], place: tuple[int, int]) -> Recipe:
    """It is empty for a candidate that the target cannot take."""
    problem, number = layers[place[0]].problem, place[1]
    if number == _REFERENCE:
        return writer.recipe(problem.reference, problem.tensors)
    try:
        return writer.recipe(problem.launches(problem.candidates[number]), problem.tensors)
    except CompileError:
        return []
