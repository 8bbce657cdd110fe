"""Import a model once for each plan, and find out whether the rows of its batch are independent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..frontends.source import ReadsShapes, Source
from ..ir import CompileError, Graph, blame, require
from ..ir.live import bind
from ..ir.sizes import Extent, high, low, substitute, symbols_of
from ..passes.batch import Rows, same_graph
from ..passes.compression import Compressor
from ..passes.processing import Processing
from .check.losses import measure_loss
from .compilation import Compilation, Variant
from .ports import declared_ports
from .shapes import LARGEST_EXTENT, ShapeFamily, ShapeFlags, complete, families
from .state import add_state, carried_inputs

DEFAULT_BATCHES = (1, 4, 16)
_PROBES = (463, 467, 479, 487)  # Primes, so that no other extent is likely to be mistaken for the batch.
_MOST_ROWS = 2**24  # A model may hold its batch size in a float.
_ROOMY_TENSOR = 2**29  # Bytes. A live batch that nobody asked for stops growing where a tensor would be larger.


Pass = Callable[[Graph], Graph]


def specialise(
    source: Source,
    *,
    shapes: ShapeFlags,
    state: Mapping[str, str],
    processing: Processing,
    simplify: Pass,
    compressor: Compressor | None,
    keeps_imported: bool,
) -> Compilation:
    variants: list[Variant] = []
    importer = _Importer(source, state, processing, compressor, simplify, keeps_imported or bool(compressor))
    carried = carried_inputs(state, [port.name for port in source.inputs])
    for family in families(source.inputs, shapes, carried):
        family = complete(family, source.build, source.inputs, carried, has_flags=bool(shapes.shape or shapes.dim))
        if not family.batched:
            variants += importer.from_fixed_batch(family)
        elif family.has_ranges:
            variants.append(importer.from_live_batch(family))
        else:
            variants += importer.from_open_batch(family)
    inputs, outputs = declared_ports(source, variants, processing)
    loss = measure_loss(first, compressor) if compressor and (first := variants[0].imported) else None
    return Compilation(inputs, outputs, variants, [variant.graph for variant in variants], loss=loss)


@dataclass(frozen=True)
class _Importer:
    source: Source
    state: Mapping[str, str]
    processing: Processing
    compressor: Compressor | None
    simplify: Pass
    keeps_imported: bool

    def from_open_batch(self, family: ShapeFamily) -> Iterator[Variant]:
        """The model says what each batch size means. It may use the size as data, which one graph alone cannot show.

        So its rows count as independent only if re-batching one import gives exactly the graph of another.
        """

        def probe(batch: int) -> Graph:
            if isinstance(self.source, ReadsShapes):
                return self._finished(self.source.build_for_any_batch(family.at(batch), batch))
            return self._at(family, batch)

        extents = {extent for shape in family.at(1).values() for extent in shape if extent}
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

    def from_live_batch(self, family: ShapeFamily) -> Variant:
        """Beside other ranges. The import is simplified for its range, so another must show that any batch would do."""
        graph = self._at(family, family.batches[0]) if family.batches else self._at_default_batch(family)
        batch = graph.inputs[family.batched[0]].shape[0]
        try:
            Rows.follow(graph, family.batched)
            rows = Rows.follow(self._at(family, family.up_to(_most_rows(graph, batch))), family.batched)
        except CompileError:
            return self._alone(graph)
        whole = replace(self._alone(graph), batched_inputs=tuple(family.batched), batched_outputs=rows.batched_outputs)

        def resized(rows: Extent) -> Variant:
            fewer = dict.fromkeys(symbols_of(batch), rows)
            return replace(whole, graph=bind(whole.graph, fewer), imported=bind(whole.imported, fewer))

        is_plain = low(batch) == 1 and any(symbol.size == batch for symbol in symbols_of(batch))
        return replace(whole, resized=resized) if is_plain else whole

    def _at_default_batch(self, family: ShapeFamily) -> Graph:
        try:
            graph = self._at(family, family.rows.extent)
        except CompileError:
            return self._at(family, 1)
        largest = max((x.type.bound.nbytes for x in graph.nodes if family.rows in symbols_of(*x.shape)), default=0)
        rows = family.rows.high * _ROOMY_TENSOR // max(largest, _ROOMY_TENSOR)
        return graph if rows == family.rows.high else self._at(family, family.up_to(max(rows, 1)))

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

    def _at(self, family: ShapeFamily, batch: Extent) -> Graph:
        return self._finished(self.source.build(family.at(batch)))

    def _finished(self, graph: Graph) -> Graph:
        graph = self.compressor(graph) if self.compressor else graph
        return add_state(self.processing.add_to(graph), self.state)

    def _rebatched(self, rows: Rows, batched: Sequence[str], batches: Sequence[int]) -> list[Variant]:
        simple = Rows.follow(self.simplify(rows.graph), batched)
        require(simple.batched_outputs == rows.batched_outputs, "one of its outputs is empty")
        layers, ports = _count_layers(rows.graph), (tuple(batched), simple.batched_outputs)
        kept = rows if self.keeps_imported else None

        def resized(batch: Extent) -> Variant:
            return Variant(simple.rebatch(batch), layers, kept.rebatch(batch) if kept else None, *ports, resized)

        return list(map(resized, batches))

    def _alone(self, graph: Graph) -> Variant:
        return Variant(self.simplify(graph), _count_layers(graph), graph if self.keeps_imported else None)


def _most_rows(graph: Graph, batch: Extent) -> int:
    """The largest batch at which every extent is still an int."""
    one_row = dict.fromkeys(symbols_of(batch), 1)
    extents = (high(substitute(extent, one_row)) for node in graph.nodes if node.inputs for extent in node.shape)
    return max(min(LARGEST_EXTENT // max((1, *extents)), _MOST_ROWS), high(batch))


def _count_layers(graph: Graph) -> int:
    return len(graph.layers_of(graph.nodes))
