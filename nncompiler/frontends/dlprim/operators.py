"""DLPrimitives' operators. `common.lowering` says how a function here is bound to a layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from ...ir import Monoid, Node, build, nn, require
from ...ir.types import INT32, format_shape
from ..common.limits import LARGEST_EXTENT, require_extents
from ..common.lowering import Table, Weights, filter_and_bias
from ..common.windows import filter_shape, make_window, per_axis, spatial_rank

Activation: TypeAlias = Literal["identity", "relu", "relu6", "tanh", "sigmoid"]
Pooling: TypeAlias = Literal["max", "avg"]
LossReduction: TypeAlias = Literal["none", "sum", "mean"]

_ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "identity": lambda x: x,
    "relu": nn.relu,
    "relu6": lambda x: nn.clip(x, 0, 6),
    "tanh": lambda x: build.elementwise("tanh", x),
    "sigmoid": nn.sigmoid,
}


def activate(x: Node, *, activation: Activation = "identity") -> Node:
    return _ACTIVATIONS[activation](x)


def _require_stated(option: str, stated: int, actual: int) -> None:
    require(stated in (-1, actual), f"{option} is {stated}, but the input has {actual}")


def _convolution(*, transposed: bool) -> Callable[..., Node]:
    def lower(
        x: Node,
        *,
        weights: Weights,
        channels_out: int,
        kernel: Sequence[int],
        stride: Sequence[int] = (1,),
        pad: Sequence[int] = (0,),
        dilate: Sequence[int] = (1,),
        output_pad: Sequence[int] = (0,),
        groups: int = 1,
        bias: bool = True,
        activation: Activation = "identity",
        channels_in: int = -1,
    ) -> Node:
        window = make_window(spatial_rank(x, exactly=2), kernel, stride, dilate, pad, pad)
        _require_stated("channels_in", channels_in, x.shape[1])
        shape = filter_shape(x, channels_out, groups, window, transposed=transposed)
        filter, offset = filter_and_bias(weights, shape, channels_out if bias else None)
        if not transposed:
            return activate(nn.conv(x, filter, offset, window, groups), activation=activation)
        extras = per_axis("output_pad", output_pad, 2)
        require(min(extras) >= 0, "output_pad must not be negative")
        window = [replace(axis, after=axis.after - extra) for axis, extra in zip(window, extras, strict=True)]
        return activate(nn.conv_transpose(x, filter, offset, window, groups), activation=activation)

    return lower


def flatten(x: Node) -> Node:
    return nn.reshape_axes(x, (0, -1))


def inner_product(
    x: Node, *, weights: Weights, outputs: int, bias: bool = True, activation: Activation = "identity", inputs: int = -1
) -> Node:
    x = flatten(x)
    _require_stated("inputs", inputs, x.shape[1])
    filter, offset = filter_and_bias(weights, (outputs, x.shape[1]), outputs if bias else None)
    return activate(nn.linear(x, filter, offset), activation=activation)


def batch_norm(x: Node, *, weights: Weights, eps: float = 1e-5, affine: bool = True, features: int = -1) -> Node:
    channels = x.shape[build.normalize_axis(1, x.rank)]
    _require_stated("features", features, channels)
    mean, variance, *learned = weights([(channels,)] * (4 if affine else 2))
    scale, bias = learned or [build.constant(np.full(channels, value), x.dtype) for value in (1, 0)]
    return nn.batch_norm(x, scale, bias, mean, variance, eps)


def pooling(
    x: Node,
    *,
    kernel: Sequence[int],
    mode: Pooling = "max",
    stride: Sequence[int] = (1,),
    pad: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Node:
    window = make_window(spatial_rank(x, exactly=2), kernel, stride, [1], pad, pad)
    require(all(0 <= axis.before < axis.size for axis in window), "the padding must be smaller than the kernel")
    if mode == "max":
        return nn.max_pool(x, window, ceil_mode=ceil_mode)
    return nn.average_pool(x, window, ceil_mode=ceil_mode, count_padding=count_include_pad)


def global_pooling(x: Node, *, mode: Pooling = "max") -> Node:
    return build.reduce(Monoid.MAX, x, nn.spatial_axes(x)) if mode == "max" else nn.mean(x, nn.spatial_axes(x))


def elementwise(
    a: Node,
    b: Node,
    *,
    operation: Literal["sum", "prod", "max"] = "sum",
    coef1: float = 1,
    coef2: float = 1,
    activation: Activation = "identity",
) -> Node:
    function = {"sum": "add", "prod": "mul", "max": "max"}[operation]
    return activate(build.elementwise(function, nn.scaled(a, coef1), nn.scaled(b, coef2)), activation=activation)


def softmax(x: Node, *, log: bool = False) -> Node:
    return nn.log_softmax(x, [1]) if log else nn.softmax(x, [1])


@nn.real_valued
def hardtanh(x: Node, *, min_val: float = -1, max_val: float = 1) -> Node:
    return nn.clip(x, min_val, max_val)


def threshold(x: Node, *, threshold: float = 0) -> Node:
    return nn.step(x, threshold)


def concat(*parts: Node, dim: int = 1) -> Node:
    return build.concat(parts, dim)


def slice_(x: Node, *, dim: int = 1, begin: int = 0, end: int = -1) -> Node:
    extent = x.shape[build.normalize_axis(dim, x.rank)]
    end = extent if end == -1 else end
    require(0 <= begin < end <= extent, f"positions {begin} to {end} are not within an axis of {extent}")
    return build.slice_axis(x, dim, begin, end)


def _never_scalar(x: Node) -> Node:
    return x if x.rank else build.reshape(x, (1,))


def reshape(x: Node, *, dims: Sequence[int]) -> Node:
    return _never_scalar(nn.reshape_axes(x, dims))


def squeeze(x: Node, *, dims: Sequence[int] = ()) -> Node:
    return _never_scalar(build.squeeze(x, dims) if dims else nn.without_ones(x))


def reduction(
    x: Node,
    *,
    method: Literal["sum", "sumsq", "abssum", "mean"] = "sum",
    dims: Sequence[int] = (),
    start_axis: int | None = None,
    keep_dim: bool = True,
    output_scale: float = 1,
) -> Node:
    require(not dims or start_axis is None, "it has both dims and start_axis")
    axes = dims or range(build.normalize_axis(start_axis or 0, x.rank), x.rank)
    terms = x * x if method == "sumsq" else build.elementwise("abs", x) if method == "abssum" else x
    y = nn.scaled(nn.mean(terms, axes) if method == "mean" else nn.total(terms, axes), output_scale)
    return y if keep_dim else _never_scalar(build.squeeze(y, axes))


def interpolation(
    x: Node,
    *,
    method: Literal["nearest", "nearest-exact", "bilinear"],
    out_h: int = -1,
    out_w: int = -1,
    scale_y: float = -1,
    scale_x: float = -1,
    align_corners: bool = False,
) -> Node:
    """Positions are computed in float32, as DLPrimitives does: that decides which neighbour is the nearest."""
    spatial_rank(x, exactly=2)
    is_clear = (out_h > 0) == (out_w > 0) != (scale_y > 0) == (scale_x > 0)
    require(is_clear, "it needs either out_h and out_w, or scale_y and scale_x")
    require(method == "bilinear" or not align_corners, "align_corners applies only to the bilinear method")
    for axis, size, scale in ((2, out_h, scale_y), (3, out_w, scale_x)):
        extent = int(x.shape[axis])  # The positions are worked out now, so it cannot be live.
        size = size if size > 0 else int(extent * min(scale, 2 * LARGEST_EXTENT))
        require(size > 0, f"a scale of {scale} leaves nothing of an axis of {extent}")
        require_extents("its result", [size])
        outputs, step = np.arange(size, dtype=np.float32), np.float32(1 / scale if scale > 0 else extent / size)
        if method != "bilinear":
            x = nn.sample(x, axis, np.floor((outputs + (0.5 if method == "nearest-exact" else 0)) * step))
        else:
            positions = np.linspace(0, extent - 1, size) if align_corners else (outputs + 0.5) * step - 0.5
            x = nn.interpolate(x, {axis: (positions, nn.LINEAR)})
    return x


def parameter(*, weights: Weights, shape: Sequence[int]) -> list[Node]:
    return weights([tuple(shape)])


def _reduce_loss(losses: Node, reduce: LossReduction) -> Node:
    if reduce == "none":
        return losses
    return build.reshape((nn.mean if reduce == "mean" else nn.total)(losses, range(losses.rank)), (1,))


@nn.real_valued
def nll_loss(x: Node, labels: Node, *, reduce: LossReduction = "mean") -> Node:
    """A label that is not a class adds nothing."""
    fits = x.rank == 2 and labels.shape in (x.shape[:1], (x.shape[0], 1))
    require(fits, f"labels {format_shape(labels.shape)} do not fit predictions {format_shape(x.shape)}")
    is_label = build.elementwise("eq", nn.positions(x, 1), nn.with_rank(build.cast(labels, INT32), 2))
    losses = build.reduce(Monoid.SUM, build.where(is_label, build.elementwise("neg", x), 0), [1], keepdims=False)
    return _reduce_loss(losses, reduce)


def mse_loss(x: Node, target: Node, *, reduce: LossReduction = "mean") -> Node:
    require(x.shape == target.shape, f"target {format_shape(target.shape)} is not shaped {format_shape(x.shape)}")
    error = x - target
    return _reduce_loss(error * error, reduce)


VIEWS = ("Flatten", "Reshape", "Squeeze")

OPERATORS: Table = {
    "Abs": lambda x: build.elementwise("abs", x),
    "Activation": activate,
    "BatchNorm": batch_norm,
    "Concat": concat,
    "Convolution2D": _convolution(transposed=False),
    "Elementwise": elementwise,
    "Flatten": flatten,
    "GlobalPooling": global_pooling,
    "Hardtanh": hardtanh,
    "InnerProduct": inner_product,
    "Interpolation": interpolation,
    "MSELoss": mse_loss,
    "NLLLoss": nll_loss,
    "Parameter": parameter,
    "Pooling2D": pooling,
    "Reduction": reduction,
    "Reshape": reshape,
    "Slice": slice_,
    "Softmax": softmax,
    "SoftmaxWithLoss": lambda x, labels: nll_loss(nn.log_softmax(x, [1]), labels),
    "Squeeze": squeeze,
    "Threshold": threshold,
    "TransposedConvolution2D": _convolution(transposed=True),
}
