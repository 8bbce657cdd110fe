"""Build kernels with the runner's workers, into the cache of built programs, from which the tuner then loads."""

import contextlib
from collections.abc import Iterable
from typing import Self

import pyopencl as cl

from ..runtime import building, devices, workers


class BuildPool:
    def __init__(self, device: cl.Device) -> None:
        self.count = workers.most_processes(device)
        self._builder = building.Builder(devices.shared_context(device), device)
        self._workers = workers.Workers(self._builder, self.count - 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._workers.__exit__(*error)

    def build(self, sources: Iterable[str]) -> None:
        """Return when all are built and the machine is quiet again. The tuner reports those that do not build."""
        missing = [source for source in dict.fromkeys(sources) if not self._builder.stored(source)]
        for source, binary in self._workers.share(missing, lambda source: None, is_last=False):
            if binary is not None:
                self._builder.store(source, binary)
            else:
                with contextlib.suppress(cl.Error):
                    self._builder.program(source)
