"""Finding and choosing an OpenCL device."""

import logging
import os
import re
from functools import cache
from typing import Any

import pyopencl as cl

from .errors import DeviceError
from .pocl import POCL, pocl_cache_fault, prepare_pocl
from .programs import Programs

_TRIAL = "kernel void trial(global float* x) { x[get_global_id(0)] += 1.0f; }"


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


def _platforms() -> list[cl.Platform]:
    claim_process()
    try:
        return list(cl.get_platforms())
    except cl.Error:
        return []


def list_devices() -> dict[str, cl.Device]:
    """Every available device, by its "platform:device" indices. Platforms that fail are skipped."""
    found = {}
    for number, platform in enumerate(_platforms()):
        try:
            devices = platform.get_devices()
            found.update({f"{number}:{own}": device for own, device in enumerate(devices) if device.available})
        except cl.Error:
            continue
    return found


def driver_fault() -> str | None:
    """Why a driver that is installed lists no device, if that is known."""
    installed = {platform.name for platform in _platforms()}
    working = {device.platform.name for device in list_devices().values()}
    return pocl_cache_fault() if POCL in installed - working else None


def requested_device(spec: str | None) -> str:
    return (spec or os.environ.get("NNCOMPILER_DEVICE", "")).strip()


def select_device(spec: str | None = None) -> cl.Device:
    """The strongest device that matches: "gpu", "cpu", "platform:device" indices, or part of a name.

    Unless the device was named, one that cannot build kernels gives way to the next. The last is taken untried.
    """
    spec, devices = requested_device(spec), list_devices()
    if not devices:
        raise DeviceError(
            driver_fault()
            or "no OpenCL device was found: install your GPU vendor's OpenCL driver, "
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
        note = f". {fault}" if (fault := driver_fault()) else ""
        raise DeviceError(f"no OpenCL device matches {spec!r}: choose one of {listing}{note}")
    ranked = sorted(matches, key=_strength, reverse=True)
    is_named = bool(spec) and spec.lower() not in kinds
    return next(device for device in ranked if is_named or device is ranked[-1] or _builds_kernels(device))


@cache
def _builds_kernels(device: cl.Device) -> bool:
    """The trial goes through the program cache, so a device that has passed it once compiles nothing for it."""
    try:
        Programs(cl.CommandQueue(shared_context(device)), {}).program(_TRIAL)
    except (cl.Error, DeviceError):
        note = "Skipped %s, which cannot build a trivial kernel: name it as the device to see the driver's log"
        logging.getLogger("nncompiler").warning(note, device.name.strip())
        return False
    return True


@cache
def shared_context(device: cl.Device) -> cl.Context:
    """Models on one device share a context: a driver may take half a second to set up its compiler for each."""
    prepare_pocl(device)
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
