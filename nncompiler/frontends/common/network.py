"""A model that is a list of layers, run in order. NNEF, DLPrimitives JSON, Caffe and NNIR are all read into one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ...ir import CompileError, Graph, Node, Port, Shape, TensorType, blame, build, require
from ...ir.sizes import Measured, high, symbols_of
from ...ir.types import format_shape
from .limits import HIGHEST_RANK, require_node_count
from .lowering import Layer, Lowering, Table, bind
from .random_weights import calibrate, smaller_shapes
from .refusals import refuse_unsupported, require_known_outputs

_REFRESH = "in-place write"


class Step(NamedTuple):
    layer: Layer
    lowering: Lowering
    description: str


@dataclass(frozen=True)
class Network:
    """The part of a model that `outputs` need."""

    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    steps: Sequence[Step]
    has_random_weights: bool

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        return {}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        graph = self._lower(shapes)
        return calibrate(graph, self._smaller_graphs(shapes)) if self.has_random_weights else graph

    def _smaller_graphs(self, shapes: Mapping[str, Shape]) -> Iterator[Graph]:
        for smaller in smaller_shapes(shapes):
            with suppress(CompileError):
                yield self._lower(smaller)

    def _lower(self, shapes: Mapping[str, Shape]) -> Graph:
        builder = build.GraphBuilder()
        tensors: dict[str, Node] = {}
        for port in self.inputs:
            with blame(f"input {port.name!r}"):
                check_shape(shapes[port.name])
            tensors[port.name] = builder.input(port.name, TensorType(port.dtype, tuple(shapes[port.name])))
        for layer, lowering, description in self.steps:
            with blame(description):
                results = _apply(lowering, [tensors[name] for name in layer.inputs], len(layer.outputs))
            if layer.inputs:  # A constant belongs to the layer that reads it.
                builder.label(layer.name, results)
            tensors.update(zip(layer.outputs, results, strict=True))
        return builder.finish({name: tensors[name] for name in self.outputs})


def check_shape(shape: Sequence[int]) -> None:
    require(len(shape) <= HIGHEST_RANK, f"a tensor has {len(shape)} axes, and the limit is {HIGHEST_RANK}")
    require(min(map(high, shape), default=1) > 0, f"shape {format_shape(shape)} has an extent that is not positive")


def _apply(lowering: Lowering, inputs: Sequence[Node], count: int) -> Sequence[Node]:
    is_fixed = not any(isinstance(symbol, Measured) for x in inputs for symbol in symbols_of(*x.shape))
    require(is_fixed, "it cannot take a tensor whose shape depends on run-time data; --outputs can cut it off")
    try:
        returned = lowering(*inputs)
    except MemoryError:
        raise CompileError("the constants that it needs do not fit in memory") from None
    results: Sequence[Node] = returned if isinstance(returned, Sequence) else [returned]
    require(len(results) == count, f"it gives {len(results)} output(s), not {count}")
    for result in results:
        check_shape(result.shape)
    return results


def unread_results(layers: Iterable[Layer]) -> list[str]:
    """The results that no later layer reads."""
    unread: dict[str, None] = {}
    for layer in layers:
        for name in layer.inputs:
            unread.pop(name, None)
        unread.update(dict.fromkeys(layer.outputs))
    return list(unread)


def _with_shared_storage(layers: Iterable[Layer], views: Collection[str]) -> list[Layer]:
    """Spell out that a write in place also changes every tensor that shares the storage."""
    result: list[Layer] = []
    sharers: dict[str, list[str]] = {}
    for layer in layers:
        result.append(layer)
        for name in layer.outputs:
            if name in layer.inputs:
                others = (other for other in sharers.get(name, ()) if other != name)
                result += (Layer(layer.name, _REFRESH, (name, other), (other,)) for other in others)
                continue
            if name in sharers:
                sharers.pop(name).remove(name)
            if layer.kind in views and layer.inputs:
                sharers[name] = sharers.setdefault(layer.inputs[0], [layer.inputs[0]])
                sharers[name].append(name)
        require_node_count(len(result))
    return result


def _refresh(written: Node, stale: Node) -> Node:
    return build.reshape(written, stale.shape)


def _needed(layers: Sequence[Layer], wanted: Iterable[str], given: Collection[str]) -> tuple[list[Layer], set[str]]:
    """The layers that lead to `wanted`, and those of `given` that they read."""
    kept: list[Layer] = []
    readers: dict[str, Layer | None] = dict.fromkeys(wanted)
    for layer in reversed(layers):
        if any(name in readers for name in layer.outputs):
            kept.append(layer)
            for name in layer.outputs:
                readers.pop(name, None)
            readers.update(dict.fromkeys(layer.inputs, layer))
    for name, reader in readers.items():
        require(name in given, f"{reader}: it reads tensor {name!r}, which nothing before it defines")
    return kept[::-1], set(readers)


def _require_supported(layers: Iterable[Layer], table: Table) -> None:
    users: dict[str, list[str]] = defaultdict(list)
    for layer in layers:
        if layer.kind not in table:
            users[layer.kind].append(layer.name)
    refuse_unsupported("layers", users)


def _steps(layers: Sequence[Layer], table: Table) -> Iterator[Step]:
    """A weight that is a layer of its own is described along with its first reader."""
    readers = {name: layer for layer in reversed(layers) for name in layer.inputs}
    for layer in layers:
        reader = None if layer.inputs else readers.get(layer.outputs[0])
        description = f"{layer}, read by {reader}" if reader else str(layer)
        with blame(description):
            lowering = bind(layer, table[layer.kind])
        yield Step(layer, lowering, description)


def assemble(
    table: Table,
    inputs: Sequence[Port],
    layers: Sequence[Layer],
    outputs: Iterable[str],
    *,
    keep_unread_inputs: bool,
    random_weights: bool,
    views: Collection[str] = (),
) -> Network:
    """Cut the layers down to what `outputs` need, and bind each to its entry in `table`.

    A name that is written more than once stands for its latest value. `views` lists the kinds of layer whose results
    share storage with their input.
    """
    wanted, given = tuple(dict.fromkeys(outputs)), {port.name for port in inputs}
    require(wanted, "the graph has no outputs")
    require_known_outputs(wanted, given.union(*(layer.outputs for layer in layers)))
    layers, read = _needed(_with_shared_storage(layers, views), wanted, given)
    table = {**table, _REFRESH: _refresh}
    _require_supported(layers, table)
    fed = tuple(port for port in inputs if keep_unread_inputs or port.name in read)
    return Network(fed, wanted, list(_steps(layers, table)), random_weights)
