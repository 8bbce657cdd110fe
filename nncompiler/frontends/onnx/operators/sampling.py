"""Operators that sample an image at computed positions, or put values back into one."""

from collections.abc import Sequence
from math import prod

from ....ir import Monoid, Node, build, nn, require
from ....ir.nn import indexing, sampling
from ....ir.nn.sampling import Outside
from ....ir.ops.sliding import Sliding, slide_shape
from ....ir.sizes import high, is_live, maximum
from ....ir.types import FLOAT64, INT32, ceil_div, format_shape
from ...common.limits import LARGEST_EXTENT, require_extents
from .arguments import EXTENT_LIMIT, Table, choose, counted, ints
from .windows import stated_window

_KERNELS = {"nearest": sampling.nearest, "linear": sampling.linear, "cubic": sampling.cubic}
_KERNELS |= {"bilinear": sampling.linear, "bicubic": sampling.cubic}  # Their names before opset 20.


def grid_sample(x: Node, grid: Node, *, mode: str, padding_mode: str, align_corners: int) -> Node:
    mirror = Outside.MIRROR_AT_CENTER if align_corners else Outside.MIRROR_AT_RIM
    outside = choose(
        "padding_mode", padding_mode, {"zeros": Outside.ZEROS, "border": Outside.EDGE, "reflection": mirror}
    )
    return sampling.grid_sample(x, grid, choose("mode", mode, _KERNELS), outside, align_corners=bool(align_corners))


@nn.real_valued
def affine_grid(theta: Node, size: Node, *, align_corners: int) -> Node:
    """Sums of pointwise terms, which no precision rounds as it would a matrix product.

    The body in ONNX's schema will not do, because it squeezes away a batch of one.
    """
    shape = ints(size, "size")
    rank = len(shape) - 2
    mismatch = f"matrices {format_shape(theta.shape)} do not fit size {format_shape(shape)}"
    require(rank in (2, 3) and min(map(high, shape[2:])) > 0, mismatch)
    require_extents("its grid", map(high, shape[2:]))
    theta = build.expect(theta, (shape[0], rank, rank + 1), mismatch)
    *columns, grid = (build.reshape(x, (shape[0], *[1] * rank, rank)) for x in nn.split(theta, 2, [1] * (rank + 1)))
    for axis, (column, extent) in enumerate(zip(columns, shape[:1:-1], strict=True)):
        dtype = theta.dtype if is_live(extent) else FLOAT64  # Not every device has float64.
        steps_left = build.cast(extent - 1 - build.positions(extent), dtype)
        centres = steps_left * (-2 / build.constant(maximum(extent - 1, 1), dtype)) + 1
        centres = centres if align_corners else centres * (1 - 1 / build.constant(extent, dtype))
        grid = grid + column * nn.with_rank(build.cast(centres, theta.dtype), axis + 2)
    return grid


@nn.real_valued
def roi_align(
    x: Node,
    rois: Node,
    images: Node,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Node:
    mismatch = f"regions {format_shape(rois.shape)} do not fit input {format_shape(x.shape)} and their indices"
    require(x.rank == 4 and rois.rank == 2, mismatch)
    x = build.provided(x, x.size - 1, mismatch)
    rois, images = build.expect_extent(rois, 1, 4, mismatch), build.expect(images, rois.shape[:1], mismatch)
    counts = (output_height, output_width)
    require(min(counts) > 0 and 0 <= sampling_ratio * max(counts) <= LARGEST_EXTENT, "its sizes are out of range")
    monoid = choose("mode", mode, {"avg": Monoid.SUM, "max": Monoid.MAX})
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    corners = build.cast(rois, x.dtype) * spatial_scale - shift
    left, top, right, bottom = (build.squeeze(build.slice_axis(corners, 1, at, at + 1), [1]) for at in range(4))
    bins = [
        sampling.Bins(start, nn.clip(end - start, None if shift else 1, None), count)
        for start, end, count in ((top, bottom, output_height), (left, right, output_width))
    ]
    if sampling_ratio:
        return sampling.roi_align(x, images, bins, sampling_ratio, monoid)
    require(monoid is Monoid.SUM, "mode 'max' needs a positive sampling_ratio")
    return sampling.adaptive_roi_align(x, images, bins)


def deform_conv(
    x: Node,
    weights: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Node:
    window = stated_window(x, kernel_shape or weights.shape[2:], strides, dilations, pads)
    return sampling.deformable_conv(x, weights, bias, offsets, mask, window, group, offset_group)


def _zeros(like: Node, shape: Sequence[int]) -> Node:
    fits = min(map(high, shape)) >= 0 and high(prod(shape[2:])) < EXTENT_LIMIT
    require(fits, f"shape {format_shape(shape)} is out of range")
    return build.broadcast(build.constant(0, like.dtype), shape)


def _covering_blocks(window: Sliding, extent: int, count: int) -> tuple[Node, Node, Node]:
    """For [candidates, positions] along an axis: a block that may cover the position, its tap, and whether it does."""
    candidates, place = ceil_div(window.span, window.stride), build.positions(extent) + window.before
    block = place / window.stride - nn.along(build.positions(candidates), 0, 2, INT32)
    offset = place - block * window.stride
    tap = offset / window.dilation
    is_tap = build.elementwise("eq", nn.clip(tap, 0, window.size - 1) * window.dilation, offset)
    covers = build.elementwise("and", is_tap, indexing.is_within(block, count))
    return nn.clip(block, 0, count - 1), nn.clip(tap, 0, window.size - 1), covers


def columns_to_image(
    columns: Node,
    image_shape: Node,
    block_shape: Node,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Node:
    extents, kernel = ints(image_shape, "image_shape"), ints(block_shape, "block_shape")
    fits = columns.rank == 3 and min(kernel, default=0) > 0 and build.may_divide(columns.shape[1], prod(kernel))
    require(fits, f"columns {format_shape(columns.shape)} do not hold {format_shape(kernel)} blocks")
    leading = (columns.shape[0], columns.shape[1] // prod(kernel))
    image = _zeros(columns, (*leading, *extents))
    window = stated_window(image, kernel, strides, dilations, pads)
    counts = slide_shape(window, image.shape[2:])
    columns = build.expect_extent(
        columns, 2, prod(counts), f"the image has {prod(counts)} blocks, not {columns.shape[2]}"
    )
    rank, sources, covers = len(window), build.constant(0, INT32), build.constant(True)
    for at, axis in enumerate(window):
        others = [own for own in range(2 * rank) if own % rank != at]
        block, tap, is_covered = (build.unsqueeze(x, others) for x in _covering_blocks(axis, extents[at], counts[at]))
        sources += tap * (prod(kernel[at + 1 :]) * prod(counts)) + block * prod(counts[at + 1 :])
        covers = build.elementwise("and", covers, is_covered)
    terms = build.gather(build.reshape(columns, (*leading, prod(kernel) * prod(counts))), sources, 2)
    return build.reduce(Monoid.SUM, build.where(covers, terms, 0), range(2, 2 + rank), keepdims=False)


def max_unpool(
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Node:
    """Indices count through the whole of the result."""
    pairs = zip(stated_window(x, kernel_shape, strides, (), pads), x.shape[2:], strict=True)
    usual = [
        *x.shape[:2],
        *((extent - 1) * axis.stride + axis.size - axis.before - axis.after for axis, extent in pairs),
    ]
    image = _zeros(x, counted(ints(output_shape, "output_shape") or usual, x.rank, "output_shape"))
    indices = build.expect(
        indices, x.shape, f"indices {format_shape(indices.shape)} do not fit {format_shape(x.shape)}"
    )
    flat_image, flat_indices, flat_x = (build.reshape(value, [value.size]) for value in (image, indices, x))
    return build.reshape(indexing.scatter_elements(flat_image, flat_indices, flat_x, 0), image.shape)


OPERATORS: Table = {
    "AffineGrid": affine_grid,
    "Col2Im": columns_to_image,
    "DeformConv": deform_conv,
    "GridSample": grid_sample,
    "MaxUnpool": max_unpool,
    "RoiAlign": roi_align,
}
