"""A GPU's speed: from its lanes and its clock, or where either is unknown, from a short measurement."""

import contextlib
import json
import logging
from math import log2
from pathlib import Path

import pyopencl as cl

from ..runtime.building import Builder, program_key
from ..runtime.caches import cache_directory, write_whole
from ..runtime.devices import shared_context
from ..runtime.errors import DeviceError
from ..runtime.quirks import Choice
from .bench import Bench
from .gpus import Gpu
from .target import Target

_FORMAT_VERSION = 1
_PLAUSIBLE_MHZ = range(100, 5000)  # Adreno reports 1, and some Malis 5.
_SECONDS = 0.2  # For each of two kernels: time for an idle GPU to raise its clock.
_MODEST_LANES, _MODEST_MHZ = 16, 500  # Of a unit that cannot be measured. Too low a rating only makes more slices.


def rated_gflops(device: cl.Device, gpu: Gpu, limits: Target) -> float:
    if gpu.lanes and device.max_clock_frequency in _PLAUSIBLE_MHZ:
        return 2 * gpu.lanes * device.max_clock_frequency / 1000
    try:
        return _stored(device) or _measured(device, limits)
    except (cl.Error, DeviceError) as error:
        guess = 2 * (gpu.lanes or _MODEST_LANES * gpu.units) * _MODEST_MHZ / 1000
        note = "The speed of %s could not be measured, and is taken to be %g GFLOP/s: %s"
        logging.getLogger("nncompiler").warning(note, limits.name, guess, error)
        return guess


def preferred_sub_group(device: cl.Device) -> int:
    """The multiple of work-items that the driver prefers for a trivial kernel, or 0 if that is no sub-group."""
    with contextlib.suppress(cl.Error, DeviceError):
        (kernel,) = Builder(shared_context(device), device).program(Choice.TRIAL).all_kernels()
        size: int = kernel.get_work_group_info(cl.kernel_work_group_info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE, device)
        return size if size in (4, 8, 16, 32, 64, 128) else 0
    return 0


def _record(device: cl.Device) -> Path:
    """Chips of several sizes may go by one name."""
    return cache_directory() / "ratings" / f"{program_key(device, str(device.max_compute_units))}.json"


def _stored(device: cl.Device) -> float | None:
    with contextlib.suppress(OSError, ValueError):
        match json.loads(_record(device).read_bytes()):
            case {"format_version": version, "gflops": float(gflops)} if version == _FORMAT_VERSION:
                return gflops if 0 < gflops < 1e9 else None
    return None


def _measured(device: cl.Device, limits: Target) -> float:
    """It is rounded to a power of two and kept, so that one model gives the same bundle each time."""
    gflops = 2.0 ** round(log2(Bench(device, limits, _SECONDS).multiply_adds("float") / 1e9))
    with contextlib.suppress(OSError):
        write_whole(_record(device), json.dumps({"format_version": _FORMAT_VERSION, "gflops": gflops}).encode())
    return gflops
