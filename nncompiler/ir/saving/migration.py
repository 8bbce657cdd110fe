"""Bring what an earlier version saved up to date."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from .. import build
from ..errors import CompileError, require
from ..graph import Graph, postorder
from ..live import find_measures
from ..ops import Slice
from ..types import INT32, TensorType
from .sizes import require_simple

_COUNTS = ""


def measure_open_axes(graph: Graph, open_axes: Mapping[str, Sequence[int]]) -> Graph:
    """Version 1 pads such an output behind all its elements, and lists the true extents in one more output."""
    outputs, layers = dict(graph.outputs), dict(graph.layers)
    counts = outputs.pop(_COUNTS, None)
    if counts is None or counts.type != TensorType(INT32, (sum(map(len, open_axes.values())),)):
        raise CompileError("no output counts the open axes")
    scalars = (build.reshape(build.slice_axis(counts, 0, at, at + 1), ()) for at in range(counts.size))
    for name, axes in open_axes.items():
        padded = outputs[name]
        is_valid = list(axes) == sorted(set(axes) & set(range(padded.rank)))
        require(axes and is_valid, f"the open axes of output {name!r} are invalid")
        shape, sources = list(padded.shape), [next(scalars) for _ in axes]
        for axis, source in zip(axes, sources, strict=True):
            shape[axis] = build.measure(source, f"axis {axis} of {name!r}", 0, shape[axis])
        require_simple(shape)
        outputs[name] = build.reshape(Slice(0, 0, 1, prod(shape))(build.reshape(padded, [padded.size])), shape)
        layers |= dict.fromkeys(postorder([*sources, outputs[name]], known=layers), (f"{name} (trim)",))
    return replace(graph, outputs=outputs, layers=layers, measures=find_measures(outputs.values()))
