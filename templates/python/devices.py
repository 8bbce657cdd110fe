"""Finding and choosing an OpenCL device."""

import ctypes
import logging
import os
import re
import struct
from functools import cache
from pathlib import Path
from typing import Any

import pyopencl as cl

from .errors import DeviceError
from .programs import POCL, Programs

_TRIAL = "kernel void trial(global float* x) { x[get_global_id(0)] += 1.0f; }"
_CPU_NAMES: tuple[tuple[bytes, set[str]], ...] = (
    (b"skylake-avx512", {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}),
    (b"haswell", {"avx2", "bmi2", "f16c", "fma"}),
    (b"x86-64", set()),
)


def claim_process() -> int:
    """The process that first used OpenCL. It is noted on pyopencl, where the runners of all bundles see it."""
    process: int = vars(cl).setdefault("_nncompiler_process", os.getpid())
    return process


def refuse_fork() -> None:
    """A driver's threads do not survive a fork, so a child that used it would hang."""
    if claim_process() != os.getpid():
        raise DeviceError(
            "this process was forked from one that had used OpenCL, which does not survive a fork: "
            'start workers with multiprocessing.get_context("spawn"), or fork before loading or compiling any model'
        )


def list_devices() -> dict[str, cl.Device]:
    """Every available device, by its "platform:device" indices. Platforms that fail are skipped."""
    claim_process()
    _pin_pocl_threads()
    found = {}
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return {}
    for number, platform in enumerate(platforms):
        try:
            devices = platform.get_devices()
            found.update({f"{number}:{own}": device for own, device in enumerate(devices) if device.available})
        except cl.Error:
            continue
    return found


def requested_device(spec: str | None) -> str:
    return (spec or os.environ.get("NNCOMPILER_DEVICE", "")).strip()


def select_device(spec: str | None = None) -> cl.Device:
    """The strongest device that matches: "gpu", "cpu", "platform:device" indices, or part of a name.

    Unless the device was named, one that cannot build kernels gives way to the next. The last is taken untried.
    """
    spec, devices = requested_device(spec), list_devices()
    if not devices:
        raise DeviceError(
            "no OpenCL device was found: install your GPU vendor's OpenCL driver, "
            "or run `pip install 'pyopencl[pocl]'` (nncompiler's `cpu` extra) to use the CPU"
        )
    kinds = {"gpu": cl.device_type.GPU, "cpu": cl.device_type.CPU}
    if spec.lower() in kinds:
        matches = [device for device in devices.values() if device.type & kinds[spec.lower()]]
    elif re.fullmatch(r"\d+:\d+", spec):
        matches = [device for indices, device in devices.items() if indices == spec]
    else:
        matches = [d for d in devices.values() if spec.lower() in f"{d.name}\n{d.platform.name}".lower()]
    if not matches:
        listing = "; ".join(f"{indices} {device.name.strip()}" for indices, device in devices.items())
        raise DeviceError(f"no OpenCL device matches {spec!r}: choose one of {listing}")
    ranked = sorted(matches, key=_strength, reverse=True)
    is_named = bool(spec) and spec.lower() not in kinds
    return next(device for device in ranked if is_named or device is ranked[-1] or _builds_kernels(device))


@cache
def _builds_kernels(device: cl.Device) -> bool:
    """The trial goes through the program cache, so a device that has passed it once compiles nothing for it."""
    repair_pocl(device)
    try:
        Programs(cl.CommandQueue(shared_context(device)), {}).program(_TRIAL)
    except cl.Error:
        note = "Skipped %s, which cannot build a trivial kernel: name it as the device to see the driver's log"
        logging.getLogger("nncompiler").warning(note, device.name.strip())
        return False
    return True


@cache
def shared_context(device: cl.Device) -> cl.Context:
    """Models on one device share a context: a driver may take half a second to set up its compiler for each."""
    return cl.Context([device])


def check_requirements(device: cl.Device, manifest: dict[str, Any]) -> None:
    """What counts is what the kernels use, which may be much less than their target offers."""
    needs = manifest["requires"]
    if (limit := min(device.max_work_group_size, device.max_work_item_sizes[0])) < needs["work_group"]:
        reason = f"it needs work-groups of {needs['work_group']}, and the limit is {limit}"
        raise unfit(device, manifest, f"{reason}: {work_group_advice(limit)}")
    if (limit := device.max_mem_alloc_size) < needs["allocation"]:
        raise unfit(device, manifest, f"it needs a buffer of {needs['allocation']} bytes, and the limit is {limit}")
    for extension in needs["extensions"]:
        if extension not in device.extensions.split():
            raise unfit(device, manifest, f"it needs {extension}")


def work_group_advice(limit: int) -> str:
    return f"add ,max_work_group={limit} to its target, as in --target auto,max_work_group={limit}"


def unfit(device: cl.Device, manifest: dict[str, Any], reason: object) -> DeviceError:
    return DeviceError(
        f"{device.name.strip()} cannot run this bundle, which was compiled for target {manifest['target']['name']!r} "
        f"(compile it on this machine, or with --target generic): {reason}"
    )


def _strength(device: cl.Device) -> tuple[bool, bool, int]:
    is_gpu = bool(device.type & cl.device_type.GPU)
    return is_gpu, is_gpu and not device.host_unified_memory, device.max_compute_units * device.max_clock_frequency


def _pin_pocl_threads() -> None:
    """PoCL runs at about half speed unless its threads are pinned.

    It pins thread n to CPU n, which is safe only if the process may use every CPU.
    """
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
        os.environ.setdefault("POCL_AFFINITY", "1")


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


def repair_pocl(device: cl.Device) -> None:
    """Make PoCL work on an x86 CPU that is newer than its LLVM, such as Zen 4 and 5 under the PoCL that pip installs.

    No option overrides its name for the CPU. So the name is replaced in the driver's record of the device, where it
    follows the target triple. The record is searched through /proc/self/mem, which cannot fault, and is left alone
    unless both strings are found.
    """
    if device.platform.name != POCL or "x86_64-" not in device.version:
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
