"""Prove that a graph treats each row of its batch alone, and rebuild it for another batch size."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod

from ..ir import CompileError, Graph, Node, Shape, blame, build, require
from ..ir.live import symbols_in
from ..ir.ops import Broadcast, Concat, Either, Handover, Input, Loop, Reshape
from ..ir.ops.control import carried_pairs
from ..ir.sizes import Extent, symbols_of
from ..ir.transform import transform, with_inputs
from .cuts import follow_reshape


@dataclass(frozen=True)
class Place:
    """Position p along `axis` belongs to row p // inner % batch."""

    axis: int
    inner: int = 1


@dataclass(frozen=True)
class Rows:
    """Where the batch lies in each tensor that has one. It exists only for a graph whose rows are independent."""

    graph: Graph
    batch: Extent
    places: dict[Node, Place]

    @classmethod
    def follow(cls, graph: Graph, batched: Collection[str]) -> "Rows":
        """Follow the first axis of the `batched` inputs. Raises CompileError, saying why, where rows may mix."""
        shapes = symbols_in(tuple(node.type for node in graph.outputs.values()))
        require(shapes.isdisjoint(graph.measures), "one of its shapes depends on run-time data")
        require(not graph.state, "it keeps state between calls")
        sizes = {graph.inputs[name].shape[:1] for name in batched}
        require(len(sizes) == 1 and sizes.isdisjoint([(), (0,)]), "its inputs do not share a first dimension")
        rows = cls(graph, sizes.pop()[0], {graph.inputs[name]: Place(0) for name in batched})
        rows._spread()
        require(rows.places.keys().isdisjoint(graph.measures.values()), "one of its shapes depends on run-time data")
        for name, node in graph.outputs.items():
            is_leading = rows.places.get(node, Place(0)) == Place(0)
            is_whole = node not in rows.places or node.shape[0] == rows.batch
            require(is_leading and is_whole, f"output {name!r} does not have the batch as its first dimension")
        if symbols := symbols_of(rows.batch):  # Re-batching changes the rows alone, so any other use of it remains.
            require(symbols.isdisjoint(symbols_in(rows.rebatch(2))), "it depends on the batch size")
        return rows

    @property
    def batched_outputs(self) -> tuple[str, ...]:
        return tuple(name for name, node in self.graph.outputs.items() if node in self.places)

    def _spread(self) -> None:
        """A loop may start with one row for all, which its first trip stretches. That row then counts as theirs."""
        pairs = [pair for node in self.graph.nodes if isinstance(node.op, Loop) for pair in carried_pairs(node)]
        while True:
            for node in self.graph.nodes:
                with blame(self.graph.describe(node)):
                    if node.inputs and not isinstance(node.op, Loop) and (place := self._place(node)):
                        self.places[node] = place
            unequal = [(x.inputs[0], y) for x, y in pairs if self.places.get(x) != self.places.get(y)]
            if not unequal:
                return
            for ends in unequal:
                bare, placed = sorted(ends, key=self.places.__contains__)
                is_one_row = bare not in self.places and bare.shape[self.places[placed].axis] == 1
                require(is_one_row, f"{self.graph.describe(bare)}: it moves the rows of the batch from trip to trip")
                self.places[bare] = self.places[placed]

    def _place(self, node: Node) -> Place | None:
        sources = {position: self.places[x] for position, x in enumerate(node.inputs) if x in self.places}
        if not sources:
            return self._place_of_copies(node)
        if isinstance(node.op, Reshape):
            return self._place_in_reshape(node.inputs[0].shape, sources[0], node.shape)
        carried = {(node.op.carry(node, position, at.axis), at.inner) for position, at in sources.items()}
        axis, inner = carried.pop()
        if carried or axis is None:
            raise CompileError("it works across the rows of the batch")
        for position, x in enumerate(node.inputs):
            extents = (n for own, n in enumerate(x.shape) if node.op.carry(node, position, own) == axis)
            require(position in sources or prod(extents) == 1, "it treats the rows of the batch differently")
        return Place(axis, inner)

    def _place_of_copies(self, node: Node) -> Place | None:
        """A tensor stretched to the batch size has one equal row for each sample."""
        if isinstance(node.op, Broadcast) and self.batch != 1:
            pairs = list(zip(node.inputs[0].shape, node.shape, strict=True))
            if (1, self.batch) in pairs:
                return Place(pairs.index((1, self.batch)))
        return None

    def _place_in_reshape(self, source: Shape, place: Place, target: Shape) -> Place:
        if found := follow_reshape(source, place.axis, self.batch, place.inner, target):
            return Place(*found)
        raise CompileError("it reshapes the batch into other dimensions")

    def rebatch(self, batch: Extent) -> Graph:
        def resize(node: Node, inputs: list[Node]) -> Node:
            if node not in self.places:
                return with_inputs(node, inputs)
            axis = self.places[node].axis
            shape = (*node.shape[:axis], node.shape[axis] // self.batch * batch, *node.shape[axis + 1 :])
            match node.op:
                case Input(name, type):
                    return Input(name, type.with_shape(shape))()
                case Reshape() | Broadcast():
                    return replace(node.op, shape=shape)(*inputs)
                case Concat() | Handover():
                    stretch = [extent if own == axis else 1 for own, extent in enumerate(shape)]
                    inputs = [build.broadcast(part, stretch) for part in inputs]
                case Either():
                    require(all(x in self.places for x in node.inputs[1::2]), "only one of its branches has the batch")
            return node.op(*inputs)

        return self.graph if batch == self.batch else transform(self.graph, resize)


def same_graph(first: Graph, second: Graph) -> bool:
    def numbered(graph: Graph) -> list[object]:
        number = {node: position for position, node in enumerate(graph.nodes)}
        ops = (repr(node.op) if symbols_in(node.op) else node.op for node in graph.nodes)  # Each import has its own.
        nodes = [(op, [number[x] for x in node.inputs]) for op, node in zip(ops, graph.nodes, strict=True)]
        measures = [(repr(symbol), number[node]) for symbol, node in graph.measures.items()]
        return [*nodes, measures, {name: number[node] for name, node in graph.outputs.items()}]

    return numbered(first) == numbered(second)
