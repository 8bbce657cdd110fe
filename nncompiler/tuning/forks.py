"""Run the compiler's own Python on many cores.

A graph and its schedule are large, and hold closures, so the workers are forks that find them in place. They never
touch OpenCL, whose state does not survive a fork.
"""

import gc
import multiprocessing
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.pool import Pool
from typing import Any, Generic, TypeVar

from . import racing

A = TypeVar("A")
R = TypeVar("R")

_LONGEST_WAIT = 3600.0  # For a budget without end, and a worker that the system has killed.
_inherited: list[Callable[[Any], Any]] = []  # In a worker, its function.


def _start(function: Callable[[Any], Any]) -> None:
    gc.freeze()  # Collecting one of the parent's OpenCL objects would call the driver.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _inherited.append(function)


def _call(argument: object) -> object:
    return _inherited[-1](argument)


class Forks(AbstractContextManager["Forks[A, R]"], Generic[A, R]):
    """Only arguments and results are pickled. Where a process cannot safely fork, it does the work itself."""

    def __init__(self, function: Callable[[A], R], count: int) -> None:
        self._function, self.count = function, 1
        self._pool: Pool | None = None
        if count > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
            with suppress(OSError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._pool = multiprocessing.get_context("fork").Pool(count, _start, (function,))
                self.count = count

    def __exit__(self, *error: object) -> None:
        if self._pool:
            self._pool.terminate()

    def submit(self, argument: A) -> Callable[[float], R | None]:
        """Start the work. What it returns waits for the result until a deadline, after which it gives None."""
        if not self._pool:
            return lambda deadline: self._function(argument) if racing.now() < deadline else None
        pending = self._pool.apply_async(_call, (argument,))

        def result(deadline: float) -> Any:
            pending.wait(min(max(deadline - racing.now(), 0), _LONGEST_WAIT))
            return pending.get() if pending.ready() else None

        return result
