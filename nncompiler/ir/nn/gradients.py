"""The gradients of a convolution. `window` and `groups` are those of the convolution itself."""

from collections.abc import Sequence
from dataclasses import replace

from ..build import apply, pad, reshape, slice_axis, transpose, unsqueeze
from ..graph import Node
from ..ops import FilterGradient, Sliding
from ..types import Shape
from .convolution import conv, conv_transpose


def _is_subsampling(axis: Sliding) -> bool:
    return axis == Sliding(stride=axis.stride, dilation=axis.dilation)


def _spread(x: Node, axis: int, stride: int, extent: int) -> Node:
    """The elements of `x` set `stride` apart among zeros."""
    gaps = pad(unsqueeze(x, [axis + 1]), [(0, stride - 1 if own == axis + 1 else 0) for own in range(x.rank + 1)])
    return slice_axis(reshape(gaps, (*x.shape[:axis], -1, *x.shape[axis + 1 :])), axis, 0, extent)


def _turned_around(weights: Node, groups: int) -> Node:
    """The weights of the convolution that equals a transposed one of stride 1."""
    filters, depth, *kernel = weights.shape
    for axis in range(2, weights.rank):
        weights = slice_axis(weights, axis, None, None, -1)
    grouped = transpose(reshape(weights, (groups, filters // groups, depth, -1)), (0, 2, 1, 3))
    return reshape(grouped, (groups * depth, filters // groups, *kernel))


def conv_data_gradient(gradient: Node, weights: Node, window: Sequence[Sliding], groups: int, shape: Shape) -> Node:
    """The gradient of an input of `shape`. Pixels that a strided 1x1 kernel skips get their zeros from a view."""
    if all(map(_is_subsampling, window)):
        result = conv_transpose(gradient, weights, None, [Sliding()] * len(window), groups)
        for number, axis in enumerate(window, 2):
            result = _spread(result, number, axis.stride, shape[number]) if axis.stride > 1 else result
        return result
    if groups > 1 and all(axis.stride == 1 and max(axis.before, axis.after) < axis.span for axis in window):
        full = [replace(a, before=a.span - 1 - a.before, after=a.span - 1 - a.after) for a in window]
        return conv(gradient, _turned_around(weights, groups), None, full, groups)  # Which may be depthwise.
    axes = zip(window, gradient.shape[2:], shape[2:], strict=True)
    cut = [replace(a, after=(count - 1) * a.stride + a.span - a.before - extent) for a, count, extent in axes]
    return conv_transpose(gradient, weights, None, cut, groups)


def conv_filter_gradient(x: Node, gradient: Node, window: Sequence[Sliding], groups: int) -> Node:
    """The gradient of the weights. Kernels store along filters, so a 1x1 one is computed transposed."""
    if groups == 1 and all(map(_is_subsampling, window)):
        for number, axis in enumerate(window, 2):
            x = slice_axis(x, number, None, None, axis.stride)
        return transpose(apply(FilterGradient((Sliding(),) * len(window)), gradient, x), (1, 0, *range(2, x.rank)))
    padded = pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in window)])
    return apply(FilterGradient(tuple(replace(axis, before=0, after=0) for axis in window), groups), padded, gradient)
