"""Read an NNEF model: a folder, its graph.nnef, or a tar archive."""

from collections.abc import Iterator
from pathlib import Path

from ...ir import Array, Node, Port, TensorType, blame, require
from ..common.files import graph_file
from ..common.lowering import Layer, attributes_of, log
from ..common.network import Network, assemble, check_shape
from ..common.text import opens_with
from ..common.weights import WeightStore
from ..source import Request
from .container import Archive, Folder, is_archive
from .operators import EXPANDED, OPERATORS
from .parser import QUANTIZATION_FILE, Operation, ParsedGraph, parse
from .tensors import element_type, read_tensor

_LITERAL_TYPES = {float: "scalar", int: "integer", bool: "logical"}


def recognizes(path: Path) -> bool:
    return bool(graph_file(path, ".nnef")) or is_archive(path) or opens_with(path, r"version\s+1\.\d+\s*;", comment="#")


def _declared_type(operation: Operation) -> TensorType:
    with blame(f"{operation.kind} {operation.outputs[0]!r}"):
        check_shape(operation.attributes["shape"])
        return TensorType(element_type(operation.dtype), tuple(operation.attributes["shape"]))


def _variable(operation: Operation, graph: ParsedGraph, container: Archive | Folder, store: WeightStore) -> Layer:
    label, type = operation.attributes["label"].lstrip("/"), _declared_type(operation)

    def read() -> Array | Node:
        return read_tensor(container.tensor(label), type, graph.quantization.get(operation.outputs[0]))

    return store.layer("variable", operation.outputs[0], label, type, read)


def _layers(operation: Operation) -> Iterator[Layer]:
    """The operation's own layer, after one for each literal that stands for a tensor."""
    name, inputs = next(iter(operation.outputs), operation.kind), []
    for value in operation.inputs:
        inputs.append(value if isinstance(value, str) else f"literal {value}")
        if not isinstance(value, str):
            literal = {"shape": [], "value": [value], "dtype": _LITERAL_TYPES[type(value)]}
            yield Layer(name, "constant", (), (inputs[-1],), literal)
    is_generic = operation.kind in OPERATORS and "dtype" in attributes_of(OPERATORS[operation.kind])
    attributes = operation.attributes | ({"dtype": operation.dtype} if is_generic else {})
    yield Layer(name, operation.kind, tuple(inputs), tuple(operation.outputs), attributes)


def open_model(path: Path, request: Request) -> Network:
    container = Archive(path) if is_archive(path) else Folder(graph_file(path, ".nnef") or path)
    with blame(container.name):
        text = container.graph()
    with blame(QUANTIZATION_FILE):
        quantization = container.quantization()
    graph = parse(text, container.name, quantization, EXPANDED)
    if graph.quantization:
        log.warning("%s is used only to decode weights: the model is computed in floating point", QUANTIZATION_FILE)

    store, externals, layers = WeightStore(random=request.random_weights), {}, []
    for operation in graph.operations:
        if operation.kind == "external":
            externals[operation.outputs[0]] = _declared_type(operation)
        elif operation.kind == "variable":
            layers.append(_variable(operation, graph, container, store))
        else:
            layers += _layers(operation)
    require(set(graph.inputs) == set(externals), "the graph's inputs are not the tensors that it declares external")
    return assemble(
        OPERATORS,
        [Port(name, externals[name].dtype, externals[name].shape) for name in graph.inputs],
        layers,
        request.outputs or graph.outputs,
        keep_unread_inputs=not request.outputs,
        random_weights=request.random_weights,
    )
