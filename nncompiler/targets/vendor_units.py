"""Which of Intel's and AMD's matrix units a device has."""

import ctypes
import re
from typing import Any

import pyopencl as cl

from . import gpus

_FEATURE_CAPABILITIES_INTEL, _DPAS_INTEL = 0x4256, 1 << 1
_INTEL_EXTENSIONS = {"cl_intel_subgroup_matrix_multiply_accumulate", "cl_intel_subgroup_local_block_io"}
_AMD_CHIPS = {r"gfx11\w\w": "wmma-gfx11", r"gfx120\w": "wmma-gfx12", r"gfx9(4[0-2]|50)": "mfma"}
_SPEEDUPS = {"dpas8": 8, "dpas16": 8, "wmma-gfx11": 4, "wmma-gfx12": 8, "mfma": 16}  # Nominal, of fp16 over fp32.


def matrix_unit_fields(device: cl.Device, gflops: float) -> dict[str, Any]:
    """Those of its target. There are none if it has no unit that is described."""
    extensions = set(device.extensions.split())
    unit = _intel(device) if extensions >= _INTEL_EXTENSIONS else ""
    if "cl_amd_device_attribute_query" in extensions:
        chip = device.name.partition(":")[0].strip()  # Features may follow, as in gfx942:sramecc+:xnack-.
        unit = next((name for pattern, name in _AMD_CHIPS.items() if re.fullmatch(pattern, chip)), "")
    if not unit or device.local_mem_size < 32 << 10:
        return {}
    return {
        "tensor_cores": unit,
        "tensor_local_memory": device.local_mem_size,
        "tensor_gflops": _SPEEDUPS[unit] * gflops,
    }


def _intel(device: cl.Device) -> str:
    """The extension alone does not say that there is hardware behind it. The unit is as wide as the least sub-group."""
    features = gpus.vendor_query(device, _FEATURE_CAPABILITIES_INTEL, ctypes.c_uint32)
    width = min(gpus.vendor_query(device, gpus.SUB_GROUP_SIZES_INTEL, ctypes.c_size_t), default=0)
    return f"dpas{width}" if features and features[0] & _DPAS_INTEL and width in (8, 16) else ""
