"""Compute a quantised model in integers, whichever way it spells its layers.

Each product of bytes ends as an IntegerProduct, a Dequantise of its sums, any pointwise steps, and perhaps a Quantise
with no scale left to divide by. All of that is one kernel, and only bytes lie between the kernels.
"""

from ...ir import Graph
from .. import canonical
from ..rewrite import rewrite
from .moving import dequantise_late, quantise_parts
from .products import multiply_bytes
from .requantising import absorb_offset, requantise
from .signs import prefer_unsigned

RULES = [dequantise_late, multiply_bytes, absorb_offset, quantise_parts, requantise]


def compute_in_integers(graph: Graph) -> Graph:
    return rewrite(prefer_unsigned(graph), [*canonical.RULES, *RULES])
