"""Which candidates of which layers to time next. It knows settings, predictions and times, and nothing of kernels."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, isfinite, log
from typing import NamedTuple, TypeAlias

import numpy as np

from .decisions import Settings

Family: TypeAlias = tuple[str, ...]

_FAVOURITES = 3  # Of the corrected cost model, which are tried wherever they lie.
_LEADERS, _CLOSE = 2, 1.1  # How many of the fastest have their neighbours tried, and how near the best they must be.
_MOST_IN_A_TURN = 8
_RIDGE = 0.5
_OWN_WEIGHT = 4.0  # Of a layer's own times, beside those of another layer.


class Point(NamedTuple):
    """A candidate. It is predicted for the target, and then for the device's own shape if that differs."""

    settings: Settings
    predicted: tuple[float, ...]

    @property
    def family(self) -> Family:
        """Its algorithm, its multiply, and the names of its other settings."""
        return tuple(value if isinstance(value, str) else name for name, value in self.settings.items())


def _distance(a: Settings, b: Settings) -> float:
    """In ratios, since most settings are sizes. Each that differs at all counts for some more."""
    pairs = ((x, b.get(name, x)) for name, x in a.items())
    numbers = ((x, y) for x, y in pairs if x != y and isinstance(x, int) and isinstance(y, int))
    return sum(0.5 + abs(log((abs(x) + 0.5) / (abs(y) + 0.5))) for x, y in numbers)


@dataclass(eq=False)
class Search:
    """For one problem, which `layers` layers pose. Candidates are known by their numbers, and 0 is the model's pick."""

    points: Sequence[Point]
    layers: int
    seconds: dict[int, float] = field(default_factory=dict)  # Infinite for one that failed or was wrong.
    best: int = 0
    _orders: dict[object, list[int]] = field(default_factory=dict, init=False)

    @cached_property
    def families(self) -> dict[Family, list[int]]:
        found: dict[Family, list[int]] = {}
        for number, point in enumerate(self.points):
            found.setdefault(point.family, []).append(number)
        return found

    @property
    def timed(self) -> list[int]:
        """The fastest first."""
        return sorted((n for n, seconds in self.seconds.items() if isfinite(seconds)), key=self.seconds.__getitem__)

    def near(self, point: Point) -> list[int]:
        """The candidates of its family that have not failed, the nearest first."""
        if (key := tuple(point.settings.items())) not in self._orders:
            self._orders[key] = sorted(
                self.families.get(point.family, ()),
                key=lambda n: (_distance(point.settings, self.points[n].settings), self.points[n].predicted[-1]),
            )
        return [n for n in self._orders[key] if self.seconds.get(n) != inf]

    def neighbours(self, number: int) -> Iterable[int]:
        """For each setting, up and down, the nearest of its family that moves it. Others move along if they must."""
        own, found = self.points[number].settings, dict[tuple[str, bool], int]()
        for n in self.near(self.points[number]):
            for name, value in self.points[n].settings.items():
                if value != own[name]:
                    found.setdefault((name, int(value) > int(own[name])), n)
        return found.values()

    def seeds(self) -> Iterator[int]:
        """The best prediction in each family, however poor it is."""
        for family in self.families.values():
            for view in range(len(self.points[0].predicted)):
                if working := [n for n in family if self.seconds.get(n) != inf]:
                    yield min(working, key=lambda n: self.points[n].predicted[view])

    def frontier(self, estimates: Sequence[float], elsewhere: Iterable[Point]) -> list[int]:
        """All that is still worth timing, the most promising first. `elsewhere` are the winners of other layers."""
        timed = self.timed
        leaders = [n for n in timed[:_LEADERS] if self.seconds[n] <= _CLOSE * self.seconds[timed[0]]]
        found = {0, *self.seeds(), *heapq.nsmallest(_FAVOURITES, range(len(estimates)), key=estimates.__getitem__)}
        found.update(n for leader in {self.best, *leaders} for n in self.neighbours(leader))
        found.update(n for point in elsewhere for n in self.near(point)[:1])
        return sorted(found - self.seconds.keys(), key=lambda n: (n != 0, estimates[n]))


def estimate(searches: Sequence[Search]) -> list[list[float]]:
    """Seconds for every candidate: the cost model, corrected by all that has been timed on any layer.

    A ridge regression on logarithms learns a factor for each family and each value of a setting, and how far the
    predictions can be trusted at all. It sees only how the candidates of a layer differ from one another.
    """
    columns: dict[object, int] = {}
    traits = [
        [[columns.setdefault((x.family, y), len(columns)) for y in (None, *x.settings.items())] for x in search.points]
        for search in searches
    ]
    designs, priors, sums = [], [], []
    for search, own in zip(searches, traits, strict=True):
        predicted, ones = np.log([point.predicted for point in search.points]), np.zeros((len(own), len(columns)))
        for row, places in zip(ones, own, strict=True):
            row[places] = 1
        design, prior, timed = np.hstack([ones, predicted]), predicted[:, -1], search.timed
        errors = np.log([search.seconds[n] for n in timed]) - prior[timed]
        if timed:
            design, prior, errors = design - design[timed].mean(0), prior + errors.mean(), errors - errors.mean()
        designs.append(design)
        priors.append(prior)
        sums.append((design[timed], errors))
    square = sum(x.T @ x for x, _ in sums) + _RIDGE * np.eye(designs[0].shape[1])
    moment = sum(x.T @ y for x, y in sums)
    return [
        np.exp(
            prior + design @ np.linalg.solve(square + _OWN_WEIGHT * x.T @ x, moment + _OWN_WEIGHT * x.T @ y)
        ).tolist()
        if len(y)
        else np.exp(prior + (design - design.mean(0)) @ np.linalg.solve(square, moment)).tolist()
        for design, prior, (x, y) in zip(designs, priors, sums, strict=True)
    ]


def frontiers(searches: Sequence[Search]) -> dict[Search, list[int]]:
    """A family that no layer has timed goes ahead of the estimates, which know nothing of it."""
    known = {search.points[n].family for search in searches for n in search.seconds}
    winners = [search.points[search.best] for search in searches if search.best]
    found = {}
    for search, estimates in zip(searches, estimate(searches) if searches else (), strict=True):
        waiting = search.frontier(estimates, winners)
        unknown = {search.points[n].family: n for n in reversed(waiting) if search.points[n].family not in known}
        found[search] = sorted(waiting, key=lambda n: (n != 0, n not in unknown.values()))
        known |= unknown.keys()
    return found


def deal(waiting: dict[Search, list[int]], count: int) -> dict[Search, list[int]]:
    """About `count` candidates. Each goes to the problem that takes the most time for each that it has had."""
    ratios = [s.seconds[s.best] / s.points[0].predicted[-1] for s in waiting if isfinite(s.seconds.get(s.best, inf))]
    scale = float(np.median(ratios)) if ratios else 1.0
    shares = dict.fromkeys(waiting, 0)

    def need(search: Search) -> float:
        seconds = search.seconds[search.best] if search.timed else scale * search.points[0].predicted[-1]
        return search.layers * seconds / (len(search.seconds) + shares[search] + _MOST_IN_A_TURN / 2)

    while sum(shares.values()) < count:
        hungry = [search for search, share in shares.items() if share < min(len(waiting[search]), _MOST_IN_A_TURN)]
        if not hungry:
            break
        search = max(hungry, key=need)
        shares[search] += 1 if search.seconds or shares[search] else 3  # Its reference must be built too.
    return {search: waiting[search][:share] for search, share in shares.items() if share}
