"""Rules that bring a graph to canonical form without merging layers: no empty tensors, no constant work."""

from collections.abc import Callable

import numpy as np

from ..ir import Graph, Monoid, Node, build, nn
from ..ir.interpreter import static_value
from ..ir.live import symbols_in
from ..ir.ops import Broadcast, Concat, Constant, Control, Decode, Elementwise, Input, Pad, Reduce, Scatter, Window
from ..ir.sizes import is_live
from ..ir.transform import transform, with_inputs
from ..ir.types import INT32
from .encoded import decode_small_operands, fold_encoded_operands
from .rewrite import Rule, Uses, rewrite
from .windows import clip_convolution, clip_pool


def is_constant(node: Node) -> bool:
    return isinstance(node.op, Constant)


def remove_empty(node: Node, uses: Uses) -> Node | None:
    """OpenCL has no empty buffers or launches, and nothing needs them: an empty tensor carries no data."""
    if isinstance(node.op, Input | Constant | Control) or (is_live(*node.shape) and _is_filled(node)):
        return None
    if node.size == 0:
        return _filled(node, 0)
    if all(operand.size for operand in node.inputs):
        return None
    match node.op:
        case Concat(axis):
            return build.concat([part for part in node.inputs if part.size], axis)
        case Scatter():
            return node.inputs[0]
        case Pad():
            return build.broadcast(node.inputs[1], node.shape)
        case Reduce(monoid) | Window(monoid):
            return _filled(node, monoid.identity(node.dtype))
    return _filled(node, 0)


def _filled(like: Node, value: float) -> Node:
    if is_live(*like.shape):
        return build.broadcast(build.constant(value, like.dtype), like.shape)
    return build.constant(np.full(like.shape, value, like.dtype))


def _is_filled(node: Node) -> bool:
    return isinstance(node.op, Broadcast) and is_constant(node.inputs[0]) and node.inputs[0].size == 1


def fold_constant_operands(node: Node, uses: Uses) -> Node | None:
    if node.inputs and all(map(is_constant, node.inputs)) and not isinstance(node.op, Broadcast | Decode):
        return None if symbols_in(node.op) else build.apply(node.op, *node.inputs)
    return None


def move_constant_right(node: Node, uses: Uses) -> Node | None:
    """c + x == x + c, and x - c == x + -c."""
    match node:
        case Node(Elementwise("add" | "mul" | "max" | "min"), (c, x)) if is_constant(c) and not is_constant(x):
            return node.op(x, c)
        case Node(Elementwise("sub"), (x, c)) if is_constant(c) and c.dtype.kind == "f":
            return x + build.elementwise("neg", c)
    return None


def _square(x: Node) -> Node:
    return x * x


def _root(x: Node) -> Node:
    """Unlike sqrt, pow takes -0 to 0 and -inf to inf. Adding 0 would not do, since Mesa's compiler drops that."""
    is_special = build.elementwise("or", build.elementwise("eq", x, 0), build.elementwise("eq", x, -np.inf))
    return build.where(is_special, build.elementwise("abs", x), build.elementwise("sqrt", x))


# Each rounds at most three times, and overflows only where its result does.
_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    3: lambda x: x * x * x,
    4: lambda x: _square(x * x),
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
    -1: lambda x: 1 / x,
    -2: lambda x: _square(1 / x),
}


def spell_out_powers(node: Node, uses: Uses) -> Node | None:
    """pow(x, 2) == x * x, which is many times cheaper, and so for other small exponents."""
    match node:
        case Node(Elementwise("pow"), (x, Node(Constant(power)))) if power.size == 1:
            if power.item() == 2:
                return _square(x)
            if power.item() in _POWERS and (x.dtype.kind == "f" or power.item() > 0):
                return build.cast(_POWERS[power.item()](nn.widen(x)), x.dtype)
    return None


def keep_small_logarithms(node: Node, uses: Uses) -> Node | None:
    """log(sum(exp(x - max(x)))) == log1p(the same sum, less the 1 that a maximum adds).

    Beside that 1 the other terms may be rounded away, and with them the whole log-probability of a confident class.
    """
    match node:
        case Node(Elementwise("log"), (Node(Reduce(Monoid.SUM, axes), (Node(Elementwise("exp"), (shifted,)) as e,)),)):
            match shifted:
                case Node(Elementwise("sub"), (x, peak)) if peak.op == Reduce(Monoid.MAX, axes) and x in peak.inputs:
                    is_peak = build.elementwise("eq", shifted, 0)
                    peaks = build.reduce(Monoid.SUM, build.where(is_peak, e, 0), axes)
                    others = build.reduce(Monoid.SUM, build.where(is_peak, 0, e), axes)
                    return build.elementwise("log1p", others + (peaks - 1))
    return None


RULES: list[Rule] = [
    remove_empty,
    fold_constant_operands,
    move_constant_right,
    clip_pool,
    clip_convolution,
    fold_encoded_operands,
    decode_small_operands,
    spell_out_powers,
    keep_small_logarithms,
]


def canonicalise(graph: Graph) -> Graph:
    return rewrite(graph, RULES)


def _scatter_as_gather(node: Node) -> Node | None:
    """With constant indices, it is known which update each position ends up with. Exporters write `x[a:b] = y` so."""
    match node:
        case Node(Scatter(axis, None), (x, Node(Constant()) as indices, updates)) if not is_live(x.shape[axis]):
            steps = np.indices(indices.shape, INT32)[axis]
            nothing = np.full([x.shape[own] if own == axis else n for own, n in enumerate(indices.shape)], -1, INT32)
            sources = build.apply(node.op, build.constant(nothing), indices, build.constant(steps))
            return build.where(build.elementwise("lt", sources, 0), x, build.take_along(updates, sources, axis))
    return None


def fold_constants(graph: Graph) -> Graph:
    """Fold what depends on broadcast constants too, now that the batch size is settled.

    A broadcast itself stays a view, so that it takes no room among the weights.
    """

    def is_static(node: Node) -> bool:
        return is_constant(node.inputs[0] if isinstance(node.op, Broadcast) else node)

    def fold(old: Node, inputs: list[Node]) -> Node:
        node = with_inputs(old, inputs)
        folds = inputs and not is_static(node) and not isinstance(node.op, Decode) and all(map(is_static, inputs))
        value = static_value(node) if folds else None
        return _scatter_as_gather(node) or node if value is None else build.constant(value)

    return transform(graph, fold)
