"""Describe an OpenCL device as a target."""

import platform
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyopencl as cl

from ..runtime.building import vnni_prelude
from ..runtime.devices import compute_capability
from ..runtime.quirks import Needs, Pocl
from .gpus import recognise
from .rating import preferred_sub_group, rated_gflops
from .target import LARGEST_OFFSET, PTX_FOR_DP4A, Target
from .vendor_units import matrix_unit_fields

_MOST_GROUPS = 65535  # One Mesa driver fails beyond this, and no query tells.
_LONGEST_LAUNCH_MS = 20.0  # The most impatient watchdogs allow 500 ms: enough for a kernel at 4% of the peak.
_LONGEST_NVIDIA_LAUNCH_MS = 50.0  # Its watchdogs allow 2 s or more.
_OF_A_FAMILY = ("vector_width", "vector_registers", "cache", "launch_us", "costs")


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
    limits = Target(**common)
    if device.type & cl.device_type.CPU:
        return replace(limits, **_cpu(device))
    return replace(limits, **(_nvidia if Needs.PTX_EXTENSION in extensions else _other_gpu)(device, limits))


def _cpu(device: cl.Device) -> dict[str, Any]:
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


def _nvidia(device: cl.Device, limits: Target) -> dict[str, Any]:
    gflops = 2 * 128 * device.max_compute_units * max(device.max_clock_frequency, 100) / 1000
    watchdog = {"max_launch_ms": _LONGEST_NVIDIA_LAUNCH_MS, "chain_groups": 0} if device.kernel_exec_timeout_nv else {}
    return {
        **_gpu(device, limits, gflops),
        "shared_cache": max(device.global_mem_cache_size, (384 << 10) * device.max_compute_units),
        "dot_product": "dp4a" if compute_capability(device) >= PTX_FOR_DP4A else "",
        "half_arithmetic": 70 <= compute_capability(device) <= 75,  # Later cards have tensor cores that serve.
        **_tensor_cores(device, gflops),
        **watchdog,
    }


def _other_gpu(device: cl.Device, limits: Target) -> dict[str, Any]:
    """No driver but NVIDIA's tells whether there is a watchdog, so there is taken to be one."""
    gpu, extensions = recognise(device), device.extensions.split()
    limits = replace(limits, compute_units=gpu.units)
    has_sub_groups = "cl_khr_subgroups" in extensions or "cl_intel_subgroups" in extensions
    found = {
        **_gpu(device, limits, rated_gflops(device, gpu, limits)),
        "compute_units": gpu.units,
        "shared_cache": max(device.global_mem_cache_size, (128 << 10) * gpu.units),
        "half_arithmetic": "cl_khr_fp16" in extensions,
        "sub_group": (gpu.sub_group or preferred_sub_group(device)) if has_sub_groups else 0,
        "block_reads": gpu.sub_group == 16 and {"cl_intel_subgroups", "cl_intel_subgroups_short"} <= set(extensions),
        "max_launch_groups": _MOST_GROUPS,
        "max_launch_ms": _LONGEST_LAUNCH_MS,
    }
    found |= matrix_unit_fields(device, found["gflops"])
    return found | (_as_its_family(device, gpu.family, limits) if gpu.family else {})


def _gpu(device: cl.Device, limits: Target, gflops: float) -> dict[str, Any]:
    """OpenCL does not report bandwidth. Its ratio to arithmetic varies little, and mostly ratios matter."""
    has_local_memory = device.local_mem_type == cl.device_local_mem_type.LOCAL
    return {
        "memory": device.global_mem_size,
        "local_memory": device.local_mem_size if has_local_memory else 0,
        "work_group": min(128, limits.max_work_group),
        "vector_registers": 32,
        "cache": 128 << 10,
        "gflops": gflops,
        "bandwidth_gb": max(round(gflops / 22, 1), 0.1),
        "launch_us": 4.0,
    }


def _as_its_family(device: cl.Device, family: str, limits: Target) -> dict[str, Any]:
    """What no query tells comes from the shipped target. So does a lack of local memory: Mali's is only a cache."""
    shipped = Target.read(Path(__file__).with_name(f"{family}.json"))
    return {
        **{name: getattr(shipped, name) for name in _OF_A_FAMILY},
        **({} if shipped.local_memory else {"local_memory": 0}),
        "weight_images": shipped.weight_images and bool(device.image_support),
        "work_group": min(shipped.work_group, limits.max_work_group),
    }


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
