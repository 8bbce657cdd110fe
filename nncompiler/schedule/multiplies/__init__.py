"""Ways to compute a matrix product. Convolutions and matmuls differ in their edges, devices in their multiply."""

from functools import lru_cache

from ...ir import Precision
from ...targets import Target
from .dot import DotMultiply
from .gemm import Edges, Gemm, Multiply, plain
from .packing import Packing, Panels
from .persistent import PersistentMultiply
from .simt import SimtMultiply
from .sliced import SlicedMultiply
from .stream import StreamMultiply
from .tensor import TensorMultiply
from .unit import unit_for
from .vector import VectorMultiply

__all__ = ["Edges", "Gemm", "Multiply", "Packing", "Panels", "multiplies", "plain"]


@lru_cache(maxsize=256)
def multiplies(gemm: Gemm, target: Target) -> tuple[Multiply, ...]:
    """The legal multiplies, the one predicted fastest first. Vector tiles serve where local memory does not."""
    unit = unit_for(gemm.precision, target)
    found: list[Multiply]
    if gemm.precision is Precision.INT8 and target.is_cpu and not unit:
        found = list(DotMultiply.candidates(gemm, target))
    elif gemm.shifts or gemm.diagonal > 1:
        found = list(PersistentMultiply.candidates(gemm, target))
        found += () if gemm.shifts else TensorMultiply.candidates(gemm, target)
    elif gemm.precision is Precision.PAIRS:
        found = list(VectorMultiply.candidates(gemm, target))
    else:
        kinds = (TensorMultiply, PersistentMultiply, SlicedMultiply) if unit else (SimtMultiply,)
        found = [multiply for kind in kinds for multiply in kind.candidates(gemm, target)]
        if not found:
            found = list(VectorMultiply.candidates(gemm, target))
        elif not (unit and unit.holds_operands):
            found += StreamMultiply.candidates(gemm, target)
    return tuple(sorted(found, key=lambda multiply: multiply.seconds(target)))
