"""What a GPU is made of, from its vendor's queries and its name. OpenCL's compute unit means something else to each."""

import ctypes
import re
import sys
from dataclasses import dataclass

import pyopencl as cl

SUB_GROUP_SIZES_INTEL, _NUM_EUS_PER_SUB_SLICE_INTEL = 0x4108, 0x4254

# The lanes of a core, and of a warp. A chip's maker chooses the lanes of those that have 0. Midgard has no warps.
_MALI_MODELS = {
    "T720 T820": (4, 0),
    "T600 T604 T620 T622 T624 T628 T760 T830 T860": (8, 0),
    "T880": (12, 0),
    "G31 G51": (0, 4),
    "G71 G72": (12, 4),
    "G52": (0, 8),
    "G76": (24, 8),
    "G57 G68 G77 G78 G78AE": (32, 16),
    "G310 G510": (0, 16),
    "G610 G710 LODX": (64, 16),  # Early drivers give the G610 its code name.
    "G615 G620 G625 G715 G720 G725 G925 G1": (128, 16),
}


@dataclass(frozen=True)
class Gpu:
    """Zero is unknown."""

    family: str  # The shipped target that is nearest, if any is.
    units: int  # Of the kind that runs a whole work-group.
    lanes: int = 0  # The multiply-adds of floats that all of them do in one clock.
    sub_group: int = 0


def recognise(device: cl.Device) -> Gpu:
    """Mesa counts Intel's and AMD's units in its own way and lacks their extensions, so under it they are unknown."""
    extensions, units = device.extensions.split(), device.max_compute_units
    if "cl_intel_subgroups" in extensions and "Intel" in device.platform.name:
        return _intel(device)
    if "cl_amd_device_attribute_query" in extensions:
        return _amd(device)
    if model := re.search(r"(?:Mali|Immortalis)[- ]?(\w*)", device.name):
        lanes, warp = next((row for names, row in _MALI_MODELS.items() if model[1] in names.split()), (0, 0))
        return Gpu("mali", units, units * lanes, warp)
    if re.search(r"Adreno|^FD\d{3}", device.name):  # The lanes of a unit vary from model to model.
        return Gpu("adreno", units, sub_group=64)
    return Gpu("", units)


def _intel(device: cl.Device) -> Gpu:
    """It counts vector engines, and a work-group runs on a sub-slice of them. An engine is as wide as the smallest
    sub-group: 8 up to Arc A, and 16 in Max and from Xe2 on.
    """
    engines = device.max_compute_units
    width = min(vendor_query(device, SUB_GROUP_SIZES_INTEL, ctypes.c_size_t), default=8)
    per_slice = max(vendor_query(device, _NUM_EUS_PER_SUB_SLICE_INTEL, ctypes.c_uint32), default=0) or 8
    return Gpu("intel-gpu", max(round(engines / per_slice), 1), engines * width, sub_group=16)


def _amd(device: cl.Device) -> Gpu:
    """From gfx1010 on it is RDNA, and counts pairs of units. Few kernels reach dual issue, which is left out."""
    units = device.max_compute_units
    if re.match(r"gfx1\w{3}", device.name):
        return Gpu("amd-rdna", units, units * 128, sub_group=32)
    return Gpu("amd-gcn", units, units * 64, sub_group=64)


def vendor_query(device: cl.Device, name: int, element: type[ctypes.c_uint32 | ctypes.c_size_t]) -> list[int]:
    """clGetDeviceInfo, for a name that pyopencl does not know. It is empty if the driver does not know it either."""
    get_info = ctypes.CDLL("OpenCL" if sys.platform == "win32" else cl._cl.__file__).clGetDeviceInfo
    values, size = (element * 16)(), ctypes.c_size_t()
    room = ctypes.c_size_t(ctypes.sizeof(values))
    status = get_info(ctypes.c_void_p(device.int_ptr), name, room, values, ctypes.byref(size))
    return [] if status else list(values)[: size.value // ctypes.sizeof(element)]
