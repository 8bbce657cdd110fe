"""Compiling one language model, checking it, and then timing it in turns with llama.cpp."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import nncompiler
from nncompiler.ir import Array

from ..compare import TOLERANCES, relative_error
from ..ours import Ours
from ..timing import Timing, wait_until_idle
from .compiling import Compiled, apart, compile_model
from .llama_cpp import LlamaBench
from .reference import Llama, expected_logits

_CHECKED_STEPS = 4
_CACHES = ("NNCOMPILER_CACHE", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Method:
    """Each side takes `rounds` turns of `repeats` runs. The prompt that is `checked` may be shorter."""

    prompt: int
    steps: int
    checked: int
    rounds: int
    repeats: int


@dataclass(frozen=True)
class Prepared:
    """`expected` has the logits after the checked prompt, and after each of the `ids` that follow it."""

    path: Path
    folder: Path
    compiled: Compiled
    ids: list[int]
    expected: Array
    step_bytes: int


@dataclass(frozen=True)
class Speed:
    tokens: int
    ours: Timing
    peer: Timing | None = None
    flash_attention: str | None = None  # The peer's setting.

    @property
    def ratio(self) -> float | None:
        return self.peer.ms / self.ours.ms if self.peer else None

    def rate(self, timing: Timing) -> float:
        return 1000 * self.tokens / timing.ms


@dataclass(frozen=True)
class Row:
    """`error` is that of the worst position. There are no `speeds` if it is past the bound."""

    model: str
    file_bytes: int
    step_bytes: int
    compiled: Compiled
    load_seconds: float
    first_call_seconds: float
    error: float
    speeds: dict[str, Speed]


def prepare(path: Path, folder: Path, ours: Ours, method: Method) -> Prepared:
    """The reference runs beside the compile."""
    llama, random = Llama(path), np.random.default_rng(0)
    ids = random.integers(llama.vocabulary, size=max(method.prompt + 1, method.checked + _CHECKED_STEPS)).tolist()
    step_bytes = llama.step_bytes(method.prompt + method.steps // 2, 4 if ours.precision == "fp32" else 2)
    folder.mkdir()
    with ThreadPoolExecutor(1) as beside:
        checked = ids[: method.checked + _CHECKED_STEPS]
        expected = beside.submit(apart, expected_logits, path, checked, _CHECKED_STEPS + 1)
        compiled = apart(compile_model, path, folder / "bundle", asdict(ours))
        return Prepared(path, folder, compiled, ids, expected.result(), step_bytes)


def compare(case: Prepared, ours: Ours, peer: LlamaBench | None, method: Method) -> Row:
    """For a process that has not used OpenCL yet, so that every cache of built programs starts empty."""
    os.environ.update({name: str(case.folder / name.lower()) for name in _CACHES})
    start = time.perf_counter()
    with nncompiler.load(case.folder / "bundle", device=ours.device) as model:
        loaded = time.perf_counter()
        list(model.generate(case.ids[: method.checked], max_tokens=2, stop=()))
        seconds = loaded - start, time.perf_counter() - loaded
        error = _worst_error(model, case, method)
        speeds = _speeds(model, case, peer, method) if error <= TOLERANCES[ours.precision] else {}
    return Row(case.path.stem, case.path.stat().st_size, case.step_bytes, case.compiled, *seconds, error, speeds)


def _worst_error(model: Any, case: Prepared, method: Method) -> float:
    state, steps = model.new_state(), case.ids[method.checked :][:_CHECKED_STEPS]
    calls = [case.ids[: method.checked], *([token] for token in steps)]
    logits = [model(np.array([ids], np.int64), state=state)[0] for ids in calls]
    return max(map(relative_error, logits, case.expected))


def _speeds(model: Any, case: Prepared, peer: LlamaBench | None, method: Method) -> dict[str, Speed]:
    state, prompt, after = model.new_state(), case.ids[: method.prompt], case.ids[method.prompt :][:1]

    def generating(ids: list[int], count: int) -> float:
        start = time.perf_counter()
        tokens = list(model.generate(ids, max_tokens=count, stop=(), state=state))
        assert len(tokens) == count
        return 1000 * (time.perf_counter() - start)

    def prompting() -> float:
        state.reset()
        return generating(prompt, 1)

    def decoding() -> float:
        state.reset()
        model(np.array([prompt], np.int64), state=state)
        return generating(after, method.steps)

    def alternate(tokens: int, run: Callable[[], float], *flags: object) -> Speed:
        attention = peer.best_attention(case.path, method.repeats, *flags) if peer else None
        ours, theirs = [], []
        run()
        for _ in range(method.rounds):
            ours.append(median(run() for _ in range(method.repeats)))
            wait_until_idle()
            theirs += [peer.ms(case.path, method.repeats, *flags, "-fa", attention)] if peer else []
        return Speed(tokens, Timing(tuple(ours)), Timing(tuple(theirs)) if peer else None, attention)

    return {
        "prompt": alternate(method.prompt, prompting, "-p", method.prompt, "-n", 0),
        "decode": alternate(method.steps, decoding, "-p", 0, "-n", method.steps, "-d", method.prompt),
    }
