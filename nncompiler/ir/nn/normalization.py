"""Normalisation layers. A variance is taken around the mean, in a second pass, so that nothing cancels."""

from collections.abc import Sequence
from typing import NamedTuple

from ..build import cast, elementwise, may_divide, reshape, where
from ..errors import require
from ..graph import Node
from ..ops import Constant, Sliding
from ..scalar import Monoid
from ..types import FLOAT64, arithmetic_dtype
from .operands import affine, per_channel, real_valued, spatial_axes, widen
from .pooling import pool
from .statistics import lp_norm, mean


class Moments(NamedTuple):
    mean: Node
    centered: Node
    variance: Node

    def inverse_deviation(self, epsilon: float) -> Node:
        return 1 / elementwise("sqrt", self.variance + epsilon)

    def standardized(self, epsilon: float) -> Node:
        return self.centered * self.inverse_deviation(epsilon)


def moments(x: Node, axes: Sequence[int]) -> Moments:
    """The moments of a half tensor are float32."""
    wide = widen(x)
    center = mean(wide, axes)
    centered = wide - center
    return Moments(center, centered, mean(centered * centered, axes))


def batch_norm(x: Node, scale: Node, bias: Node, center: Node, variance: Node, epsilon: float) -> Node:
    """Inference-mode batch norm as one multiply and one add. Each parameter has one value per channel."""
    parameters = (scale, bias, center, variance)
    folds = all(isinstance(parameter.op, Constant) for parameter in parameters)
    dtype = FLOAT64 if folds else arithmetic_dtype(x.dtype)  # Not every device has float64.
    scale, bias, center, variance = (cast(per_channel(parameter, x), dtype) for parameter in parameters)
    factor = scale / elementwise("sqrt", variance + epsilon)
    return affine(x, factor, bias - center * factor)


@real_valued
def layer_norm(x: Node, scale: Node, bias: Node | None, axes: Sequence[int], epsilon: float) -> Node:
    return affine(moments(x, axes).standardized(epsilon), scale, bias)


def instance_norm(x: Node, scale: Node, bias: Node, epsilon: float) -> Node:
    return layer_norm(x, per_channel(scale, x), per_channel(bias, x), spatial_axes(x), epsilon)


@real_valued
def group_norm(x: Node, scale: Node, bias: Node, groups: int, epsilon: float) -> Node:
    """`scale` and `bias` have one value per channel."""
    scale, bias = per_channel(scale, x), per_channel(bias, x)
    samples, channels, *spatial = x.shape
    require(may_divide(channels, groups), f"{channels} channels do not divide into {groups} groups")
    grouped = reshape(x, (samples, groups, channels // groups, *spatial))
    return affine(reshape(moments(grouped, spatial_axes(grouped)).standardized(epsilon), x.shape), scale, bias)


@real_valued
def rms_norm(x: Node, scale: Node, axes: Sequence[int], epsilon: float) -> Node:
    return affine(x / elementwise("sqrt", mean(x * x, axes) + epsilon), scale)


@real_valued
def lp_normalize(x: Node, axes: Sequence[int], p: float) -> Node:
    """A slice whose norm is zero gives zeros."""
    norm = lp_norm(x, axes, p)
    return where(elementwise("eq", norm, 0), 0, x / norm)


@real_valued
def local_response_norm(x: Node, size: int, alpha: float, beta: float, bias: float) -> Node:
    """Normalise over `size` neighbouring channels. An even window reaches one channel further up than down."""
    window = [Sliding(size, before=(size - 1) // 2, after=size // 2), *(Sliding() for _ in spatial_axes(x))]
    return x * elementwise("pow", pool(Monoid.SUM, x * x, window) * (alpha / size) + bias, -beta)


@real_valued
def within_channel_norm(x: Node, size: int, alpha: float, beta: float, bias: float) -> Node:
    """Normalise over a square of `size` neighbouring positions in the same channel."""
    window = [Sliding(size, before=(size - 1) // 2, after=size // 2) for _ in spatial_axes(x)]
    return x * elementwise("pow", pool(Monoid.SUM, x * x, window) * (alpha / size ** len(window)) + bias, -beta)
