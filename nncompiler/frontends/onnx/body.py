"""Lower the layers of a graph, and through them those of its subgraphs and of the functions that it calls."""

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import FunctionProto, GraphProto

from ...ir import blame, build, require
from ...ir.measuring import Measurer
from ...ir.nn import random
from ...ir.sizes import Extent, is_live
from ..common.limits import require_nesting, require_node_count
from . import functions
from .batching import BatchTracker
from .layer import Call, Context, Layer, Lowered, opsets, read_layers
from .narrow import lower_narrow
from .operators.random import Noise
from .operators.signatures import NOISE
from .tensors import Initializer, text, weights_and_nodes
from .toposort import captured, toposort
from .values import Narrow, Value, nodes_in, widened

_NODES_PER_LAYER = 8  # More than real models average.


@dataclass(frozen=True)
class Body:
    """The part of a graph or a function that `outputs` need, with each layer after those that it reads."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: Sequence[Layer]
    initializers: Mapping[str, Initializer] = field(default_factory=dict)


def _read_subgraph(graph: GraphProto, context: Context) -> Body:
    weights, stated = weights_and_nodes(graph, context.path)
    inputs = tuple(name for value in graph.input if (name := text(value.name)) not in weights)
    outputs = tuple(text(value.name) for value in graph.output)
    nodes = toposort(stated, {*inputs, *weights, *captured(graph)}, outputs)
    return Body(inputs, outputs, read_layers(nodes, context), weights)


def _read_function(function: FunctionProto, call: Call, arguments: Sequence[Value]) -> Body:
    fits = len(arguments) <= len(function.input) and len(call.outputs) <= len(function.output)
    require(fits, f"its function has only {len(function.input)} input(s) and {len(function.output)} output(s)")
    inputs = tuple(map(text, function.input[: len(arguments)]))
    outputs = tuple(text(formal) for formal, name in zip(function.output, call.outputs, strict=False) if name)
    nodes = functions.instantiate(function, call.node, [bool(name) for name in call.inputs])
    context = replace(call.context, opsets={**call.context.opsets, **opsets(function.opset_import)})
    return Body(inputs, outputs, read_layers(toposort(nodes, inputs, outputs), context))


class Importer:
    """One pass over a model, for one set of input shapes.

    A subgraph or a function is read when it is first needed, so a branch that is never taken may hold anything.
    `bodies` keeps them from one pass to the next, and their weights with them.
    """

    def __init__(
        self,
        builder: build.GraphBuilder,
        bodies: dict[tuple[Layer, Hashable], Body],
        measurer: Measurer,
        tracker: BatchTracker | None = None,
    ) -> None:
        self._builder, self._bodies, self._measurer, self._tracker = builder, bodies, measurer, tracker
        self._count = 0
        self._key = random.key_of_call()
        self._trips: dict[Layer, Extent] = {}  # Of each layer whose subgraph is being lowered.

    def lower(
        self, body: Body, arguments: Sequence[Value], outer: Mapping[str, Value], callers: tuple[Layer, ...] = ()
    ) -> list[Value]:
        require_nesting(len(callers))
        self._count += max(len(body.layers), 1)
        require_node_count(self._count)
        given, taken = len(arguments), len(body.inputs)
        require(given == taken, f"its body must take {given} input(s), not {taken}")
        scope = ChainMap(dict(zip(body.inputs, arguments, strict=True)), outer)  # type: ignore[arg-type]
        for name, initializer in body.initializers.items():
            with blame(f"initializer {name!r}"):
                scope[name] = initializer.lower()
        # To the user a standard operator is one layer, whatever it expands to.
        has_labels = not any(isinstance(caller, Call) and caller.is_standard for caller in callers)
        for layer in body.layers:
            with blame(layer.description):
                results = self._lower_layer(layer, scope, (*callers, layer))
            if has_labels:
                self._builder.label("/".join(each.label for each in (*callers, layer)), nodes_in(results.values()))
            require_node_count(self._builder.node_count // _NODES_PER_LAYER)  # Short recurrences unroll by themselves.
            scope.update(results)
        return [scope[name] for name in body.outputs]

    def _lower_layer(self, layer: Layer, scope: Mapping[str, Value], path: tuple[Layer, ...]) -> dict[str, Value]:
        arguments = [scope[name] if name else None for name in layer.inputs]
        if isinstance(layer, Lowered):
            subgraphs = {name: _Subgraph(self, layer, name, scope, path) for name in layer.subgraphs}
            layer = self._with_noise(layer, path)
            is_narrow = any(isinstance(x, Narrow) for x in arguments)
            results = (lower_narrow if is_narrow else Lowered.lower)(layer, arguments, subgraphs, self._measurer)
            if self._tracker:
                self._tracker(layer, list(map(widened, arguments)), list(results.values()))
            return results
        assert isinstance(layer, Call)
        key = layer, functions.input_types(arguments) if layer.is_standard else None
        if key not in self._bodies:
            self._bodies[key] = _read_function(layer.function(arguments), layer, arguments)
        return dict(zip(filter(None, layer.outputs), self.lower(self._bodies[key], arguments, {}, path), strict=True))

    def _with_noise(self, layer: Lowered, path: tuple[Layer, ...]) -> Lowered:
        if not layer.operator.signature or NOISE not in layer.operator.signature.keywords:
            return layer
        trips = tuple(self._trips[caller] for caller in path if caller in self._trips)
        noise = Noise(self._key, tuple(each.outputs for each in path), trips)
        return replace(layer, attributes={**layer.attributes, NOISE: noise})

    def lower_subgraph(
        self, subgraph: "_Subgraph", arguments: Sequence[Value], trip: Extent, measurer: Measurer | None
    ) -> list[Value]:
        """Random operators draw anew in each `trip`. A first trip, or one that stands for all, starts afresh."""
        layer, name = key = subgraph.layer, subgraph.name
        if key not in self._bodies:
            self._bodies[key] = _read_subgraph(layer.subgraphs[name], layer.context)
        if trip == 0 or is_live(trip):
            subgraph.numbering = self._builder.renumber(subgraph.numbering)
        outer, self._trips[layer] = self._measurer, trip
        self._measurer = measurer or outer
        try:
            return self.lower(self._bodies[key], arguments, subgraph.scope, subgraph.path)
        finally:
            self._measurer = outer


@dataclass
class _Subgraph:
    importer: Importer
    layer: Lowered
    name: str
    scope: Mapping[str, Value]
    path: tuple[Layer, ...]
    numbering: Mapping[str, int] | None = None  # Of repeated labels, when it was first lowered.

    def __call__(self, arguments: Sequence[Value], trip: Extent = 0, measure: Measurer | None = None) -> list[Value]:
        return self.importer.lower_subgraph(self, arguments, trip, measure)

    @property
    def captured(self) -> list[Value]:
        return [self.scope[name] for name in captured(self.layer.subgraphs[self.name]) if name in self.scope]
