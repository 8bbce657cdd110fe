"""Work out in which loop each node runs.

A node runs inside the loops on which it depends, and inside the branches that alone need it. What is the same in every
trip runs once, before the loop, and not at all if that makes no trips. Only a node that may fail is never moved out of
the branch in which it was built, so no check fails on behalf of code that is not reached.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import takewhile

from .errors import blame, require
from .graph import Graph, Node
from .live import conditions_of, symbols_in
from .ops import Carried, Constant, Control, Entry, Exit, InPlaceConcat, Input, Loop, Yield
from .sizes import Counter, Extent, Measured, Symbol, low, minimum


@dataclass(eq=False)
class Scope:
    """Nodes and inner scopes in the order in which they run, `trips` times at most.

    With a `counter`, the last item is its Loop. Any other scope is the graph's own, or lies around a loop that may make
    no trips, and runs once if that makes any.
    """

    parent: "Scope | None" = None
    trips: Extent = 1
    counter: Counter | None = None
    items: "list[Node | Scope]" = field(default_factory=list)

    @property
    def path(self) -> "list[Scope]":
        """From the graph's own scope to this one."""
        return [*self.parent.path, self] if self.parent else [self]

    @property
    def repeats(self) -> bool:
        return self.counter is not None and self.counter.most > 1

    @property
    def loop(self) -> Node | None:
        return last if self.counter and isinstance(last := self.items[-1], Node) else None

    @property
    def nodes(self) -> Iterator[Node]:
        """With those of its inner scopes."""
        for item in self.items:
            yield from item.nodes if isinstance(item, Scope) else [item]


def _innermost(scopes: Iterable[Scope]) -> Scope:
    deepest, *others = sorted(set(scopes), key=lambda scope: -len(scope.path))
    require(all(scope in deepest.path for scope in others), "it reads from inside a loop that it is not in")
    return deepest


def _around(a: Scope, b: Scope) -> Scope:
    return a if a is b else [x for x, y in zip(a.path, b.path, strict=False) if x is y][-1]


class Scopes:
    """`of` has each node's scope, in the order in which they run. It omits the remains of a loop that nothing needs."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.top = graph, Scope()
        self._inside = cache(self._new_scope)
        has_loops = any(isinstance(node.op, Control) for node in graph.nodes)
        homes = self._homes() if has_loops else dict.fromkeys(graph.nodes, self.top)
        for node in filter(homes.__contains__, graph.nodes):
            scope = homes[node]
            scope.items.append(node)
            while isinstance(node.op, Loop) and scope.parent and scope is not self._outside(node.op.counter):
                scope.parent.items.append(scope)
                scope = scope.parent
        self.of = {node: homes[node] for node in self.top.nodes}

    def _outside(self, counter: Counter) -> Scope:
        return self._inside(counter.parent) if counter.parent else self.top

    def _new_scope(self, counter: Counter) -> Scope:
        parent = self._outside(counter)
        if counter.most > 1 and low(counter.trips) < 1:
            parent = Scope(parent, minimum(counter.trips, 1))
        return Scope(parent, counter.trips, counter)

    def _pinned(self, node: Node) -> Scope | None:
        match node.op:
            case Entry(counter) | Exit(counter):
                return self._outside(counter)
            case Control(counter):
                return self._inside(counter)
        return self.top if isinstance(node.op, Input | Constant) else None

    def _homes(self) -> dict[Node, Scope]:
        graph = self._graph
        loops = [node.op for node in graph.nodes if isinstance(node.op, Loop)]
        require(len({loop.counter for loop in loops}) == len(loops), "a loop has two ends")
        risks: dict[Scope, set[object]] = defaultdict(set)
        for loop in loops:
            risks[self._entrance(loop.counter)] |= {*loop.assumed, *symbols_in(loop.checked)}
        measured = {node: symbol for symbol, node in graph.measures.items()}
        latest = self._latest(self._follow(lambda node, needed: needed), symbols_in(tuple(x.checked for x in loops)))

        def choose(node: Node, needed: Scope) -> Scope:
            path = latest.get(node, needed).path
            own = {measured.get(node), *(condition.slack for condition in conditions_of(node))}
            floor = _innermost([needed, *(scope for scope in path if own & risks[scope])])
            return [floor, *takewhile(lambda scope: not scope.repeats, path[len(floor.path) :])][-1]

        return {node: scope for node, scope in self._follow(choose).items() if node in latest}

    def _entrance(self, counter: Counter) -> Scope:
        """The scope that runs once if the loop makes any trips."""
        scope = self._inside(counter)
        return scope.parent if scope.repeats and scope.parent else scope

    def _follow(self, choose: Callable[[Node, Scope], Scope]) -> dict[Node, Scope]:
        """Let each node `choose`, given the outermost scope that has all that it depends on."""
        found: dict[Node, Scope] = {}

        def home(symbol: Symbol) -> Scope:
            if isinstance(symbol, Measured):
                source = self._graph.measures[symbol]
                return self._outside(source.op.counter) if isinstance(source.op, Loop) else found[source]
            return self._inside(symbol) if isinstance(symbol, Counter) else self.top

        for node in self._graph.nodes:
            with blame(self._graph.describe(node)):
                _check_edges(node)
                operands = [] if isinstance(node.op, Exit) else [found[x] for x in node.inputs]
                symbols = symbols_in(_seen_outside(node) if isinstance(node.op, Entry | Exit) else node.op)
                needed = _innermost([self.top, *operands, *map(home, symbols)])
                found[node] = self._pinned(node) or choose(node, needed)
                require(needed in found[node].path, "it reads from inside a loop that it is not in")
            if isinstance(node.op, InPlaceConcat):  # The places of its parts may differ from trip to trip.
                found |= {x: found[node] for x in node.inputs if self._graph.users[x] == [node] and x.inputs}
        return found

    def _latest(self, earliest: Mapping[Node, Scope], inner: Container[Symbol]) -> dict[Node, Scope]:
        """The innermost scope around all of each node's uses. A measure is one too, unless a loop has it as `inner`."""
        graph = self._graph
        uses: dict[Node, list[Scope]] = {node: [] for node in graph.nodes}
        for node in (*graph.inputs.values(), *graph.outputs.values()):
            require(earliest[node] is self.top, "an output lies inside a loop")
            uses[node].append(self.top)
        for symbol, node in graph.measures.items():
            uses[node] += [] if symbol in inner else [earliest[node]]
        found: dict[Node, Scope] = {}

        def use(value: object, scope: Scope) -> None:
            for symbol in symbols_in(value):
                if isinstance(symbol, Measured):
                    uses[graph.measures[symbol]].append(scope)

        for node in filter(uses.__getitem__, reversed(graph.nodes)):
            found[node] = self._pinned(node) or reduce(_around, uses[node])
            for x in node.inputs:
                uses[x].append(found[node])
            use(node, found[node])
            if isinstance(node.op, Loop):
                use(node.op.counter, self._outside(node.op.counter))
        return found


def _seen_outside(node: Node) -> tuple[object, ...]:
    """All of an Entry or an Exit but for the counter, which only names its loop."""
    return node.type, *(value for value in vars(node.op).values() if not isinstance(value, Counter))


def _check_edges(node: Node) -> None:
    """The ops of a loop read one another only as `ops/control.py` draws them."""

    def are(kind: type[Control], like: Node, *nodes: Node) -> bool:
        counter = like.op.counter if isinstance(like.op, Control) else None
        return all(isinstance(x.op, kind) and x.op.counter is counter for x in nodes)

    match node:
        case Node(Carried(), (entry,)):
            is_valid = are(Entry, node, entry)
        case Node(Loop(_, count), inputs):
            is_valid = are(Carried, node, *inputs[:count]) and are(Yield, node, *inputs[count:])
            is_valid &= len(set(inputs)) == len(inputs)
        case Node(Exit(), inputs):
            pairs = zip(inputs[::2], inputs[1::2], strict=False)
            is_valid = are(Loop, node, inputs[0])
            is_valid &= all(are(Loop, loop, loop) and are(Yield, loop, x) and x in loop.inputs for loop, x in pairs)
        case _:
            is_valid = not any(isinstance(x.op, Entry | Yield | Loop) for x in node.inputs)
    require(is_valid, "it does not fit the loop that it reads from")
