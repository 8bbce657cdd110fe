"""Building one program, with a cache of built programs that any number of processes can share."""

import contextlib
import hashlib
import re
import warnings
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyopencl as cl

from .caches import cache_directory, write_whole
from .quirks import Build, Pocl

warnings.filterwarnings("ignore", category=cl.CompilerWarning, module=__name__)  # NVIDIA logs even a clean build.


def uses_binaries(device: cl.Device) -> bool:
    """PoCL has a cache of its own."""
    return device.platform.name != Pocl.PLATFORM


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


class Builder:
    """Programs for one device. A binary suits any builder of the same `identity`.

    An entry of the cache is a digest of its key and its binary, then the binary. Any fault in the cache means a build.
    """

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self.device = context, device
        can_round = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = Build.ROUNDING_OPTIONS if can_round else Build.OPTIONS
        self.identity: tuple[str, ...] = (*attrgetter(*Build.CACHE_KEY)(device), self._options)
        self.uses_binaries = uses_binaries(device)

    def program(self, source: str) -> cl.Program:
        if program := self.cached(source):
            return program
        program = self.compile(source)
        if self.uses_binaries:
            with contextlib.suppress(cl.Error):
                self.store(source, self.binary(program))
        return program

    def compile(self, source: str) -> cl.Program:
        source = self._completed(source)
        if Build.SM90A_MARKER in source:
            with contextlib.suppress(cl.Error):
                ptx = _retarget(self.binary(self._build(Build.SM90A_PRELUDE + source)))
                if ptx and (program := self.load(ptx)):
                    return program
        return self._build(source)

    def binary(self, program: cl.Program) -> bytes:
        return bytes(program.binaries[program.devices.index(self.device)])

    def load(self, binary: bytes) -> cl.Program | None:
        try:
            return self._build([self.device], [binary])
        except cl.Error:
            return None

    def cached(self, source: str) -> cl.Program | None:
        binary = self.stored(source)
        return self.load(binary) if binary else None

    def stored(self, source: str) -> bytes | None:
        if self.uses_binaries:
            key, path = self._entry(source)
            with contextlib.suppress(OSError):
                entry = path.read_bytes()
                if entry[:32] == hashlib.sha256(key + entry[32:]).digest():
                    return entry[32:]
        return None

    def store(self, source: str, binary: bytes) -> None:
        if binary:
            key, path = self._entry(source)
            with contextlib.suppress(OSError):
                write_whole(path, hashlib.sha256(key + binary).digest() + binary)

    def _entry(self, source: str) -> tuple[bytes, Path]:
        key = hashlib.sha256("\0".join([*self.identity, self._completed(source)]).encode()).digest()
        return key, cache_directory() / f"{key.hex()}.bin"

    def _completed(self, source: str) -> str:
        return vnni_prelude(self.device) + source if Build.VNNI_MARKER in source else source

    def _build(self, *contents: Any) -> cl.Program:
        """From a source, or from devices and binaries.

        pyopencl's own `build` adds options, from the environment too, so its programs would not be the C runner's.
        """
        program: Any = cl._cl._Program(self._context, *contents)
        program.build(self._options.encode(), [self.device])
        return cl.Program(program)
