"""How layers prepare their operands: the precision to compute in, and the shape of parameters."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

from ..build import cast, expect, may_match, reshape, stretch
from ..errors import require
from ..graph import Node
from ..types import arithmetic_dtype, format_shape

P = ParamSpec("P")


def widen(x: Node) -> Node:
    return cast(x, arithmetic_dtype(x.dtype))


def real_valued(layer: Callable[Concatenate[Node, P], Node]) -> Callable[Concatenate[Node, P], Node]:
    """Mark a layer as defined on floats only. A half input is computed in float32 and rounded once, at the end."""

    @wraps(layer)
    def rounded_once(x: Node, /, *args: P.args, **kwargs: P.kwargs) -> Node:
        require(x.dtype.kind == "f", f"the input must be floating point, not {x.dtype}")
        return cast(layer(widen(x), *args, **kwargs), x.dtype)

    return rounded_once


def spatial_axes(x: Node) -> range:
    require(x.rank >= 2, f"the input needs batch and channel axes, but its shape is {format_shape(x.shape)}")
    return range(2, x.rank)


def per_channel(parameter: Node, x: Node) -> Node:
    """A vector with one value for each channel of `x`, shaped to broadcast against it."""
    ones = (1,) * len(spatial_axes(x))
    mismatch = f"a parameter of shape {format_shape(parameter.shape)} does not fit {x.shape[1]} channels"
    return reshape(expect(parameter, x.shape[1:2], mismatch), (1, x.shape[1], *ones))


def stretched(parameter: Node, x: Node) -> Node:
    """`parameter` in the type of `x`, once it is known to broadcast against `x` without enlarging it."""
    shape = x.shape[x.rank - parameter.rank :]
    pairs = zip(parameter.shape, shape, strict=False)
    fits = parameter.rank <= x.rank and all(may_match([n], [1]) or may_match([n], [full]) for n, full in pairs)
    require(fits, f"shape {format_shape(parameter.shape)} does not broadcast to {format_shape(x.shape)}")
    return cast(stretch(parameter, shape), x.dtype)


def affine(x: Node, scale: Node, bias: Node | None = None) -> Node:
    scaled = x * stretched(scale, x)
    return scaled if bias is None else scaled + stretched(bias, x)
