"""What each primitive means for tensors with padding.

An axis that an op carries keeps its count, whatever the padding holds. The ops that take in a whole open axis have a
rule each. Any that picks positions along one is refused: those may have been worked out from a stand-in's extent.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import numpy as np

from .. import build
from ..errors import require
from ..graph import Node
from ..ops import Broadcast, Concat, MatMul, Reduce, Reshape, Scan
from . import extents, views
from .extents import Extent
from .sizes import elements_of, follow
from .tensor import Bounded, filled, shortest, stretched

_ACROSS = "it works along an axis whose extent depends on run-time data"


def lift(node: Node, open_axes: Sequence[int], operands: Sequence[Bounded]) -> Bounded:
    """The op of `node` applied to `operands`.

    The node's inputs stand in for them, with any extent above 1 for each count. That decides its own `open_axes`.
    """
    if not any(x.open_axes for x in operands) and not open_axes:
        is_size = any(x.elements is not None for x in operands)
        lifted = build.apply(node.op, *(x.node for x in operands))
        return Bounded(lifted, node.shape, follow(lifted, list(map(elements_of, operands))) if is_size else None)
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
