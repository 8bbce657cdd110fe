"""Checking and then timing one network, ours beside its peers'."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, isfinite
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from .contenders import Bind, Inference, Network, Peer, Unavailable
from .graph import Floats
from .networks import build, random_feeds
from .ours import Ours
from .peers.ort import reference
from .timing import Schedule, Timing

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2, "bf16": 5e-2}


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


def compare(
    name: str, batches: Sequence[int], ours: Ours, peers: Mapping[str, Peer], schedule: Schedule
) -> Iterator[Comparison]:
    with TemporaryDirectory() as folder:
        network = Network(name, Path(folder, f"{name}.onnx"))
        onnx.save(build(name), network.path)
        feeds = random_feeds(name, max(batches))
        expected = reference(network, feeds)
        present, absent = _load(network, peers)
        runtimes = ours.load(network, batches, all(peer.resident for peer in peers.values())), *present.values()
        for batch in batches:
            given = {key: array[:batch] for key, array in feeds.items()}
            own, *theirs = _measure(
                [bind(given) for bind in runtimes], expected[:batch], TOLERANCES[ours.precision], schedule
            )
            yield Comparison(name, batch, own, dict(zip(present, theirs, strict=True)), absent)


def _load(network: Network, peers: Mapping[str, Peer]) -> tuple[dict[str, Bind], dict[str, str]]:
    present, absent = {}, {}
    for name, peer in peers.items():
        try:
            present[name] = peer.load(network)
        except Unavailable as error:
            absent[name] = str(error)
    return present, absent


def _measure(inferences: Sequence[Inference], expected: Floats, tolerance: float, schedule: Schedule) -> list[Outcome]:
    errors = {inference: _check(inference, expected) for inference in inferences}
    right = [inference for inference, error in errors.items() if error <= tolerance]
    timings = dict(zip(right, schedule.alternate([inference.run for inference in right]), strict=True))
    return [Outcome(error, timings.get(inference)) for inference, error in errors.items()]


def _check(inference: Inference, expected: Floats) -> float:
    inference.run()
    return relative_error(inference.output(), expected)


def relative_error(output: Floats, expected: Floats) -> float:
    """In the L2 norm. It is infinite for an output with a NaN, or of another shape."""
    if output.shape != expected.shape:
        return inf
    error = float(np.linalg.norm(output.astype(np.float64) - expected) / np.linalg.norm(expected))
    return error if isfinite(error) else inf
