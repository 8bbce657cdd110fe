"""Ways to compute a matrix product. Convolutions and matmuls differ in their edges, devices in their multiply."""

from functools import lru_cache

from ...ir import Precision
from ...targets import Target
from .dot import DotMultiply
from .gemm import Edges, Gemm, Multiply, plain
from .packing import Packing, Panels
from .simt import SimtMultiply
from .stream import StreamMultiply
from .tensor import TensorMultiply, unit_for
from .vector import VectorMultiply

__all__ = ["Edges", "Gemm", "Multiply", "Packing", "Panels", "multiplies", "plain"]


@lru_cache(maxsize=256)
def multiplies(gemm: Gemm, target: Target) -> tuple[Multiply, ...]:
    """The legal multiplies, the one predicted fastest first. Vector tiles serve where local memory does not."""
    unit = unit_for(gemm.precision, target)
    found: list[Multiply]
    if gemm.precision is Precision.INT8 and target.is_cpu and not unit:
        found = list(DotMultiply.candidates(gemm, target))
    elif gemm.precision is Precision.PAIRS:
        found = list(VectorMultiply.candidates(gemm, target))
    else:
        found = list((TensorMultiply if unit else SimtMultiply).candidates(gemm, target))
        found += StreamMultiply.candidates(gemm, target) if found else VectorMultiply.candidates(gemm, target)
    return tuple(sorted(found, key=lambda multiply: multiply.seconds(target)))
