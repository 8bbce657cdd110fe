"""Build kernels in parallel processes. A driver's compiler holds a lock, so threads would not help.

The processes hand nothing back: they fill the cache of built programs, from which the tuner then loads.
This file is also what each of them runs.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Self

import pyopencl as cl

from ..runtime import caches, devices, programs

_MOST_PROCESSES = 16


class BuildPool:
    def __init__(self, device: cl.Device) -> None:
        self.count = min(os.cpu_count() or 1, _MOST_PROCESSES)
        self._spec = next(indices for indices, found in devices.list_devices().items() if found == device)
        self._processes: list[subprocess.Popen[str]] = []
        self._idle: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()

    def build(self, sources: Iterable[str]) -> None:
        """Return when all are built and the machine is quiet again."""
        package_home = Path(__file__).parents[2]
        while len(self._processes) < self.count:
            command, pipe = [sys.executable, "-m", __name__, self._spec], subprocess.PIPE
            process = subprocess.Popen(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=subprocess.DEVNULL,
                cwd=package_home,
                text=True,
                env=_environment(),
            )
            self._processes.append(process)
            self._idle.put(process)
        with ThreadPoolExecutor(self.count) as threads:
            list(threads.map(self._build_one, sources))

    def _build_one(self, source: str) -> None:
        """If a process dies, the tuner builds the kernel itself and reports what went wrong."""
        process = self._idle.get()
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            print(json.dumps(source), file=process.stdin, flush=True)
            process.stdout.readline()
        self._idle.put(process)


def _environment() -> dict[str, str]:
    return {**os.environ, "NNCOMPILER_CACHE": str(caches.cache_directory().absolute())}


def _serve(spec: str) -> None:
    device = devices.select_device(spec)
    queue = cl.CommandQueue(devices.shared_context(device))
    builder = programs.Programs(queue, {})
    for line in sys.stdin:
        with contextlib.suppress(cl.Error):
            builder.program(json.loads(line))
        print(flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
