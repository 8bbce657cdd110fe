"""The time and the memory of a compile. This module imports little, as its process's memory is what is measured."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import nncompiler

T = TypeVar("T")


@dataclass(frozen=True)
class Compiled:
    seconds: float
    peak_bytes: int  # Resident, with the pages of the model's file that are mapped.
    weight_bytes: int


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """The result of a call in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def compile_model(path: Path, bundle: Path, options: dict[str, Any]) -> Compiled:
    """The peak is not that of `getrusage`, which a process inherits from its parent."""
    start = time.perf_counter()
    nncompiler.compile(path, bundle, **options)
    seconds = time.perf_counter() - start
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return Compiled(seconds, 1024 * int(peak), (bundle / "weights.bin").stat().st_size)
