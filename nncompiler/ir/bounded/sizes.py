"""Follow small integer tensors element by element, so that a shape computed from counts has a bound."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .. import build
from ..errors import CompileError
from ..graph import Node, postorder
from ..interpreter import static_value
from ..ops import Cast, Constant, Elementwise, Gather, Reduce, Reshape, Select, View
from ..scalar import Monoid
from ..types import BOOL, INT32, INT64, Array
from . import extents
from .extents import Count
from .tensor import Bounded

_MOST_ELEMENTS = 64  # Of a tensor that might serve as a shape.


def elements_of(x: Node | Bounded) -> Array | None:
    """As an array of extents, if each element is known, or is computed from counts or from the sum of a mask."""
    if isinstance(x, Bounded) and (x.elements is not None or x.open_axes):
        return x.elements
    root = x.node if isinstance(x, Bounded) else x
    if not _is_small(root):
        return None
    if (value := static_value(root)) is not None:
        return value.astype(INT64).astype(object)
    found: dict[Node, Array | None] = {}
    for node in filter(_is_small, postorder([root])):
        if _sums_mask(node):
            total = extents.count(build.cast(build.reshape(node, ()), INT32), node.inputs[0].size)
            found[node] = np.full(node.shape, total, object)
        elif isinstance(node.op, Constant):
            found[node] = elements_of(node)
        else:
            found[node] = follow(node, [found.get(operand) for operand in node.inputs])
    return found[root]


def _is_small(node: Node) -> bool:
    return node.dtype.kind in "ib" and node.size <= _MOST_ELEMENTS


def _sums_mask(node: Node) -> bool:
    if not (
        isinstance(node.op, Reduce) and node.op.monoid is Monoid.SUM and node.size == 1 and node.dtype.itemsize >= 4
    ):
        return False
    (x,) = node.inputs
    while isinstance(x.op, Cast | Reshape) and x.dtype != BOOL:
        (x,) = x.inputs
    return x.dtype == BOOL


def follow(node: Node, operands: Sequence[Array | None]) -> Array | None:
    """The elements of `node`, given those of its inputs, if it keeps them bounded."""
    arrays = [array for array in operands if array is not None]
    if _is_small(node) and len(arrays) == len(operands):
        with suppress(CompileError):
            result = _compute(node, arrays)
            least, most = (0, 1) if node.dtype == BOOL else (np.iinfo(node.dtype).min, np.iinfo(node.dtype).max)
            if all(least <= extents.low(a) and extents.high(a) <= most for a in result.flat):
                return result
    return None


def _compute(node: Node, arrays: Sequence[Array]) -> Array:
    result: Any
    match node.op:
        case Gather() if not any(isinstance(a, Count) for a in arrays[1].flat):
            result = node.op.evaluate(*arrays)
        case View() if not isinstance(node.op, Gather):
            result = node.op.evaluate(*arrays)
        case Cast():
            result = np.frompyfunc(extents.differ, 2, 1)(arrays[0], 0) if node.dtype == BOOL else arrays[0]
        case Select():
            result = np.frompyfunc(extents.select, 3, 1)(*arrays)
        case Elementwise(function) if function in extents.FUNCTIONS:
            result = np.frompyfunc(extents.FUNCTIONS[function], len(arrays), 1)(*arrays)
        case Reduce(monoid, axes) if arrays[0].size:
            result = arrays[0]
            for axis in axes:
                result = np.frompyfunc(extents.FUNCTIONS[monoid], 2, 1).reduce(result, axis, keepdims=True)
        case _:
            raise CompileError("sizes are not followed through it")
    return np.asarray(result, object)
