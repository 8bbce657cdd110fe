"""Checking and then timing one quantised model, beside onnxruntime or beside our own fp16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..compare import TOLERANCES, Outcome, relative_error
from ..contenders import Inference, Network
from ..graph import Floats
from ..networks.inputs import Feeds
from ..ours import Ours, bind
from ..peers.ort import OnnxRuntime, integer_reference, reference
from ..timing import Schedule
from .cuts import Agreement, compare_layers
from .models import Case, Model

PEERS = ("onnxruntime", "fp16")

# Once one step is rounded the other way, two right programs drift apart until their rounding noise is independent.
# Each is then as far from the float model as quantisation takes it, and they are at most √2 times that from each other.
# That distance is taken for each item, and as no less than the median item's.
DRIFT = 1.5


@dataclass(frozen=True)
class Row:
    """`weights` is the size of the bundle's over that of the model's file. `bound` is what our error is held to."""

    model: str
    case: str
    items: int
    weights: float
    layers: Agreement
    bound: float
    ours: Outcome
    peer: Outcome

    @property
    def ratio(self) -> float | None:
        """The peer's time over ours, or None if either was wrong."""
        return self.peer.timing.ms / self.ours.timing.ms if self.peer.timing and self.ours.timing else None


@dataclass
class _Bundles:
    """Those of one file, each compiled when a case first needs it."""

    ours: Ours
    path: Path
    folder: Path
    loaded: dict[str, tuple[Any, int]] = field(default_factory=dict)

    def load(self, case: Case) -> tuple[Any, int]:
        """The model, and the bytes of its weights."""
        if (key := repr(case.options)) not in self.loaded:
            bundle = self.folder / f"{self.path.stem}-{len(self.loaded)}"
            model = self.ours.compile(self.path, bundle, **case.options)
            self.loaded[key] = model, (bundle / "weights.bin").stat().st_size
        return self.loaded[key]


def compare(
    model: Model, store: Path, batches: Sequence[int], ours: Ours, peer: str, schedule: Schedule
) -> Iterator[Row]:
    """`store` keeps the files. Beside fp16, inputs and outputs stay on the device. Layers are checked in one case."""
    path, cases, resident = model.file(store), model.cases(batches), peer == "fp16"
    with TemporaryDirectory() as name:
        folder = Path(name)
        layers = compare_layers(path, cases[0].feeds, folder, partial(_run_once, ours))
        bundles = _Bundles(ours, path, folder)
        if resident:
            halves = _Bundles(replace(ours, precision="fp16"), model.float_file(store), folder)
        else:
            session = OnnxRuntime().load(Network(model.name, path))
        for case in cases:
            compiled, weights = bundles.load(case)
            own = bind(compiled, case.feeds, resident)
            theirs = bind(halves.load(case)[0], case.feeds, resident) if resident else session(case.feeds)

            expected, *_ = integer_reference(path, case.feeds).values()
            bounds = np.full(len(expected), TOLERANCES["fp32"])
            if layers.tensors or resident:
                unquantised = reference(Network(model.network, model.float_file(store)), case.feeds)
                noise = _errors(unquantised, expected)
                bounds = DRIFT * np.maximum(noise, np.median(noise)) if layers.tensors else bounds
            error, bound = max(zip(_errors(_output(own), expected), bounds, strict=True), key=lambda x: x[0] / x[1])
            errors = {own: error, theirs: max(_errors(_output(theirs), unquantised if resident else expected))}

            # onnxruntime is timed as it comes, although its default sums saturate on some CPUs.
            is_right = {
                own: error <= bound and not layers.fault,
                theirs: not resident or errors[theirs] <= TOLERANCES["fp16"],
            }
            timed = [inference for inference in errors if is_right[inference]]
            timings = dict(zip(timed, schedule.alternate([inference.run for inference in timed]), strict=True))
            outcomes = (Outcome(error, timings.get(inference)) for inference, error in errors.items())
            yield Row(model.name, case.label, case.items, weights / path.stat().st_size, layers, bound, *outcomes)


def _run_once(ours: Ours, path: Path, feeds: Feeds) -> Feeds:
    shapes = {name: array.shape for name, array in feeds.items()}
    with ours.compile(path, path.with_suffix(""), shape=shapes) as model:
        outputs: Feeds = model.run({spec.name: feeds[spec.name] for spec in model.inputs})
    return outputs


def _output(inference: Inference) -> Floats:
    inference.run()
    return inference.output()


def _errors(actual: Floats, expected: Floats) -> list[float]:
    """For each item, as a large batch would hide a wrong one."""
    return list(map(relative_error, actual, expected)) if actual.shape == expected.shape else [inf] * len(expected)
