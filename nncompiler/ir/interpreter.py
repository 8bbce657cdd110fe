"""Run a graph with NumPy: the reference for kernels, and the engine of constant folding."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from .errors import blame, require
from .graph import Graph, Node, postorder
from .live import bind, conditions_of, dimensions_of, symbols_in
from .ops import Carried, Cast, Constant, Contraction, Control, Exit, Input, Loop, Rearrangement, Slice, Stacked
from .ops.control import carried_pairs
from .ops.encoded import is_decode
from .scopes import Scope, Scopes
from .sizes import Symbol
from .types import Array, TensorType

Perturb = Callable[[Node, Array], Array]  # Changes each value before anything reads it.


def evaluate(node: Node, arrays: Sequence[Array]) -> Array:
    """The value of one node, given the values of its inputs."""
    is_empty_sum = isinstance(node.op, Contraction) and any(array.size == 0 for array in arrays)
    if is_empty_sum or node.size == 0:
        return np.zeros(node.shape, node.dtype)
    with np.errstate(all="ignore"):
        return np.asarray(node.op.evaluate(*arrays)).astype(node.dtype, copy=False)


def _dimensions(graph: Graph, feeds: Mapping[str, Array]) -> dict[Symbol, int]:
    found: dict[Symbol, int] = {}
    for symbol, (name, axis) in dimensions_of(graph).items():
        require(feeds[name].ndim > axis, f"input {name!r} is {graph.inputs[name].type}, and has too few axes")
        require((extent := feeds[name].shape[axis]) in symbol.extents, f"{symbol.name} cannot be {extent}")
        found[symbol] = extent // symbol.step
    return found


def _fixed(node: Node, arrays: Sequence[Array], known: Mapping[Symbol, int]) -> Node:
    """The node as a plan for this one shape would have it."""
    return bind(node.op, known)(*(Input("", TensorType(array.dtype, array.shape))() for array in arrays))


def _is_encoded(node: Node, encoded: Container[Node]) -> bool:
    is_view = isinstance(node.op, Rearrangement | Slice | Cast) and node.inputs[0] in encoded
    return is_decode(node) or (is_view and not symbols_in(node.op))


class Trace:
    """Each node with its value, once for each trip. Values are dropped as soon as nothing later needs them.

    `known` has the value of each symbol so far, and `values` that of each node that is still needed. Encoded weights
    and their views are decoded whenever they are read instead: a loop would hold them all, at many times their size.
    """

    def __init__(self, graph: Graph, feeds: Mapping[str, Array], perturb: Perturb | None = None) -> None:
        self._graph, self._feeds, self._perturb = graph, feeds, perturb
        self._scopes, self.known = Scopes(graph), _dimensions(graph, feeds)
        self.values: dict[Node, Array] = {}
        self._rows: dict[Node, list[Array]] = {}  # Of each Yield that is stacked.
        self._encoded: set[Node] = set()
        self._latest: dict[Node, Array] = {}
        for node in graph.nodes:
            if _is_encoded(node, self._encoded):
                self._encoded.add(node)

    def __iter__(self) -> Iterator[tuple[Node, Array]]:
        return self._through(self._scopes.top)

    def _through(self, scope: Scope) -> Iterator[tuple[Node, Array]]:
        for item in scope.items:
            if isinstance(item, Scope):
                yield from self._repeat(item)
            elif item in self._encoded:
                value = self.read(item)
                self._latest = {item: self._perturb(item, value) if self._perturb else value}
                yield item, self._latest[item]
            elif not isinstance(item.op, Loop):
                with blame(self._graph.describe(item)) if self.known and item.inputs else nullcontext():
                    value = self._value(item)
                yield item, self._keep(item, value)

    def _repeat(self, scope: Scope) -> Iterator[tuple[Node, Array]]:
        values, known, loop, made = self.values, self.known, scope.loop, 0
        if loop is None:  # It only guards the loop that it ends with.
            *_, last = scope.items
            assert isinstance(last, Scope)
            yield from self._through(scope) if bind(scope.trips, known) > 0 else self._repeat(last)
            return
        assert isinstance(loop.op, Loop)
        stacked = [x for x in loop.inputs if any(isinstance(user.op, Stacked) for user in self._graph.users[x])]
        self._rows |= {x: [] for x in stacked}
        values |= {x: values[x.inputs[0]] for x, _ in carried_pairs(loop)}
        while made < bind(scope.trips, known) and (not made or bind(loop.op.goes_on, known) > 0):
            known[loop.op.counter] = made
            yield from self._through(scope)
            for condition in conditions_of(loop):
                require(bind(condition.slack, known) >= 0, f"{self._graph.describe(loop)}: {condition}")
            for x in stacked:
                self._rows[x].append(values[x])
            values |= {x: values[handed] for x, handed in carried_pairs(loop)}
            made += 1
        self._keep(loop, np.array(made, loop.dtype))

    def read(self, node: Node) -> Array:
        """The value of one of `values`, or of an encoded weight."""
        if node not in self._encoded:
            return self.values[node]
        if node not in self._latest:
            self._latest = {node: evaluate(node, list(map(self.read, node.inputs)))}
        return self._latest[node]

    def _value(self, node: Node) -> Array:
        values, known = self.values, self.known
        match node:
            case Node(Input(name)):
                given = TensorType(self._feeds[name].dtype, self._feeds[name].shape)
                require(given == bind(node.type, known), f"input {name!r} is {node.type}, not {given}")
                return self._feeds[name]
            case Node(Carried()):
                return values[node]
            case Node(Stacked(), (_, row)):
                return np.array(self._rows[row], node.dtype).reshape(bind(node.shape, known))
            case Node(Exit(), (loop, handed, *_, otherwise)):
                return values[handed if values[loop] else otherwise]
        arrays = list(map(self.read, node.inputs))
        return evaluate(_fixed(node, arrays, known) if known else node, arrays)

    def _keep(self, node: Node, value: Array) -> Array:
        graph, homes = self._graph, self._scopes.of
        for symbol in (symbol for symbol, source in graph.measures.items() if source is node):
            self.known[symbol] = int(value)
            for condition in symbol.conditions(int(value)):
                require(condition.slack >= 0, str(condition))
        self.values[node] = self._perturb(node, value) if self._perturb else value
        for operand in () if isinstance(node.op, Control) else dict.fromkeys(node.inputs):
            users = graph.users[operand]
            if (
                users[-1] is node
                and self._encoded.isdisjoint(users)
                and all(homes.get(user) is homes[operand] for user in users)
            ):
                self.values.pop(operand, None)
        return self.values[node]


def interpret(graph: Graph, feeds: Mapping[str, Array], perturb: Perturb | None = None) -> dict[str, Array]:
    results = {node: value for node, value in Trace(graph, feeds, perturb) if node in graph.results}
    return {name: results[node] for name, node in graph.outputs.items()}


def static_value(node: Node) -> Array | None:
    """The value of a node that depends on no input and no live extent, else None."""
    if isinstance(node.op, Constant):
        return node.op.value
    if any(isinstance(source.op, Input) or symbols_in(source.op) for source in postorder([node])):
        return None
    return interpret(Graph({}, {"": node}), {})[""]
