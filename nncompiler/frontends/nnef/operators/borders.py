"""NNEF's windows, and what they see beyond the edge of a tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from ....ir import Node, Shape, build, nn, require
from ....ir.ops import Sliding
from ....ir.types import ceil_div, format_shape
from ...common.limits import require_extents
from ...common.windows import make_window

Border: TypeAlias = Literal["ignore", "constant", "replicate", "reflect", "reflect-even"]
Padding: TypeAlias = Sequence[Sequence[int]]

_MODES: dict[Border, build.PadMode] = {"replicate": "edge", "reflect": "reflect", "reflect-even": "symmetric"}


def extend(x: Node, pads: Sequence[tuple[int, int]], border: Border, fill: float = 0) -> Node:
    """Pad the last axes."""
    require_extents("its padding", (amount for pair in pads for amount in pair))
    return build.pad(x, [(0, 0)] * (x.rank - len(pads)) + list(pads), _MODES.get(border, "constant"), fill)


def window_over(
    shape: Shape, size: Sequence[int], padding: Padding, stride: Sequence[int], dilation: Sequence[int]
) -> list[Sliding]:
    """The window that slides over axes of `shape`. An empty list means steps of 1, or padding that keeps the extent."""
    rank = len(shape)
    for name, values in (("size", size), ("padding", padding), ("stride", stride), ("dilation", dilation)):
        is_omitted = not values and name != "size"
        require(len(values) == rank or is_omitted, f"its {name} has {len(values)} entries for {rank} axes")
    before, after = zip(*padding, strict=True) if padding else ([0], [0])
    window = make_window(rank, size, stride or [1], dilation or [1], before, after)
    return window if padding else list(map(nn.same_padding, window, shape))


def with_border(x: Node, window: Sequence[Sliding], border: Border) -> tuple[Node, list[Sliding]]:
    """Make the border part of `x`, and take it out of the window. One that is ignored stays, but for any cropping."""
    kept = [(max(axis.before, 0), max(axis.after, 0)) if border == "ignore" else (0, 0) for axis in window]
    pairs = list(zip(window, kept, strict=True))
    x = extend(x, [(axis.before - before, axis.after - after) for axis, (before, after) in pairs], border)
    return x, [replace(axis, before=before, after=after) for axis, (before, after) in pairs]


def reversed_window(
    shape: Shape,
    size: Sequence[int],
    padding: Padding,
    stride: Sequence[int],
    dilation: Sequence[int],
    output: Sequence[int],
) -> list[Sliding]:
    """The window of an operator that runs backwards from `shape`, with its padding cut to give `output`, if stated."""
    window = window_over(shape, size, padding, stride, dilation)
    full = [(extent - 1) * axis.stride + axis.span for axis, extent in zip(window, shape, strict=True)]
    if not output:
        triples = zip(window, shape, full, strict=True)
        output = [n - axis.before - axis.after if padding else extent * axis.stride for axis, extent, n in triples]
    require(len(output) == len(shape) and min(output, default=1) > 0, f"it cannot give {format_shape(output)}")
    require_extents("its result", output)
    window = window_over(tuple(output), size, padding, stride, dilation)
    counts = tuple((n + a.before + a.after - a.span) // a.stride + 1 for a, n in zip(window, output, strict=True))
    require(counts == shape, f"output_shape {format_shape(output)} does not follow from {format_shape(shape)}")
    return [replace(axis, after=n - axis.before - extent) for axis, n, extent in zip(window, full, output, strict=True)]


def with_reversed_border(x: Node, window: Sequence[Sliding], border: Border) -> tuple[Node, list[Sliding]]:
    """Extend the input of a backward operator far enough for every output to see the border."""
    if border not in _MODES:
        return x, list(window)
    pairs = [(a, ceil_div(max(a.span - 1 - min(a.before, a.after), 0), a.stride)) for a in window]
    grown = [replace(a, before=a.before + n * a.stride, after=a.after + n * a.stride) for a, n in pairs]
    return extend(x, [(n, n) for _, n in pairs], border), grown
