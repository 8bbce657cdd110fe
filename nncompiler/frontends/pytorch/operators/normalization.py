"""Batch, layer and group norm. Each also returns the statistics that its gradient needs."""

from collections.abc import Sequence
from math import prod

from ....ir import Node, build, nn
from ....ir.build import elementwise
from ....ir.sizes import Extent, high, maximum
from .call import Ints, Table, filled, tensor

_NOTHING = build.constant([])
_LONGEST_RUN = 256


def channel_total(x: Node) -> Node:
    """The sum over all axes but the channels'. It starts with short runs of pixels, which lie together in memory."""
    spatial = nn.spatial_axes(x)
    run = [axis for axis in spatial if high(prod(x.shape[axis:])) <= _LONGEST_RUN] or spatial[-1:]
    return nn.total(nn.total(x, run), [0, *spatial])


def _channel_mean(x: Node) -> Node:
    return channel_total(x) * _ratio(1, x.size // x.shape[1], x)


def _ratio(a: Extent, b: Extent, like: Node) -> Node:
    return tensor(a, like.dtype) / b


def _vector(x: Node) -> Node:
    return build.reshape(x, [x.size])


def _parameter(values: Node | None, x: Node, default: float) -> Node:
    return filled(x.shape[1:2], default, x.dtype) if values is None else build.cast(values, x.dtype)


def _per_channel(values: Node, x: Node) -> Node:
    return nn.per_channel(build.cast(values, x.dtype), x)


def _scaled(x: Node, weight: Node | None) -> Node:
    return x if weight is None else x * _per_channel(weight, x)


def _shifted(x: Node, bias: Node | None) -> Node:
    return x if bias is None else x + _per_channel(bias, x)


def batch_norm_inference(
    x: Node, weight: Node | None, bias: Node | None, mean: Node, variance: Node, momentum: float, epsilon: float
) -> list[Node]:
    return [
        nn.batch_norm(x, _parameter(weight, x, 1), _parameter(bias, x, 0), mean, variance, epsilon),
        *[_NOTHING] * 2,
    ]


def batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Node]:
    """The result, the mean and the inverse deviation; then the new running statistics, if there are any."""
    running = [] if running_mean is None or running_variance is None else [running_mean, running_variance]
    if not training:
        return [*batch_norm_inference(x, weight, bias, running[0], running[1], momentum, epsilon), *running]
    x, count = nn.widen(x), x.size // x.shape[1]
    mean = _channel_mean(x)
    deviation = x - mean
    variance = _channel_mean(deviation * deviation)
    inverse = 1 / elementwise("sqrt", variance + epsilon)
    factor = _scaled(inverse, weight)
    result = x * factor + _shifted(0 - mean * factor, bias)  # Not from the deviation, which would then be stored.
    latest = _vector(mean), _vector(variance) * _ratio(count, maximum(count - 1, 1), x)
    updated = [
        build.cast(old, x.dtype) * (1 - momentum) + new * momentum for old, new in zip(running, latest, strict=False)
    ]
    return [result, _vector(mean), _vector(inverse), *updated]


def batch_norm_backward(
    gradient: Node,
    x: Node,
    weight: Node | None,
    running_mean: Node,
    running_variance: Node,
    mean: Node,
    inverse: Node,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> list[Node]:
    gradient, x, count = nn.widen(gradient), nn.widen(x), x.size // x.shape[1]
    if not training:
        mean, inverse = running_mean, 1 / elementwise("sqrt", nn.widen(running_variance) + epsilon)
    mean, inverse = _per_channel(mean, x), _per_channel(inverse, x)
    of_bias, of_weight = channel_total(gradient), channel_total(gradient * (x - mean)) * inverse
    factor = _scaled(inverse, weight)
    result = gradient * factor
    if training:
        slope = of_weight * inverse * factor * _ratio(-1, count, x)
        result += x * slope - (mean * slope + of_bias * factor * _ratio(1, count, x))
    return [result, _vector(of_weight), _vector(of_bias)]


def layer_norm(x: Node, shape: Ints, weight: Node | None, bias: Node | None, epsilon: float) -> list[Node]:
    moments = nn.moments(x, range(x.rank - len(shape), x.rank))
    inverse = moments.inverse_deviation(epsilon)
    result = moments.centered * inverse
    result = result if weight is None else result * nn.stretched(weight, result)
    return [result if bias is None else result + nn.stretched(bias, result), moments.mean, inverse]


def group_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    samples: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> list[Node]:
    grouped = build.reshape(x, (samples, groups, channels // groups, *x.shape[2:]))
    moments = nn.moments(grouped, nn.spatial_axes(grouped))
    inverse = moments.inverse_deviation(epsilon)
    result = _shifted(_scaled(build.reshape(moments.centered * inverse, x.shape), weight), bias)
    return [result, *(build.reshape(statistic, (samples, groups)) for statistic in (moments.mean, inverse))]


OPERATORS: Table = {
    "_native_batch_norm_legit_functional": batch_norm,
    "_native_batch_norm_legit.no_stats": lambda x, weight, bias, *rest: batch_norm(x, weight, bias, None, None, *rest),
    "_native_batch_norm_legit_no_training": batch_norm_inference,
    "native_batch_norm_backward": batch_norm_backward,
    "native_layer_norm": layer_norm,
    "native_group_norm": group_norm,
}
