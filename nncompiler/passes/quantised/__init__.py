"""Compute a quantised model in integers, whichever way it spells its layers.

Each product of bytes ends as an IntegerProduct, a Dequantise of its sums, any pointwise steps, and perhaps a Quantise
with no scale left to divide by. All of that is one kernel, and only bytes lie between the kernels.
"""

from ...ir import Graph
from ...ir.ops import Dequantise, Quantise
from ...ir.types import BYTES
from .. import canonical
from ..rewrite import Rule, rewrite
from ..sharing import share_equal_nodes
from .moving import dequantise_late, merge_padding, quantise_early
from .products import multiply_bytes
from .requantising import absorb_bias, absorb_offset, cancel_round_trip, drop_clamp, drop_division
from .signs import prefer_unsigned

RULES: list[Rule] = [
    dequantise_late,
    quantise_early,
    merge_padding,
    multiply_bytes,
    absorb_offset,
    absorb_bias,
    cancel_round_trip,
    drop_clamp,
    drop_division,
]


def compute_in_integers(graph: Graph) -> Graph:
    """A Quantise moves against the direction of a sweep, one step in each."""
    if not any(isinstance(node.op, Quantise | Dequantise) or node.dtype in BYTES for node in graph.nodes):
        return graph
    if any(isinstance(node.op, Quantise) for node in graph.nodes):
        graph = prefer_unsigned(share_equal_nodes(graph))  # Exporters give each reader of a tensor its own Quantise.
    while (better := rewrite(graph, canonical.RULES + RULES)).nodes != graph.nodes:
        graph = better
    return graph
