"""Compute 64-bit integers in 32 bits, for targets that have no `long`.

Nothing may overflow unseen. So the pass finds how large the integer inputs can be for every 64-bit tensor to fit in
32 bits, and the runners refuse inputs beyond that. Inputs and outputs keep their types.
"""

import dataclasses
from functools import cache

from ..ir import CompileError, Graph, Node, TensorType, build
from ..ir.graph import postorder
from ..ir.ops import BoundedCast, Cast, Constant, Extents, Input
from ..ir.ranges import Range, value_ranges
from ..ir.transform import transform, with_inputs
from ..ir.types import NARROWED


def narrow_integers(graph: Graph) -> Graph:
    wide = [node for node in postorder(graph.roots) if node.dtype in NARROWED and node.size]
    if not wide:
        return graph
    ranges = _safe_input_ranges(graph, wide)

    @cache
    def narrow(x: Node) -> Node:
        dtype = NARROWED.get(x.dtype, x.dtype)
        if x in ranges:
            return BoundedCast(dtype, ranges[x])(x)
        if dtype == x.dtype:
            return x
        if isinstance(x.op, Extents):
            return Extents(x.op.elements, TensorType(dtype, x.shape))()
        return build.constant(x.op.value.astype(dtype)) if isinstance(x.op, Constant) else Cast(dtype)(x)

    def replace(node: Node, inputs: list[Node]) -> Node:
        if isinstance(node.op, Cast):
            return build.cast(narrow(inputs[0]), NARROWED.get(node.dtype, node.dtype))
        return with_inputs(node, [narrow(x) for x in inputs])

    narrowed = transform(graph, replace)
    outputs, layers = dict(narrowed.outputs), dict(narrowed.layers)
    for name, declared in graph.outputs.items():
        if declared.dtype in NARROWED or declared in ranges:
            outputs[name] = Cast(declared.dtype)(narrow(outputs[name]))
            layers[outputs[name]] = graph.layers.get(declared, ())
    return dataclasses.replace(narrowed, outputs=outputs, layers=layers)


def _safe_input_ranges(graph: Graph, wide: list[Node]) -> dict[Node, Range]:
    """The widest ranges, in whole bits, that keep all of `wide` within 32. An input that needs no limit has none."""
    sources = [x for x in postorder(wide) if isinstance(x.op, Input) and x.dtype.kind in "iu" and x.dtype.itemsize >= 4]
    for bits in range(32, 0, -1):
        inputs = {x: Range(-(1 << bits - 1), (1 << bits - 1) - 1) for x in sources if x.dtype.kind == "i"}
        inputs |= {x: Range(0, (1 << bits) - 1) for x in sources if x.dtype.kind == "u"}
        ranges = value_ranges(graph, inputs)
        culprit = next((node for node in wide if not Range.of(NARROWED[node.dtype]).holds(ranges[node])), None)
        if culprit is None:
            return {x: found for x, found in inputs.items() if found != Range.of(x.dtype)}
    assert culprit
    layer = culprit if culprit.inputs else next(iter(graph.users[culprit]), culprit)
    raise CompileError(
        f"{graph.describe(layer)}: its {culprit.dtype} values may not fit in 32 bits, and the target has no 64-bit "
        "integers: clip them first, or export the model with 32-bit ones"
    )
