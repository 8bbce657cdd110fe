"""Cut a graph again once some inputs are fixed, since a branch that is not taken needs none of its inputs."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from onnx import GraphProto

from ...ir import Array
from .body import Body
from .layer import Layer, Lowered
from .tensors import text
from .toposort import captured, reads, toposort


def pruned(body: Body, values: Mapping[str, Array]) -> Body:
    needed, layers = set(body.outputs), list[Layer]()
    for layer in reversed(body.layers):
        if needed.isdisjoint(layer.outputs):
            continue
        if isinstance(layer, Lowered) and layer.operator.schema.name == "If" and layer.inputs[0] in values:
            layer = _decided(layer, bool(values[layer.inputs[0]].all()), needed)
        subgraphs = layer.subgraphs.values() if isinstance(layer, Lowered) else ()
        needed.update(layer.inputs, *map(captured, subgraphs))
        layers.append(layer)
    return replace(body, inputs=tuple(name for name in body.inputs if name in needed), layers=layers[::-1])


def _decided(layer: Lowered, is_true: bool, needed: Collection[str]) -> Lowered:
    """Both its branches are the one that is taken, with only the results that are needed."""
    whole = layer.subgraphs["then_branch" if is_true else "else_branch"]
    kept = {name: result for name, result in zip(layer.outputs, whole.output, strict=False) if name in needed}
    wanted = [text(result.name) for result in kept.values()]
    defined = {name for node in whole.node for name in node.output}
    nodes = toposort(whole.node, {*wanted, *(name for node in whole.node for name in reads(node))} - defined, wanted)
    branch = GraphProto(
        node=nodes, output=kept.values(), initializer=whole.initializer, sparse_initializer=whole.sparse_initializer
    )
    return replace(
        layer, outputs=tuple(kept), attributes={**layer.attributes, **dict.fromkeys(layer.subgraphs, branch)}
    )
