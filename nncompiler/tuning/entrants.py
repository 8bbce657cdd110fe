"""A whole bundle as an entrant in a race: compiled in one process, and run in another as an application would."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import mkstemp
from typing import Any, NamedTuple

import pyopencl as cl
import pyopencl.array as cl_array

from ..codegen.kernels import KERNEL_NAME
from ..ir import Array, CompileError
from ..runtime.errors import InputError
from ..runtime.executable import Executable
from . import racing
from .decisions import Decisions, Value
from .recipes import named
from .rig import Rig
from .subject import Case, Subject

_TURN_SECONDS, _MOST_CALLS = 0.004, 15
_LONG_CALL = 0.05  # Seconds. What the cache held before it makes no difference.


class Draft(NamedTuple):
    manifest: dict[str, Any]
    kernels: dict[str, str]
    launched: dict[str, str]  # Those of them that its plans launch.
    weights: Path
    digest: str  # Equal for decisions that come to the same thing.
    offered: dict[str, list[Value]]
    seconds: float  # That compiling it took.

    @property
    def size(self) -> int:
        """About what it takes on the device."""
        arenas = (size for plan in self.manifest["plans"] for size in plan["arenas"])
        return int(sum(self.manifest["weights"]["segments"]) + 2 * sum(arenas))


def draft(subject: Subject, folder: Path, decisions: Decisions) -> Draft | CompileError:
    """Kernels are named by their text, so that a draft builds only what no trial before it has."""
    started, (descriptor, path) = racing.now(), mkstemp(dir=folder)
    try:
        with open(descriptor, "w+b") as weights:
            manifest, sources = subject.compile(decisions, weights)
    except CompileError as error:
        os.unlink(path)
        return error
    renamed = {
        old: named(source.partition("*/\n")[2].replace(old, KERNEL_NAME), old.partition("_")[2])
        for old, source in sources.items()
    }
    text = re.sub(
        r'(?<="kernel": ")\w+', lambda old: renamed[old[0]][0] if old[0] in renamed else old[0], json.dumps(manifest)
    )
    manifest = json.loads(text)
    digest = hashlib.sha256(json.dumps([manifest["plans"], manifest["weights"]]).encode()).hexdigest()
    kernels = dict(renamed.values())
    launched = {name: kernels[name] for plan in manifest["plans"] for name in _launched(plan["launches"])}
    return Draft(manifest, kernels, launched, Path(path), digest, decisions.offered, racing.now() - started)


def _launched(launches: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Without the links of chains, which have kernels only for the profiler."""
    for step in launches:
        yield from [step["kernel"]] if "kernel" in step else _launched(step.get("launches", ()))


class Entrant(Executable):
    """It shares its programs with all other trials."""

    def __init__(self, rig: Rig, draft: Draft) -> None:
        with draft.weights.open("rb") as weights:
            super().__init__(rig.queue, draft.manifest, {}, weights)
        rig.sources.update(draft.kernels)
        self.draft, self._programs = draft, rig.programs
        self._calls: list[Callable[[], object]] = []

    def close(self) -> None:
        super().close()
        self._calls = []

    def answers(self, case: Case) -> list[Array]:
        """With state, of two calls: the second reads what the first wrote."""
        if case.extents is None:
            return list(self.run(case.feeds).values())
        state = self.new_state()
        found = list(self.run(case.feeds, state).values())
        with suppress(InputError):  # It is full.
            found += self.run(case.feeds, state).values()
        return found

    def get_ready(self, cases: Sequence[Case]) -> None:
        """To be called after `answers`, which binds plans to other memory."""
        if any(case.extents is not None for case in cases):
            self.warm_up()
        self._calls = list(map(self._call, cases))
        for call in self._calls:
            call()
        self.queue.finish()

    def _call(self, case: Case) -> Callable[[], object]:
        """A GPU's inputs and outputs stay on it: copying them would take all entrants as long."""
        if case.extents is not None:
            plan = self.runs({name: x.shape for name, x in case.feeds.items()})[0]
            return partial(plan.launch_at, [dim.nearest(case.extents.get(dim.name, 1)) for dim in plan.dims])
        inputs = [case.feeds[spec.name] for spec in self.inputs]
        is_cpu = self.queue.device.type & cl.device_type.CPU
        return partial(self.call, inputs if is_cpu else [cl_array.to_device(self.queue, x) for x in inputs])

    def time(self, case: int) -> float:
        """The seconds of a call, by the host's clock. The first finds another entrant's weights in the cache."""
        times: list[float] = []
        while sum(times) < (_TURN_SECONDS if times[1:] else _LONG_CALL) and len(times) < _MOST_CALLS:
            started = time.perf_counter()
            self._calls[case]()
            self.queue.finish()
            times.append(time.perf_counter() - started)
        return median(times[1:] or times)
