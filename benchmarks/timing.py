"""Timing several runtimes in one process, by the host's clock, without their disturbing one another."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Timing:
    """The median time of a call in each round, in milliseconds."""

    rounds_ms: tuple[float, ...]

    @property
    def ms(self) -> float:
        return median(self.rounds_ms)

    @property
    def spread(self) -> float:
        """Half the range of the rounds, relative to their median."""
        return (max(self.rounds_ms) - min(self.rounds_ms)) / 2 / self.ms


@dataclass(frozen=True)
class Schedule:
    """Each function gets `seconds` in all, divided among `rounds`, and at least one call in each."""

    rounds: int
    seconds: float
    clock: Callable[[], float] = time.perf_counter

    def alternate(self, functions: Sequence[Callable[[], object]]) -> list[Timing]:
        """Time the functions in turns, so that a drift in the machine's speed reaches them all alike."""
        rounds = [[self._turn(function) for function in functions] for _ in range(self.rounds)]
        return [Timing(times) for times in zip(*rounds, strict=True)]

    def _turn(self, function: Callable[[], object]) -> float:
        wait_until_idle()
        deadline = self.clock() + self.seconds / self.rounds
        samples: list[float] = []
        while not samples or self.clock() < deadline:
            start = self.clock()
            function()
            samples.append(self.clock() - start)
        return 1000 * median(samples[1:] or samples)  # The first call finds its threads asleep and its caches cold.


def wait_until_idle(interval: float = 0.02, patience: float = 1.0) -> None:
    """Sleep until no thread of this process is busy, or for `patience` seconds.

    A runtime's worker threads spin for a while after a call, in the hope of more work, and would take cores from the
    runtime that is timed next.
    """
    for _ in range(round(patience / interval)):
        used = time.process_time()
        time.sleep(interval)
        if time.process_time() - used < interval / 10:
            return
