"""Building one program, with a cache of built programs that any number of processes can share."""

import contextlib
import hashlib
import re
import warnings
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from .caches import cache_directory, write_whole
from .pocl import is_pocl_cpu
from .quirks import Build, Pocl

warnings.filterwarnings("ignore", category=cl.CompilerWarning, module=__name__)  # NVIDIA logs even a clean build.


def uses_binaries(device: cl.Device) -> bool:
    """PoCL has a cache of its own."""
    return device.platform.name != Pocl.PLATFORM


def cpu_flags(device: cl.Device) -> set[str]:
    """Empty unless it is a CPU, on a system that lists them."""
    with contextlib.suppress(OSError):
        return set(Path(Build.CPU_FLAGS).read_text("latin-1").split() if device.type & cl.device_type.CPU else ())
    return set()


def vnni_prelude(device: cl.Device) -> str:
    """Empty unless it is a CPU with VNNI."""
    flags = cpu_flags(device)
    return next((prelude for flag, prelude in Build.VNNI_PRELUDES if flag in flags), "")


def _retarget(ptx: bytes) -> bytes | None:
    """PTX for sm_90 as PTX for sm_90a, or None if it has another target or hides nothing."""
    marker = Build.SM90A_MARKER.encode()
    ptx, targets = re.subn(re.escape(Build.SM90_TARGET.encode()) + rb"\b", rb"\g<0>a", ptx, count=1)
    return ptx.replace(marker, b" " * len(marker)) if targets and marker in ptx else None


def _build_options(device: cl.Device) -> str:
    can_round = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return Build.ROUNDING_OPTIONS if can_round else Build.OPTIONS


def _identity(device: cl.Device) -> tuple[str, ...]:
    return *attrgetter(*Build.CACHE_KEY)(device), _build_options(device)


def _completed(device: cl.Device, source: str) -> str:
    return vnni_prelude(device) + source if Build.VNNI_MARKER in source else source


def program_key(device: cl.Device, source: str) -> str:
    return hashlib.sha256("\0".join([*_identity(device), _completed(device, source)]).encode()).hexdigest()


def sealed(key: str, binary: bytes) -> bytes:
    """An entry, of the cache or of a bundle's programs: a digest of the key and the binary, then the binary."""
    return hashlib.sha256(bytes.fromhex(key) + binary).digest() + binary


def unsealed(key: str, entry: bytes) -> bytes | None:
    """The binary, unless the entry is damaged or has another key."""
    binary = entry[hashlib.sha256().digest_size :]
    return binary if entry == sealed(key, binary) else None


class Builder:
    """Programs for one device. A binary suits any builder of the same `identity`.

    Any fault in the cache means a build.
    """

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self.device = context, device
        self._options, self.identity = _build_options(device), _identity(device)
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
        source = _completed(self.device, source)
        if Build.SM90A_MARKER in source:
            with contextlib.suppress(cl.Error):
                ptx = _retarget(self.binary(self._build(Build.SM90A_PRELUDE + source)))
                if ptx and (program := self.load(ptx)):
                    return program
        if Build.SHUFFLE_EXTENSION in source and Build.SHUFFLE_EXTENSION in self.device.extensions.split():
            for language in Build.NEWER_LANGUAGES:
                with contextlib.suppress(cl.Error):
                    return self._build(source, language=language)
        program = self._build(source)
        if self.finishes(source):
            self._launch_idle(program, source)
        return program

    def finishes(self, source: str) -> bool:
        """Whether it is one chain, which `compile` takes all the way into PoCL's cache."""
        return is_pocl_cpu(self.device) and Pocl.IDLE_MARKER in source and source.count("kernel void") == 1

    def _launch_idle(self, program: cl.Program, source: str) -> None:
        name, _, parameters = source.partition("kernel void ")[2].partition(")")[0].partition("(")
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        full = cl.Buffer(self._context, flags, hostbuf=np.full(1, np.iinfo(np.int32).max, np.int32))
        kernel, queue = cl.Kernel(program, name), cl.CommandQueue(self._context, self.device)
        for number, parameter in enumerate(parameters.split(",")):
            kernel.set_arg(number, full if "*" in parameter else np.int32(0))
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,)).wait()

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
            key = program_key(self.device, source)
            with contextlib.suppress(OSError):
                return unsealed(key, (cache_directory() / f"{key}.bin").read_bytes())
        return None

    def store(self, source: str, binary: bytes) -> None:
        if binary:
            key = program_key(self.device, source)
            with contextlib.suppress(OSError):
                write_whole(cache_directory() / f"{key}.bin", sealed(key, binary))

    def _build(self, *contents: Any, language: str = "") -> cl.Program:
        """From a source, or from devices and binaries.

        pyopencl's own `build` adds options, from the environment too, so its programs would not be the C runner's.
        """
        program: Any = cl._cl._Program(self._context, *contents)
        program.build(f"{self._options} {language}".strip().encode(), [self.device])
        return cl.Program(program)
