"""Time a bundle for a range of shapes beside one compiled for each exact shape, and on a CPU beside onnxruntime."""

import multiprocessing
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pyopencl as cl
import pyopencl.array as cl_array

import nncompiler

from . import networks
from .compare import TOLERANCES
from .networks.inputs import Feeds
from .peers.ort import PROVIDERS
from .timing import Schedule, wait_until_idle

Point = tuple[int, ...]
_STREAM = 200  # Calls, of lengths drawn evenly from the next range.
_LENGTHS = range(4, 257)


@dataclass(frozen=True)
class Subject:
    """`feeds` makes the inputs at one of the `points`. `options` serve the fixed compiles too."""

    fetch: Callable[[Path], Path]
    dims: Mapping[str, range]
    points: Sequence[Point]
    feeds: Callable[..., Feeds]
    options: Mapping[str, Any] = field(default_factory=dict)


def _download(repository: str, file: str, folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _any_size(name: str, folder: Path) -> Path:
    model = networks.build(name)
    for axis, dimension in enumerate(("batch", None, "height", "width")):
        for port in (model.graph.input[0], model.graph.output[0]):
            if dimension and len(dims := port.type.tensor_type.shape.dim) == 4:
                dims[axis].dim_param = dimension
    model.graph.input[0].name = model.graph.node[0].input[0] = "image"
    onnx.save(model, folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def _sentences(batch: int, length: int) -> Feeds:
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _phonemes(length: int) -> Feeds:
    """A pad follows each phoneme, as Piper's own front end has it. The noise scales are 0."""
    ids = np.random.default_rng(length).integers(14, 60, (1, length)) * (np.arange(length) % 2)
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


def _images(batch: int, height: int, width: int) -> Feeds:
    return {"image": np.random.default_rng(height).standard_normal((batch, 3, height, width), np.float32)}


def _network(name: str, step: int, points: Sequence[Point]) -> Subject:
    sides = range(32, 1025, step)
    return Subject(partial(_any_size, name), {"batch": range(1, 5), "height": sides, "width": sides}, points, _images)


_PHOTOS = ((1, 96, 130), (1, 224, 224), (1, 375, 500), (4, 300, 300), (1, 720, 960))
SUBJECTS = {
    "minilm": Subject(
        partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        {"batch_size": range(1, 17), "sequence_length": range(1, 513)},
        ((1, 7), (1, 20), (1, 64), (1, 150), (1, 384), (8, 100), (16, 256)),
        _sentences,
    ),
    "piper": Subject(
        partial(_download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {"batch_size": range(1, 2), "phonemes": range(1, 513)},
        ((31,), (101,), (255,)),
        _phonemes,
        {"bound": 2048},
    ),
    **{name: _network(name, 1, _PHOTOS) for name in ("resnet18", "resnet50", "mobilenet_v2")},
    "unet": _network("unet", 16, ((1, 96, 128), (1, 256, 256), (1, 384, 496))),
}


def _build(path: Path, bundle: Path, feeds: Feeds, options: Mapping[str, Any]) -> float:
    """The seconds to compile and to be ready, in a process whose caches are empty."""
    os.environ |= {"CUDA_CACHE_DISABLE": "1"}
    start = time.perf_counter()
    nncompiler.compile(path, bundle, **options)
    with nncompiler.load(bundle, device=options["device"]) as model:
        model.warm_up() if "dim" in options else model.run(feeds)
    return time.perf_counter() - start


def _call(model: Any, feeds: Feeds) -> Callable[[], Any]:
    """On a GPU the inputs and outputs stay there."""
    if model.queue.device.type & cl.device_type.CPU:
        return partial(model.run, feeds)
    resident = {name: cl_array.to_device(model.queue, array) for name, array in feeds.items()}
    return lambda: (model.run(resident), model.queue.finish())


def _check(model: Any, feeds: Feeds, expected: Any, precision: str) -> None:
    (actual,) = model.run(feeds).values()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected) if actual.shape == expected.shape else np.inf
    if not error <= TOLERANCES[precision]:
        sys.exit(f"error: an output of {expected.shape} differs from onnxruntime's by {error:.1e}")


def _stream(model: Any, session: Any, rounds: int) -> None:
    """The first pass meets each length for the first time, so a stall would show in it."""
    stream = [_sentences(1, int(length)) for length in np.random.default_rng(0).choice(_LENGTHS, _STREAM)]

    def each(run: Callable[[Feeds], object]) -> list[float]:
        wait_until_idle()
        ends = [time.perf_counter(), *((run(feeds), time.perf_counter())[1] for feeds in stream)]
        return list(np.diff(ends))

    passes = [(each(model.run), each(partial(session.run, None))) for _ in range(rounds)]
    ours, theirs = (median(map(sum, side)) for side in zip(*passes, strict=True))
    print(f"  a stream of lengths from {_LENGTHS[0]} to {_LENGTHS[-1]}: {1000 * ours / _STREAM:.2f} ms a call,", end="")
    print(f" {theirs / ours:.2f}x onnxruntime; the slowest of the first pass took {1000 * max(passes[0][0]):.1f} ms")


def measure(name: str, path: Path, folder: Path, arguments: Namespace) -> None:
    subject, schedule = SUBJECTS[name], Schedule(arguments.rounds, arguments.seconds)
    options = {"device": arguments.device, "precision": arguments.precision, **subject.options}
    inputs = [subject.feeds(*point) for point in subject.points]
    shapes: list[dict[str, Any]] = [{"shape": {name: array.shape for name, array in feeds.items()}} for feeds in inputs]
    bundles = [folder / f"{name}{number}" for number in range(len(inputs) + 1)]
    settings = [options | own for own in [{"dim": subject.dims}, *shapes]]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        whole, *exact = pool.map(partial(_build, path), bundles, [inputs[0], *inputs], settings)
    print(f"{name}: {whole:.1f} s to compile and build, {whole / median(exact):.2f}x that of one shape")

    ranged = nncompiler.load(bundles[0], device=arguments.device)
    ranged.warm_up()
    session = onnxruntime.InferenceSession(path, providers=PROVIDERS)
    is_on_cpu = ranged.queue.device.type & cl.device_type.CPU
    if name == "minilm" and is_on_cpu:
        _stream(ranged, session, arguments.rounds)
    rows = []
    for point, feeds, bundle in zip(subject.points, inputs, bundles[1:], strict=True):
        with nncompiler.load(bundle, device=arguments.device) as fixed:
            (expected,) = session.run(None, feeds)
            for model in (ranged, fixed):
                _check(model, feeds, expected, arguments.precision)
            peers: list[Callable[[], Any]] = [
                _call(fixed, feeds),
                *([partial(session.run, None, feeds)] if is_on_cpu else []),
            ]
            ours, *others = (timing.ms for timing in schedule.alternate([_call(ranged, feeds), *peers]))
        rows.append([ours / others[0], *(other / ours for other in others[1:])])
        print(f"  {'x'.join(map(str, point)):>12}: {ours:8.3f} ms, {_ratios(rows[-1])}", flush=True)
    print(f"  {'mean':>12}: {_ratios([geometric_mean(column) for column in zip(*rows, strict=True)])}")


def _ratios(row: Sequence[float]) -> str:
    return f"{row[0]:.2f}x the time of an exact shape" + "".join(f", {ratio:.2f}x onnxruntime" for ratio in row[1:])


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.ranges", description=__doc__)
    add = parser.add_argument
    add("subjects", nargs="*", metavar="NAME[=FILE]", help=f"of {', '.join(SUBJECTS)}; a file replaces a download")
    add("--device", metavar="SPEC")
    add("--precision", choices=TOLERANCES, default="fp32")
    add("--jobs", type=int, default=1, help="bundles to build at once (default: %(default)s)")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="time for each side of a row (default: %(default)s)")
    add("--cache", type=Path, metavar="DIR", help="keep built kernels here; the build times then mean little")
    arguments = parser.parse_args()
    chosen = [subject.partition("=")[::2] for subject in arguments.subjects or SUBJECTS]
    if unknown := [name for name, _ in chosen if name not in SUBJECTS]:
        parser.error(f"no subject is called {unknown[0]!r}")
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ |= {name: str((arguments.cache or folder) / name) for name in ("NNCOMPILER_CACHE", "POCL_CACHE_DIR")}
        for name, file in chosen:
            measure(name, Path(file) if file else SUBJECTS[name].fetch(folder), folder, arguments)


if __name__ == "__main__":
    main()
