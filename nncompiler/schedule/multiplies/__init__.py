"""Ways to compute a matrix product. Convolutions and matmuls differ in their edges, devices in their multiply."""

from functools import lru_cache

from ...ir import Precision
from ...targets import Target
from .cached import CachedMultiply
from .dot import DotMultiply
from .fragments import FragmentMultiply
from .gemm import Edges, Gemm, Multiply, plain
from .packing import Packing, Panels
from .persistent import PersistentMultiply
from .simt import SimtMultiply
from .sliced import SlicedMultiply
from .stream import StreamMultiply
from .sub_groups import SubGroupMultiply
from .tensor import TensorMultiply
from .unit import unit_for
from .vector import VectorMultiply

__all__ = ["Edges", "Gemm", "Multiply", "Packing", "Panels", "multiplies", "plain"]

_AMPLE_LOCAL_MEMORY = 16 << 10

_ON_NVIDIA = (TensorMultiply, PersistentMultiply, SlicedMultiply)


@lru_cache(maxsize=256)
def multiplies(gemm: Gemm, target: Target) -> tuple[Multiply, ...]:
    """The legal multiplies, the one predicted fastest first."""
    unit = unit_for(gemm.precision, target)
    found: list[Multiply]
    if gemm.precision is Precision.INT8 and target.is_cpu and not unit:
        found = list(DotMultiply.candidates(gemm, target))
    elif gemm.shifts or gemm.diagonal > 1:
        found = list(PersistentMultiply.candidates(gemm, target))
        found += () if gemm.shifts else TensorMultiply.candidates(gemm, target)
    elif gemm.precision is Precision.PAIRS:
        found = list(VectorMultiply.candidates(gemm, target))
    elif gemm.sums_in_half:
        found = [*_plain_tiles(gemm, target), *multiplies(gemm.in_floats, target)]
    else:
        kinds = (FragmentMultiply,) if unit and unit.fragments else _ON_NVIDIA
        found = [one for kind in kinds for one in kind.candidates(gemm, target)] if unit else _plain_tiles(gemm, target)
        if found and not unit:  # Beside a unit's tiles it would need a second copy of the weights.
            found += StreamMultiply.candidates(gemm, target)
        if not (found and target.local_memory):
            found += VectorMultiply.candidates(gemm, target)
    return tuple(sorted(found, key=lambda multiply: multiply.seconds(target)))


def _plain_tiles(gemm: Gemm, target: Target) -> list[Multiply]:
    """For a GPU's own lanes. Tiles go through local memory if there is plenty, and no faster cache for images."""
    is_cramped = target.local_memory < _AMPLE_LOCAL_MEMORY
    cached = list(CachedMultiply.candidates(gemm, target)) if is_cramped or target.weight_images else []
    staged = [] if cached and target.weight_images else SimtMultiply.candidates(gemm, target)
    return [*staged, *cached, *SubGroupMultiply.candidates(gemm, target)]
