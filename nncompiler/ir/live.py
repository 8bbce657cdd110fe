"""The live extents inside ops, types and graphs: finding them, replacing them, and what they must satisfy."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

from . import sizes
from .errors import blame
from .graph import Graph, Node, postorder
from .ops import Control
from .sizes import Condition, Counter, Dimension, Extent, Measured, Size, Symbol

T = TypeVar("T")


def _parts(value: object) -> Iterable[Any]:
    if isinstance(value, Graph):
        return value.nodes
    if isinstance(value, Node):
        return value.op, value.type
    if is_dataclass(value):
        return (getattr(value, field.name) for field in fields(value))
    return value if isinstance(value, tuple) else ()


def symbols_in(value: object) -> set[Symbol]:
    """Of a size, a type, an op, a node or a graph. Those that a graph measures or counts by itself are left out."""

    def visit(item: object) -> Iterator[Symbol]:
        if isinstance(item, Size):
            yield from item.symbols
        elif isinstance(item, Graph):
            found = {symbol for node in item.nodes for symbol in visit(node) if not isinstance(symbol, Counter)}
            yield from found.difference(item.measures)
        elif isinstance(item, Counter):
            yield from (item, *visit(item.trips))
        elif not isinstance(item, int | str | Symbol):
            for part in _parts(item):
                yield from visit(part)

    return set(visit(value))


def bind(value: T, values: Mapping[Symbol, Extent]) -> T:
    """`value`, be it made of tuples and dataclasses, with these symbols replaced wherever they are."""
    if isinstance(value, Size):
        return cast(T, sizes.substitute(value, values))
    if isinstance(value, Graph):
        return cast(T, _bind_graph(value, values))
    if isinstance(value, Counter):
        return cast(T, value.bound(values))
    if isinstance(value, int | str | Symbol | Node):
        return value
    old = list(_parts(value))
    new = [bind(part, values) for part in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: part for field, part in zip(fields(value), new, strict=True)})
    return cast(T, tuple(new))


def _bind_graph(graph: Graph, values: Mapping[Symbol, Extent]) -> Graph:
    new: dict[Node, Node] = {}
    values = dict(values)
    for loop in sorted(counters_of(graph), key=lambda loop: loop.number):
        values[loop] = loop.bound(values).size
    for node in graph.nodes:
        with blame(graph.describe(node)):
            op, inputs = bind(node.op, values), tuple(new[x] for x in node.inputs)
            new[node] = node if op is node.op and inputs == node.inputs else op(*inputs)
    if all(old is node for old, node in new.items()):
        return graph
    return graph.rebuilt(new, {new[node]: layers for node, layers in graph.layers.items() if node in new})


def counters_of(graph: Graph) -> list[Counter]:
    """That of each loop, in the order of the nodes."""
    return list(dict.fromkeys(node.op.counter for node in graph.nodes if isinstance(node.op, Control)))


def conditions_of(node: Node) -> list[Condition]:
    """What the runners must check before they compute it."""
    with sizes.collecting() as found:
        node.op.infer(*(x.type for x in node.inputs))
    return found


def find_measures(roots: Iterable[Node]) -> dict[Measured, Node]:
    """Every number that must be read back on the way to `roots`, each after those that it depends on."""
    found: set[Measured] = set()
    seen: set[Node] = set()
    while nodes := postorder(roots, known=seen):
        seen.update(nodes)
        found |= {symbol for node in nodes for symbol in symbols_in(node.op) if isinstance(symbol, Measured)}
        roots = [symbol.source for symbol in found]
    return {symbol: symbol.source for symbol in sorted(found, key=lambda symbol: symbol.rank)}


def dimensions_of(graph: Graph) -> dict[Dimension, tuple[str, int]]:
    """Each with the first input and axis that have it as their extent. State comes last."""
    found: dict[Dimension, tuple[str, int]] = {}
    for name in sorted(graph.inputs, key=lambda name: name in graph.state.values()):
        for axis, extent in enumerate(graph.inputs[name].shape):
            for symbol in sizes.symbols_of(extent):
                if isinstance(symbol, Dimension) and symbol.extent == extent:
                    found.setdefault(symbol, (name, axis))
    return found
