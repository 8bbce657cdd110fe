"""Ways to compute a matrix product. Convolutions and matmuls differ in their edges, devices in their multiply."""

from functools import lru_cache

from ...ir import Precision
from ...targets import Target
from .dot import DotMultiply
from .gemm import Edges, Gemm, Multiply, plain
from .packing import Packing
from .simt import SimtMultiply
from .stream import StreamMultiply
from .tensor import TensorMultiply, unit_for
from .vector import VectorMultiply

__all__ = ["Edges", "Gemm", "Multiply", "Packing", "multiplies", "plain"]


@lru_cache(maxsize=256)
def multiplies(gemm: Gemm, target: Target) -> tuple[Multiply, ...]:
    """The legal multiplies, the one predicted fastest first. Vector tiles serve where local memory does not."""
    if gemm.precision is Precision.INT8:
        return (
            tuple(sorted(DotMultiply.candidates(gemm, target), key=lambda m: m.seconds(target)))
            if target.is_cpu
            else ()
        )
    tiled = TensorMultiply if unit_for(gemm.precision, target) else SimtMultiply
    found: list[Multiply] = list(tiled.candidates(gemm, target))
    found += StreamMultiply.candidates(gemm, target) if found else VectorMultiply.candidates(gemm, target)
    return tuple(sorted(found, key=lambda multiply: multiply.seconds(target)))
