"""Fold the work at either end of a network into it: turning bytes into its input, and its scores into a class.

The mean is not merged into the first layer's bias: that layer's padding must surround the normalised image.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ..ir import Graph, Monoid, Node, Shape, TensorType, blame, build, nn, require
from ..ir.graph import postorder
from ..ir.ops import Input
from ..ir.sizes import high
from ..ir.transform import transform, with_inputs
from ..ir.types import arithmetic_dtype, format_shape

_MOST_CHANNELS = 4


def channel_axis(shape: Shape) -> Literal[1, 3]:
    """Where a batch of images has its channels: second, unless only the last axis is short enough to hold them."""
    return 3 if high(shape[3]) <= _MOST_CHANNELS < high(shape[1]) else 1


class Processing(NamedTuple):
    images: Collection[str]
    mean: Sequence[float]
    scale: Sequence[float]
    argmax: Mapping[str, int | None]

    def add_to(self, graph: Graph) -> Graph:
        return _give_argmax(_take_images(graph, self.images, self.mean, self.scale), self.argmax)


def _take_images(graph: Graph, names: Collection[str], mean: Sequence[float], scale: Sequence[float]) -> Graph:
    """The named inputs become channels-last bytes, from which the model gets (byte - mean) * scale."""
    for name in names:
        require(name in graph.inputs, f"--image names {name!r}, but the model's inputs are {list(graph.inputs)}")
    if not names:
        return graph
    inputs, converted = dict(graph.inputs), {}
    layers = dict(graph.layers)
    for name in names:
        with blame(f"--image {name!r}"):
            inputs[name], value = _from_bytes(name, graph.inputs[name], mean, scale)
        converted[graph.inputs[name]] = value
        layers[graph.inputs[name]] = (f"{name} (from bytes)",)
    labelled = replace(graph, layers=layers)
    changed = transform(labelled, lambda node, operands: converted.get(node) or with_inputs(node, operands))
    return replace(changed, inputs=inputs)


def _from_bytes(name: str, x: Node, mean: Sequence[float], scale: Sequence[float]) -> tuple[Node, Node]:
    """The new input, and the value that it gives the old one."""
    require(x.rank == 4, f"a batch of images has four dimensions, and this input is {format_shape(x.shape)}")
    require(x.dtype.kind == "f", f"the input must be floating point, not {x.dtype}")
    axis = channel_axis(x.shape)
    pixels = Input(name, TensorType(np.dtype(np.uint8), build.move_axis(x, axis, 3).shape))()
    value = build.cast(build.move_axis(pixels, 3, axis), arithmetic_dtype(x.dtype))
    for flag, function, values in (("--mean", "sub", mean), ("--scale", "mul", scale)):
        is_fit = len(values) in (0, 1, x.shape[axis])
        require(is_fit, f"{flag} has {len(values)} values, and the input has {x.shape[axis]} channel(s)")
        if values:
            value = build.elementwise(function, value, nn.along(np.array(values), axis, 4, value.dtype))
    return pixels, build.cast(value, x.dtype)


def _give_argmax(graph: Graph, axes: Mapping[str, int | None]) -> Graph:
    """Each named output becomes the position of its first maximum along an axis, which it loses."""
    if not axes:
        return graph
    outputs, layers = dict(graph.outputs), dict(graph.layers)
    for name, given in axes.items():
        require(name in outputs, f"--argmax names {name!r}, but the model's outputs are {list(outputs)}")
        scores = outputs[name]
        with blame(f"--argmax {name!r}"):
            axis = _class_axis(name, scores.shape) if given is None else given
            outputs[name] = build.squeeze(nn.arg_extreme(Monoid.MAX, scores, axis), [axis])
        for node in postorder([outputs[name]], known={scores}):
            layers[node] = (f"{name} (argmax)",) if node.inputs else ()
    return replace(graph, outputs=outputs, layers=layers)


def _class_axis(name: str, shape: Shape) -> int:
    """The only axis that could hold the classes. Where there are several, a guess could be silently wrong."""
    choices = [axis for axis, extent in enumerate(shape) if high(extent) > 1 and (axis or len(shape) == 1)]
    require(len(choices) == 1, f"say which axis of {format_shape(shape)} holds the classes: --argmax {name}=AXIS")
    return choices[0]
