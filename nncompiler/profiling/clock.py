"""Time calls by the host's clock, and kernels by the device's."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pyopencl as cl

from ..runtime import devices, errors
from .results import Timing

_ROUNDS = 5
_TICK = 1e-9  # The unit of OpenCL's timestamps.


def repeat_for(seconds: float, at_least: int = 1) -> Iterator[int]:
    deadline, count = time.perf_counter() + seconds, 0
    while count < at_least or time.perf_counter() < deadline:
        yield count
        count += 1


def time_calls(calls: Sequence[Callable[[], object]], seconds: float) -> list[Timing]:
    """Time calls that have run before. They take turns, so that a slow spell of the machine touches them all."""
    samples: list[list[float]] = [[] for _ in calls]
    with _no_collection():
        for _ in range(_ROUNDS):
            for call, own in zip(calls, samples, strict=True):
                for _ in repeat_for(seconds / _ROUNDS / len(calls)):
                    started = time.perf_counter()
                    call()
                    own.append(time.perf_counter() - started)
    return list(map(Timing.of, samples))


@contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def profiling_queue(device: cl.Device) -> cl.CommandQueue:
    return cl.CommandQueue(devices.shared_context(device), properties=cl.command_queue_properties.PROFILING_ENABLE)


def duration(event: cl.Event) -> float:
    """How long a command on a profiling queue ran. One too short for the device's clock counts as one tick of it."""
    event.wait()
    ticks: int = event.profile.end - event.profile.start
    return max(ticks, event.command_queue.device.profiling_timer_resolution, 1) * _TICK


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise errors.DeviceError(f"the device failed while it was being measured: {error}") from None
