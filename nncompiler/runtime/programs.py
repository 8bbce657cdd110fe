"""Building kernels, with a cache of built programs that any number of processes can share."""

import contextlib
import hashlib
import re
import sys
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyopencl as cl

from .caches import cache_directory, spare_pyopencl_its_cache, write_whole
from .errors import DeviceError
from .pocl import pocl_cache_fault
from .quirks import Build, Pocl

_QUIET_SECONDS = 2.0

warnings.filterwarnings("ignore", category=cl.CompilerWarning, module=__name__)  # NVIDIA logs even a clean build.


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


def caches_programs_itself(device: cl.Device) -> bool:
    return device.platform.name == Pocl.PLATFORM


def vnni_prelude(device: cl.Device) -> str:
    """Empty unless it is a CPU with VNNI."""
    with contextlib.suppress(OSError):
        flags = Path(Build.CPU_FLAGS).read_text().split() if device.type & cl.device_type.CPU else []
        return next((prelude for flag, prelude in Build.VNNI_PRELUDES if flag in flags), "")
    return ""


def _retarget(ptx: bytes) -> bytes | None:
    """PTX for sm_90 as PTX for sm_90a, or None if it has another target or hides nothing."""
    marker = Build.SM90A_MARKER.encode()
    ptx, targets = re.subn(re.escape(Build.SM90_TARGET.encode()) + rb"\b", rb"\g<0>a", ptx, count=1)
    return ptx.replace(marker, b" " * len(marker)) if targets and marker in ptx else None


class Programs:
    """Kernels on one device, from their sources by name. Each is built at most once."""

    def __init__(self, queue: cl.CommandQueue, sources: Mapping[str, str], per_program: int = 1) -> None:
        spare_pyopencl_its_cache()
        self._context, self._device, self._sources = queue.context, queue.device, sources
        self._per_program = per_program
        self._built: dict[str, cl.Program] = {}
        self._lock = threading.Lock()
        can_round = self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = Build.ROUNDING_OPTIONS if can_round else Build.OPTIONS

    def kernels(self, names: Sequence[str]) -> list[cl.Kernel]:
        """A kernel object of its own for each name, so that each can keep its arguments."""
        with self._lock:
            missing = [name for name in dict.fromkeys(names) if name not in self._built]
            progress = Progress("Building kernels", len(missing))
            for start in range(0, len(missing), self._per_program):
                batch = missing[start : start + self._per_program]
                self._build_together(batch)
                progress.advance(len(batch))
            return [cl.Kernel(self._built[name], name) for name in names]

    def program(self, source: str) -> cl.Program:
        source = vnni_prelude(self._device) + source if Build.VNNI_MARKER in source else source
        return self._compile(source) if caches_programs_itself(self._device) else self._cached(source)

    def _build_together(self, names: Sequence[str]) -> None:
        """As one program, or else one by one: the whole may pass a limit that no part does, or a part is at fault."""
        try:
            self._built.update(dict.fromkeys(names, self.program("\n".join(self._sources[name] for name in names))))
        except cl.Error as error:
            if len(names) == 1:
                fault = pocl_cache_fault(self._device.platform)
                raise DeviceError(f"the driver cannot build {names[0]}:\n{fault or error}") from None
            for name in names:
                self._build_together([name])

    def _compile(self, source: str) -> cl.Program:
        if Build.SM90A_MARKER in source:
            with contextlib.suppress(cl.Error):
                if ptx := _retarget(self._binary(self._build(Build.SM90A_PRELUDE + source))):
                    return self._build([self._device], [ptx])
        return self._build(source)

    def _binary(self, program: cl.Program) -> bytes:
        return bytes(program.binaries[program.devices.index(self._device)])

    def _build(self, *contents: Any) -> cl.Program:
        """From a source, or from devices and binaries.

        pyopencl's own `build` adds options, from the environment too, so its programs would not be the C runner's.
        """
        program: Any = cl._cl._Program(self._context, *contents)
        program.build(self._options.encode(), [self._device])
        return cl.Program(program)

    def _cached(self, source: str) -> cl.Program:
        """An entry is a digest of its key and its binary, then the binary. Any fault in the cache means a build."""
        identity = attrgetter(*Build.CACHE_KEY)(self._device)
        key = hashlib.sha256("\0".join([*identity, self._options, source]).encode()).digest()
        path = cache_directory() / f"{key.hex()}.bin"
        with contextlib.suppress(OSError, cl.Error):
            entry = path.read_bytes()
            if entry[:32] == hashlib.sha256(key + entry[32:]).digest():
                return self._build([self._device], [entry[32:]])
        program = self._compile(source)
        with contextlib.suppress(OSError, cl.Error):
            if binary := self._binary(program):
                write_whole(path, hashlib.sha256(key + binary).digest() + binary)
        return program
