"""Compute only the slice of a gradient that is not zero.

The gradient of a slice lies among zeros, and stays so until something mixes its rows. The backward pass then reads only
that slice of each activation, so that `trim_to_slices` can shorten the forward pass too.

Other zeros show only at run time, as those of the tokens that pad a batch do. Products are marked as free to skip them.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from ..ir import Graph, Monoid, Node, build
from ..ir.ops import Cast, Elementwise, GradientMatMul, MatMul, Pad, Reduce, Reshape, Select, Transpose, View
from ..ir.sizes import typical
from ..ir.transform import transform, with_inputs
from .cuts import Cut

_LEAST_SAVING = 2  # With less, the copies around the slice would cost as much as it spares.


class _Sparse(NamedTuple):
    """A tensor that is zero outside a cut."""

    part: Node
    cut: Cut


def skip_zero_gradients(graph: Graph, forward: Container[Node]) -> Graph:
    """The nodes of the `forward` pass stay as they are, since there a zero times an infinity must give NaN."""
    sparse: dict[Node, _Sparse] = {}

    def thin(old: Node, inputs: list[Node]) -> Node:
        node = with_inputs(old, inputs)
        if type(old.op) is MatMul and _is_gradient(old.inputs[0], forward):
            node = GradientMatMul()(*inputs)
        found = None if old in forward else _source(node) or _thinned(node, [sparse.get(x) for x in inputs])
        if isinstance(found, _Sparse):
            node = found.cut.among_zeros(found.part, node.shape)
            sparse[node] = found
        return found if isinstance(found, Node) else node

    return transform(graph, thin)


def _is_gradient(x: Node, forward: Container[Node]) -> bool:
    """As far as can be told: it is no view of anything in the forward pass."""
    while x not in forward and isinstance(x.op, View):
        x = x.inputs[0]
    return x not in forward


def _source(node: Node) -> _Sparse | None:
    if not (isinstance(node.op, Pad) and build.is_zero(node.inputs[1])):
        return None
    axes, part = [axis for axis, pair in enumerate(node.op.pads) if any(pair)], node.inputs[0]
    if len(axes) != 1:
        return None
    cut = Cut(axes[0], node.shape[axes[0]], 1, node.op.pads[axes[0]][0], 1, part.shape[axes[0]])
    return _Sparse(part, cut) if 0 < _LEAST_SAVING * typical(cut.count) <= typical(cut.extent) else None


def _thinned(node: Node, operands: Sequence[_Sparse | None]) -> _Sparse | Node | None:
    """The same from the parts of its sparse operands. A sum along the cut has no zeros left, and is a plain node."""
    position, first = next(((position, x) for position, x in enumerate(operands) if x), (0, None))
    if first is None:
        return None
    part, cut = first
    if type(node.op) is Reshape:
        moved = cut.reshaped(node.inputs[0].shape, node.shape)
        return _Sparse(build.reshape(part, moved.shape_in(node.shape)), moved) if moved else None
    axis = node.op.carry(node, position, cut.axis)
    if axis is None:
        return _summed(node, position, first)
    cut, parts, zeros = cut.on(axis), [], set()
    for position, (x, operand) in enumerate(zip(node.inputs, operands, strict=True)):
        own = cut.of_operand(node, position)
        if operand and operand.cut == own:
            parts.append(operand.part)
            zeros.add(position)
        else:
            parts.append(own.take(x) if own else x)
            zeros.update([position] * build.is_zero(x))
    return _Sparse(node.op(*parts), cut) if _keeps_zeros(node, zeros) else None


def _keeps_zeros(node: Node, zeros: set[int]) -> bool:
    """Whether it gives zeros where the operands at these positions have them."""
    match node.op:
        case Transpose() | Cast() | MatMul() | Reduce(Monoid.SUM) | Elementwise("mul" | "neg"):
            return True
        case Elementwise("div"):
            return 0 in zeros
        case Elementwise("add" | "sub"):
            return zeros == {0, 1}
        case Select():
            return zeros >= {1, 2}
    return False


def _summed(node: Node, position: int, operand: _Sparse) -> Node | None:
    part, cut = operand
    match node:
        case Node(Reduce(Monoid.SUM)):
            return node.op(part)
        case Node(MatMul(), (_, right)) if position == 0:
            return node.op(part, cut.on(node.rank - 2).take(right))
        case Node(MatMul(), (left, _)):
            return node.op(cut.on(node.rank - 1).take(left), part)
    return None
