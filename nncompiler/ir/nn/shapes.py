"""Ways of reshaping, cutting and broadcasting that several formats have and NumPy lacks. All are views."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

from ..build import expect_extent, may_divide, narrow, normalize_axis, reshape
from ..errors import require
from ..graph import Node
from ..sizes import Extent, high, is_live, low
from ..types import format_shape


def without_ones(x: Node) -> Node:
    """`x` without its axes of extent 1."""
    is_settled = not any(is_live(extent) and low(extent) <= 1 <= high(extent) for extent in x.shape)
    require(is_settled, f"with no axes, its rank depends on which extents of {format_shape(x.shape)} turn out to be 1")
    return reshape(x, (extent for extent in x.shape if extent != 1))


def with_rank(x: Node, rank: int) -> Node:
    """`x` with trailing axes of extent 1 added or dropped, as far as that brings it closer to `rank`."""
    shape = x.shape + (1,) * (rank - x.rank)
    while len(shape) > rank and shape[-1] == 1:
        shape = shape[:-1]
    return reshape(x, shape)


def align_left(*operands: Node) -> list[Node]:
    """Operands that broadcast with their first axes lined up, so that [1, C] is per channel."""
    return [with_rank(x, max(operand.rank for operand in operands)) for x in operands]


def reshape_axes(x: Node, extents: Sequence[int], start: int = 0, count: int = -1) -> Node:
    """Replace `count` axes from `start`, or all from there on. An extent of 0 copies the input's; -1 takes the rest."""
    end = x.rank if count == -1 else start + count
    require(0 <= start <= end <= x.rank, f"{format_shape(x.shape)} does not have {count} axes from axis {start}")
    is_valid = min(extents, default=0) >= -1 and 0 not in extents[x.rank - start :]
    require(is_valid, f"cannot reshape {format_shape(x.shape)} to {format_shape(extents)}")
    middle = [extent or x.shape[axis] for axis, extent in enumerate(extents, start)]
    return reshape(x, (*x.shape[:start], *middle, *x.shape[end:]))


def flatten(x: Node, first: int = 1, last: int = -1) -> Node:
    """Merge the axes from `first` to `last`, inclusive."""
    start, end = normalize_axis(first, x.rank), normalize_axis(last, x.rank) + 1
    require(start < end, f"axis {first} comes after axis {last}")
    return reshape(x, (*x.shape[:start], prod(x.shape[start:end]), *x.shape[end:]))


def cut(x: Node, axis: int, sizes: Sequence[Extent]) -> list[Node]:
    """Consecutive parts of these extents, which make up the whole axis."""
    axis = normalize_axis(axis, x.rank)
    mismatch = f"an axis of {x.shape[axis]} does not split into {list(sizes)}"
    require(all(high(size) >= 0 for size in sizes), mismatch)
    x = expect_extent(x, axis, sum(sizes), mismatch)
    return [narrow(x, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def split(x: Node, axis: int, ratios: Sequence[int]) -> list[Node]:
    """Consecutive parts whose extents are in the given proportion."""
    extent = x.shape[normalize_axis(axis, x.rank)]
    fits = min(map(high, ratios), default=0) > 0 and may_divide(extent, sum(ratios))
    require(fits, f"an axis of {extent} does not divide in the proportion {':'.join(map(str, ratios))}")
    return cut(x, axis, [ratio * (extent // sum(ratios)) for ratio in ratios])


def crop(x: Node, extents: Sequence[int], offsets: Sequence[int]) -> Node:
    """The block of the last axes that has `extents` and starts at `offsets`."""
    block = f"a block of {format_shape(extents)} at {list(offsets)} does not fit in {format_shape(x.shape)}"
    require(len(offsets) == len(extents) <= x.rank, block)
    for axis, (extent, offset) in enumerate(zip(extents, offsets, strict=True), x.rank - len(extents)):
        require(high(offset) >= 0 and high(x.shape[axis] - extent - offset) >= 0, block)
        x = narrow(x, axis, offset, extent)
    return x
