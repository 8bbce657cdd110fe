"""Do constant work on encoded weights once: on their scales or their codes if possible, and else by decoding them."""

from collections.abc import Hashable

from ..ir import Graph, Node, build
from ..ir.interpreter import static_value
from ..ir.ops import Broadcast, Concat, Constant, Contraction, Control, Elementwise, MatMul
from ..ir.ops.encoded import is_decode
from ..ir.stored import FEWEST_ENCODED, Stored, arrays_of, decodes_behind, is_read_in_place, is_weight
from ..ir.transform import transform, with_inputs
from .rewrite import Uses

_FINGERPRINT = 256  # Elements, which tell most constants apart at once.


def _decoded(node: Node) -> Node | None:
    value = static_value(node)
    return None if value is None else build.constant(value)


def _still_encoded(node: Node) -> Node | None:
    match node:
        case Node(Elementwise(function), (x, Node(Constant()) as c)) if weights := Stored.of(x):
            if function == "add":
                return weights.shifted(c)
            if function in ("mul", "div"):
                return weights.scaled(c if function == "mul" else build.elementwise("div", 1, c))
        case Node(Concat(axis), inputs):
            parts = [part for x in inputs if (part := Stored.of(x))]
            kinds = {part.kind(axis) for part in parts}
            if len(parts) == len(inputs) and len(kinds) == 1 and None not in kinds:
                return Stored.joined(parts, axis)
    return None


def fold_encoded_operands(node: Node, uses: Uses) -> Node | None:
    """A view stays, as its reader decodes through it."""
    if isinstance(node.op, Control | Broadcast) or not decodes_behind(*node.inputs):
        return None
    return _still_encoded(node) or (None if is_read_in_place(node) else _decoded(node))


def decode_small_operands(node: Node, uses: Uses) -> Node | None:
    """Such as biases and gains. The factors of a product stay, since they may be multiplied as integers."""

    def is_small(x: Node) -> bool:
        return bool(decodes_behind(x)) and x.size < FEWEST_ENCODED

    if isinstance(node.op, Contraction | Control) or not any(map(is_small, node.inputs)) or decodes_behind(node):
        return None
    return node.op(*((is_small(x) and _decoded(x)) or x for x in node.inputs))


def move_encoded_right(node: Node, uses: Uses) -> Node | None:
    """w @ x == (x.T @ w.T).T, and only the right factor of a product is decoded as it is multiplied."""
    match node:
        case Node(op, (w, x)) if op == MatMul() and decodes_behind(w) and not is_weight(x):
            return build.move_axis(op(build.move_axis(x, -1, -2), build.move_axis(w, -1, -2)), -1, -2)
    return None


def share_codes(graph: Graph) -> Graph:
    """Tied weights that were read or encoded once for each use are then held once."""
    first: dict[Hashable, Node] = {}

    def share(old: Node, inputs: list[Node]) -> Node:
        if is_decode(old):
            samples = (array.flat[:: array.size // _FINGERPRINT + 1].tobytes() for array in arrays_of(old))
            inputs = [first.setdefault((sample, x.op), x) for sample, x in zip(samples, inputs, strict=True)]
        return with_inputs(old, inputs)

    return transform(graph, share) if any(map(is_decode, graph.nodes)) else graph
