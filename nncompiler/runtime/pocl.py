"""What PoCL, the usual driver for CPUs, needs in order to work, and to work at full speed."""

import contextlib
import ctypes
import itertools
import os
import shutil
import struct
import sys
import threading
from functools import cache
from pathlib import Path

import pyopencl as cl

from .caches import cache_home, is_writable
from .errors import DeviceError

POCL = "Portable Computing Language"
_GATHERING_SECONDS = 1.0
_pinning = threading.Lock()  # Two gatherings at once would each hold some of the workers.
_CPU_NAMES: tuple[tuple[bytes, set[str]], ...] = (
    (b"skylake-avx512", {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}),
    (b"haswell", {"avx2", "bmi2", "f16c", "fma"}),
    (b"x86-64", set()),
)


def is_pocl_cpu(device: cl.Device) -> bool:
    return device.platform.name == POCL and bool(device.type & cl.device_type.CPU)


@cache
def prepare_pocl(device: cl.Device) -> None:
    """To be called before anything is built for a device."""
    if sys.platform != "linux" or not is_pocl_cpu(device):
        return
    if os.environ.get("NNCOMPILER_CHECK_LINKER") != "0":
        _require_linker()
    if os.environ.get("NNCOMPILER_PATCH_POCL") != "0":
        _rename_cpu(device)
    if not os.environ.get("POCL_AFFINITY"):
        with _pinning:
            _pin_workers(device)


def pocl_cache_fault() -> str | None:
    """PoCL gives no reason when its cache stops it: it lists no device, or fails a build with an empty log."""
    chosen = os.environ.get("POCL_CACHE_DIR", str(cache_home() / "pocl" / "kcache"))
    if chosen and is_writable(Path(chosen)):
        return None
    return f"PoCL cannot write to its cache, {chosen!r}: set POCL_CACHE_DIR to a folder that can be written"


def _require_linker() -> None:
    """PoCL links a kernel when it is first launched, and aborts the process if it cannot."""
    if not shutil.which("ld", path=os.environ.get("PATH", "")):
        raise DeviceError(
            "PoCL needs the linker `ld`, which is not on PATH: install binutils "
            "(if PoCL has another linker, or has every kernel in its cache, set NNCOMPILER_CHECK_LINKER=0)"
        )


def _pin_workers(device: cl.Device) -> None:
    """PoCL runs at about half speed unless its worker threads are pinned.

    Each is sent a native kernel, in which it pins itself to one of the CPUs that it may use. The kernels wait for each
    other, so that no worker takes two. Fewer workers than CPUs stay free, or all processes would crowd the first CPUs.
    """
    count = device.max_compute_units
    if count == 1:  # Such a device may run kernels on the caller's thread.
        return
    gathering, numbers = threading.Barrier(count), itertools.count()

    def pin(arguments: object) -> None:
        with contextlib.suppress(threading.BrokenBarrierError, OSError):
            gathering.wait(_GATHERING_SECONDS)
            if len(allowed := sorted(os.sched_getaffinity(0))) <= count:
                os.sched_setaffinity(0, [allowed[next(numbers) % len(allowed)]])

    enqueue = ctypes.CDLL(cl._cl.__file__).clEnqueueNativeKernel  # pyopencl does not wrap it.
    kernel, context = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pin), cl.Context([device])
    with contextlib.ExitStack() as queues:  # Leaving a queue waits for it.
        for _ in range(count):
            queue = queues.enter_context(cl.CommandQueue(context))
            enqueue(ctypes.c_void_p(queue.int_ptr), kernel, None, ctypes.c_size_t(0), 0, None, None, 0, None, None)
            queue.flush()


@cache
def _cpu_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


def _better_cpu_name(given: bytes, has_many_libraries: bool, flags: set[str]) -> bytes | None:
    """PoCL's compiler rejects the name "generic". A Zen with AVX-512 may pass for one without: a build for many CPUs
    then links AVX2 kernels to its AVX-512 library, and they disagree on how a vector is passed.
    """
    nearest = next(name for name, needs in _CPU_NAMES if needs <= flags)
    is_mismatched = has_many_libraries and given in (b"znver1", b"znver2", b"znver3") and b"avx512" in nearest
    return nearest if given == b"generic" or is_mismatched else None


def _rename_cpu(device: cl.Device) -> None:
    """Make PoCL work on an x86 CPU that is newer than its LLVM, such as Zen 4 and 5 under the PoCL that pip installs.

    No option overrides its name for the CPU. So the name is replaced in the driver's record of the device, where it
    follows the target triple. The record is searched through /proc/self/mem, which cannot fault, and is left alone
    unless both strings are found.
    """
    if "x86_64-" not in device.version:
        return
    given = device.version.rpartition("-")[2].encode()
    try:
        name = _better_cpu_name(given, "DISTRO" in device.platform.version, _cpu_flags())
        if name is None:
            return
        memory = os.open("/proc/self/mem", os.O_RDONLY)
    except OSError:
        return

    def holds(address: int, text: bytes) -> bool:
        try:
            return os.pread(memory, len(text), address) == text
        except (OSError, OverflowError):
            return False

    try:
        words = [word for (word,) in struct.iter_unpack("P", os.pread(memory, 2048, device.int_ptr))]
        for number in range(1, len(words)):
            if holds(words[number - 1], b"x86_64-") and holds(words[number], given + b"\0"):
                duplicate = ctypes.CDLL(None).strdup  # The driver owns the string from here on.
                duplicate.restype = ctypes.c_void_p
                ctypes.c_void_p.from_address(device.int_ptr + 8 * number).value = duplicate(name)
    finally:
        os.close(memory)
