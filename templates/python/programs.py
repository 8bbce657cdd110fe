"""Building kernels, with a cache of built programs that any number of processes can share."""

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pyopencl as cl

from .devices import POCL
from .errors import BundleError, DeviceError

_KERNELS_PER_PROGRAM = 12  # A program has a fixed cost, but a driver reports no progress within one.
_QUIET_SECONDS = 2.0


class Progress:
    """A counter on a terminal's standard error, shown only once the work has proved slow."""

    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._done = what, total, 0
        self._started, self._is_shown = time.monotonic(), False

    def advance(self, count: int = 1) -> None:
        self._done += count
        if time.monotonic() - self._started > _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            self._is_shown = True
        if self._is_shown:
            line = f"{self._what}: {self._done}/{self._total}" if self._done < self._total else ""
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def cache_directory() -> Path:
    chosen = os.environ.get("NNCOMPILER_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "nncompiler")


def caches_programs_itself(device: cl.Device) -> bool:
    """PoCL does, and asking it for a binary makes it compile every kernel two more times."""
    return device.platform.name == POCL


class Programs:
    """The kernels of one bundle on one device. Each is built at most once."""

    def __init__(self, queue: cl.CommandQueue, folder: Path) -> None:
        self._context, self._device, self._folder = queue.context, queue.device, folder
        self._built: dict[str, cl.Program] = {}
        self._options = ["-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def kernels(self, names: Sequence[str]) -> list[cl.Kernel]:
        """A kernel object of its own for each name, so that each can keep its arguments."""
        missing = [name for name in dict.fromkeys(names) if name not in self._built]
        progress = Progress("Building kernels", len(missing))
        for start in range(0, len(missing), _KERNELS_PER_PROGRAM):
            batch = missing[start : start + _KERNELS_PER_PROGRAM]
            self._built.update(dict.fromkeys(batch, self._program(batch)))
            progress.advance(len(batch))
        return [cl.Kernel(self._built[name], name) for name in names]

    def _program(self, names: Sequence[str]) -> cl.Program:
        try:
            source = "\n".join((self._folder / f"{name}.cl").read_text(encoding="utf-8") for name in names)
        except (OSError, ValueError) as error:
            raise BundleError(f"a kernel cannot be read ({error}): compile the model again") from None
        try:
            return self._cached(source, lambda: self._build(source))
        except cl.Error as error:
            if len(names) > 1:
                for name in names:
                    self._program([name])  # Raises for the kernel at fault.
            raise DeviceError(f"{self._device.name.strip()} cannot build {', '.join(names)}:\n{error}") from None

    def _build(self, source: str) -> cl.Program:
        program = cl.Program(self._context, source)
        program.build(self._options, [self._device], cache_dir=False)  # type: ignore[arg-type]
        return program

    def _cached(self, source: str, build: Callable[[], cl.Program]) -> cl.Program:
        """An entry is a checksum and a binary. The cache is only ever a short cut: any fault in it means a build."""
        device = self._device
        if caches_programs_itself(device):
            return build()
        identity = (device.platform.name, device.platform.version, device.name, device.driver_version)
        key = hashlib.sha256("\0".join([*identity, *self._options, source]).encode()).hexdigest()
        path = cache_directory() / f"{key}.bin"
        with contextlib.suppress(OSError, cl.Error):
            entry = path.read_bytes()
            if entry[:32] == hashlib.sha256(entry[32:]).digest():
                program = cl.Program(self._context, [device], [entry[32:]])
                program.build(self._options, [device])
                return program
        program = build()
        with contextlib.suppress(OSError, cl.Error):
            binary = bytes(program.binaries[program.devices.index(device)])
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(binary).digest() + binary)
            os.replace(file.name, path)
        return program
