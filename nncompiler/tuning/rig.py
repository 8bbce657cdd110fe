"""The device on which trials run, and the programs that they share."""

from collections.abc import Callable, Mapping
from pathlib import Path

import pyopencl as cl

from ..runtime import devices
from ..runtime.programs import Programs
from ..targets import Target
from .pool import BuildPool
from .winners import Winners

_MOST_MEMORY = 8 << 30


class Rig:
    """`own` is the device as a target, `folder` takes weights on their way between processes, and `report` a status."""

    def __init__(
        self, device: cl.Device, own: Target, pool: BuildPool, folder: Path, report: Callable[[str], None]
    ) -> None:
        self.device, self.own, self.pool, self.folder, self.report = device, own, pool, folder, report
        self.queue, self.store = cl.CommandQueue(devices.shared_context(device)), Winners(device)
        self.memory: int = min(device.global_mem_size // 4, _MOST_MEMORY)  # What trials may hold on the device.
        self.sources: dict[str, str] = {}  # By the names of their kernels. Each is a program of its own.
        self.programs = Programs(self.queue, self.sources)
        self.built: set[str] = set()

    def build(self, kernels: Mapping[str, str]) -> None:
        """On all cores. `programs` then finds them in the cache."""
        self.sources.update(kernels)
        if missing := [source for name, source in kernels.items() if name not in self.built]:
            self.pool.build(missing)
        self.built.update(kernels)
