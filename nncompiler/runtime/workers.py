"""Building in parallel processes. A driver's compiler holds a lock, so threads would not help.

A worker is a new interpreter that runs `serve_builds`, and nothing of the application. It gets a source only once it
has opened the device, and whatever it does not deliver is left to the caller, who alone reports errors.
"""

import contextlib
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO

import pyopencl as cl

from .building import Builder
from .devices import indices_of, list_devices, shared_context
from .errors import DeviceError
from .pickling import Reference
from .quirks import Pocl

_PROCESSES_VARIABLE = "NNCOMPILER_BUILD_PROCESSES"
_MOST_PROCESSES = 16  # Unless that variable asks for more.
_SOURCE_FOR_EACH = 24_000  # Characters. A driver builds about so many in the second that a worker needs to start.
_MEMORY_FOR_EACH = 2 << 30  # Of the device's and of the host's. A worker takes up to a quarter of that.
_PATIENCE_SECONDS = 60.0  # With no word from any worker, after which the caller takes their sources back.
_CONTROL_GROUP = Path("/sys/fs/cgroup")  # A container's limits.

# It takes the caller's import path before it imports anything, and keeps what drivers print out of its replies.
# Nor are its requests left on standard input: on Windows, loading a DLL can hang while a thread waits to read that.
_WORKER_MAIN = """import sys; sys.path[:] = sys.argv[1:]
import os, pickle
requests = open(os.dup(0), "rb"); os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
replies = open(os.dup(1), "wb"); os.dup2(2, 1)
pickle.load(requests)(requests, replies)"""

_workers_turn = threading.RLock()  # The bounds hold for the process, however many of its threads build.


def most_processes(device: cl.Device) -> int:
    """That may build at once, counting the caller."""
    chosen = os.environ.get(_PROCESSES_VARIABLE, "").strip() or str(_MOST_PROCESSES)
    if not chosen.isdecimal():
        raise DeviceError(f"{_PROCESSES_VARIABLE} must be a whole number, not {chosen!r}")
    if not _has_interpreter():
        return 1
    memory = min(device.global_mem_size, _host_memory_size())
    return max(int(min(int(chosen), _usable_cores(), 1 + memory // _MEMORY_FOR_EACH)), 1)


def workers_worth_starting(builder: Builder, sources: Collection[str]) -> int:
    """Beside a caller that starts on the largest source. PoCL would leave most sources for their first launch."""
    others = sorted(len(source) for source in sources if builder.uses_binaries or builder.finishes(source))[:-1]
    wanted = min(sum(others) // _SOURCE_FOR_EACH, len(others))
    return wanted and min(wanted, most_processes(builder.device) - 1)


def _has_interpreter() -> bool:
    """In a frozen or embedding application, `sys.executable` may be that application."""
    is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
    is_python = re.fullmatch(r"(python|pypy)[\d.]*[dtw]?(\.exe)?", Path(sys.executable or "").name, re.IGNORECASE)
    return bool(is_python and not is_frozen and "__file__" in globals())


def _usable_cores() -> float:
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CONTROL_GROUP / "cpu.max").read_bytes().split())
        cores = min(cores, quota / period)
    return cores


def _host_memory_size() -> int:
    size = sys.maxsize
    if sys.platform != "win32":
        with contextlib.suppress(OSError, ValueError):
            size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            size = min(size, int((_CONTROL_GROUP / "memory.max").read_bytes()))
    return size


def _send(pipe: Any, message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve_builds(requests: BinaryIO, replies: BinaryIO) -> None:
    """A worker's life. It answers a source with its binary, which is empty if the driver keeps it, or with None."""
    indices, identity = pickle.load(requests)
    sources: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        """Ends the process as soon as the caller is gone, even in the middle of a build."""
        try:
            while True:
                sources.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    device = list_devices()[indices]
    builder = Builder(shared_context(device), device)
    _send(replies, builder.identity == identity)
    while True:
        _send(replies, _build_for_caller(builder, sources.get()))


def _build_for_caller(builder: Builder, source: str) -> bytes | None:
    """NVIDIA's binary is PTX, which the driver assembles on loading and then caches. So it is loaded here first."""
    try:
        program = builder.compile(source)
        binary = builder.binary(program) if builder.uses_binaries else b""
    except cl.Error:
        return None
    return binary if not binary or builder.load(binary) else None


class _Worker:
    """The caller's end of one process. A worker that has failed in any way stays failed."""

    def __init__(self) -> None:
        paths = [path for path in sys.path if isinstance(path, str)]
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-c", _WORKER_MAIN, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # NumPy would start a thread for each core, and pinned threads of PoCL might all compile on the same one.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", Pocl.AFFINITY_VARIABLE: "0"},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.has_failed = False

    def ask(self, *messages: object) -> Any:
        """The one reply to these, or None."""
        try:
            for message in messages:
                _send(self._process.stdin, message)
            assert self._process.stdout
            return pickle.load(self._process.stdout)
        except Exception:  # Unpickling something else can raise anything.
            self.kill()
            self.reap()
            return None

    def kill(self) -> None:
        self.has_failed = True
        self._process.kill()

    def reap(self) -> None:
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()


class Workers:
    """Up to `count` processes that build as `builder` does, each tended by a thread. None outlives the `with`."""

    def __init__(self, builder: Builder, count: int) -> None:
        self._builder, self._count = builder, count
        self._workers: list[_Worker] = []
        self._ready: set[_Worker] = set()
        self._threads: list[threading.Thread] = []
        self._turn = contextlib.ExitStack()
        self._indices: str | None = None  # Of the device.

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *error: object) -> None:
        with self._turn:
            self._kill()
            for thread in self._threads:
                thread.join()
            for worker in self._workers:
                worker.reap()

    def share(
        self, sources: Collection[str], on_built: Callable[[str], None], *, is_last: bool = True
    ) -> Iterator[tuple[str, bytes | None]]:
        """Each source once: with a worker's binary, or with None if the caller is to build it now.

        The largest are started first. `on_built` hears of each as it is done, on any thread. If no further sources
        will come, each worker ends as soon as it is idle.
        """
        waiting, owed = deque(sorted(sources, key=len)), dict.fromkeys(sources)
        replies: SimpleQueue[tuple[str, bytes | None]] = SimpleQueue()
        started, delivered = time.monotonic(), 0

        def take() -> str | None:
            with contextlib.suppress(IndexError):
                return waiting.pop()
            return None

        def tend(worker: _Worker) -> None:
            if sys.platform != "win32":  # An application may have made a broken pipe fatal.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
            self._greet(worker, started)
            while not worker.has_failed and (source := take()) is not None:
                replies.put((source, binary := worker.ask(source)))
                if binary is not None:
                    on_built(source)
            if is_last:
                worker.kill()

        first = len(self._threads)
        with contextlib.suppress(OSError, RuntimeError):  # The system may allow no more processes or threads.
            for worker in self._living() if owed else ():
                thread = threading.Thread(target=tend, args=(worker,), daemon=True)
                thread.start()
                self._threads.append(thread)
        while owed:
            if replies.empty() and (source := take()) is not None:
                binary = None
            else:
                source, binary = self._next_reply(replies)
            del owed[source]
            yield source, binary
            if binary is None:
                on_built(source)
            delivered += binary is not None
        if not is_last:
            self._settle(self._threads[first:])
        if self._workers:
            report = "%d workers built %d of %d programs, and all were ready in %.1f s"
            _log_build(report, len(self._workers), delivered, len(sources), time.monotonic() - started)

    def _living(self) -> Iterator[_Worker]:
        """Starts them, the first time."""
        yield from (worker for worker in self._workers if not worker.has_failed)
        count, self._count = self._count, 0
        if count:
            self._turn.enter_context(_workers_turn)
            self._indices = indices_of(self._builder.device)
            for _ in range(count if self._indices else 0):
                self._workers.append(_Worker())
                yield self._workers[-1]

    def _greet(self, worker: _Worker, started: float) -> None:
        if worker in self._ready:
            return
        if worker.ask(Reference(serve_builds), (self._indices, self._builder.identity)):
            self._ready.add(worker)
            _log_build("A worker opened the device after %.1f s", time.monotonic() - started)
        else:
            worker.kill()

    def _next_reply(self, replies: SimpleQueue[tuple[str, bytes | None]]) -> tuple[str, bytes | None]:
        """Killing the workers makes their threads give back what they hold."""
        while True:
            try:
                return replies.get(timeout=_PATIENCE_SECONDS)
            except Empty:
                self._kill()

    def _settle(self, threads: Collection[threading.Thread]) -> None:
        """Wait for those that are still starting, so that the machine is quiet and each worker has one thread."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            self._kill()

    def _kill(self) -> None:
        for worker in self._workers:
            worker.kill()


def _log_build(message: str, *arguments: object) -> None:
    logging.getLogger("nncompiler").info(message, *arguments)
