"""Ways to compute a matrix product. Convolutions and matmuls differ in their edges, devices in their multiply."""

from functools import lru_cache

from ...targets import Target
from .gemm import Edges, Gemm, Multiply, pack, plain
from .simt import SimtMultiply
from .stream import StreamMultiply
from .vector import VectorMultiply

__all__ = ["Edges", "Gemm", "Multiply", "multiplies", "pack", "plain"]


@lru_cache(maxsize=256)
def multiplies(gemm: Gemm, target: Target) -> tuple[Multiply, ...]:
    """The legal multiplies, the one predicted fastest first. Vector tiles serve where local memory does not."""
    found: list[Multiply] = list(SimtMultiply.candidates(gemm, target))
    found += StreamMultiply.candidates(gemm, target) if found else VectorMultiply.candidates(gemm, target)
    return tuple(sorted(found, key=lambda multiply: multiply.seconds(target)))
