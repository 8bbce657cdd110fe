"""Device memory, and the weights in it."""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from .bundle import damaged
from .errors import BundleError, DeviceError
from .quirks import Needs

ALIGNMENT = 256  # Kernels count on every tensor starting at a multiple of this many bytes.
FEWEST_ELEMENTS = 64  # Kernels may read so many of an input or output with a live extent, even where it has fewer.
_HUGE_PAGE = 2 << 20


def _host_memory(size: int) -> NDArray[np.uint8]:
    """NumPy asks the system for huge pages, which spare a CPU most of its address translation."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 4096
    raw = np.empty(size + alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]


def allocate(queue: cl.CommandQueue, size: int, contents: NDArray[np.uint8] | None = None) -> cl.Buffer:
    device, flags = queue.device, cl.mem_flags
    if size > device.max_mem_alloc_size:
        raise DeviceError(Needs.BUFFER % (size, device.max_mem_alloc_size))
    if device.type & cl.device_type.CPU:
        return cl.Buffer(
            queue.context, flags.USE_HOST_PTR, hostbuf=_host_memory(size) if contents is None else contents
        )
    if contents is None:
        return cl.Buffer(queue.context, flags.READ_WRITE, size)
    return cl.Buffer(queue.context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=contents)


def load_weights(queue: cl.CommandQueue, file: Any, description: dict[str, Any]) -> list[cl.Buffer]:
    """One buffer for each segment of a binary file."""
    path, expected = Path(getattr(file, "name", "weights.bin")), sum(description["segments"])
    if (size := file.seek(0, os.SEEK_END)) != expected:
        raise BundleError(f"{path} has {size} bytes and should have {expected}: copy or compile it again")
    buffers, checksum = [], 0
    file.seek(0)
    for size in description["segments"]:
        segment = _host_memory(size)
        file.readinto(segment.data)
        checksum = zlib.crc32(segment.data, checksum)
        buffers.append(allocate(queue, size, segment))
    if checksum != description["crc32"]:
        raise damaged(path)
    return buffers
