"""One ONNX node, bound to a lowering or to a function's body."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, defs

from ...ir import CompileError, blame, require
from ...ir.bounded import Bounded, settle
from ...ir.measuring import Measurer
from ..common.refusals import refuse_unsupported
from .binding import Operator, find_operator
from .functions import detached, input_types, schema_function
from .operators import TAKES_ANY_TENSOR
from .operators.arguments import CUT, Lowering, NeedsValuesError
from .operators.control import Subgraph
from .operators.signatures import MEASURE
from .probing import lower_lifted
from .tensors import text
from .values import Value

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

    def measuring(self, measurer: Measurer) -> "Lowered":
        if not self.operator.signature or MEASURE not in self.operator.signature.keywords:
            return self
        return replace(self, attributes={**self.attributes, MEASURE: measurer.at(self.label)})

    def lower(self, inputs: Sequence[Value], subgraphs: Mapping[str, Subgraph]) -> dict[str, Value]:
        """The node's results by name."""
        self.operator.check_types(self.inputs, inputs)
        is_bounded = any(isinstance(x, Bounded) for x in inputs)
        try:
            if is_bounded and self.operator.schema.name not in TAKES_ANY_TENSOR:
                results = self._lower_bounded(inputs)
            else:
                results = self._lower_plain(inputs, subgraphs)
        except MemoryError:
            raise CompileError("the constants that it needs do not fit in memory") from None
        except CompileError as error:
            if is_bounded and CUT not in str(error):
                error.args = (f"{error}; {CUT}",)
            raise
        results = [settle(x) if isinstance(x, Bounded) else x for x in results]
        require(len(results) >= len(self.outputs), f"its output {self.outputs[-1]!r} is not supported")
        return {name: result for name, result in zip(self.outputs, results, strict=False) if name}

    def _apply(self, lowering: Lowering | None, inputs: Sequence[Value], **subgraphs: Subgraph) -> Sequence[Value]:
        assert lowering
        returned = lowering(*inputs, **{**self.attributes, **subgraphs})
        return returned if isinstance(returned, Sequence) else [returned]

    def _lower_plain(self, inputs: Sequence[Value], subgraphs: Mapping[str, Subgraph]) -> Sequence[Value]:
        """A size that is not known may yet have a bound, as the sum of a mask does."""
        try:
            return self._apply(self.operator.lowering, inputs, **subgraphs)
        except NeedsValuesError:
            if second := self.operator.bounded_lowering:
                with suppress(CompileError):
                    return self._apply(second, inputs)
            raise

    def _lower_bounded(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """Arithmetic on shapes is always lifted, because that is what keeps track of their elements."""
        lifted = partial(lower_lifted, partial(self._apply, self.operator.lowering), inputs)
        if self.operator.bounded_lowering is None:
            return lifted()
        if not any(isinstance(x, Bounded) and x.open_axes for x in inputs):
            with suppress(CompileError):
                return lifted()
        return self._apply(self.operator.bounded_lowering, inputs)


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
