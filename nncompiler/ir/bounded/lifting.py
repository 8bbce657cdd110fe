"""What each primitive means for tensors with padding.

An axis that an op carries keeps its count, whatever the padding holds. The ops that take in a whole open axis have a
rule each. Any that picks positions along one is refused: those may have been worked out from a stand-in's extent.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from .. import build
from ..errors import CompileError, require
from ..graph import Node
from ..interpreter import static_value
from ..ops import Broadcast, Cast, Concat, Elementwise, Gather, MatMul, Reduce, Reshape, Scan, Select, View
from ..types import BOOL, INT64, Array
from . import extents, views
from .extents import Count, Extent
from .tensor import Bounded, filled, shortest, stretched

_MOST_ELEMENTS = 64  # Of a tensor that might serve as a shape.
_ACROSS = "it works along an axis whose extent depends on run-time data"


def lift(node: Node, open_axes: Sequence[int], operands: Sequence[Bounded]) -> Bounded:
    """The op of `node` applied to `operands`.

    The node's inputs stand in for them, with any extent above 1 for each count. That decides its own `open_axes`.
    """
    if not any(x.open_axes for x in operands) and not open_axes:
        return Bounded(build.apply(node.op, *(x.node for x in operands)), node.shape, _elements(node, operands))
    if isinstance(node.op, Reshape):
        return views.reshape(operands[0], _reshaped(node, open_axes, operands[0]))
    inputs, shape = _paired(node, operands)
    require(all(axis in shape or _is_joined(node, axis) for axis in open_axes), _ACROSS)
    result = tuple(shape.get(axis, extent) for axis, extent in enumerate(node.shape))
    nodes = [x.node for x in inputs]
    match node.op:
        case Broadcast():
            return Bounded(build.broadcast(nodes[0], map(extents.high, result)), result)
        case Concat(axis):
            return views.concat(inputs, axis)
        case Reduce(monoid, axes):
            nodes = [filled(inputs[0], monoid.identity(node.dtype), axes)]
        case Scan():  # The padding comes last.
            return inputs[0].holding(build.apply(node.op, *nodes))
        case MatMul():
            axes = node.rank - 1, node.rank - 2
            nodes = [filled(x, 0, [axis]) for x, axis in zip(shortest(inputs, axes), axes, strict=True)]
        case _:
            carried = (node.op.carry(node, at, axis) for at, x in enumerate(inputs) for axis in x.open_axes)
            require(None not in carried, _ACROSS)
    return Bounded(build.apply(node.op, *nodes), result)


def _is_joined(node: Node, axis: int) -> bool:
    return isinstance(node.op, Concat | Scan) and node.op.axis == axis


def _paired(node: Node, operands: Sequence[Bounded]) -> tuple[list[Bounded], dict[int, Extent]]:
    """The operands, made to agree wherever their open axes meet, and the extent of each axis that those become."""
    meeting: dict[int | None, list[tuple[int, int]]] = defaultdict(list)
    for at, x in enumerate(operands):
        for axis in x.open_axes:
            meeting[node.op.carry(node, at, axis)].append((at, axis))
    inputs, shape = list(operands), {}
    for target, sources in meeting.items():
        if target is not None:
            shape[target] = reduce(extents.common, (inputs[at].extents[axis] for at, axis in sources))
            for at, axis in sources:
                inputs[at] = stretched(inputs[at], axis, shape[target])
    return inputs, shape


def _reshaped(node: Node, open_axes: Sequence[int], x: Bounded) -> list[Extent]:
    """Either the counts only move, or one axis takes whatever is left."""
    source, shape = node.inputs[0].shape, list[Extent](node.shape)
    if len(open_axes) == 1:
        shape[open_axes[0]] = views.remainder(x.extents, np.delete(node.shape, open_axes).tolist())
        return shape
    require(len(open_axes) == len(x.open_axes), _ACROSS)
    for old, new in zip(x.open_axes, open_axes, strict=True):
        require((np.prod(source[:old]), source[old]) == (np.prod(node.shape[:new]), node.shape[new]), _ACROSS)
        shape[new] = x.extents[old]
    return shape


def _known_elements(x: Bounded) -> Array | None:
    if x.elements is not None or x.dtype.kind not in "ib" or x.node.size > _MOST_ELEMENTS:
        return x.elements
    value = static_value(x.node)
    return None if value is None else value.astype(INT64).astype(object)


def _elements(node: Node, operands: Sequence[Bounded]) -> Array | None:
    """The result as an array of extents, if it is computed from them in a way that keeps them bounded."""
    if all(x.elements is None for x in operands) or node.dtype.kind not in "ib" or node.size > _MOST_ELEMENTS:
        return None
    arrays = [array for x in operands if (array := _known_elements(x)) is not None]
    if len(arrays) == len(operands):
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
