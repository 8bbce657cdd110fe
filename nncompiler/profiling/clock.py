"""Time calls by the host's clock."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pyopencl as cl

from ..runtime import errors
from ..targets.timer import repeat_for
from .results import Timing

_ROUNDS = 5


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


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise errors.DeviceError(f"the device failed while it was being measured: {error}") from None
