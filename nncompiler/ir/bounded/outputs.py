"""How a tensor with padding leaves a graph."""

from collections.abc import Mapping
from dataclasses import replace

from .. import build
from ..graph import COUNTS, Graph, Node
from .extents import as_node
from .tensor import Bounded, as_bounded, flattened


def finish(builder: build.GraphBuilder, results: Mapping[str, Node | Bounded]) -> Graph:
    """The padding of each output moves behind all its elements, so a runner only has to copy less."""
    outputs, open_axes, counts = {}, {}, []
    for name, result in results.items():
        x = as_bounded(result)
        outputs[name] = x.node
        if x.open_axes:
            outputs[name], open_axes[name] = build.reshape(flattened(x).node, x.node.shape), x.open_axes
            counts += [build.reshape(as_node(x.extents[axis]), [1]) for axis in x.open_axes]
            builder.label(f"{name} (trim)", [outputs[name], *counts])
    if counts:
        outputs[COUNTS] = build.concat(counts, 0)
        builder.label("(counts)", [outputs[COUNTS]])
    return replace(builder.finish(outputs), open_axes=open_axes)
