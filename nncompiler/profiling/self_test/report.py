"""The self-test's steps in order, and the report that they fill in."""

import getpass
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...driver.version import __version__
from ...runtime.devices import select_device
from ...targets import Target, find_target
from ..peaks import measure_peaks
from .checks import checks_for
from .facts import device_facts, host_facts
from .sandbox import Sandbox

FORMAT_VERSION = 1
PATIENCE_SECONDS = 300.0  # For one step. A slow driver takes a minute to build a network.


@dataclass
class Step:
    name: str
    status: str = "not run"  # Then "unfinished", and then that of its Outcome.
    seconds: float = 0.0
    message: str = ""
    notes: list[str] = field(default_factory=list)
    log: str = ""
    result: Any = None


@dataclass
class Report:
    steps: list[Step] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        return all(step.status == "passed" for step in self.steps)

    def to_json(self) -> dict[str, Any]:
        """docs/profiling.md describes the format."""
        return {
            "format_version": FORMAT_VERSION,
            "self_test": f"nncompiler {__version__}",
            "passed": self.has_passed,
            "host": host_facts(),
            "steps": list(map(asdict, self.steps)),
        }

    def fill(self, target: str, device: str | None, seconds: float) -> Generator[Step, None, None]:
        """Gives each step twice: as it starts, and when it is done. This process makes no OpenCL call."""
        with (
            tempfile.TemporaryDirectory(prefix="nnprofile-", ignore_cleanup_errors=True) as name,
            Sandbox(folder := Path(name), PATIENCE_SECONDS) as sandbox,
        ):
            self.steps += (facts := Step("device"), described := Step("target"))
            for step, call in (facts, partial(device_facts, device)), (described, partial(_target, target, device)):
                yield from _take(step, sandbox, call)
                if step.status != "passed":
                    return
            fields = {key: value for key, value in described.result.items() if key != "format_version"}
            calls: dict[str, Callable[[], object]] = {
                check.name: partial(check.run, folder / str(number), device, seconds)
                for number, check in enumerate(checks_for(Target(**fields)))
            }
            calls["peaks"] = partial(_peaks, device, seconds)
            self.steps += (rest := list(map(Step, calls)))
            for step in rest:
                yield from _take(step, sandbox, calls[step.name])


def _take(step: Step, sandbox: Sandbox, call: Callable[[], object]) -> Iterator[Step]:
    step.status = "unfinished"
    yield step
    started = time.perf_counter()
    outcome = sandbox.call(call)
    step.seconds, step.result = round(time.perf_counter() - started, 1), outcome.value
    step.message, step.log, *step.notes = map(anonymous, (outcome.message, outcome.log, *outcome.notes))
    step.status = outcome.status
    yield step


def _target(spec: str, device: str | None) -> dict[str, Any]:
    return find_target(spec, device).to_json()


def _peaks(device: str | None, seconds: float) -> dict[str, Any]:
    return asdict(measure_peaks(select_device(device), seconds))


def anonymous(text: str) -> str:
    """With only the last part of each path, and without the names of the user and the host."""
    for folder in os.path.expanduser("~"), tempfile.gettempdir():  # These may have spaces in them.
        if Path(folder).name:
            text = re.sub(rf"{re.escape(folder)}(?!\w)", "/~", text)
    text = re.sub(r"""(?<![\w/\\])(?:[A-Za-z]:|\.{0,2})(?:[/\\]+[^\s/\\'":]+)+""", _last_part, text)
    names = {platform.node(): "HOST", platform.node().partition(".")[0]: "HOST"}
    with suppress(OSError, KeyError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    for name in filter(None, names):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", names[name], text)
    return text


def _last_part(path: re.Match[str]) -> str:
    return re.split(r"[/\\]", path[0])[-1]
