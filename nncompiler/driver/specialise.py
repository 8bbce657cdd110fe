"""Import a model once for each plan, and find out whether the rows of its batch are independent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..frontends.source import ReadsShapes, Source
from ..ir import CompileError, Graph, Node, Port, blame, require
from ..ir.sizes import Size, is_live
from ..passes.batch import Rows, same_graph
from ..passes.processing import Processing
from .compilation import Compilation, Variant
from .shapes import ShapeFamily, ShapeFlags, families

DEFAULT_BATCHES = (1, 4, 16)
_PROBES = (463, 467, 479, 487)  # Primes, so that no other extent is likely to be mistaken for the batch.


Pass = Callable[[Graph], Graph]


def specialise(
    source: Source, *, shapes: ShapeFlags, processing: Processing, simplify: Pass, keeps_imported: bool
) -> Compilation:
    importer, variants = _Importer(source, processing, simplify, keeps_imported), list[Variant]()
    for family in families(source.inputs, shapes):
        if family.is_ranged:
            variants.append(importer.from_ranges(family))
            continue
        variants += importer.from_open_batch(family) if family.batched else importer.from_fixed_batch(family)
    inputs, outputs = _declared_ports(source, variants, processing)
    return Compilation(inputs, outputs, variants, [variant.graph for variant in variants])


@dataclass(frozen=True)
class _Importer:
    source: Source
    processing: Processing
    simplify: Pass
    keeps_imported: bool

    def from_open_batch(self, family: ShapeFamily) -> Iterator[Variant]:
        """The model says what each batch size means. It may use the size as data, which one graph alone cannot show.

        So its rows count as independent only if re-batching one import gives exactly the graph of another.
        """

        def probe(batch: int) -> Graph:
            if isinstance(self.source, ReadsShapes):
                return self.processing.add_to(self.source.build_for_any_batch(family.at(batch), batch))
            return self._at(family, batch)

        extents = {extent for shape in family.shapes.values() for extent in shape if extent}
        first, second, *_ = sorted(_PROBES, key=lambda prime: any(extent % prime == 0 for extent in extents))
        try:
            rows = Rows.follow(probe(first), family.batched)
            require(same_graph(rows.rebatch(second), probe(second)), "it depends on the batch size")
            variants = self._rebatched(rows, family.batched, family.batches or DEFAULT_BATCHES)
        except (CompileError, MemoryError):
            variants = None
        for batch in () if variants else family.batches or (1,):
            with blame(f"at batch {batch}"):
                yield self._alone(self._at(family, batch))
        yield from variants or ()

    def from_ranges(self, family: ShapeFamily) -> Variant:
        return self._alone(self._at(family, next(iter(family.batches), 1)))

    def from_fixed_batch(self, family: ShapeFamily) -> list[Variant]:
        graph = self._at(family, 1)
        leading = next((node.shape[:1] for node in graph.inputs.values() if node.rank), ())
        batched = [name for name, node in graph.inputs.items() if leading and node.shape[:1] == leading]
        try:
            require(not family.is_symbolic, "its first dimension is not a batch")
            return self._rebatched(Rows.follow(graph, batched), batched, family.batches or leading)
        except CompileError as reason:
            require(family.batches in ((), leading), f"--batch cannot change this model's batch size: {reason}")
            return [self._alone(graph)]

    def _at(self, family: ShapeFamily, batch: int) -> Graph:
        return self.processing.add_to(self.source.build(family.at(batch)))

    def _rebatched(self, rows: Rows, batched: Sequence[str], batches: Sequence[int]) -> list[Variant]:
        simple = Rows.follow(self.simplify(rows.graph), batched)
        require(simple.batched_outputs == rows.batched_outputs, "one of its outputs is empty")
        layers, ports = _count_layers(rows.graph), (tuple(batched), simple.batched_outputs)
        kept = rows if self.keeps_imported else None

        def resized(batch: int) -> Variant:
            return Variant(simple.rebatch(batch), layers, kept.rebatch(batch) if kept else None, *ports, resized)

        return list(map(resized, batches))

    def _alone(self, graph: Graph) -> Variant:
        return Variant(self.simplify(graph), _count_layers(graph), graph if self.keeps_imported else None)


def _count_layers(graph: Graph) -> int:
    return len(graph.layers_of(graph.nodes))


def _declared_ports(
    source: Source, variants: Sequence[Variant], processing: Processing
) -> tuple[list[Port], list[Port]]:
    """Inputs and outputs as the model declares them, corrected where the plans say otherwise."""
    inputs = {port.name: port.shape for port in source.inputs if port.shape is not None}
    outputs = dict(source.output_shapes)
    first = variants[0]
    for declared, nodes, changed in (
        (inputs, first.graph.inputs, processing.images),
        (outputs, first.graph.outputs, processing.argmax),
    ):
        for name in declared.keys() & changed:  # Their axes have moved, and only the batch is where it was.
            kept = declared[name][:1] if name in (*first.batched_inputs, *first.batched_outputs) else ()
            declared[name] = (*kept, *nodes[name].shape[len(kept) :])
    results = _ports([variant.graph.model_outputs for variant in variants], outputs, first.batched_outputs)
    given = _ports([variant.graph.inputs for variant in variants], inputs, first.batched_inputs)
    return given, [_opened(port, variants) for port in results]


def _opened(port: Port, variants: Sequence[Variant]) -> Port:
    """With no fixed extent where the data decides it."""
    axes = {axis for variant in variants for axis in variant.graph.open_axes.get(port.name, ())}
    shape = (None if axis in axes and isinstance(n, int) else n for axis, n in enumerate(port.shape or ()))
    return replace(port, shape=tuple(shape))


def _ports(
    plans: Sequence[Mapping[str, Node]], declared: Mapping[str, tuple[int | str | None, ...]], batched: Sequence[str]
) -> list[Port]:
    ports = []
    for name, node in plans[0].items():
        is_declared = len(declared.get(name, ())) == node.rank > 0
        shape = list(declared[name] if is_declared else node.shape)
        for axis, extent in enumerate(shape):
            actual = {plan[name].shape[axis : axis + 1] for plan in plans}
            if axis == 0 and name in batched:
                shape[axis] = extent if is_declared else None
            elif isinstance(extent, int | Size):
                shape[axis] = node.shape[axis] if len(actual) == 1 and not is_live(node.shape[axis]) else None
        ports.append(Port(name, node.dtype, tuple(shape)))
    return ports
