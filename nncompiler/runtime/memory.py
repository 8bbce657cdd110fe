"""Device memory, and the weights in it."""

import functools
import io
import mmap
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from .bundle import damaged
from .errors import BundleError, DeviceError
from .quirks import Needs

Weights = Mapping[str, Sequence[cl.MemoryObject]]  # By the space that a launch's tensor names.
ALIGNMENT = 256  # Kernels count on every tensor starting at a multiple of this many bytes.
FEWEST_ELEMENTS = 64  # Kernels may read so many of an input or output with a live extent, even where it has fewer.
_HUGE_PAGE = 2 << 20
_PIECE, _LOADERS = 8 << 20, 8  # Bytes of weights that a thread loads at a time, and such threads.


def _host_memory(size: int) -> NDArray[np.uint8]:
    """NumPy asks the system for huge pages, which spare a CPU most of its address translation."""
    return aligned_bytes(size, _HUGE_PAGE if size >= _HUGE_PAGE else 4096)


def aligned_bytes(size: int, alignment: int) -> NDArray[np.uint8]:
    raw = np.empty(size + alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]


def allocate(queue: cl.CommandQueue, size: int, flags: int = cl.mem_flags.READ_WRITE) -> cl.Buffer:
    device = queue.device
    if size > device.max_mem_alloc_size:
        raise DeviceError(Needs.BUFFER % (size, device.max_mem_alloc_size))
    if device.type & cl.device_type.CPU:
        return cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=_host_memory(size))
    return cl.Buffer(queue.context, flags, size)


def clear(queue: cl.CommandQueue, buffer: cl.Buffer) -> None:
    cl.enqueue_fill_buffer(queue, buffer, np.zeros(1, np.uint8), 0, buffer.size)


def finish(queue: cl.CommandQueue) -> None:
    """Wait for all of its commands. See `Mesa` for the marker."""
    cl.enqueue_marker(queue)
    queue.finish()


def _crc_product(a: int, b: int) -> int:
    """Of two polynomials, modulo that of CRC-32. The highest bit stands for 1."""
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ 0xEDB88320 * (b & 1)
    return product


@functools.cache
def _crc_factor(size: int) -> int:
    """A checksum times this is its share of the checksum after `size` more bytes."""
    if size < 2:
        return 1 << 31 - 8 * size
    return _crc_product(_crc_factor(size // 2), _crc_factor(size - size // 2))


class _FileExtent(NamedTuple):
    """A run of the file, and its place in a segment."""

    segment: int
    place: int
    start: int
    size: int


def load_weights(queue: cl.CommandQueue, file: Any, description: dict[str, Any]) -> Weights:
    """One buffer for each segment of a binary file, and the images over them."""
    path, sizes = Path(getattr(file, "name", "weights.bin")), description["segments"]
    extents, size = list(_extents(description)), file.seek(0, os.SEEK_END)
    if "extents" not in description and size != sum(sizes):
        raise BundleError(f"{path} has {size} bytes and should have {sum(sizes)}: copy or compile it again")
    if any(extent.start + extent.size > size for extent in extents):
        raise damaged(path)
    lies_whole = 0 < len(extents) == len(sizes)
    load = _map_segments if lies_whole and _can_map(queue.device, file) else _copy_segments
    buffers, checksum = load(queue, file, sizes, extents)
    if checksum != description["crc32"]:
        raise damaged(path)
    images = [image_over(queue, buffers[own["segment"]], own["pixel"]) for own in description.get("images", ())]
    return {"weights": buffers, "image": images}


def _extents(description: dict[str, Any]) -> Iterator[_FileExtent]:
    """Unless they are listed, the segments follow each other."""
    sizes, segment, place = description["segments"], 0, 0
    for start, size in description.get("extents") or zip(accumulate(sizes, initial=0), sizes, strict=False):
        yield _FileExtent(segment, place, start, size)
        segment, place = (segment + 1, 0) if place + size == sizes[segment] else (segment, place + size)


def image_over(queue: cl.CommandQueue, buffer: cl.Buffer, pixel: int) -> cl.Image:
    """The same memory, as pixels of so many bytes, in four channels."""
    device, pixels = queue.device, buffer.size // pixel
    if pixels > (limit := device.image_max_buffer_size if device.image_support else 0):
        raise DeviceError(Needs.IMAGE % (pixels, limit))
    channel = cl.channel_type.UNSIGNED_INT32 if pixel == 16 else cl.channel_type.UNSIGNED_INT16
    format = cl.ImageFormat(cl.channel_order.RGBA, channel)
    return cl.create_image(queue.context, cl.mem_flags.READ_ONLY, format, (pixels,), buffer=buffer)


def _can_map(device: cl.Device, file: Any) -> bool:
    """Windows lets nobody replace a file that is mapped, so a loaded model would stop a compile into its folder."""
    shares_memory = device.type & cl.device_type.CPU or device.host_unified_memory
    return bool(shares_memory) and isinstance(file, io.BufferedReader) and sys.platform != "win32"


def _map_segments(
    queue: cl.CommandQueue, file: Any, sizes: Sequence[int], extents: Sequence[_FileExtent]
) -> tuple[list[cl.Buffer], int]:
    """The mapping is private and writable, since a driver may pin pages for writing. It ends with the last buffer."""
    whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    checksum = _checksum(extents, lambda piece: whole[piece.start :][: piece.size].data)
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
    return [cl.Buffer(queue.context, flags, hostbuf=whole[own.start :][: own.size]) for own in extents], checksum


def _copy_segments(
    queue: cl.CommandQueue, file: Any, sizes: Sequence[int], extents: Sequence[_FileExtent]
) -> tuple[list[cl.Buffer], int]:
    buffers, reading = [allocate(queue, size, cl.mem_flags.READ_ONLY) for size in sizes], threading.Lock()

    def upload(piece: _FileExtent) -> bytes:
        with reading:
            file.seek(piece.start)
            data: bytes = file.read(piece.size)
        cl.enqueue_copy(queue, buffers[piece.segment], data, dst_offset=piece.place)
        return data

    return buffers, _checksum(extents, upload)


def _checksum(extents: Sequence[_FileExtent], fetch: Callable[[_FileExtent], bytes | memoryview]) -> int:
    """Of these extents in turn. A few threads fetch and check their pieces side by side."""

    def check(piece: _FileExtent) -> tuple[int, int]:
        data = fetch(piece)
        return zlib.crc32(data), len(data)

    pieces = [
        _FileExtent(segment, place + done, start + done, min(_PIECE, size - done))
        for segment, place, start, size in extents
        for done in range(0, size, _PIECE)
    ]
    checksum = 0
    with ThreadPoolExecutor(_LOADERS) as pool:
        for own, size in pool.map(check, pieces) if len(pieces) > 1 else map(check, pieces):
            checksum = _crc_product(checksum, _crc_factor(size)) ^ own
    return checksum
