"""The most arithmetic and memory traffic that a device manages."""

import pyopencl as cl

from ..runtime.quirks import Needs
from ..targets.bench import Bench
from ..targets.discovery import describe
from .clock import driver_errors
from .results import Peaks


def measure_peaks(device: cl.Device, seconds: float) -> Peaks:
    """Each kernel runs for about `seconds`, and its best launch counts."""
    with driver_errors():
        bench, extensions = Bench(device, describe(device), seconds), device.extensions.split()
        has_ptx = Needs.PTX_EXTENSION in extensions  # Other compilers may crash on assembly.
        return Peaks(
            fp32=bench.multiply_adds("float"),
            fp16=bench.multiply_adds("half") if "cl_khr_fp16" in extensions else None,
            tensor_tf32=bench.tensor_cores("tf32") if has_ptx else None,
            tensor_fp16=bench.tensor_cores("f16") if has_ptx else None,
            read_bandwidth=bench.bandwidth(is_copy=False),
            copy_bandwidth=bench.bandwidth(is_copy=True),
        )
