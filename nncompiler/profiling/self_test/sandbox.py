"""Make calls in another process, which a driver is free to crash or hang."""

import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, Self

from ...ir import CompileError
from ...runtime.errors import RunnerError

_LONGEST_LOG = 4000  # Bytes, from its end.
_MOST_NOTES = 1000


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "crashed", "hung"]
    value: Any = None
    message: str = ""
    notes: tuple[str, ...] = ()  # The warnings of the compiler and the runner.
    log: str = ""  # What the driver printed.


class Sandbox:
    """One process serves call after call. A call that goes wrong may have spoilt the driver, so another takes over."""

    def __init__(self, folder: Path, patience: float) -> None:
        self._log, self._patience = folder / "log", patience
        self._worker: tuple[BaseProcess, Any] | None = None  # With its pipe, whose type differs on Windows.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, function: Callable[[], object]) -> Outcome:
        self._log.write_bytes(b"")
        process, pipe = self._worker = self._worker or self._start()
        try:
            pipe.send(function)
            answer = pipe.recv() if pipe.poll(self._patience) else None
            answer = answer or {"status": "hung", "message": f"it gave no result in {self._patience:g} s"}
        except (EOFError, OSError):
            process.join(self._patience)
            answer = {"status": "crashed", "message": f"the process died {_cause(process.exitcode or 0)}"}
        if answer["status"] != "passed":
            self._stop()
        return Outcome(**answer, log=self._log.read_bytes()[-_LONGEST_LOG:].decode(errors="replace").strip())

    def _start(self) -> tuple[BaseProcess, Any]:
        context = multiprocessing.get_context("spawn")  # OpenCL does not survive a fork.
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._log))
        with theirs:
            process.start()
        return process, ours

    def _stop(self) -> None:
        if self._worker:
            (process, pipe), self._worker = self._worker, None
            process.kill()
            process.join(self._patience)
            pipe.close()


def _cause(status: int) -> str:
    with suppress(ValueError):
        return f"of {signal.Signals(-status).name}"
    return f"with status {status}"


def _serve(pipe: Connection, log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    os.environ["NNCOMPILER_BUILD_PROCESSES"] = "1"  # A helper whose build hangs would outlive this process.
    with log.open("ab") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    warnings = BufferingHandler(_MOST_NOTES)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("nncompiler").addHandler(warnings)
    with suppress(EOFError):
        while function := pipe.recv():
            answer = _attempt(function)
            pipe.send({**answer, "notes": tuple(dict.fromkeys(record.getMessage() for record in warnings.buffer))})
            warnings.flush()


def _attempt(function: Callable[[], object]) -> dict[str, Any]:
    try:
        return {"status": "passed", "value": function()}
    except (CompileError, RunnerError) as error:
        return {"status": "failed", "message": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "message": f"{type(error).__name__}: {error}"}
