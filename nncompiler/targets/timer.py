"""Time launches by the device's own clock."""

import time
from collections.abc import Iterator

import pyopencl as cl

from ..runtime import devices, errors

_TICK = 1e-9  # The unit of OpenCL's timestamps.


def repeat_for(seconds: float, at_least: int = 1) -> Iterator[int]:
    deadline, count = time.perf_counter() + seconds, 0
    while count < at_least or time.perf_counter() < deadline:
        yield count
        count += 1


def has_timer(device: cl.Device) -> bool:
    """Older releases of Rusticl have none: they give its resolution as 0, and the same times for every command."""
    return device.profiling_timer_resolution > 0


def require_timer(device: cl.Device) -> None:
    if not has_timer(device):
        raise errors.DeviceError(f"the driver of {device.name.strip()} has no timer, so single kernels cannot be timed")


def profiling_queue(device: cl.Device) -> cl.CommandQueue:
    return cl.CommandQueue(devices.shared_context(device), properties=cl.command_queue_properties.PROFILING_ENABLE)


def duration(event: cl.Event) -> float:
    """How long a command on a profiling queue ran. One too short for the device's clock counts as one tick of it."""
    event.wait()
    ticks: int = event.profile.end - event.profile.start
    return max(ticks, event.command_queue.device.profiling_timer_resolution, 1) * _TICK
