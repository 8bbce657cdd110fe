"""A tuner whose kernels really run and are really checked, but whose times and clock are made up."""

from dataclasses import dataclass, field
from functools import cached_property

from nncompiler.bundle.manifest import unchained
from nncompiler.tuning import decisions, racing
from nncompiler.tuning.bench import Bench
from nncompiler.tuning.entrants import Entrant
from nncompiler.tuning.problems import Problem


@dataclass
class Stopwatch:
    """A kernel takes a second, unless `alone` has a word of its stem or `in_plan` has its algorithm."""

    alone: dict = field(default_factory=dict)
    in_plan: dict = field(default_factory=dict)
    clock: float = 0.0
    count: int = 0  # Of measurements.

    def layer(self, bound):
        self.count += 1
        return [min((s for word, s in self.alone.items() if word in k.stem), default=1.0) for k in bound.recipe]

    def plan(self, manifest):
        launches = [launch for plan in unchained(manifest)["plans"] for launch in plan["launches"]]
        self.count += 1
        return sum(self.in_plan.get(launch.get("algorithm"), 1.0) for launch in launches)


def one_of_each(candidates):
    """The best prediction of each algorithm."""
    found = {}
    for candidate in candidates:
        found.setdefault(candidate.name, candidate)
    return list(found.values())


def fake_tuning(monkeypatch, folder, shortlist=one_of_each):
    """With few candidates, and no choices of the target, since each costs a build."""
    watch, every = Stopwatch(), Problem.candidates.func
    few = cached_property(lambda problem: shortlist(every(problem)))
    few.__set_name__(Problem, "candidates")
    monkeypatch.setenv("NNCOMPILER_CACHE", str(folder / "cache"))
    monkeypatch.delenv("NNCOMPILER_TUNE_SECONDS", raising=False)
    monkeypatch.setenv("NNCOMPILER_BUILD_PROCESSES", "1")
    monkeypatch.setattr(Problem, "candidates", few)
    monkeypatch.setattr(decisions, "target_choices", lambda target, own: ())
    monkeypatch.setattr(racing, "now", lambda: watch.clock)
    monkeypatch.setattr(Bench, "time", lambda bench, bound: watch.layer(bound))
    monkeypatch.setattr(Entrant, "time", lambda entrant, case: watch.plan(entrant.manifest))
    return watch
