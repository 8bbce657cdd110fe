"""What a driver says of itself and its device, less anything that tells one machine from another of its kind."""

import platform
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from ...runtime.devices import select_device

_OF_THE_PLATFORM = ("name", "vendor", "version", "profile")
_OF_THE_DEVICE = (
    *("name", "board_name_amd", "vendor", "vendor_id", "type", "version", "driver_version", "opencl_c_version"),
    *("profile", "max_compute_units", "max_clock_frequency", "max_work_group_size", "max_work_item_sizes"),
    *("global_mem_size", "global_mem_cache_size", "max_mem_alloc_size", "mem_base_addr_align", "host_unified_memory"),
    *("local_mem_type", "local_mem_size", "max_constant_buffer_size", "max_parameter_size", "address_bits"),
    *("single_fp_config", "half_fp_config", "native_vector_width_float", "native_vector_width_half"),
    *("image_support", "image2d_max_width", "image2d_max_height", "image_max_buffer_size"),
    *("profiling_timer_resolution", "compute_capability_major_nv", "compute_capability_minor_nv"),
    *("kernel_exec_timeout_nv", "wavefront_width_amd"),
)


def host_facts() -> dict[str, str]:
    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "pyopencl": cl.VERSION_TEXT,
    }


def device_facts(spec: str | None) -> dict[str, Any]:
    device = select_device(spec)
    own = {**_answers(device, _OF_THE_DEVICE), "extensions": sorted(device.extensions.split())}
    return {**own, "platform": _answers(device.platform, _OF_THE_PLATFORM)}


def _answers(subject: cl.Device | cl.Platform, queries: tuple[str, ...]) -> dict[str, Any]:
    """A driver answers only its own vendor's queries."""
    found = {}
    for query in queries:
        with suppress(cl.Error, AttributeError):
            value = getattr(subject, query)
            found[query] = value.strip() if isinstance(value, str) else value
    return found
