"""Caffe's layers that slide a window."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from ...ir import Monoid, Node, build, nn, require
from ..common.limits import require_extents
from ..common.lowering import Weights, filter_and_bias
from ..common.windows import filter_shape, make_window, spatial_rank


def _either(name: str, values: Sequence[int], height: int | None, width: int | None, default: int) -> Sequence[int]:
    """A setting that comes as a list, or as a height and a width."""
    if height is None and width is None:
        return values or [default]
    require(not values, f"its {name} is given both ways")
    return [height or 0, width or 0]


def convolution(*, transposed: bool = False, depthwise: bool = False) -> Callable[..., list[Node]]:
    def lower(
        first: Node,
        /,
        *others: Node,
        weights: Weights,
        num_output: int,
        bias_term: bool = True,
        group: int = 1,
        axis: int = 1,
        kernel_size: Sequence[int] = (),
        kernel_h: int | None = None,
        kernel_w: int | None = None,
        stride: Sequence[int] = (),
        stride_h: int | None = None,
        stride_w: int | None = None,
        pad: Sequence[int] = (),
        pad_h: int | None = None,
        pad_w: int | None = None,
        dilation: Sequence[int] = (1,),
    ) -> list[Node]:
        """Each bottom gives one top, all with the same weights."""
        rank = spatial_rank(first)
        require(build.normalize_axis(axis, first.rank) == 1, f"its channels must be on axis 1, not {axis}")
        kernel, pads = _either("kernel", kernel_size, kernel_h, kernel_w, 0), _either("pad", pad, pad_h, pad_w, 0)
        window = make_window(rank, kernel, _either("stride", stride, stride_h, stride_w, 1), dilation, pads, pads)
        groups = first.shape[1] if depthwise else group
        shape = filter_shape(first, num_output, groups, window, transposed=transposed)
        filter, bias = filter_and_bias(weights, shape, num_output if bias_term else None)
        convolve = nn.conv_transpose if transposed else nn.conv
        return [convolve(x, filter, bias, window, groups) for x in (first, *others)]

    return lower


def pooling(
    x: Node,
    *,
    pool: Literal["MAX", "AVE"] = "MAX",
    global_pooling: bool = False,
    round_mode: Literal["CEIL", "FLOOR"] = "CEIL",
    ceil_mode: bool = True,
    kernel_size: Sequence[int] = (),
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Sequence[int] = (),
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Sequence[int] = (),
    pad_h: int | None = None,
    pad_w: int | None = None,
) -> Node:
    """`ceil_mode` is how several forks spell `round_mode`."""
    rank = spatial_rank(x, exactly=2)
    kernel, pads = _either("kernel", kernel_size, kernel_h, kernel_w, 0), _either("pad", pad, pad_h, pad_w, 0)
    if global_pooling:
        require(not any([*kernel, *pads]), "global pooling takes no kernel or padding")
        return build.reduce(Monoid.MAX, x, [2, 3]) if pool == "MAX" else nn.mean(x, [2, 3])
    window = make_window(rank, kernel, _either("stride", stride, stride_h, stride_w, 1), [1], pads, pads)
    require(all(axis.before < axis.size for axis in window), "the padding must be smaller than the kernel")
    rounds_up = ceil_mode and round_mode == "CEIL"
    if pool == "MAX":
        y, empty = nn.max_pool(x, window, ceil_mode=rounds_up), float(np.finfo(np.float32).min)
    else:
        y, empty = nn.average_pool(x, window, ceil_mode=rounds_up, count_padding=True), 0
    # Only a layer with padding drops a last window that starts beyond the input.
    return nn.with_empty_windows(y, x, window, empty) if rounds_up and not any(pads) else y


def lrn(
    x: Node,
    *,
    local_size: int = 5,
    alpha: float = 1,
    beta: float = 0.75,
    k: float = 1,
    norm_region: Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"] = "ACROSS_CHANNELS",
) -> Node:
    require(local_size % 2, f"local_size must be odd, not {local_size}")
    require_extents("its window", [local_size])
    if norm_region == "WITHIN_CHANNEL":
        return nn.within_channel_norm(x, local_size, alpha, beta, 1)  # Caffe ignores k here.
    return nn.local_response_norm(x, local_size, alpha, beta, k)
