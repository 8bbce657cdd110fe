"""Encoded weights, decoded into scratch space for a multiply that knows nothing of codes."""

from math import gcd, inf

from ...ir import DType, Node
from ...ir.expr import Expr, convert
from ...ir.index import Affine
from ...ir.types import ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..encoded import PANEL, Encoded, is_encoded
from ..launch import Jobs
from ..storage import Store, Tensor
from .packing import Packing, Panels

_SLOTS = 6  # The multiply-adds that could be done in the time that one weight takes.


def decoding_seconds(weights: Node, dtype: DType, target: Target) -> float:
    """For that launch, if the weights are encoded."""
    if not is_encoded(weights):
        return 0.0
    if weights.size * dtype.itemsize > target.max_allocation:
        return inf
    writing = cost.activation_seconds(weights.size * dtype.itemsize, target)
    return cost.launch_seconds(target) + cost.overlap(writing, cost.fma_seconds(_SLOTS * weights.size, target))


def decode(builder: KernelBuilder, weights: Encoded, packing: Packing) -> Tensor:
    """The columns past the end of n are arbitrary.

    On a GPU the loop generator's kernel is bound by memory. On a CPU it would work out each shift and mask again.
    """
    target, matrices = builder.target, builder.decoded(weights)
    if not (target.is_cpu and isinstance(packing, Panels)):
        return builder.packed(matrices, packing.pack)
    batch, panels, depth, columns = shape = packing.pack(matrices).shape
    tensor, width = builder.scratch(shape, dtype=packing.dtype), gcd(columns, target.vector_width, PANEL)
    extents = [batch, panels, ceil_div(depth, weights.run), columns // width]

    def result(g: Affine, k: Affine, n: Affine, value: Expr) -> Store:
        return tensor.store(packing.locate(shape, g, k, n)[0], convert(value, packing.dtype))

    jobs, how = Jobs.distribute(extents, target), f"runs of {weights.run} codes, in vectors of {width}"
    context = {"jobs": jobs, "extents": extents, "weights": weights, "width": width}
    builder.launch("contraction/decode", jobs.grid, "pack", how, result=result, **context)
    return tensor
