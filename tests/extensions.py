"""What the default OpenCL device offers."""

import re
from functools import cache

import pyopencl as cl

from nncompiler import DeviceError
from nncompiler.runtime.devices import select_device, shared_context
from nncompiler.runtime.memory import allocate, image_over
from nncompiler.targets.timer import has_timer


def has_extension(name):
    return name in select_device(None).extensions.split()


@cache
def has_images_over_buffers():
    """Rusticl 22 gives a limit for them, and makes none over the host's memory."""
    queue = cl.CommandQueue(shared_context(select_device(None)))
    try:
        image_over(queue, allocate(queue, 4096, cl.mem_flags.READ_ONLY), 16)
    except (cl.Error, DeviceError):
        return False
    return True


def lack_behind(message):
    """What the device lacks, if that is the reason for an error."""
    if re.search("needs cl_khr_fp64|computes in float64, which", message) and not has_extension("cl_khr_fp64"):
        return "doubles"
    return "timer" if "has no timer" in message and not has_timer(select_device(None)) else None
