"""Caffe's layers. `common.lowering` says how a function here is bound to one; its attributes come from one block."""

import math
from collections.abc import Sequence
from functools import reduce as fold
from itertools import pairwise
from typing import Literal

import numpy as np

from ...ir import Monoid, Node, Shape, build, nn, require
from ...ir.types import FLOAT32, FLOAT64, INT32, format_shape
from ..common.lowering import Lowering, Table, Weights, filter_and_bias, log
from .ssd import detection_output, normalize, prior_box
from .windows import convolution, lrn, pooling


def _channels(x: Node) -> int:
    return x.shape[1] if x.rank > 1 else 1


def inner_product(
    x: Node, *, weights: Weights, num_output: int, bias_term: bool = True, axis: int = 1, transpose: bool = False
) -> Node:
    x = nn.flatten(x, axis)
    shape = (x.shape[-1], num_output) if transpose else (num_output, x.shape[-1])
    filter, bias = filter_and_bias(weights, shape, num_output if bias_term else None)
    return nn.linear(x, build.transpose(filter, (1, 0)) if transpose else filter, bias)


def embed(x: Node, *, weights: Weights, num_output: int, input_dim: int, bias_term: bool = True) -> Node:
    table, bias = filter_and_bias(weights, (input_dim, num_output), num_output if bias_term else None)
    return build.gather(table if bias is None else table + bias, build.cast(x, INT32), 0)


def batch_norm(x: Node, *, weights: Weights, use_global_stats: bool = True, eps: float = 1e-5) -> Node:
    """The stored mean and variance are running sums, and the third blob is what to divide them by."""
    if not use_global_stats:
        log.warning("a BatchNorm has use_global_stats false: as in Caffe, it takes its statistics from each batch")
        return nn.moments(x, [0, *nn.spatial_axes(x)]).standardized(eps)
    channels = _channels(x)
    *sums, count = (build.cast(blob, FLOAT64) for blob in weights([(channels,), (channels,), (1,)]))
    mean, variance = (build.where(build.elementwise("eq", count, 0), 0, total / count) for total in sums)
    return nn.batch_norm(x, build.constant(np.ones(channels)), build.constant(np.zeros(channels)), mean, variance, eps)


def _operand_shape(x: Node, operand: Node | None, axis: int, num_axes: int) -> Shape:
    if operand is not None:
        return operand.shape
    start = build.normalize_axis(axis, x.rank) if num_axes else 0
    require(-1 <= num_axes <= x.rank - start, f"{format_shape(x.shape)} does not have {num_axes} axes from {axis}")
    return x.shape[start:] if num_axes == -1 else x.shape[start : start + num_axes]


def _from_axis(operand: Node, x: Node, axis: int) -> Node:
    """`operand` lined up with `x`, starting at `axis`."""
    start = build.normalize_axis(axis, x.rank) if operand.rank else 0
    fits = x.shape[start : start + operand.rank] == operand.shape
    require(fits, f"operand {format_shape(operand.shape)} does not match {format_shape(x.shape)} from axis {axis}")
    return nn.with_rank(operand, x.rank - start)


def scale(
    x: Node, factor: Node | None = None, *, weights: Weights, axis: int = 1, num_axes: int = 1, bias_term: bool = False
) -> Node:
    blobs = weights([_operand_shape(x, factor, axis, num_axes)] * ((factor is None) + bias_term))
    return nn.affine(x, *(_from_axis(operand, x, axis) for operand in (blobs if factor is None else [factor, *blobs])))


def bias(x: Node, offset: Node | None = None, *, weights: Weights, axis: int = 1, num_axes: int = 1) -> Node:
    return x + _from_axis(offset or weights([_operand_shape(x, None, axis, num_axes)])[0], x, axis)


def mvn(x: Node, *, normalize_variance: bool = True, across_channels: bool = False, eps: float = 1e-9) -> Node:
    moments = nn.moments(x, range(1 if across_channels else 2, x.rank))
    deviation = build.elementwise("sqrt", moments.variance) + eps
    return moments.centered / deviation if normalize_variance else moments.centered


def eltwise(*operands: Node, operation: Literal["PROD", "SUM", "MAX"] = "SUM", coeff: Sequence[float] = ()) -> Node:
    shapes = ", ".join(format_shape(x.shape) for x in operands)
    require(len({x.shape for x in operands}) == 1, f"its bottoms must have one shape, not {shapes or 'none'}")
    require(len(coeff) in (0, len(operands)), f"it has {len(coeff)} coefficient(s) for {len(operands)} bottoms")
    require(not coeff or operation != "PROD", "coefficients apply only to a sum")
    terms = list(map(nn.scaled, operands, coeff)) if coeff and operation == "SUM" else operands
    return fold(lambda a, b: build.elementwise({"PROD": "mul", "SUM": "add", "MAX": "max"}[operation], a, b), terms)


def reduction(
    x: Node, *, operation: Literal["SUM", "ASUM", "SUMSQ", "MEAN"] = "SUM", axis: int = 0, coeff: float = 1
) -> Node:
    axes = range(build.normalize_axis(axis, x.rank), x.rank)
    terms = x * x if operation == "SUMSQ" else build.elementwise("abs", x) if operation == "ASUM" else x
    return nn.scaled(build.squeeze((nn.mean if operation == "MEAN" else nn.total)(terms, axes), axes), coeff)


def argmax(x: Node, *, out_max_val: bool = False, top_k: Literal[1] = 1, axis: int | None = None) -> Node:
    """Of equal values the last wins. With no axis, each sample gives its index and, if asked, its value as well."""
    values, along = (nn.flatten(x), 1) if axis is None else (x, axis)
    index = build.cast(build.cast(nn.arg_extreme(Monoid.MAX, values, along, last=True), INT32), FLOAT32)
    peak = build.reduce(Monoid.MAX, values, [along])
    if axis is not None:
        return peak if out_max_val else index
    return nn.with_rank(build.concat([index, peak], 1) if out_max_val else index, max(x.rank, 3))


def softmax(x: Node, *, axis: int = 1) -> Node:
    return nn.softmax(x, [axis])


def relu(x: Node, *, negative_slope: float = 0) -> Node:
    return nn.leaky_relu(x, negative_slope) if negative_slope else nn.relu(x)


def relu6(x: Node, *, negative_slope: Literal[0] = 0) -> Node:
    return nn.clip(x, 0, 6)


def prelu(x: Node, *, weights: Weights, channel_shared: bool = False) -> Node:
    (slope,) = weights([() if channel_shared else (_channels(x),)])
    return nn.prelu(x, slope if channel_shared else nn.per_channel(slope, x))


def elu(x: Node, *, alpha: float = 1) -> Node:
    return nn.elu(x, alpha)


def swish(x: Node, *, beta: float = 1) -> Node:
    return nn.swish(x, beta)


def clip(x: Node, *, min_: float, max_: float) -> Node:
    return nn.clip(nn.clip(x, None, max_), min_, None)


def threshold(x: Node, *, threshold: float = 0) -> Node:
    return nn.step(x, threshold)


def power(x: Node, *, power: float = 1, scale: float = 1, shift: float = 0) -> Node:
    y = nn.scaled(x, scale, shift)
    return y if power == 1 else build.elementwise("pow", y, power)


def _log_of_base(base: float) -> float:
    require(base == -1 or base > 0, f"the base must be positive, or -1 for e, not {base}")
    return 1 if base == -1 else math.log(base)


def exp(x: Node, *, base: float = -1, scale: float = 1, shift: float = 0) -> Node:
    return build.elementwise("exp", nn.scaled(x, scale * _log_of_base(base), shift * _log_of_base(base)))


def logarithm(x: Node, *, base: float = -1, scale: float = 1, shift: float = 0) -> Node:
    require(base != 1, "the base must not be 1")
    return nn.scaled(build.elementwise("log", nn.scaled(x, scale, shift)), 1 / _log_of_base(base))


def _axis(axis: int | None, older: int | None) -> int:
    require(axis is None or older is None, "its axis is given both ways")
    return next(choice for choice in (axis, older, 1) if choice is not None)


def concat(*parts: Node, axis: int | None = None, concat_dim: int | None = None) -> Node:
    return build.concat(parts, _axis(axis, concat_dim))


def slice_(
    x: Node, *, results: int, axis: int | None = None, slice_dim: int | None = None, slice_point: Sequence[int] = ()
) -> list[Node]:
    axis = build.normalize_axis(_axis(axis, slice_dim), x.rank)
    sizes = [end - start for start, end in pairwise([0, *slice_point, x.shape[axis]])]
    require(min(sizes) > 0, f"slice points {list(slice_point)} do not rise within an axis of {x.shape[axis]}")
    return nn.split(x, axis, sizes if slice_point else [1] * results)


def reshape(x: Node, *, shape: Sequence[int] = (), axis: int = 0, num_axes: int = -1) -> Node:
    """A negative axis counts from just past the last."""
    return nn.reshape_axes(x, shape, axis if axis >= 0 else x.rank + axis + 1, num_axes)


def flatten(x: Node, *, axis: int = 1, end_axis: int = -1) -> Node:
    return nn.flatten(x, axis, end_axis)


def permute(x: Node, *, order: Sequence[int] = ()) -> Node:
    return build.transpose(x, [*order, *(axis for axis in range(x.rank) if axis not in order)])


def crop(x: Node, reference: Node, *, axis: int = 2, offset: Sequence[int] = (0,)) -> Node:
    require(x.rank == reference.rank, f"cannot crop {format_shape(x.shape)} to {format_shape(reference.shape)}")
    extents = reference.shape[build.normalize_axis(axis, x.rank) :]
    return nn.crop(x, extents, [*offset] * len(extents) if len(offset) == 1 else offset)


def tile(x: Node, *, tiles: int, axis: int = 1) -> Node:
    return nn.tile(x, [tiles if own == build.normalize_axis(axis, x.rank) else 1 for own in range(x.rank)])


def parameter(*, weights: Weights, shape: Sequence[int] = ()) -> list[Node]:
    return weights([tuple(shape)])


# Each type of layer, with the block that holds its attributes.
_TYPES: dict[str, tuple[Lowering, str]] = {
    "AbsVal": (lambda x: build.elementwise("abs", x), ""),
    "ArgMax": (argmax, "argmax_param"),
    "BatchNorm": (batch_norm, "batch_norm_param"),
    "Bias": (bias, "bias_param"),
    "BNLL": (nn.softplus, ""),
    "Clip": (clip, "clip_param"),
    "Concat": (concat, "concat_param"),
    "Convolution": (convolution(), "convolution_param"),
    "ConvolutionDepthwise": (convolution(depthwise=True), "convolution_param"),
    "Crop": (crop, "crop_param"),
    "Deconvolution": (convolution(transposed=True), "convolution_param"),
    "DepthwiseConvolution": (convolution(), "convolution_param"),
    "DetectionOutput": (detection_output, "detection_output_param"),
    "Dropout": (lambda x: x, ""),
    "Eltwise": (eltwise, "eltwise_param"),
    "ELU": (elu, "elu_param"),
    "Embed": (embed, "embed_param"),
    "Exp": (exp, "exp_param"),
    "Flatten": (flatten, "flatten_param"),
    "InnerProduct": (inner_product, "inner_product_param"),
    "Log": (logarithm, "log_param"),
    "LRN": (lrn, "lrn_param"),
    "MVN": (mvn, "mvn_param"),
    "Normalize": (normalize, "norm_param"),
    "Parameter": (parameter, "parameter_param"),
    "Permute": (permute, "permute_param"),
    "Pooling": (pooling, "pooling_param"),
    "Power": (power, "power_param"),
    "PReLU": (prelu, "prelu_param"),
    "PriorBox": (prior_box, "prior_box_param"),
    "Reduction": (reduction, "reduction_param"),
    "ReLU": (relu, "relu_param"),
    "ReLU6": (relu6, "relu_param"),
    "Reshape": (reshape, "reshape_param"),
    "Scale": (scale, "scale_param"),
    "Sigmoid": (nn.sigmoid, ""),
    "Slice": (slice_, "slice_param"),
    "Softmax": (softmax, "softmax_param"),
    "SoftmaxWithLoss": (softmax, "softmax_param"),
    "Split": (lambda x, *, results: [x] * results, ""),
    "Swish": (swish, "swish_param"),
    "TanH": (lambda x: build.elementwise("tanh", x), ""),
    "Threshold": (threshold, "threshold_param"),
    "Tile": (tile, "tile_param"),
}

LAYERS: Table = {kind: lowering for kind, (lowering, _) in _TYPES.items()}
BLOCK_OF = {kind: block for kind, (_, block) in _TYPES.items()}
VIEWS = ("Flatten", "Reshape", "Split")
