"""One ONNX node, bound to a lowering or to a function's body."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, defs

from ...ir import CompileError, blame, require
from ...ir.graph import postorder
from ...ir.live import symbols_in
from ...ir.measuring import Measurer, UnboundedError
from ...ir.sizes import Measured
from ..common.refusals import refuse_unsupported
from .binding import Operator, find_operator
from .functions import detached, input_types, schema_function
from .operators.arguments import CUT, NeedsValuesError, depends_on_data
from .operators.control import Subgraph
from .operators.signatures import MEASURE
from .operators.sizes import with_measured_sizes
from .tensors import text
from .values import Value, nodes_in

FunctionKey: TypeAlias = tuple[str, str, str]  # Domain, name and overload.


@dataclass(frozen=True)
class Context:
    """What the nodes of a graph are read against."""

    path: Path
    opsets: Mapping[str, int]  # By domain.
    functions: Mapping[FunctionKey, FunctionProto]


def domain(name: str) -> str:
    """The standard domain has two names."""
    return "" if name == "ai.onnx" else text(name)


def opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """A merged model may list a domain twice. The last entry counts, as in onnxruntime."""
    versions = {domain(entry.domain): entry.version for entry in imports}
    opset, newest = versions.get("", 0), defs.onnx_opset_version()
    require(opset <= newest, f"it uses opset {opset}, and the installed onnx package knows opsets up to {newest}")
    return versions


def names(field: Iterable[str]) -> tuple[str, ...]:
    """A node's inputs or outputs. One that is left out has an empty name, or is missing from the end."""
    given = list(map(text, field))
    while given and not given[-1]:
        given.pop()
    return tuple(given)


def label(node: NodeProto) -> str:
    outputs = [name for name in names(node.output) if name]
    return text(node.name) or " ".join([text(node.op_type), *outputs[:1]])


def describe(node: NodeProto) -> str:
    """How a message refers to a node."""
    return f"node {label(node)!r} ({text(node.op_type)})" if node.name else f"node {label(node)!r}"


def _with_cause(error: CompileError, inputs: Sequence[Value]) -> CompileError:
    """A layer may refuse only because an extent is measured. One that the caller gives as a number can be fixed."""
    sources = [symbol.source for x in nodes_in(inputs) for symbol in symbols_in(x) if isinstance(symbol, Measured)]
    if given := [source for source in sources if all(x.dtype.kind in "iu" for x in postorder([source]))]:
        return depends_on_data(given, f"{error}; a size here ")
    return CompileError(f"{error}; a size here depends on run-time data; {CUT}") if sources else error


@dataclass(frozen=True, eq=False)
class Layer:
    """A node that is ready to lower. It holds no part of the parsed file, only copies."""

    label: str
    description: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    context: Context


@dataclass(frozen=True, eq=False)
class Lowered(Layer):
    """A node whose operator is in our table."""

    operator: Operator
    attributes: Mapping[str, Any]

    @property
    def subgraphs(self) -> dict[str, GraphProto]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, GraphProto)}

    def lower(self, inputs: Sequence[Value], subgraphs: Mapping[str, Subgraph], measurer: Measurer) -> dict[str, Value]:
        """The node's results by name."""
        operator, measure = self.operator, measurer.at(self.label)
        assert operator.lowering and operator.signature
        operator.check_types(self.inputs, inputs)
        keywords = {**self.attributes, **subgraphs} | (
            {MEASURE: measure} if MEASURE in operator.signature.keywords else {}
        )
        try:
            inputs = with_measured_sizes(operator.schema.name, inputs, measure)
            returned = operator.lowering(*inputs, **keywords)
        except MemoryError:
            raise CompileError("the constants that it needs do not fit in memory") from None
        except UnboundedError as error:
            advice = "no bound follows from the graph: add --bound N, the most that it may reach"
            raise depends_on_data([error.source], f"{error} ", f", and {advice}") from None
        except NeedsValuesError:
            raise
        except CompileError as error:
            raise _with_cause(error, inputs) from None
        results = returned if isinstance(returned, Sequence) else [returned]
        require(len(results) >= len(self.outputs), f"its output {self.outputs[-1]!r} is not supported")
        return {name: result for name, result in zip(self.outputs, results, strict=False) if name}


@dataclass(frozen=True, eq=False)
class Call(Layer):
    """A node that stands for a function: one of the model's own, or the definition of a standard operator."""

    node: NodeProto
    callee: FunctionProto | Operator

    @property
    def is_standard(self) -> bool:
        return isinstance(self.callee, Operator)

    def function(self, inputs: Sequence[Value]) -> FunctionProto:
        if isinstance(self.callee, FunctionProto):
            return self.callee
        self.callee.check_types(self.inputs, inputs)
        opset = self.context.opsets[domain(self.node.domain)]
        return schema_function(self.callee.schema, opset, self.node, input_types(inputs))


def _read_layer(node: NodeProto, callee: FunctionProto | Operator, context: Context) -> Layer:
    inputs, outputs = names(node.input), names(node.output)
    if isinstance(callee, Operator):
        inputs += ("",) * (callee.schema.min_input - len(inputs))
        with blame(describe(node)):
            callee.check_arity(inputs, outputs)
            keywords = callee.keywords(callee.read_attributes(node, context.path), len(inputs), len(outputs))
        if callee.lowering:
            return Lowered(label(node), describe(node), inputs, outputs, context, callee, keywords)
    return Call(label(node), describe(node), inputs, outputs, context, detached(node), callee)


def read_layers(nodes: Sequence[NodeProto], context: Context) -> list[Layer]:
    """Bind each node to its operator, or refuse with a list of every operator that is not supported."""
    supported: list[tuple[NodeProto, FunctionProto | Operator]] = []
    unsupported: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        home, name = domain(node.domain), text(node.op_type)
        local = context.functions.get((home, name, text(node.overload)))
        callee = local or find_operator(home, name, context.opsets.get(home, 0))
        if isinstance(callee, str):
            unsupported[repr(callee)[1:-1]].append(label(node))  # With control characters escaped.
        else:
            supported.append((node, callee))
    refuse_unsupported("operators", unsupported)
    return [_read_layer(node, callee, context) for node, callee in supported]
