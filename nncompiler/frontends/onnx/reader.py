"""Read an ONNX file, and build its graph for given input shapes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, ValueInfoProto, defs

from ...ir import CompileError, Graph, Port, Shape, TensorType, blame, build, require
from ..files import head
from .layer import STANDARD_DOMAINS, Layer, read_layers
from .schedule import schedule
from .tensors import Initializer, port, text

_IR_VERSION_TAG = b"\x08"  # Every writer starts a model with this field.


@dataclass(frozen=True)
class OnnxSource:
    """The part of a model that `outputs` need, with its layers in an order in which they can be lowered."""

    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    declared: Mapping[str, Port]  # Those outputs whose type the model gives.
    initializers: Mapping[str, Initializer]
    layers: Sequence[Layer]

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        return {name: output.shape for name, output in self.declared.items() if output.shape is not None}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        builder = build.GraphBuilder()
        tensors = {x.name: builder.input(x.name, TensorType(x.dtype, tuple(shapes[x.name]))) for x in self.inputs}
        for name, initializer in self.initializers.items():
            with blame(f"initializer {name!r}"):
                tensors[name] = build.constant(initializer.value)
        for layer in self.layers:
            with blame(layer.description):
                results = layer.lower([tensors[name] if name else None for name in layer.inputs])
            builder.label(layer.label, results.values())
            tensors.update(results)
        for name, output in self.declared.items():
            dtype = tensors[name].dtype
            require(dtype == output.dtype, f"output {name!r} is declared as {output.dtype} but computed as {dtype}")
        return builder.finish({name: tensors[name] for name in self.outputs})


def recognizes(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".onnx" or head(path).startswith(_IR_VERSION_TAG))


def _parse(path: Path) -> ModelProto:
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise CompileError("this is not an ONNX model, or it is truncated or damaged") from None
    require(model.HasField("graph"), "it holds no graph: this is not an ONNX model, or it is truncated")
    return model


def _opset(model: ModelProto) -> int:
    require(model.opset_import, "it names no opset: the file is truncated, or older than ONNX 1.0")
    versions = {entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS}
    require(len(versions) <= 1, f"it names several standard opsets: {sorted(versions)}")
    opset, newest = max([0, *versions]), defs.onnx_opset_version()
    require(opset <= newest, f"it uses opset {opset}, and the installed onnx package knows opsets up to {newest}")
    return opset


def _initializers(graph: GraphProto, path: Path) -> dict[str, Initializer]:
    dense = [(tensor.name, Initializer(tensor, path)) for tensor in graph.initializer]
    sparse = [(tensor.values.name, Initializer(tensor, path)) for tensor in graph.sparse_initializer]
    found: dict[str, Initializer] = {}
    for name, initializer in dense + sparse:
        require(text(name) not in found, f"initializer {name!r} is defined twice")
        found[text(name)] = initializer
    return found


def _ports(role: str, values: Iterable[ValueInfoProto]) -> tuple[Port, ...]:
    ports = []
    for value in values:
        with blame(f"{role} {value.name!r}"):
            ports.append(port(value))
    return tuple(ports)


def open_model(path: Path, outputs: Sequence[str] | None = None) -> OnnxSource:
    model = _parse(path)
    graph, opset = model.graph, _opset(model)
    wanted = tuple(dict.fromkeys((text(value.name) for value in graph.output) if outputs is None else outputs))
    require(wanted, "the graph has no outputs")

    initializers = _initializers(graph, path)
    given = {*initializers, *(text(value.name) for value in graph.input)}
    layers = read_layers(schedule(graph.node, given, wanted), opset, path)
    needed = {*wanted, *(name for layer in layers for name in layer.inputs)}

    fed = (given if outputs is None else needed) - initializers.keys()
    typed = {text(value.name): value for value in graph.output if value.type.tensor_type.elem_type}
    return OnnxSource(
        inputs=_ports("input", (value for value in graph.input if text(value.name) in fed)),
        outputs=wanted,
        declared={output.name: output for output in _ports("output", (typed[n] for n in wanted if n in typed))},
        initializers={name: initializer for name, initializer in initializers.items() if name in needed},
        layers=layers,
    )
