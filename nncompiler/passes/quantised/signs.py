"""Hold activations as unsigned bytes, unless they are symmetric.

After a ReLU their zero point is then 0, so padding needs no copy. CPUs also multiply unsigned bytes faster.
"""

from ...ir import Graph, Node, build, nn
from ...ir.ops import Cast, Constant, Dequantise, Quantise
from ...ir.types import INT8, INT32, UINT8
from ..rewrite import transform, with_inputs
from .moving import picks_elements


def _raised(levels: Node) -> Node:
    return build.cast(build.cast(levels, INT32) + 128, UINT8)


def prefer_unsigned(graph: Graph) -> Graph:
    twins: dict[Node, Node] = {}  # For a signed tensor, the same plus 128.

    def replace(old: Node, inputs: list[Node]) -> Node:
        twin = twins.get(old.inputs[0]) if inputs else None
        match old.op, inputs:
            case Quantise(), [x, scale, Node(Constant(zero))] if old.dtype == INT8 and zero.any():
                twins[old] = old.op(x, scale, _raised(inputs[2]))
            case _ if twin and picks_elements(old):
                twins[old] = old.op(twin, *inputs[1:])
            case Dequantise(), [_, scale, zero] if twin:
                return nn.dequantise(twin, scale, _raised(zero))
            case Cast(), _ if twin and old.dtype == INT32:
                return build.cast(twin, INT32) - 128
            case _:
                return with_inputs(old, inputs)
        return build.cast(build.cast(twins[old], INT32) - 128, INT8)

    return transform(graph, replace)
