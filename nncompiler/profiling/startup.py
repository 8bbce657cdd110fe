"""Start-up times, which only a new process with caches of its own can show."""

import io
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..runtime import errors
from .measure import Case, measure, time_to_start
from .results import Batch, Startup

# Where the runner keeps built programs, and where drivers do: PoCL, NVIDIA, Intel, ROCm, Mesa and the rest.
_CACHES = (
    "NNCOMPILER_CACHE",
    "POCL_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "NEO_CACHE_DIR",
    "AMD_COMGR_CACHE_DIR",
    "MESA_SHADER_CACHE_DIR",
    "XDG_CACHE_HOME",
)

T = TypeVar("T")


def measure_with_startup(case: Case, device: str | None, seconds: float, by_kernel: bool) -> Batch:
    """The warm process also takes the other figures, so that no kernel is built twice."""
    with tempfile.TemporaryDirectory(prefix="nnprofile-") as caches:
        cold = in_new_process(partial(time_to_start, case, device), Path(caches))
        batch, warm = in_new_process(partial(measure, case, device, seconds, by_kernel), Path(caches))
    return replace(batch, startup=Startup(cold, warm))


def in_new_process(call: Callable[[], T], caches: Path) -> T:
    """Make the call where every cache of built kernels lies under `caches`."""
    context = multiprocessing.get_context("spawn")  # OpenCL does not survive a fork.
    try:
        with ProcessPoolExecutor(1, context, _isolate, (caches,)) as pool:
            return pool.submit(call).result()
    except BrokenProcessPool:
        raise errors.DeviceError("the process that ran the model died: it crashed, or ran out of memory") from None


def _isolate(caches: Path) -> None:
    for variable in _CACHES:
        (caches / variable).mkdir(exist_ok=True)
        os.environ[variable] = str(caches / variable)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stderr = io.StringIO()  # The runner's progress line would fight with the command's.
