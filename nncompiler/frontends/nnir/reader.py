"""Read graph.nnir, and the initializers in the folder beside it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ...ir import Array, Graph, Port, Shape, TensorType, blame, build, nn, require
from ...ir.types import format_shape
from ..common.files import graph_file
from ..common.lowering import Layer, attributes_of
from ..common.network import Network, assemble, unread_results
from ..common.text import opens_with, read_text
from ..common.weights import WeightStore, tensor_file
from ..source import Request
from .operators import OPERATORS
from .syntax import parse

# Every node may carry any of the format's attributes, and reads only its own.
_ATTRIBUTES = frozenset(
    """alpha axes axis beta bias border_mode broadcast count dilations dim_round_mode epsilon group keepdims
    kernel_shape max min mode offset order pads shape size split strides to transA transB value zoom_factor""".split()  # noqa: SIM905
)
_RECORD = r"(input|output|initializer)\|"


def recognizes(path: Path) -> bool:
    return graph_file(path, ".nnir") is not None or opens_with(path, _RECORD, comment="#")


@dataclass(frozen=True)
class NnirSource:
    """A network whose outputs have the ranks declared for them: NNIR adds and drops trailing axes of 1 at will."""

    network: Network
    declared: Mapping[str, TensorType]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.network.inputs

    @property
    def output_shapes(self) -> Mapping[str, Shape]:
        return {}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        graph = self.network.build(shapes)
        outputs = {name: nn.with_rank(y, self.declared.get(name, y).rank) for name, y in graph.outputs.items()}
        for name, y in outputs.items():
            is_settled = y.rank == self.declared.get(name, y).rank or not build.may_match(y.shape[-1:], [1])
            require(is_settled, f"the rank of output {name!r} depends on whether {format_shape(y.shape)} ends in 1")
        layers = {outputs[name]: graph.layers[y] for name, y in graph.outputs.items()}
        return replace(graph, outputs=outputs, layers={**graph.layers, **layers})


def _read_raw(graph: Path, name: str, type: TensorType) -> Array:
    path = tensor_file(graph, f"binary/{name}", ".raw")
    size = path.stat().st_size
    stored = f"{size / type.dtype.itemsize:.15g} values ({size} bytes)"
    require(size == type.nbytes, f"it is stored as {stored}, but the layer needs {format_shape(type.shape)}")
    return np.fromfile(path, type.dtype.newbyteorder("<")).reshape(type.shape)


def _initializer(graph: Path, store: WeightStore, name: str, type: TensorType) -> Layer:
    return store.layer("initializer", name, name, type, partial(_read_raw, graph, name, type))


def _tidy(node: Layer) -> Layer:
    """Drop what MIVisionX leaves behind on a node and never reads."""
    if node.kind not in OPERATORS:
        return node
    read = attributes_of(OPERATORS[node.kind])
    attributes = {name: value for name, value in node.attributes.items() if name in read or name not in _ATTRIBUTES}
    has_shape = node.kind == "reshape" and "shape" in attributes  # Its second input is then no longer declared.
    return replace(node, inputs=node.inputs[:1] if has_shape else node.inputs, attributes=attributes)


def open_model(path: Path, request: Request) -> NnirSource:
    graph = graph_file(path, ".nnir") or path
    with blame(graph.name) if path.is_dir() else nullcontext():
        listing = parse(read_text(graph))
    tensors, nodes = listing.tensors, list(map(_tidy, listing.nodes))
    store = WeightStore(random=request.random_weights)
    constants = [_initializer(graph, store, name, type) for name, type in tensors["initializer"].items()]
    fed = {name: type for name, type in tensors["input"].items() if name not in tensors["initializer"]}
    network = assemble(
        OPERATORS,
        [Port(name, type.dtype, type.shape) for name, type in fed.items()],
        [*constants, *nodes],
        request.outputs or tensors["output"] or unread_results(nodes),
        keep_unread_inputs=not request.outputs,
        random_weights=request.random_weights,
    )
    return NnirSource(network, {**tensors["local"], **tensors["output"]})
