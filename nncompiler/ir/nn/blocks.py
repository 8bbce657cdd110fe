"""Layers that repeat or rearrange blocks of a tensor. All are views."""

from collections.abc import Sequence

from ..build import broadcast, may_divide, reshape, transpose, unsqueeze
from ..errors import require
from ..graph import Node
from ..sizes import high
from ..types import Shape, format_shape


def _stretch(x: Node, axis: int, extent: int) -> Node:
    return broadcast(x, (*x.shape[:axis], extent, *x.shape[axis + 1 :]))


def tile(x: Node, repeats: Sequence[int]) -> Node:
    fits = len(repeats) == x.rank and all(high(count) >= 0 for count in repeats)
    require(fits, f"repeats {list(repeats)} do not fit shape {format_shape(x.shape)}")
    for axis, (extent, count) in enumerate(zip(x.shape, repeats, strict=True)):
        if extent == 1:
            x = _stretch(x, axis, count)
        elif count != 1:
            copies = _stretch(unsqueeze(x, [axis]), axis, count)
            x = reshape(copies, (*x.shape[:axis], count * extent, *x.shape[axis + 1 :]))
    return x


def _image_shape(x: Node, block: int) -> Shape:
    require(x.rank == 4, f"the input must have rank 4, but its shape is {format_shape(x.shape)}")
    require(block > 0, "the block size must be positive")
    return x.shape


def depth_to_space(x: Node, block: int, *, channel_major: bool) -> Node:
    """The depth is read as [channel, row, column] if `channel_major`, else as [row, column, channel]."""
    samples, depth, height, width = _image_shape(x, block)
    channels = depth // (block * block)
    require(may_divide(depth, block * block), f"{depth} channels do not divide into {block}x{block} blocks")
    if channel_major:
        blocks = transpose(reshape(x, (samples, channels, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = transpose(reshape(x, (samples, block, block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    return reshape(blocks, (samples, channels, height * block, width * block))


def space_to_depth(x: Node, block: int, *, channel_major: bool) -> Node:
    """The inverse of `depth_to_space`."""
    samples, channels, height, width = _image_shape(x, block)
    fits = may_divide(height, block) and may_divide(width, block)
    require(fits, f"{height}x{width} does not divide into {block}x{block} blocks")
    blocks = reshape(x, (samples, channels, height // block, block, width // block, block))
    blocks = transpose(blocks, (0, 1, 3, 5, 2, 4) if channel_major else (0, 3, 5, 1, 2, 4))
    return reshape(blocks, (samples, channels * block * block, height // block, width // block))
