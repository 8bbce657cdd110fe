"""Timing rivals in turns, and telling a gain from noise."""

import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from math import inf, sqrt
from statistics import median
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
_LEAST_GAIN, _LARGE_GAIN = 1.01, 1.05
_SLACK = 1.0  # An entrant leaves once its best time is more than 1 + this / rounds times the leader's usual time.


def now() -> float:
    return time.monotonic()


def race(
    entrants: Mapping[K, Callable[[], float]], until: float, kept: Collection[K], latest: float = -inf
) -> dict[K, list[float]]:
    """The seconds that each takes in each round. Drift in the device's speed reaches all alike.

    Those that fall far behind leave early, unless they are `kept`. There are a few rounds however late it is, and
    more until the `latest` while noise leaves a large gain over a kept one in doubt.
    """
    times: dict[K, list[float]] = {key: [] for key in entrants}
    running = list(entrants)
    for rounds in range(1, _MOST_ROUNDS + 1) if running else ():
        for key in running:
            times[key].append(entrants[key]())
        limit = min(median(times[key]) for key in running) * (1 + _SLACK / rounds)
        running = [key for key in reversed(running) if key in kept or min(times[key]) <= limit]
        rivals = ((times[key], times[other]) for key in running for other in kept if other in times)
        is_in_doubt = any(gain(*pair) >= _LARGE_GAIN and not beats(*pair) for pair in rivals)
        if rounds >= _FEWEST_ROUNDS and (len(running) == 1 or now() >= max(until, latest if is_in_doubt else until)):
            break
    return times


def gain(times: Sequence[float], others: Sequence[float]) -> float:
    """How many times as fast the first was as the second, over the rounds that both ran."""
    return median(other / own for own, other in zip(times, others, strict=False))


def beats(times: Sequence[float], others: Sequence[float]) -> bool:
    """Whether the gain is worth having, and it won more rounds than luck explains: a sign test, at two sigma."""
    won = [own < other for own, other in zip(times, others, strict=False)]
    is_sure = len(won) >= _FEWEST_ROUNDS and sum(won) >= len(won) / 2 + sqrt(len(won))
    return is_sure and gain(times, others) >= _LEAST_GAIN


def champion(times: Mapping[K, Sequence[float]], holder: K) -> K:
    """The fastest of those that beat the holder, if any does."""
    better = [key for key in times if beats(times[key], times[holder])]
    return max(better, key=lambda key: gain(times[key], times[holder]), default=holder)
