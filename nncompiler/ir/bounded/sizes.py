"""Follow small tensors element by element, so that a shape computed from counts has a bound."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from .. import build
from ..errors import CompileError, require
from ..graph import Node, postorder
from ..interpreter import evaluate, static_value
from ..nn.activations import clip
from ..ops import Cast, Constant, Elementwise, Gather, Reduce, Reshape, Select, View
from ..scalar import Monoid
from ..types import BOOL, INT32, INT64, Array, DType
from . import extents
from .extents import Count
from .tensor import Bounded

_MOST_ELEMENTS = 64  # Of a tensor that might serve as a shape.
_MONOTONE = ("add", "sub", "mul", "neg", "min", "max", "lt", "le", "floor", "ceil", "rint", "sqrt")


@dataclass(frozen=True)
class Interval:
    """The bounds of a float that may not be whole, such as half of a count. As an integer it is a count again."""

    low: float
    high: float


def _element(value: float) -> int | Interval:
    return int(value) if float(value).is_integer() else Interval(value, value)


def elements_of(x: Node | Bounded) -> Array | None:
    """As extents and intervals, if each element is known, or is computed from counts or from the sum of a mask."""
    if isinstance(x, Bounded) and (x.elements is not None or x.open_axes):
        return x.elements
    root = x.node if isinstance(x, Bounded) else x
    if not _is_small(root):
        return None
    if (value := static_value(root)) is not None:
        return follow(build.constant(value), [])
    found: dict[Node, Array | None] = {}
    for node in filter(_is_small, postorder([root])):
        if _sums_mask(node):
            total = extents.count(build.cast(build.reshape(node, ()), INT32), node.inputs[0].size)
            found[node] = np.full(node.shape, total, object)
        else:
            found[node] = follow(node, [found.get(operand) for operand in node.inputs])
    return found[root]


def _is_small(node: Node) -> bool:
    return node.size <= _MOST_ELEMENTS


def _sums_mask(node: Node) -> bool:
    if not (
        isinstance(node.op, Reduce) and node.op.monoid is Monoid.SUM and node.size == 1 and node.dtype.itemsize >= 4
    ):
        return False
    (x,) = node.inputs
    while isinstance(x.op, Cast | Reshape) and x.dtype != BOOL:
        (x,) = x.inputs
    return x.dtype == BOOL and _holds(node.dtype, np.array(x.size, object))


def _holds(dtype: DType, elements: Array) -> bool:
    """Whether a type has every whole number that the elements can be."""
    if dtype.kind == "f":
        most = 2 ** (np.finfo(dtype).nmant + 1)
        least = -most
    else:
        least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return all(least <= extents.low(a) and extents.high(a) <= most for a in elements.flat)


def follow(node: Node, operands: Sequence[Array | None]) -> Array | None:
    """The elements of `node`, given those of its inputs, if it keeps them bounded."""
    arrays = [array for array in operands if array is not None]
    if not _is_small(node):
        return None
    if isinstance(node.op, Constant):
        return np.asarray(np.frompyfunc(_element, 1, 1)(node.op.value), object)
    if len(arrays) < len(operands):
        return None
    if isinstance(node.op, View):
        is_fixed = not isinstance(node.op, Gather) or all(isinstance(a, int) for a in arrays[1].flat)
        return np.asarray(node.op.evaluate(*arrays), object) if is_fixed else None
    with suppress(CompileError):
        if _holds(node.dtype, result := _exactly(node, arrays)):
            return result
    return _by_intervals(node, arrays) if any(x.dtype.kind == "f" for x in (node, *node.inputs)) else None


def _exactly(node: Node, arrays: Sequence[Array]) -> Array:
    """Arithmetic on whole numbers, be they integers or floats."""
    require(not any(isinstance(a, Interval) for array in arrays for a in array.flat), "an operand may not be whole")
    result: Any
    match node.op:
        case Cast():
            result = np.frompyfunc(extents.differ, 2, 1)(arrays[0], 0) if node.dtype == BOOL else arrays[0]
        case Select():
            result = np.frompyfunc(extents.select, 3, 1)(*arrays)
        case Elementwise(function) if function in extents.FUNCTIONS and (function, node.dtype.kind) != ("div", "f"):
            result = np.frompyfunc(extents.FUNCTIONS[function], len(arrays), 1)(*arrays)
        case Reduce(monoid, axes) if arrays[0].size:
            result = arrays[0]
            for axis in axes:
                result = np.frompyfunc(extents.FUNCTIONS[monoid], 2, 1).reduce(result, axis, keepdims=True)
        case _:
            raise CompileError("sizes are not followed through it")
    return np.asarray(result, object)


def _ends(array: Array, dtype: DType) -> list[Array]:
    """The least and the greatest values of the elements."""
    ends = [(a, a) if isinstance(a, int) else (a.low, a.high) for a in array.flat]
    return [np.array([pair[at] for pair in ends], dtype).reshape(array.shape) for at in (0, 1)]


def _is_monotone(node: Node, ends: Sequence[Sequence[Array]]) -> bool:
    """Whether it only rises or only falls with each operand, between these ends."""
    match node.op:
        case Cast():
            is_in_range = node.dtype in (INT32, INT64) and np.all(np.abs(np.array(ends[0], float)) < 2**31)
            return bool(is_in_range or node.dtype.kind == "f")
        case Elementwise("div"):
            return bool(np.all(np.sign(ends[1]).prod(0) > 0))
        case Elementwise(function):
            return function in _MONOTONE
    return isinstance(node.op, Select)


def _by_intervals(node: Node, arrays: Sequence[Array]) -> Array | None:
    """A monotone function stays so when it is rounded, and has its extremes at the corners of the intervals."""
    ends = [_ends(array, x.dtype) for array, x in zip(arrays, node.inputs, strict=True)]
    if not _is_monotone(node, ends):
        return None
    corners = np.array([evaluate(node, corner) for corner in product(*ends)])
    if not np.isfinite(corners).all():
        return None
    result = np.empty(node.shape, object)
    for at, (least, most) in enumerate(zip(corners.min(0).flat, corners.max(0).flat, strict=True)):
        if least == most:
            result.flat[at] = _element(least.item())
        elif node.dtype.kind == "f":
            result.flat[at] = Interval(float(least), float(most))
        else:  # A device may round otherwise than the host, and must still keep to the bounds.
            value = build.cast(build.reshape(build.slice_axis(build.reshape(node, [-1]), 0, at, at + 1), ()), INT32)
            result.flat[at] = Count(clip(value, int(least), int(most)), int(least), int(most))
    return result
