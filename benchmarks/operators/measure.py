"""Check one case against onnxruntime, and time the two."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

import nncompiler

from ..ours import Ours
from ..peers.ort import PROVIDERS
from ..timing import Schedule
from .case import Case

_WARM_UPS = 2  # Until then the allocator takes fresh pages for a large output.
_SAMPLING_ERROR = 0.05  # Of a random output's mean and spread, in standard deviations.


@dataclass(frozen=True)
class Row:
    """Milliseconds for a call with NumPy arrays in and out, unless there was a `fault`."""

    case: str
    ours_ms: float = np.nan
    peer_ms: float = np.nan
    fault: str = ""

    @property
    def slowdown(self) -> float:
        return np.inf if self.fault else self.ours_ms / self.peer_ms


def peer_for(model: onnx.ModelProto, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=PROVIDERS)


def disagreement(actual: NDArray[Any], expected: NDArray[Any], tolerance: float | None) -> str:
    """What is wrong with an output, if anything."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    got, wanted = actual.astype(float), expected.astype(float)
    if tolerance is None:
        error = max(abs(got.mean() - wanted.mean()), abs(got.std() - wanted.std()))
        return "" if error <= _SAMPLING_ERROR * wanted.std() else "has another distribution"
    error, norm = (np.sqrt(np.square(x).sum()) for x in (got - wanted, wanted))
    return "" if error <= tolerance * norm else f"is off by {error:.3g} in a norm of {norm:.3g}"


def measure(case: Case, ours: Ours, schedule: Schedule, threads: int = 0) -> Row:
    model, feeds = case.build()
    peer = peer_for(model, threads)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        try:
            compiled = ours.compile(path, path.with_suffix(""))
            feeds_read = {port.name: feeds[port.name] for port in compiled.inputs}
            outputs = compiled.run(feeds_read)
        except (nncompiler.CompileError, nncompiler.RunnerError) as error:
            return Row(str(case), fault=str(error))
    with compiled:
        for (name, actual), expected in zip(outputs.items(), peer.run(None, feeds), strict=True):
            if fault := disagreement(actual, expected, case.tolerance):
                return Row(str(case), fault=f"{name} {fault}")
        calls = [partial(compiled.run, feeds_read), partial(peer.run, None, feeds)]
        for call in calls * _WARM_UPS:
            call()
        timings = schedule.alternate(calls)
    return Row(str(case), timings[0].ms, timings[1].ms)
