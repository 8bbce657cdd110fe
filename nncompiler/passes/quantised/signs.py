"""Hold activations as unsigned bytes, unless they are symmetric.

After a ReLU their zero point is then 0, so padding needs no copy. CPUs also multiply unsigned bytes faster.
"""

from ...ir import Graph, Node, build, nn
from ...ir.ops import Cast, Constant, Dequantise, Quantise
from ...ir.transform import transform, with_inputs
from ...ir.types import INT8, INT32, UINT8
from .moving import moved_inputs


def _raised(levels: Node) -> Node:
    return build.cast(build.cast(levels, INT32) + 128, UINT8)


def lowered(levels: Node) -> Node:
    """Unsigned bytes less 128."""
    return build.cast(build.cast(levels, INT32) - 128, INT8)


def prefer_unsigned(graph: Graph) -> Graph:
    twins: dict[Node, Node] = {}  # For a signed tensor, the same plus 128.

    def make_twin(old: Node, inputs: list[Node]) -> Node | None:
        match old.op, inputs:
            case Quantise(), [x, scale, Node(Constant(value)) as zero] if old.dtype == INT8 and value.any():
                return old.op(x, scale, _raised(zero))
        parts = moved_inputs(old)
        if twins.keys().isdisjoint(parts) or not all(x in twins or isinstance(x.op, Constant) for x in parts):
            return None
        return old.op(*(twins.get(x) or _raised(x) for x in parts), *inputs[len(parts) :])

    def replace(old: Node, inputs: list[Node]) -> Node:
        if twin := make_twin(old, inputs):
            twins[old] = twin
            return lowered(twin)
        match old:
            case Node(Dequantise(), (x, _, _)) if x in twins:
                return nn.dequantise(twins[x], inputs[1], _raised(inputs[2]))
            case Node(Cast(), (x,)) if x in twins and old.dtype == INT32:
                return build.cast(twins[x], INT32) - 128
        return with_inputs(old, inputs)

    return transform(graph, replace)
