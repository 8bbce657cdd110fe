"""Constants, shapes and views."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import Array, DType, Node, build, nn, require
from ....ir.measuring import Measurer
from ....ir.sizes import Extent, high, is_live, low, maximum, minimum
from ....ir.types import FLOAT32, INT64, arithmetic_dtype, ceil_div, format_shape, replaced
from ..values import Narrow, weight
from .arguments import EXTENT_LIMIT, Ints, Table, choose, counted, distinct_axes, ints, scalar
from .sizes import is_data, measured_range

_IS_CHANNEL_MAJOR = {"DCR": False, "CRD": True}
_PAD_MODES: dict[str, build.PadMode] = {"constant": "constant", "edge": "edge", "reflect": "reflect", "wrap": "wrap"}


def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Node | Narrow:
    given = [
        *(weight(tensor) for tensor in (value, sparse_value) if tensor is not None),
        *(build.constant(numbers, FLOAT32) for numbers in (value_float, value_floats) if numbers is not None),
        *(build.constant(numbers, INT64) for numbers in (value_int, value_ints) if numbers is not None),
    ]
    require(len(given) == 1, f"it must have one value attribute, not {len(given)}")
    return given[0]


def constant_of_shape(shape: Node, *, value: Array | None = None) -> Node:
    fill = build.constant(0, FLOAT32) if value is None else build.reshape(build.constant(value), ())
    return build.broadcast(fill, ints(shape, "shape"))


def _live_range(first: float, end: float, step: float, dtype: DType) -> Node:
    numbers: list[Any] = [first, end, step]
    require(step and all(is_live(n) or math.isfinite(n) for n in numbers), f"a range in steps of {step} is too long")
    ratios = [(n, 1) if is_live(n) else n.as_integer_ratio() for n in numbers]
    unit = max(denominator for _, denominator in ratios)  # Each is a power of two.
    start, limit, delta = (numerator * (unit // denominator) for numerator, denominator in ratios)
    count = maximum(ceil_div(limit - start, delta), 0)
    require(high(count) < EXTENT_LIMIT, f"the range from {first} to {end} in steps of {step} is too long")
    steps = build.cast(build.positions(count), arithmetic_dtype(dtype))
    steps = steps if step == 1 else steps * step
    return build.cast(steps if first == 0 else steps + first, dtype)


def range_(start: Node, limit: Node, delta: Node, *, measure: Measurer) -> Node:
    """Each element is computed in 64 bits and rounded once."""
    if any(map(is_data, (start, limit, delta))):
        return measured_range(start, limit, delta, measure)
    first, end, step = scalar(start, "start").item(), scalar(limit, "limit").item(), scalar(delta, "delta").item()
    if is_live(first, end, step):
        return _live_range(first, end, step if isinstance(step, float) else int(step), start.dtype)
    is_bounded = step != 0 and abs((end - first) / step) < EXTENT_LIMIT
    require(is_bounded, f"the range from {first} to {end} in steps of {step} is too long")
    count = math.ceil((end - first) / step) if start.dtype.kind == "f" else ceil_div(end - first, step)
    return build.constant(first + np.arange(max(count, 0)) * step, start.dtype)


def reshape(x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    """Unless `allowzero`, a zero keeps the input's extent. A live element may turn out to be 0 or -1 too.

    But one that divides the input's live size is meant as an extent, and is 0 only where there is nothing to reshape.
    """

    def is_extent(element: Extent) -> bool:
        return is_live(element) and is_live(x.size) and high(element) > 0 and x.size % element == 0

    def unless(element: Extent, code: int, meaning: Extent) -> Extent:
        return element if is_extent(element) else element + (1 - minimum(abs(element - code), 1)) * (meaning - code)

    target = ints(shape, "shape")
    if not allowzero:
        require(all(target[x.rank :]), f"shape {target} keeps an axis that {format_shape(x.shape)} does not have")
        target[: x.rank] = (unless(element, 0, extent) for element, extent in zip(target, x.shape, strict=False))
    if -1 not in target and any(low(element) < 0 and is_live(element) for element in target):
        others = ([abs(n) for n in replaced(target, axis, 1)] for axis in range(len(target)))
        target = [unless(n, -1, x.size // (math.prod(rest) or 1)) for n, rest in zip(target, others, strict=True)]
    return build.reshape(x, target)


def flatten(x: Node, *, axis: int) -> Node:
    require(abs(axis) <= x.rank, f"axis {axis} is out of range for a tensor of rank {x.rank}")
    return build.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: Node, axes: Ints = None) -> Node:
    return build.squeeze(x, given) if (given := ints(axes, "axes")) else nn.without_ones(x)


def slice_(x: Node, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> Node:
    begins = ints(starts, "starts")
    count = len(begins)
    for axis, start, end, step in zip(
        counted(distinct_axes(range(count) if axes is None else axes, x.rank), count, "axes"),
        begins,
        counted(ints(ends, "ends"), count, "ends"),
        counted(ints(steps, "steps") or [1] * count, count, "steps"),
        strict=True,
    ):
        # Unlike Python, ONNX moves a start before the first element onto that element, even going backwards.
        x = build.slice_axis(x, axis, start if step > 0 or start == -1 else maximum(start, -x.shape[axis]), end, step)
    return x


def split_(x: Node, split: Ints = None, *, outputs: int, axis: int, num_outputs: int | None = None) -> list[Node]:
    extent, sizes = x.shape[build.normalize_axis(axis, x.rank)], ints(split, "split")
    if num_outputs is not None:
        require(not sizes, "it cannot have both 'split' and 'num_outputs'")
        require(num_outputs == outputs, f"'num_outputs' is {num_outputs}, but it has {outputs} output(s)")
        size = ceil_div(extent, outputs)
        sizes = [*[size] * (outputs - 1), extent - size * (outputs - 1)]
    sizes = sizes or [extent // outputs] * outputs
    parts = nn.cut(x, axis, sizes)
    return list(counted(parts, outputs, "split"))


def pad(x: Node, pads: Ints, value: Node | float | None = None, axes: Ints = None, *, mode: str) -> Node:
    padded = range(x.rank) if axes is None else distinct_axes(axes, x.rank)
    amounts = counted(ints(pads, "pads"), 2 * len(padded), "pads")
    pairs = {axis: (amounts[number], amounts[number + len(padded)]) for number, axis in enumerate(padded)}
    fill = 0 if value is None else value
    return build.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.rank)], choose("mode", mode, _PAD_MODES), fill)


def depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    return nn.depth_to_space(x, blocksize, channel_major=choose("mode", mode, _IS_CHANNEL_MAJOR))


def space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    return nn.space_to_depth(x, blocksize, channel_major=choose("mode", mode, _IS_CHANNEL_MAJOR))


OPERATORS: Table = {
    "Concat": lambda *parts, axis: build.concat(parts, axis),
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "DepthToSpace": depth_to_space,
    "Expand": lambda x, shape: build.broadcast(x, ints(shape, "shape")),
    "Flatten": flatten,
    "Pad": pad,
    "Range": range_,
    "Reshape": reshape,
    "Shape": lambda x, start=0, end=None: build.constant(x.shape[start:end], INT64),
    "Size": lambda x: build.constant(x.size, INT64),
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split_,
    "Squeeze": squeeze,
    "Tile": lambda x, repeats: nn.tile(x, ints(repeats, "repeats")),
    "Transpose": lambda x, perm=(): build.transpose(x, perm or reversed(range(x.rank))),
    "Unsqueeze": lambda x, axes: build.unsqueeze(x, ints(axes, "axes")),
}
