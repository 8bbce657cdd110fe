"""Checking and then timing one network, ours beside a peer's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf, isfinite
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from .contenders import Inference, Network, Peer
from .layers import Floats
from .networks import build, random_images
from .ours import Ours
from .peers.ort import reference
from .timing import Schedule, Timing

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2}


@dataclass(frozen=True)
class Outcome:
    """How one runtime did. It has no timing if its output was wrong."""

    error: float
    timing: Timing | None


@dataclass(frozen=True)
class Comparison:
    network: str
    batch: int
    ours: Outcome
    peer: Outcome

    @property
    def ratio(self) -> float | None:
        """The peer's time over ours, or None if either output was wrong."""
        return self.peer.timing.ms / self.ours.timing.ms if self.peer.timing and self.ours.timing else None


def compare(name: str, batches: Sequence[int], ours: Ours, peer: Peer, schedule: Schedule) -> Iterator[Comparison]:
    with TemporaryDirectory() as folder:
        network = Network(name, Path(folder, f"{name}.onnx"))
        onnx.save(build(name), network.path)
        images = random_images(max(batches))
        expected = reference(network, images)
        runtimes = ours.load(network, batches, peer.resident), peer.load(network)
        for batch in batches:
            outcomes = _measure(
                [bind(images[:batch]) for bind in runtimes], expected[:batch], TOLERANCES[ours.precision], schedule
            )
            yield Comparison(name, batch, *outcomes)


def _measure(inferences: Sequence[Inference], expected: Floats, tolerance: float, schedule: Schedule) -> list[Outcome]:
    errors = {inference: _check(inference, expected) for inference in inferences}
    right = [inference for inference, error in errors.items() if error <= tolerance]
    timings = dict(zip(right, schedule.alternate([inference.run for inference in right]), strict=True))
    return [Outcome(error, timings.get(inference)) for inference, error in errors.items()]


def _check(inference: Inference, expected: Floats) -> float:
    """Run once, and return the relative L2 error: infinite for an output with a NaN, or of another shape."""
    inference.run()
    output = inference.output().astype(np.float64)
    if output.shape != expected.shape:
        return inf
    error = float(np.linalg.norm(output - expected) / np.linalg.norm(expected))
    return error if isfinite(error) else inf
