"""Read an ONNX file, and build its graph for given input shapes."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto

from ...ir import Array, CompileError, Graph, Node, Port, Shape, TensorType, blame, build, require
from ...ir.build import GraphBuilder
from ...ir.measuring import Measurer
from ...ir.nn import random
from ..common.files import head
from ..common.limits import LARGEST_PROTOBUF, require_size
from ..source import Request
from .batching import BatchTracker
from .body import Body, Importer
from .functions import detached
from .layer import Context, Layer, domain, opsets, read_layers
from .pruning import pruned
from .tensors import port, text, weights_and_nodes
from .toposort import reads, toposort
from .values import tensor

_IR_VERSION_TAG = b"\x08"  # Every writer starts a model with this field.


@dataclass(frozen=True)
class OnnxSource:
    inputs: tuple[Port, ...]
    declared: Mapping[str, Port]  # Those outputs whose type the model gives.
    body: Body
    bound: int | None
    is_cut: bool  # Whether it has only the inputs that its outputs need.
    nested: dict[tuple[Layer, Hashable], Body] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)  # Of those inputs of the body that are fixed.

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        return {name: output.shape for name, output in self.declared.items() if output.shape is not None}

    def with_values(self, values: Mapping[str, Array]) -> "OnnxSource":
        body = pruned(self.body, values) if self.is_cut else self.body
        inputs = tuple(x for x in self.inputs if x.name in body.inputs and x.name not in values)
        return replace(self, inputs=inputs, body=body, values=values)

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        return self._build(shapes, None)

    def build_for_any_batch(self, shapes: Mapping[str, Shape], batch: int) -> Graph:
        return self._build(shapes, BatchTracker(batch))

    def _build(self, shapes: Mapping[str, Shape], tracker: BatchTracker | None) -> Graph:
        builder, measurer = GraphBuilder(), Measurer(self.bound)
        given = {x.name: builder.input(x.name, TensorType(x.dtype, tuple(shapes[x.name]))) for x in self.inputs}
        inputs = [given.get(name) or build.constant(self.values[name]) for name in self.body.inputs]
        return random.with_key(builder.finish(self.lower(inputs, builder, measurer, tracker), measurer.checked))

    def lower(
        self,
        inputs: Sequence[Node],
        builder: GraphBuilder,
        measurer: Measurer,
        tracker: BatchTracker | None = None,
    ) -> dict[str, Node]:
        """Its outputs by name, given a node for each input of its body."""
        results = Importer(builder, self.nested, measurer, tracker).lower(self.body, inputs, {})
        tensors = {}
        for name, result in zip(self.body.outputs, results, strict=True):
            with blame(f"output {name!r}"):
                tensors[name] = tensor(result)
        for name, output in self.declared.items():
            dtype = tensors[name].dtype
            require(dtype == output.dtype, f"output {name!r} is declared as {output.dtype} but computed as {dtype}")
        return tensors


def recognizes(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".onnx" or head(path).startswith(_IR_VERSION_TAG))


def parse(path: Path) -> ModelProto:
    require_size("it holds", path.stat().st_size, LARGEST_PROTOBUF)
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise CompileError("this is not an ONNX model, or it is truncated or damaged") from None
    require(model.HasField("graph"), "it holds no graph: this is not an ONNX model, or it is truncated")
    return model


def _context(model: ModelProto, path: Path) -> Context:
    require(model.opset_import, "it names no opset: the file is truncated, or older than ONNX 1.0")
    functions = {(domain(f.domain), text(f.name), text(f.overload)): detached(f) for f in model.functions}
    require(len(functions) == len(model.functions), "it defines a function twice")
    return Context(path, opsets(model.opset_import), functions)


def _ports(role: str, values: Iterable[ValueInfoProto]) -> tuple[Port, ...]:
    ports = []
    for value in values:
        with blame(f"{role} {value.name!r}"):
            ports.append(port(value))
    return tuple(ports)


def read_model(model: ModelProto, path: Path, request: Request) -> OnnxSource:
    graph, context, outputs = model.graph, _context(model, path), request.outputs
    wanted = tuple(dict.fromkeys((text(value.name) for value in graph.output) if outputs is None else outputs))
    require(wanted, "the graph has no outputs")
    require(all(wanted), "an output has no name")

    weights, stated = weights_and_nodes(graph, path)
    given = {*weights, *(text(value.name) for value in graph.input)}
    nodes = toposort(stated, given, wanted)
    needed = {*wanted, *(name for node in nodes for name in reads(node))}
    layers = read_layers(nodes, context)

    fed = (given if outputs is None else needed) - weights.keys()
    inputs = _ports("input", (value for value in graph.input if text(value.name) in fed))
    typed = {text(value.name): value for value in graph.output if value.type.tensor_type.elem_type}
    declared = _ports("output", (typed[name] for name in wanted if name in typed))
    weights = {name: weight for name, weight in weights.items() if name in needed}
    body = Body(tuple(x.name for x in inputs), wanted, layers, weights)
    return OnnxSource(inputs, {output.name: output for output in declared}, body, request.bound, outputs is not None)
