"""Describe an OpenCL device as a target."""

import platform
from typing import Any

import pyopencl as cl

from ..runtime.building import vnni_prelude
from ..runtime.devices import compute_capability
from ..runtime.quirks import Needs, Pocl
from .target import LARGEST_OFFSET, PTX_FOR_DP4A, Target

_MOST_GROUPS = 65535  # One Mesa driver fails beyond this, and no query tells.
_LONGEST_LAUNCH_MS = 50.0  # A tenth of the time that an impatient watchdog allows.


def describe(device: cl.Device) -> Target:
    extensions, is_full = device.extensions.split(), device.profile.strip() == "FULL_PROFILE"
    has_long = is_full or "cles_khr_int64" in extensions or "cl_khr_int64" in extensions
    common: dict[str, Any] = {
        "name": device.name.strip(),
        "description": f"{device.platform.name.strip()}, driver {device.driver_version.strip()}",
        "max_work_group": min(device.max_work_group_size, device.max_work_item_sizes[0]),
        "max_allocation": min(device.max_mem_alloc_size, LARGEST_OFFSET),
        "max_argument_bytes": device.max_parameter_size,
        "kernels_per_program": Target.kernels_per_program if is_full else 1,
        "has_long": has_long,
        "has_half": is_full or "cl_khr_fp16" in extensions,
        "has_double": has_long and "cl_khr_fp64" in extensions,
        "compute_units": device.max_compute_units,
    }
    describe_kind = _cpu if device.type & cl.device_type.CPU else _gpu
    return Target(**common, **describe_kind(device, common["max_work_group"]))


def _cpu(device: cl.Device, max_work_group: int) -> dict[str, Any]:
    """Speeds are nominal: a reported clock varies from run to run, and bundles must not."""
    width = max(choice for choice in (4, 8, 16) if choice <= max(device.native_vector_width_float, 4))
    return {
        "work_group": 1,
        "vector_width": width,
        "vector_registers": 32 if width == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16,
        "cache": (1 << 20) if width == 16 else (512 << 10),
        "shared_cache": max(device.global_mem_cache_size, 1 << 20),
        "gflops": 10.0 * width * device.max_compute_units,
        "bandwidth_gb": min(20.0 * device.max_compute_units, 100.0),
        "launch_us": 10.0,
        "chain_groups": int(device.platform.name == Pocl.PLATFORM),  # Clang has the atomics that a chain needs.
        "has_fitted_costs": True,
        "dot_product": "vnni" if vnni_prelude(device) else "",
    }


def _gpu(device: cl.Device, max_work_group: int) -> dict[str, Any]:
    """OpenCL reports neither lanes nor bandwidth. The ratio of the two varies little, and only ratios matter."""
    has_local_memory = device.local_mem_type == cl.device_local_mem_type.LOCAL
    gflops = 2 * 128 * device.max_compute_units * max(device.max_clock_frequency, 100) / 1000
    return {
        "memory": device.global_mem_size,
        "local_memory": device.local_mem_size if has_local_memory else 0,
        "work_group": min(128, max_work_group),
        "vector_registers": 32,
        "cache": 128 << 10,
        "shared_cache": max(device.global_mem_cache_size, (384 << 10) * device.max_compute_units),
        "gflops": gflops,
        "bandwidth_gb": round(gflops / 22, 1),
        "launch_us": 4.0,
        "dot_product": "dp4a" if compute_capability(device) >= PTX_FOR_DP4A else "",
        **_tensor_cores(device, gflops),
        **_launch_bounds(device),
    }


def _launch_bounds(device: cl.Device) -> dict[str, Any]:
    """A GPU is taken to have a watchdog unless its driver says otherwise."""
    if Needs.PTX_EXTENSION not in device.extensions.split():
        return {"max_launch_groups": _MOST_GROUPS, "max_launch_ms": _LONGEST_LAUNCH_MS}
    return {"max_launch_ms": _LONGEST_LAUNCH_MS, "chain_groups": 0} if device.kernel_exec_timeout_nv else {}


def _tensor_cores(device: cl.Device, gflops: float) -> dict[str, Any]:
    capability = compute_capability(device)
    if capability == 90:
        return {
            "tensor_cores": "wgmma",
            "tensor_local_memory": 227 << 10,
            "tensor_gflops": 16 * gflops,
            "chain_groups": 4,
            "has_fitted_costs": True,
        }
    if capability >= 80:
        return {"tensor_cores": "mma", "tensor_local_memory": device.local_mem_size, "tensor_gflops": 4 * gflops}
    return {}
