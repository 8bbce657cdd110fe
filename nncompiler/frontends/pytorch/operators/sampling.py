"""Antialiased resizing and `grid_sample`, with their gradients. PyTorch spells out the other kinds of resizing."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ....ir import Node, build, nn, require
from ....ir.build import elementwise, where
from ....ir.nn import resizing, sampling
from ....ir.nn.mixing import Mixing, mix
from ....ir.nn.sampling import Outside, Taps
from .call import Ints, Table, filled

_NEAREST, _CUBIC = 1, 2  # Modes, after the linear one.
_ZEROS, _REFLECTION = 0, 2  # Paddings, with the border's between them.


def _antialiasing(
    filter: resizing.Filter, shape: Ints, counts: Ints, align_corners: bool, *factors: float | None
) -> Iterator[tuple[int, Mixing]]:
    for axis, count, factor in zip((2, 3), counts, (*factors, None, None), strict=False):
        if (extent := shape[axis]) != count:
            step = 1 / factor if factor else extent / count
            step = (extent - 1) / (count - 1 or np.inf) if align_corners else step
            distances = abs(np.subtract.outer((np.arange(count) + 0.5) * step, np.arange(extent) + 0.5))
            weights = filter.stretch(max(step, 1)).weight(build.constant(distances)).op.evaluate()
            targets, sources = weights.nonzero()
            yield axis, Mixing(targets, sources, weights[targets, sources] / weights.sum(1)[targets], count, extent)


def resize(filter: resizing.Filter, x: Node, counts: Ints, align_corners: bool, *factors: float | None) -> Node:
    require(x.dtype.kind == "f", "antialiasing integers is not supported")
    for axis, mixing in _antialiasing(filter, x.shape, counts, align_corners, *factors):
        x = mix(x, axis, mixing)
    return x


def resize_backward(
    filter: resizing.Filter, gradient: Node, counts: Ints, shape: Ints, align_corners: bool, *factors: float | None
) -> Node:
    for axis, mixing in _antialiasing(filter, shape, counts, align_corners, *factors):
        gradient = mix(gradient, axis, mixing.adjoint)
    return gradient


def _reflected(position: Node, slope: Node, start: float, span: int) -> tuple[Node, Node]:
    phase = elementwise("rem", elementwise("abs", position - start), 2 * span)
    is_returning = elementwise("le", span, phase)
    is_reversed = elementwise("ne", is_returning, elementwise("lt", position, start))
    return where(is_returning, 2 * span - phase, phase) + start, where(is_reversed, 0 - slope, slope)


def _axes(x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Iterator[tuple[Taps, Node]]:
    """Along each axis, the taps of the samples, and the rate at which their weights change with the coordinate."""
    for at, extent in enumerate(x.shape[2:]):
        coordinate = build.squeeze(build.slice_axis(grid, -1, x.rank - 3 - at, x.rank - 2 - at), [-1])
        start, span = (0, extent - 1) if align_corners else (-0.5, extent)
        position, slope = (nn.widen(coordinate) + 1) * (span / 2) + start, build.constant(span / 2, x.dtype)
        if mode == _CUBIC:  # Each tap is brought inside the image. Otherwise it is the position that is.
            mirror = Outside.MIRROR_AT_CENTER if align_corners else Outside.MIRROR_AT_RIM
            kernel = sampling.cubic
            slopes, outside = sampling.cubic_slopes, (Outside.ZEROS, Outside.EDGE, mirror)[padding]
        else:
            kernel = sampling.nearest if mode == _NEAREST else sampling.linear
            slopes, outside = sampling.linear_slopes, Outside.ZEROS
            if padding == _REFLECTION and span:
                position, slope = _reflected(position, slope, start, span)
            if padding != _ZEROS:
                is_inside = elementwise("and", elementwise("lt", 0, position), elementwise("lt", position, extent - 1))
                position, slope = nn.clip(position, 0, extent - 1), where(is_inside, slope, 0)
        rates = sampling.taps(position, extent, slopes, outside).weights * build.unsqueeze(slope, [-1])
        yield sampling.taps(position, extent, kernel, outside), rates


def grid_sample(x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    x = nn.widen(x)
    return sampling.sample(x, [taps for taps, _ in _axes(x, grid, mode, padding, align_corners)])


def grid_sample_backward(
    gradient: Node, x: Node, grid: Node, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> tuple[Node, Node]:
    gradient, x = nn.widen(gradient), nn.widen(x)
    axes, rates = zip(*_axes(x, grid, mode, padding, align_corners), strict=True)

    def of_coordinate(at: int) -> Node:
        slopes = sampling.sample(x, [*axes[:at], axes[at]._replace(weights=rates[at]), *axes[at + 1 :]])
        return build.move_axis(nn.total(gradient * slopes, [1]), 1, -1)

    of_x = sampling.sample_gradient(gradient, axes, x.shape)
    if mode == _NEAREST:
        return of_x, filled(grid.shape, 0, grid.dtype)
    return of_x, build.concat([of_coordinate(at) for at in reversed(range(len(axes)))], -1)


_FILTERS = {"bilinear": resizing.LINEAR, "bicubic": resizing.cubic(-0.5)}

OPERATORS: Table = {
    **{f"_upsample_{name}2d_aa.default": partial(resize, filter) for name, filter in _FILTERS.items()},
    **{f"_upsample_{name}2d_aa_backward": partial(resize_backward, filter) for name, filter in _FILTERS.items()},
    **{f"grid_sampler_{rank}d": grid_sample for rank in (2, 3)},
    **{f"grid_sampler_{rank}d_backward": grid_sample_backward for rank in (2, 3)},
}
