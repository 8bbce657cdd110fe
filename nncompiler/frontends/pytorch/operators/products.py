"""Matrix products, distances, and convolutions with their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from ....ir import Monoid, Node, build, nn, require
from ....ir.nn.gradients import conv_data_gradient, conv_filter_gradient
from .call import Ints, Table, per_axis, sliding_window
from .normalization import channel_total


def addmm(bias: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    """A `beta` of zero keeps even a NaN in the bias out."""
    product = build.matmul(a, b) if alpha == 1 else build.matmul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def trilinear(
    a: Node, b: Node, c: Node, a_gaps: Ints, b_gaps: Ints, c_gaps: Ints, summed: Ints, unrolled: int = 1
) -> Node:
    """What nn.Bilinear and its gradients are made of: each operand gains axes, and their product is summed."""
    product = build.unsqueeze(a, a_gaps) * build.unsqueeze(b, b_gaps) * build.unsqueeze(c, c_gaps)
    return build.reduce(Monoid.SUM, product, summed, keepdims=False)


def _differences(a: Node, b: Node, p: float) -> Node:
    require(0 < p < inf, f"a distance of order {p} is not supported")
    return build.unsqueeze(a, [-2]) - build.unsqueeze(b, [-3])


def distances(a: Node, b: Node, p: float, mode: int | None) -> Node:
    return build.squeeze(nn.lp_norm(_differences(a, b, p), [-1], p), [-1])


def distances_backward(gradient: Node, a: Node, b: Node, p: float, lengths: Node) -> Node:
    steps = _differences(a, b, p)
    slopes = build.elementwise("pow", build.elementwise("abs", steps) / build.unsqueeze(lengths, [-1]), p - 1)
    terms = build.where(build.elementwise("eq", steps, 0), 0, nn.sign(steps) * slopes) * build.unsqueeze(gradient, [-1])
    return build.reduce(Monoid.SUM, terms, [-2], keepdims=False)


def convolution(
    x: Node,
    weights: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Node:
    window = sliding_window(weights.rank - 2, weights.shape[2:], stride, padding, dilation)
    if not transposed:
        return nn.conv(x, weights, bias, window, groups)
    extended = zip(window, per_axis(output_padding, len(window)), strict=True)
    return nn.conv_transpose(x, weights, bias, [replace(a, after=a.after - extra) for a, extra in extended], groups)


def convolution_backward(
    gradient: Node,
    x: Node,
    weights: Node,
    bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> list[Node]:
    """A transposed convolution is the data gradient of a plain one, with the roles of its two images exchanged."""
    window, bias = (
        sliding_window(weights.rank - 2, weights.shape[2:], stride, padding, dilation),
        build.reshape(channel_total(gradient), [-1]),
    )
    if not transposed:
        data = conv_data_gradient(gradient, weights, window, groups, x.shape)
        return [data, conv_filter_gradient(x, gradient, window, groups), bias]
    extras = zip(window, per_axis(output_padding, len(window)), strict=True)
    used = build.pad(gradient, [(0, 0), (0, 0), *((0, min(a.after - extra, 0)) for a, extra in extras)])
    axes = zip(window, x.shape[2:], used.shape[2:], strict=True)
    window = [replace(a, after=(count - 1) * a.stride + a.span - a.before - extent) for a, count, extent in axes]
    return [nn.conv(used, weights, None, window, groups), conv_filter_gradient(used, x, window, groups), bias]


OPERATORS: Table = {
    "mm.default": build.matmul,
    "bmm.default": build.matmul,
    "addmm.default": addmm,
    "_trilinear": trilinear,
    "_cdist_forward": distances,
    "_cdist_backward": distances_backward,
    "convolution": convolution,
    "convolution_backward": convolution_backward,
}
