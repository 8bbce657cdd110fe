"""Checking and then timing one cell, ours beside its peers'."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, isfinite
from pathlib import Path

import numpy as np

from .cells import Cell
from .contenders import Bind, Inference, Network, Peer, Unavailable
from .graph import Floats
from .networks.inputs import Feeds
from .ours import Ours
from .peers.ort import reference
from .timing import Schedule, Timing

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2, "bf16": 5e-2}
DISTINCT_SAMPLES = 4


@dataclass(frozen=True)
class Outcome:
    """How one runtime did. It has no timing if its output was wrong."""

    error: float
    timing: Timing | None


@dataclass(frozen=True)
class Comparison:
    """Each peer has either an outcome, or a reason to be absent."""

    network: str
    batch: int
    ours: Outcome
    peers: Mapping[str, Outcome]
    absent: Mapping[str, str]

    @property
    def right(self) -> bool:
        return all(outcome.timing for outcome in (self.ours, *self.peers.values()))

    def ratio(self, peer: str) -> float | None:
        """The peer's time over ours, or None if either output was wrong."""
        theirs = self.peers[peer].timing
        return theirs.ms / self.ours.timing.ms if theirs and self.ours.timing else None


def prepare(
    cell: Cell, ours: Ours, peers: Mapping[str, Peer], schedule: Schedule, threads: int, folder: Path
) -> Callable[[], Comparison]:
    """Compile and check every side, and return what times those that were right. `threads` is for the reference."""
    network = cell.save(folder)
    feeds, expected = examples(cell, network, threads)
    present, absent = _load(network, peers)
    runtimes = ours.load(network, [cell.batch], all(peer.resident for peer in peers.values())), *present.values()
    inferences = [bind(feeds) for bind in runtimes]
    errors = {inference: _check(inference, expected) for inference in inferences}
    right = [inference for inference, error in errors.items() if error <= TOLERANCES[ours.precision]]

    def measure() -> Comparison:
        timings = dict(zip(right, schedule.alternate([inference.run for inference in right]), strict=True))
        own, *theirs = (Outcome(error, timings.get(inference)) for inference, error in errors.items())
        return Comparison(cell.network, cell.batch, own, dict(zip(present, theirs, strict=True)), absent)

    return measure


def examples(cell: Cell, network: Network, threads: int) -> tuple[Feeds, Floats]:
    """A batch of inputs, and the reference's output for it.

    The reference is slow, so a large batch repeats a few samples. They come in a random order in which neighbours
    differ, so that a runtime which mixes rows up is still caught.
    """
    random, distinct = np.random.default_rng(), min(cell.batch, DISTINCT_SAMPLES)
    samples = cell.architecture.inputs.sample(distinct, random)
    steps = [*[1] * distinct, *random.integers(1, DISTINCT_SAMPLES, cell.batch - distinct)]
    rows = np.cumsum(steps) % distinct
    return {name: array[rows] for name, array in samples.items()}, reference(network, samples, threads)[rows]


def _load(network: Network, peers: Mapping[str, Peer]) -> tuple[dict[str, Bind], dict[str, str]]:
    present, absent = {}, {}
    for name, peer in peers.items():
        try:
            present[name] = peer.load(network)
        except Unavailable as error:
            absent[name] = str(error)
    return present, absent


def _check(inference: Inference, expected: Floats) -> float:
    """The error of the worst row. Over a whole batch, one wrong row could hide among the right ones."""
    inference.run()
    output = inference.output()
    return max(map(relative_error, output, expected)) if output.shape == expected.shape else inf


def relative_error(output: Floats, expected: Floats) -> float:
    """In the L2 norm. It is infinite for an output with a NaN, or of another shape."""
    if output.shape != expected.shape:
        return inf
    error = float(np.linalg.norm(output.astype(np.float64) - expected) / np.linalg.norm(expected))
    return error if isfinite(error) else inf
