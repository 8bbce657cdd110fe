"""NNIR's operators. `common.lowering` says how a function here is bound to a node.

The format has no specification. Where its converters and its runtime disagree, these follow the converters, which
say what the source model meant.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import Literal, TypeAlias

import numpy as np

from ...ir import Monoid, Node, build, nn, require
from ...ir.interpreter import static_value
from ...ir.ops import Constant, Sliding
from ...ir.types import FLOAT32, INT32, INT64, format_shape
from ..common.limits import require_extents
from ..common.lowering import Table, log
from ..common.weights import stored_weight
from ..common.windows import make_window, spatial_rank

Border: TypeAlias = Literal["fill_0", "discard", "constant", "ignore"]
Rounding: TypeAlias = Literal["floor", "ceil"]
Flag: TypeAlias = Literal[0, 1]

_RANK = 4


def _padded(x: Node) -> Node:
    return nn.with_rank(x, _RANK)


def _operands(*operands: Node) -> list[Node]:
    """Lined up from the left. A half-precision model keeps some constants in float32, so constants adapt."""
    dtype = next((x.dtype for x in operands if not isinstance(x.op, Constant)), operands[0].dtype)
    adapts = [isinstance(x.op, Constant) and dtype.kind == "f" for x in operands]
    return nn.align_left(*(build.cast(x, dtype) if cast else x for x, cast in zip(operands, adapts, strict=True)))


def _vector(x: Node) -> Node:
    return build.reshape(x, (-1,))


def _square(what: str, values: Sequence[int]) -> Sequence[int]:
    require(len(values) == 2, f"{what} must have a value for each of two axes")
    require(values[0] == values[1], f"{what} {list(values)} are ambiguous: converters disagree on which is the height")
    return values


def _window(
    x: Node, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> list[Sliding]:
    require(len(pads) == 4 and min(pads) >= 0, "pads must be four numbers, none negative")
    steps = _square("strides", strides), _square("dilations", dilations)
    return make_window(spatial_rank(x, exactly=2), kernel, *steps, _square("pads", pads[:2]), _square("pads", pads[2:]))


def _fused_relu(y: Node, mode: Flag, slope: float = 0) -> Node:
    return y if not mode else nn.leaky_relu(y, slope) if slope else nn.relu(y)


def _convolution(*, transposed: bool) -> Callable[..., Node]:
    def lower(
        x: Node,
        filter: Node,
        bias: Node | None = None,
        /,
        *,
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        pads: Sequence[int] = (0, 0, 0, 0),
        group: int = 1,
        border_mode: Border = "fill_0",
        dim_round_mode: Rounding = "floor",
        mode: Flag = 0,
        alpha: float = 0,
    ) -> Node:
        require(filter.rank == _RANK, f"weights {format_shape(filter.shape)} must have four axes")
        window = _window(x, filter.shape[2:], strides, dilations, pads)
        bias = None if bias is None else _vector(bias)
        if transposed:
            if filter.shape[0] != x.shape[1] == filter.shape[1]:  # From Caffe: declared [out, in], stored [in, out].
                filter = build.reshape(filter, (filter.shape[1], filter.shape[0], *filter.shape[2:]))
            return _fused_relu(nn.conv_transpose(x, filter, bias, window, group), mode, alpha)
        if dim_round_mode == "ceil":
            window = [replace(axis, after=axis.after + axis.stride - 1) for axis in window]
        return _fused_relu(nn.conv(x, filter, bias, window, group or x.shape[1]), mode, alpha)

    return lower


def _pooling(*, average: bool) -> Callable[..., Node]:
    def lower(
        x: Node,
        *,
        kernel_shape: Sequence[int] = (1, 1),
        strides: Sequence[int] = (1, 1),
        dilations: Sequence[int] = (1, 1),
        pads: Sequence[int] = (0, 0, 0, 0),
        border_mode: Border | None = None,
        dim_round_mode: Rounding = "floor",
        mode: Flag = 0,
    ) -> Node:
        window = _window(x, _square("kernel_shape", kernel_shape), strides, dilations, pads)
        ceil_mode = dim_round_mode == "ceil"
        if average:
            counts = ceil_mode if border_mode is None else border_mode in ("fill_0", "constant")
            if border_mode is None and any(pads):  # Only the converter from Caffe rounds up, and Caffe counts padding.
                guess = "counts, as in Caffe" if counts else "does not count, as in ONNX"
                log.warning("a padded avg_pool has no border_mode: assuming that the padding %s", guess)
            y = nn.average_pool(x, window, ceil_mode=ceil_mode, count_padding=counts)
        else:
            if border_mode == "constant":
                x = build.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in window)])
                window = [replace(axis, before=0, after=0) for axis in window]
            y = nn.max_pool(x, window, ceil_mode=ceil_mode)
        if ceil_mode:
            y = nn.with_empty_windows(y, x, window, 0 if average else Monoid.MAX.identity(x.dtype))
        return _fused_relu(y, mode)

    return lower


def global_average_pool(x: Node, *, mode: Flag = 0) -> Node:
    return _fused_relu(nn.mean(x, nn.spatial_axes(x)), mode)


def gemm(
    a: Node, b: Node, c: Node | None = None, *, transA: Flag = 0, transB: Flag = 0, alpha: float = 1, beta: float = 1
) -> Node:
    a, b = (nn.reshape_axes(x, (0, -1)) for x in (a, b))
    y = build.matmul(build.transpose(a, (1, 0)) if transA else a, build.transpose(b, (1, 0)) if transB else b)
    y = nn.scaled(y, alpha)
    return _padded(y if c is None else y + nn.stretched(nn.scaled(nn.with_rank(c, 2), beta), y))


def batch_norm(x: Node, scale: Node, bias: Node, mean: Node, variance: Node, *, epsilon: float = 1e-5) -> Node:
    return nn.batch_norm(x, _vector(scale), _vector(bias), _vector(mean), _vector(variance), epsilon)


def lrn(
    x: Node, *, size: int = 1, alpha: float = 1, beta: float = 1, bias: float = 1, mode: Flag | None = None
) -> Node:
    require_extents("its window", [size])
    if mode is None:
        log.warning("an lrn has no mode: assuming that it works across channels, as in ONNX")
    return (nn.within_channel_norm if mode == 0 else nn.local_response_norm)(x, size, alpha, beta, bias)


def leaky_relu(x: Node, *, alpha: float = 1) -> Node:
    return nn.leaky_relu(x, alpha)


def softmax(x: Node, *, axis: int = 0) -> Node:
    return nn.softmax(x, [axis or 1])


def _combining(function: str) -> Callable[..., Node]:
    return lambda first, *others: fold(lambda a, b: build.elementwise(function, a, b), _operands(first, *others))


def _binary(function: str) -> Callable[..., Node]:
    return lambda a, b: build.elementwise(function, *_operands(a, b))


def _comparing(function: str, *, swapped: bool = False) -> Callable[..., Node]:
    return lambda a, b: build.cast(_binary(function)(*((b, a) if swapped else (a, b))), np.uint8)


def multiply_add(x: Node, scale: Node, bias: Node) -> Node:
    x, scale, bias = _operands(x, scale, bias)
    return x * scale + bias


@nn.real_valued
def clamp(x: Node, low: Node | None = None, high: Node | None = None, *, min_: float = 0, max_: float = 0) -> Node:
    if low is None:
        return nn.clip(x, min_, max_)
    x, *bounds = _operands(x, low) if high is None else _operands(x, low, high)
    return nn.clip(x, bounds[0], None if high is None else bounds[1])


def concat(*parts: Node, axis: int = 1) -> Node:
    return build.concat(nn.align_left(*parts), axis)


def slice_(x: Node, *, results: int) -> list[Node]:
    return nn.split(x, 1, [1] * results)


def reshape(x: Node, *, shape: Sequence[int], axis: int = 0, count: int = -1) -> Node:
    return _padded(nn.reshape_axes(x, shape, axis, count))


def flatten(x: Node, *, axis: int = 1) -> Node:
    require(axis in (0, 1), f"it can flatten from axis 0 or 1, not {axis}")
    return _padded(nn.reshape_axes(x, (0, -1) if axis else (1, -1)))


def squeeze(x: Node, *, axes: Sequence[int] = ()) -> Node:
    return build.squeeze(x, axes) if axes else nn.without_ones(x)


def unsqueeze(x: Node, *, axes: Sequence[int]) -> Node:
    return _padded(build.unsqueeze(x, axes))


def transpose(x: Node, *, axes: Sequence[int]) -> Node:
    return build.transpose(x, [*axes, *range(len(axes), x.rank)])


def permute(x: Node, *, order: Sequence[int]) -> Node:
    return transpose(x, axes=order)


def crop(x: Node, reference: Node, *, axis: int = 0, offset: Sequence[int] = ()) -> Node:
    """`offset` has an entry for every axis, cropped or not."""
    require(x.rank == reference.rank, f"cannot crop {format_shape(x.shape)} to {format_shape(reference.shape)}")
    axis = build.normalize_axis(axis, x.rank)
    return nn.crop(x, reference.shape[axis:], (offset or [0] * x.rank)[axis:])


def tile(x: Node, repeats: Node) -> Node:
    counts = static_value(repeats) if repeats.dtype.kind == "i" else None
    require(counts is not None, "its repeats must be constant integers")
    return nn.tile(x, np.ravel(np.asarray(counts)).tolist())


def upsample(x: Node, *, zoom_factor: int = 2) -> Node:
    spatial_rank(x, exactly=2)
    require_extents("its result", (extent * zoom_factor for extent in x.shape[2:]))
    return nn.repeat(x, [zoom_factor] * 2)


def cast(x: Node, *, to: Literal[1, 6, 7] = 1) -> Node:
    """The codes are ONNX's."""
    return build.cast(x, {1: FLOAT32, 6: INT32, 7: INT64}[to])


def argmax(x: Node, *, axis: int = 0, keepdims: Flag = 1) -> Node:
    y = nn.arg_extreme(Monoid.MAX, x, axis)
    return y if keepdims else _padded(build.squeeze(y, [axis]))


def reduce_min(x: Node, *, axes: Sequence[int] = (), keepdims: Flag = 1) -> Node:
    return _padded(build.reduce(Monoid.MIN, x, axes or range(x.rank), keepdims=bool(keepdims)))


OPERATORS: Table = {
    "add": _binary("add"),
    "argmax": argmax,
    "avg_pool": _pooling(average=True),
    "batch_norm": batch_norm,
    "cast": cast,
    "clamp": clamp,
    "concat": concat,
    "conv": _convolution(transposed=False),
    "conv_transpose": _convolution(transposed=True),
    "copy": lambda x: x,
    "crop": crop,
    "div": _binary("div"),
    "equal": _comparing("eq"),
    "exp": lambda x: build.elementwise("exp", x),
    "flatten": flatten,
    "gemm": gemm,
    "global_avg_pool": global_average_pool,
    "greater": _comparing("lt", swapped=True),
    "greater_equal": _comparing("le", swapped=True),
    "initializer": stored_weight,
    "leaky_relu": leaky_relu,
    "less": _comparing("lt"),
    "less_equal": _comparing("le"),
    "log": lambda x: build.elementwise("log", x),
    "lrn": lrn,
    "matmul": gemm,
    "max": _combining("max"),
    "max_pool": _pooling(average=False),
    "min": _combining("min"),
    "mul": _binary("mul"),
    "muladd": multiply_add,
    "not_equal": _comparing("ne"),
    "permute": permute,
    "reduce_min": reduce_min,
    "relu": nn.relu,
    "reshape": reshape,
    "sigmoid": nn.sigmoid,
    "slice": slice_,
    "softmax": softmax,
    "squeeze": squeeze,
    "sub": _binary("sub"),
    "sum": _combining("add"),
    "tile": tile,
    "transpose": transpose,
    "unsqueeze": unsqueeze,
    "upsample": upsample,
}
