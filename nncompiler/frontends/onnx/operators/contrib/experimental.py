"""The operators that ONNX tried out in its first opsets and then removed. Early converters wrote them."""

from collections.abc import Sequence

from .....ir import Node, build, nn, require
from .....ir.sizes import high
from .....ir.types import FLOAT32, format_shape
from ...tensors import element_type
from ..arguments import Lowering, counted, ints
from ..normalization import mean_variance_norm


def _require_images(x: Node) -> None:
    require(x.rank == 4, f"it takes images of rank 4, not a tensor of shape {format_shape(x.shape)}")


def affine(x: Node, *, alpha: float = 1, beta: float = 0) -> Node:
    return nn.scaled(x, alpha, beta)


def scale_(x: Node, *, scale: float = 1) -> Node:
    return nn.scaled(x, scale)


@nn.real_valued
def scaled_tanh(x: Node, *, alpha: float, beta: float) -> Node:
    return build.elementwise("tanh", x * beta) * alpha


@nn.real_valued
def parametric_softplus(x: Node, *, alpha: float, beta: float) -> Node:
    return nn.softplus(x * beta) * alpha


@nn.real_valued
def image_scaler(x: Node, *, scale: float = 1, bias: Sequence[float] = ()) -> Node:
    scaled = nn.scaled(x, scale)
    return scaled + nn.per_channel(build.constant(bias, x.dtype), x) if bias else scaled


def crop(x: Node, *, border: Sequence[int], scale: Sequence[int] = ()) -> Node:
    """`scale` is the height and the width to keep, and overrides the borders at the bottom and on the right."""
    _require_images(x)
    left, top, right, bottom = counted(border, 4, "border")
    extents = counted(scale or [x.shape[2] - top - bottom, x.shape[3] - left - right], 2, "scale")
    require(min(map(high, (*border, *extents))) >= 0, f"border {list(border)} does not fit {format_shape(x.shape)}")
    return nn.crop(x, extents, [top, left])


@nn.real_valued
def standardize(x: Node, *, across_channels: bool = False, normalize_variance: bool = True) -> Node:
    """The statistics are those of the whole batch."""
    _require_images(x)
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    return mean_variance_norm(x, axes=axes) if normalize_variance else x - nn.mean(x, axes)


def _filled_shape(x: Node | None, shape: Sequence[int], input_as_shape: bool, extra_shape: Sequence[int]) -> list[int]:
    """The shape that is stated, or else that of the input, or else the one that the input holds."""
    if x is None:
        require(not input_as_shape and not extra_shape, "'input_as_shape' and 'extra_shape' need an input")
        return list(shape)
    require(not shape, "it cannot have both an input and a 'shape'")
    return [*(ints(x, "shape") if input_as_shape else x.shape), *extra_shape]


def constant_fill(
    x: Node | None = None,
    *,
    value: float = 0,
    dtype: int = 1,
    shape: Sequence[int] = (),
    input_as_shape: bool = False,
    extra_shape: Sequence[int] = (),
) -> Node:
    fill = build.cast(build.constant(value, FLOAT32), element_type(dtype))
    return build.broadcast(fill, _filled_shape(x, shape, input_as_shape, extra_shape))


def given_tensor_fill(
    x: Node | None = None,
    *,
    values: Sequence[float],
    shape: Sequence[int] = (),
    input_as_shape: bool = False,
    extra_shape: Sequence[int] = (),
) -> Node:
    return build.reshape(build.constant(values, FLOAT32), _filled_shape(x, shape, input_as_shape, extra_shape))


OPERATORS: dict[str, Lowering] = {
    "Affine": affine,
    "ConstantFill": constant_fill,
    "Crop": crop,
    "GivenTensorFill": given_tensor_fill,
    "ImageScaler": image_scaler,
    "MeanVarianceNormalization": standardize,
    "ParametricSoftplus": parametric_softplus,
    "Scale": scale_,
    "ScaledTanh": scaled_tanh,
}
