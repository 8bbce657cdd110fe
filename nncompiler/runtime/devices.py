"""Finding and choosing an OpenCL device."""

import logging
import os
import re
from collections.abc import Container
from functools import cache
from typing import Any

import pyopencl as cl

from .building import Builder, program_key
from .errors import DeviceError
from .pocl import pocl_cache_fault, prepare_pocl
from .quirks import Choice, Mesa, Needs


def claim_process() -> int:
    """The process that first used OpenCL. It is noted on pyopencl, where the runners of all bundles see it."""
    process: int = vars(cl).setdefault("_nncompiler_process", os.getpid())
    return process


def refuse_fork() -> None:
    if claim_process() != os.getpid():
        spawn = 'start workers with multiprocessing.get_context("spawn")'
        raise DeviceError(Choice.FORKED % f"{spawn}, or fork before loading or compiling any model")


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


def indices_of(device: cl.Device) -> str | None:
    """By which another process finds it in `list_devices`. A sub-device has none."""
    return next((indices for indices, found in list_devices().items() if found == device), None)


def driver_fault() -> str | None:
    """Why a driver that is installed lists no device, if that is known."""
    working = [device.platform for device in list_devices().values()]
    faults = (pocl_cache_fault(platform) for platform in _platforms() if platform not in working)
    return next(filter(None, faults), None)


def requested_device(spec: str | None) -> str:
    return (spec or os.environ.get(Choice.VARIABLE, "")).strip()


def select_device(spec: str | None = None, prebuilt: Container[str] = ()) -> cl.Device:
    """The strongest device that matches: "gpu", "cpu", "platform:device" indices, a whole name, or else part of one.

    Unless the device was named, one that cannot build kernels gives way to the next. The last is taken untried, and
    so is one for which the trial's key is among those of a bundle's `prebuilt` programs.
    """
    spec, devices = requested_device(spec), list_devices()
    if not devices:
        advice = "run `pip install 'pyopencl[pocl]'` (nncompiler's `cpu` extra)"
        raise DeviceError(driver_fault() or Choice.NO_DEVICE % advice)
    kinds = {"gpu": cl.device_type.GPU, "cpu": cl.device_type.CPU}
    if spec.lower() in kinds:
        matches = [device for device in devices.values() if device.type & kinds[spec.lower()]]
    elif re.fullmatch(r"\d+:\d+", spec):
        matches = [device for indices, device in devices.items() if indices == spec]
    else:
        matches = [d for d in devices.values() if spec.lower() in f"{d.name}\n{d.platform.name}".lower()]
        matches = [device for device in matches if device.name.strip().lower() == spec.lower()] or matches
    if not matches:
        listing = "; ".join(f"{indices} {device.name.strip()}" for indices, device in devices.items())
        note = f". {fault}" if (fault := driver_fault()) else ""
        raise DeviceError(Choice.NO_MATCH % spec + listing + note)
    ranked = sorted(matches, key=_strength, reverse=True)
    is_named = bool(spec) and spec.lower() not in kinds
    return next(device for device in ranked if is_named or device is ranked[-1] or _is_proven(device, prebuilt))


def _is_proven(device: cl.Device, prebuilt: Container[str]) -> bool:
    return bool(prebuilt and program_key(device, Choice.TRIAL) in prebuilt) or _builds_kernels(device)


@cache
def _builds_kernels(device: cl.Device) -> bool:
    """The trial goes through the program cache, so a device that has passed it once compiles nothing for it."""
    try:
        Builder(shared_context(device), device).program(Choice.TRIAL)
    except (cl.Error, DeviceError):
        logging.getLogger("nncompiler").warning(Choice.SKIPPED, device.name.strip())
        return False
    return True


@cache
def shared_context(device: cl.Device) -> cl.Context:
    """Models on one device share a context: a driver may take half a second to set up its compiler for each."""
    prepare_device(device)
    return cl.Context([device])


def prepare_device(device: cl.Device) -> None:
    """To be called before anything is built for it."""
    if Mesa.SOFTWARE in device.name and os.environ.get(Mesa.SOFTWARE_VARIABLE) != "1":
        raise DeviceError(Mesa.SOFTWARE_FAULT)
    prepare_pocl(device)


def check_requirements(device: cl.Device, needs: dict[str, Any]) -> None:
    """What counts is what the kernels use, which may be much less than their target offers."""
    if (limit := min(device.max_work_group_size, device.max_work_item_sizes[0])) < needs["work_group"]:
        raise DeviceError(Needs.WORK_GROUP % (needs["work_group"], limit) + work_group_advice(limit))
    if (limit := device.max_mem_alloc_size) < needs["allocation"]:
        raise DeviceError(Needs.BUFFER % (needs["allocation"], limit))
    for extension in needs["extensions"]:
        if extension not in device.extensions.split():
            raise DeviceError(f"it needs {extension}")
    if needs.get("ptx") and compute_capability(device) < needs["ptx"]:
        raise DeviceError(Needs.PTX % divmod(needs["ptx"], 10))


def compute_capability(device: cl.Device) -> int:
    """80 for 8.0, and 0 for a device that is not NVIDIA's."""
    is_nvidia = Needs.PTX_EXTENSION in device.extensions.split()
    return 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if is_nvidia else 0


def understates_kernel_limits(device: cl.Device) -> bool:
    """See Needs.PTX_EXTENSION and Mesa.LOW_LIMIT_RELEASES."""
    is_old_rusticl = device.platform.name == Mesa.PLATFORM and device.driver_version.startswith(Mesa.LOW_LIMIT_RELEASES)
    return is_old_rusticl or bool(compute_capability(device))


def work_group_advice(limit: int) -> str:
    return Needs.WORK_GROUP_ADVICE % (limit, limit)


def unfit(device: cl.Device, manifest: dict[str, Any], reason: object) -> DeviceError:
    return DeviceError(Needs.UNMET % (device.name.strip(), manifest["target"]["name"], reason))


def _strength(device: cl.Device) -> tuple[bool, bool, int]:
    if Mesa.SOFTWARE in device.name:
        return False, False, -1
    is_gpu = bool(device.type & cl.device_type.GPU)
    return is_gpu, is_gpu and not device.host_unified_memory, device.max_compute_units * device.max_clock_frequency
