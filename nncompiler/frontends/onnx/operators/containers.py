"""Sequences and optionals. They exist only while a model is imported, so positions must be known by then."""

from ....ir import Node, build, nn, require
from ....ir.types import INT64
from ...common.limits import require_node_count
from ..values import TensorSequence, Value
from .arguments import Table, ints, scalar


def _position(sequence: TensorSequence, position: Node, *, may_append: bool = False) -> int:
    given, count = int(scalar(position, "position")), len(sequence.items)
    require(-count <= given < count + may_append, f"position {given} is outside a sequence of {count}")
    return given + count if given < 0 else given


def insert(sequence: TensorSequence, x: Node, position: Node | None = None) -> TensorSequence:
    at = len(sequence.items) if position is None else _position(sequence, position, may_append=True)
    return TensorSequence((*sequence.items[:at], x, *sequence.items[at:]))


def erase(sequence: TensorSequence, position: Node | None = None) -> TensorSequence:
    at = _position(sequence, position or build.constant(-1))
    return TensorSequence(sequence.items[:at] + sequence.items[at + 1 :])


def split(x: Node, lengths: Node | None = None, *, axis: int, keepdims: int) -> TensorSequence:
    extent = x.shape[build.normalize_axis(axis, x.rank)]
    sizes = [1] if lengths is None else ints(lengths, "split")
    if lengths is None or lengths.rank == 0:
        require(sizes[0] > 0, f"it cannot split into parts of {sizes[0]}")
        require_node_count(build.fixed(extent, "the axis that it splits into equal parts") // sizes[0])
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    parts = nn.cut(x, axis, sizes)
    return TensorSequence(tuple(part if keepdims or lengths else build.squeeze(part, [axis]) for part in parts))


def concat(sequence: TensorSequence, *, axis: int, new_axis: int) -> Node:
    return build.concat([build.unsqueeze(x, [axis]) if new_axis else x for x in sequence.items], axis)


def get_element(optional: Value) -> Value:
    require(optional is not None, "the optional is empty")
    return optional


OPERATORS: Table = {
    "ConcatFromSequence": concat,
    "Optional": lambda x=None: x,
    "OptionalGetElement": get_element,
    "OptionalHasElement": lambda optional=None: build.constant(optional is not None),
    "SequenceAt": lambda sequence, position: sequence.items[_position(sequence, position)],
    "SequenceConstruct": lambda *items: TensorSequence(items),
    "SequenceEmpty": lambda: TensorSequence(()),
    "SequenceErase": erase,
    "SequenceInsert": insert,
    "SequenceLength": lambda sequence: build.constant(len(sequence.items), INT64),
    "SplitToSequence": split,
}
