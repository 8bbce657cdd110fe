"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ....ir import Monoid, Node, build, nn, require
from ....ir.ops import Sliding
from ....ir.sizes import is_live, maximum
from ....ir.types import INT64, format_shape
from .arguments import EXTENT_LIMIT, Table, choose, counted

# Whether each kind of padding keeps the extent the same, but for the stride. Some exporters write NOTSET as "".
_IS_SAME = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def stated_window(
    x: Node, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> list[Sliding]:
    rank = len(kernel)
    require(not is_live(*kernel), f"its kernel must be fixed, but is {format_shape(kernel)}")
    require(x.rank == rank + 2 > 2, f"a {format_shape(kernel)} kernel does not fit input {format_shape(x.shape)}")
    strides = counted(strides or [1] * rank, rank, "strides")
    dilations = counted(dilations or [1] * rank, rank, "dilations")
    pads = counted(pads or [0] * 2 * rank, 2 * rank, "pads")
    require(min(pads) >= 0, f"pads {list(pads)} must not be negative")
    require(max(*kernel, *strides, *dilations, *pads) < EXTENT_LIMIT, "its window is too large")
    return list(map(Sliding, kernel, strides, dilations, pads[:rank], pads[rank:]))


def padded_window(
    x: Node, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int], auto_pad: str
) -> list[Sliding]:
    window = stated = stated_window(x, kernel, strides, dilations, pads)
    if choose("auto_pad", auto_pad, _IS_SAME):
        pairs = zip(stated, x.shape[2:], strict=True)
        window = [nn.same_padding(axis, extent, odd_first=auto_pad == "SAME_LOWER") for axis, extent in pairs]
    agree = not any(pads) or (window == stated and auto_pad != "VALID")
    require(agree, f"pads {list(pads)} contradict auto_pad {auto_pad!r}")
    return window


def conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Node:
    window = padded_window(x, kernel_shape or weights.shape[2:], strides, dilations, pads, auto_pad)
    return nn.conv(x, weights, bias, window, group)


def _crop_to(axis: Sliding, excess: int, auto_pad: str) -> Sliding:
    """Cut `excess` positions from the two ends of a transposed convolution. A shortfall is made up at the end alone."""
    cut = nn.split_padding(axis, maximum(excess, 0), odd_first=auto_pad != "SAME_UPPER")
    return replace(cut, after=excess - cut.before)


def conv_transpose(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Node:
    window = stated_window(x, kernel_shape or weights.shape[2:], strides, dilations, pads)
    rank, extents = len(window), x.shape[2:]
    extras = counted(output_padding or [0] * rank, rank, "output_padding")
    require(min(extras) >= 0, f"output_padding {list(extras)} must not be negative")
    require(auto_pad in ("NOTSET", "") or not any(pads), f"pads {list(pads)} contradict auto_pad {auto_pad!r}")
    if choose("auto_pad", auto_pad, _IS_SAME) and not output_shape:
        output_shape = [extent * axis.stride for axis, extent in zip(window, extents, strict=True)]
    if output_shape:  # It overrides `pads`. Some exporters put the batch and the channels in front.
        targets = counted(output_shape[2:] if len(output_shape) == x.rank else output_shape, rank, "output_shape")
        window = [
            _crop_to(axis, (extent - 1) * axis.stride + axis.span + extra - target, auto_pad)
            for axis, extent, extra, target in zip(window, extents, extras, targets, strict=True)
        ]
    window = [replace(axis, after=axis.after - extra) for axis, extra in zip(window, extras, strict=True)]
    return nn.conv_transpose(x, weights, bias, window, group)


def _flat_indices(x: Node, positions: Node, *, column_major: bool) -> Node:
    """Turn row-major positions within each channel into MaxPool's indices, which count through the whole tensor."""
    plane = prod(x.shape[2:])
    if column_major:
        renumbered = build.transpose(build.reshape(build.positions(plane), x.shape[:1:-1]), range(x.rank - 2)[::-1])
        positions = build.gather(build.cast(build.reshape(renumbered, [plane]), INT64), positions, 0)
    sample, channel = (build.cast(nn.positions(x, axis), INT64) for axis in (0, 1))
    return positions + channel * plane + sample * (x.shape[1] * plane)


def max_pool(
    x: Node,
    *,
    outputs: int,
    auto_pad: str,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Node]:
    window = padded_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    pooled = nn.max_pool(x, window, ceil_mode=bool(ceil_mode))
    if outputs == 1:
        return [pooled]
    positions = nn.max_pool_positions(x, window, ceil_mode=bool(ceil_mode))
    return [pooled, _flat_indices(x, positions, column_major=bool(storage_order))]


def average_pool(
    x: Node,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    count_include_pad: int,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Node:
    window = padded_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad:
        for axis, extent in zip(window, x.shape[2:], strict=True):
            # ONNX's own cases count the overhang of a dilated window in its divisor, and onnxruntime does not.
            overhang = (axis.span - extent - axis.before - axis.after) % axis.stride if axis.dilation > 1 else 0
            message = "with ceil_mode and count_include_pad, a dilated window may not overhang the padding"
            x = build.provided(x, -overhang, message)
    return nn.average_pool(x, window, ceil_mode=bool(ceil_mode), count_padding=bool(count_include_pad))


def lp_pool(
    x: Node,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    p: int,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Node:
    return nn.lp_pool(
        x, padded_window(x, kernel_shape, strides, dilations, pads, auto_pad), p, ceil_mode=bool(ceil_mode)
    )


OPERATORS: Table = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "GlobalAveragePool": lambda x: nn.mean(x, nn.spatial_axes(x)),
    "GlobalLpPool": lambda x, p: nn.lp_norm(x, nn.spatial_axes(x), p),
    "GlobalMaxPool": lambda x: build.reduce(Monoid.MAX, x, nn.spatial_axes(x)),
    "LpPool": lp_pool,
    "MaxPool": max_pool,
}
