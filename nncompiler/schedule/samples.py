"""Fixed shapes that stand for a node's live ones, so that cost models and heuristics only ever see ints."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from typing import TypeAlias

from ..ir import Graph, Node
from ..ir.live import bind, symbols_in
from ..ir.sizes import Symbol
from .encoded import is_encoded

Resize: TypeAlias = Callable[[Node], Node]

_SPREAD = (1.0, 0.4, 2.3)  # Of the work at each sample, beside the typical.


def _fixed(node: Node, values: dict[Symbol, int]) -> Node:
    """It has what a cost model looks at, and no more: the ops and types of the node and its inputs, and encodings.

    A graph inside the op stays live, as the sample need not meet its conditions.
    """

    def leaf(x: Node) -> Node:
        return Node(x.op, (), x.type.with_shape(max(bind(extent, values), 1) for extent in x.shape))

    parts = {field.name: getattr(node.op, field.name) for field in fields(node.op)}
    op = replace(node.op, **{name: bind(part, values) for name, part in parts.items() if not isinstance(part, Graph)})
    return Node(op, tuple(x if is_encoded(x) else leaf(x) for x in node.inputs), leaf(node).type)


def samples(*nodes: Node) -> Sequence[Resize]:
    """The typical shape and a few around it. There is none if the nodes are fixed."""
    symbols = symbols_in((*nodes, *(x.type for node in nodes for x in node.inputs)))

    def point(scale: float) -> dict[Symbol, int]:
        each = scale ** (1 / len(symbols))
        return {symbol: min(max(round(symbol.typical * each), symbol.low), symbol.high) for symbol in symbols}

    return [cache(partial(_fixed, values=point(scale))) for scale in _SPREAD] if symbols else []


def typical_node(node: Node) -> Node:
    return next(iter(samples(node)), lambda same: same)(node)
