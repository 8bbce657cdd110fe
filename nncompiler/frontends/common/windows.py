"""The window of a convolution or a pooling layer, from the lists that a file gives for it."""

from collections.abc import Sequence

from ...ir import Node, require
from ...ir.ops import Sliding
from ...ir.types import format_shape
from .limits import require_extents


def per_axis(what: str, values: Sequence[int], rank: int) -> Sequence[int]:
    """One value serves for every axis."""
    require(len(values) in (1, rank), f"{what} has {len(values)} values for {rank} axes")
    return values if len(values) == rank else [*values] * rank


def spatial_rank(x: Node, *, exactly: int | None = None) -> int:
    fits = x.rank > 2 if exactly is None else x.rank == exactly + 2
    require(
        fits, f"its input must have batch, channel and {exactly or 'some'} spatial axes, not {format_shape(x.shape)}"
    )
    return x.rank - 2


def make_window(
    rank: int,
    size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
) -> list[Sliding]:
    names = ("the kernel", "the stride", "the dilation", "the padding", "the padding")
    columns = [per_axis(*pair, rank) for pair in zip(names, (size, stride, dilation, before, after), strict=True)]
    window = list(map(Sliding, *columns))
    require_extents("its window", (n for axis in window for n in (axis.span, axis.stride, axis.before, axis.after)))
    return window


def filter_shape(x: Node, outputs: int, groups: int, window: Sequence[Sliding], *, transposed: bool) -> tuple[int, ...]:
    """The shape of the weights of a convolution of `x`, for formats that leave it to be worked out."""
    channels = x.shape[1]
    require(min(min(axis.before, axis.after) for axis in window) >= 0, "padding must not be negative")
    divides = groups > 0 and channels % groups == outputs % groups == 0
    require(divides, f"{channels} input and {outputs} output channels do not divide into {groups} group(s)")
    rows, columns = (channels, outputs) if transposed else (outputs, channels)
    return (rows, columns // groups, *(axis.size for axis in window))
