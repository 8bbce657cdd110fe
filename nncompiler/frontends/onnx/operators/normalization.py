"""Normalisations."""

from collections.abc import Sequence
from math import prod

from ....ir import Node, build, nn, require
from ....ir.types import FLOAT32, arithmetic_dtype, format_shape
from ..tensors import element_type
from .arguments import Table, axes_from


def _check_stash_type(x: Node, stash_type: int) -> None:
    """Statistics are taken in float32, or in float64 if the input is."""
    stash = element_type(stash_type)
    require(stash in (FLOAT32, arithmetic_dtype(x.dtype)), f"stash_type {stash} is not supported for {x.dtype}")


def _batch_norm_by_own_moments(
    x: Node, scale: Node, bias: Node, running: Sequence[Node], epsilon: float, momentum: float
) -> list[Node]:
    """Models for inference use this too: NFNets and BiT standardise their weights with it."""
    columns = x if x.rank > 1 else build.unsqueeze(x, [1])
    moments = nn.moments(columns, [0, *nn.spatial_axes(columns)])
    y = nn.affine(moments.standardized(epsilon), nn.per_channel(scale, columns), nn.per_channel(bias, columns))
    updated = (
        build.cast(nn.affine(build.reshape(new, old.shape), build.constant(1 - momentum), old * momentum), old.dtype)
        for old, new in zip(running, (moments.mean, moments.variance), strict=True)
    )
    return [build.reshape(build.cast(y, x.dtype), x.shape), *updated]


def batch_norm(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    outputs: int,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Node | list[Node]:
    require(x.rank, "the input must not be a scalar")
    if training_mode:
        return _batch_norm_by_own_moments(x, scale, bias, [mean, variance], epsilon, momentum)
    require(outputs == 1, "more than one output needs 'training_mode', which came in opset 14")
    if spatial and x.rank > 1:
        return nn.batch_norm(x, scale, bias, mean, variance, epsilon)
    # Every element of a sample has statistics of its own, as if it were a channel.
    scale, bias, mean, variance = (build.reshape(value, [value.size]) for value in (scale, bias, mean, variance))
    rows = build.reshape(x, (x.shape[0], prod(x.shape[1:])))
    return build.reshape(nn.batch_norm(rows, scale, bias, mean, variance, epsilon), x.shape)


def layer_norm(
    x: Node, scale: Node, bias: Node | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Node]:
    _check_stash_type(x, stash_type)
    moments = nn.moments(x, axes_from(axis, x.rank))
    inverse = moments.inverse_deviation(epsilon)
    y = build.cast(nn.affine(moments.centered * inverse, scale, bias), x.dtype)
    return [y, *(build.cast(statistic, element_type(stash_type)) for statistic in (moments.mean, inverse))]


def rms_norm(x: Node, scale: Node, *, axis: int, epsilon: float, stash_type: int) -> Node:
    _check_stash_type(x, stash_type)
    return build.cast(nn.rms_norm(nn.widen(x), scale, axes_from(axis, x.rank), epsilon), scale.dtype)


def group_norm(x: Node, scale: Node, bias: Node, *, epsilon: float, num_groups: int, stash_type: int) -> Node:
    _check_stash_type(x, stash_type)
    return nn.group_norm(x, scale, bias, num_groups, epsilon)


def group_norm_scaled_by_group(x: Node, scale: Node, bias: Node, *, epsilon: float, num_groups: int) -> Node:
    def for_each_channel(values: Node) -> Node:
        mismatch = f"a parameter of shape {format_shape(values.shape)} does not fit {num_groups} groups"
        require(x.rank > 1 and num_groups > 0, mismatch)
        values = build.expect(values, [num_groups], mismatch)
        return build.reshape(nn.tile(build.unsqueeze(values, [1]), [1, x.shape[1] // num_groups]), [-1])

    return nn.group_norm(x, for_each_channel(scale), for_each_channel(bias), num_groups, epsilon)


@nn.real_valued
def mean_variance_norm(x: Node, *, axes: Sequence[int], epsilon: float = 1e-9) -> Node:
    moments = nn.moments(x, axes or range(x.rank))
    return moments.centered / (build.elementwise("sqrt", moments.variance) + epsilon)


OPERATORS: Table = {
    "BatchNormalization": batch_norm,
    "GroupNormalization": {18: group_norm_scaled_by_group, 21: group_norm},
    "InstanceNormalization": nn.instance_norm,
    "LayerNormalization": layer_norm,
    "LpNormalization": lambda x, axis, p: nn.lp_normalize(x, [axis], p),
    "LRN": nn.local_response_norm,
    "MeanVarianceNormalization": mean_variance_norm,
    "RMSNormalization": rms_norm,
}
