"""One ONNX node: checked against its operator's schema, and bound to a lowering or to a function's body."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias, cast

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    defs,
    helper,
)

from ...ir import CompileError, DType, blame, require
from ...ir.bounded import Bounded, settle
from .functions import detached, has_body, input_types, schema_function
from .operators import BOUNDED_OPERATORS, NEWEST_OPSET, OLDEST_OPSET, OPERATORS, TAKES_ANY_TENSOR
from .operators.arguments import CUT, Lowering, NeedsValuesError
from .operators.contrib import CONTRIB_OPERATORS, schema_of
from .operators.control import Subgraph
from .probing import lower_lifted
from .tensors import DTYPES, decode, text, type_name
from .values import Tensor, Tensors, Value, kind_of

_NAMES_SHOWN = 5
_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional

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
    versions: dict[str, int] = {}
    for entry in imports:
        first = versions.setdefault(domain(entry.domain), entry.version)
        is_clear = first == entry.version or domain(entry.domain)
        require(is_clear, f"it names several standard opsets: {sorted([first, entry.version])}")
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


def _attribute_value(attribute: AttributeProto, model: Path) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | SparseTensorProto):
        return decode(value, model)
    if attribute.type in (AttributeProto.GRAPH, AttributeProto.TYPE_PROTO):
        return detached(value)
    if attribute.type == AttributeProto.STRINGS:
        return list(map(text, value))
    return text(value) if isinstance(value, bytes) else value


@dataclass(frozen=True)
class Formal:
    """What a schema allows as one input."""

    dtypes: frozenset[DType]
    takes_sequence: bool
    takes_nothing: bool

    @classmethod
    def read(cls, formal: defs.OpSchema.FormalParameter) -> "Formal":
        types = {name.removeprefix("optional(").rstrip(")") for name in formal.types}
        return cls(
            frozenset(dtype for code, dtype in DTYPES.items() if f"tensor({type_name(code)}" in types),
            takes_sequence=any(name.startswith("seq(") for name in types),
            takes_nothing=formal.option == _OPTIONAL or any(name.startswith("optional(") for name in formal.types),
        )

    def takes(self, value: Value) -> bool:
        if isinstance(value, Tensor):
            return value.dtype in self.dtypes
        return self.takes_nothing if value is None else self.takes_sequence and isinstance(value, Tensors)


@dataclass(frozen=True)
class Operator:
    """One version of an operator: what its schema allows, and how it is lowered."""

    schema: defs.OpSchema
    lowering: Lowering | None  # With none, it is expanded from the function body in its schema.
    parameters: frozenset[str]
    defaults: Mapping[str, Any]

    @cached_property
    def formals(self) -> Sequence[Formal]:
        """The last also serves any further inputs."""
        return list(map(Formal.read, self.schema.inputs))

    def check_arity(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        schema = self.schema
        require(len(inputs) <= schema.max_input, f"it cannot take {len(inputs)} input(s)")
        require(schema.min_output <= len(outputs) <= schema.max_output, f"it cannot give {len(outputs)} output(s)")
        for position in (position for position, name in enumerate(inputs) if not name):
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            require(formal.option == _OPTIONAL, f"its input {formal.name!r} is missing")

    def check_types(self, inputs: Sequence[str], values: Sequence[Value]) -> None:
        for position, value in enumerate(values):
            if not self.formals[min(position, len(self.formals) - 1)].takes(value):
                raise CompileError(f"its input {inputs[position]!r} cannot be {kind_of(value)}")

    def read_attributes(self, node: NodeProto, model: Path) -> dict[str, Any]:
        formals, values = self.schema.attributes, dict(self.defaults)
        for attribute in node.attribute:
            name = text(attribute.name)
            with blame(f"attribute {name!r}"):
                require(name in formals, f"version {self.schema.since_version} of the operator does not have it")
                require(name in self.parameters and not attribute.ref_attr_name, "it is not supported")
                kind = cast(Any, formals[name].type)  # An enum, but not to onnx's type stubs.
                require(attribute.type == kind.value, f"its type must be {kind.name}")
                values[name] = _attribute_value(attribute, model)
        for name, formal in formals.items():
            require(name in values or not formal.required, f"attribute {name!r} is missing")
        return values


def _schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):  # The latter for an opset that is no C int.
        return None


def _lowered_by(lowering: Lowering, schema: defs.OpSchema) -> Operator:
    signature = inspect.signature(lowering).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values())
    parameters = frozenset(signature).union(schema.attributes if takes_any else ())
    defaults = {
        name: _attribute_value(formal.default_value, Path())
        for name, formal in schema.attributes.items()
        if formal.default_value.type and name in parameters
    }
    return Operator(schema, lowering, parameters, defaults)


@cache
def _find_operator(domain: str, op_type: str, opset: int) -> Operator | str:
    """The operator, or else how to list it among the unsupported ones."""
    schema = _schema(domain, op_type, opset)
    if schema is None and (lowering := CONTRIB_OPERATORS.get((domain, op_type))):
        return _lowered_by(lowering, schema_of(op_type, lowering))
    if domain or op_type not in OPERATORS:
        if schema and has_body(schema, opset):
            return Operator(schema, None, frozenset(schema.attributes), {})
        return f"{domain}.{op_type}" if domain else op_type
    if schema is None:
        return f"{op_type}, which does not exist in opset {opset}"
    oldest = _schema(domain, op_type, OLDEST_OPSET)
    if not (oldest.since_version if oldest else 0) <= schema.since_version <= NEWEST_OPSET:
        return f"{op_type} as of opset {opset} (opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported)"
    entry = OPERATORS[op_type]
    lowering = entry[max(since for since in entry if since <= opset)] if isinstance(entry, Mapping) else entry
    return _lowered_by(lowering, schema)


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
            if second := BOUNDED_OPERATORS.get(self.operator.schema.name):
                with suppress(CompileError):
                    return self._apply(second, inputs)
            raise

    def _lower_bounded(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """Arithmetic on shapes is always lifted, because that is what keeps track of their elements."""
        lifted = partial(lower_lifted, partial(self._apply, self.operator.lowering), inputs)
        if self.operator.schema.name not in BOUNDED_OPERATORS:
            return lifted()
        if not any(isinstance(x, Bounded) and x.open_axes for x in inputs):
            with suppress(CompileError):
                return lifted()
        return self._apply(BOUNDED_OPERATORS[self.operator.schema.name], inputs)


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
            attributes = callee.read_attributes(node, context.path)
        if callee.lowering:
            attributes |= {"outputs": len(outputs)} if "outputs" in callee.parameters else {}
            return Lowered(label(node), describe(node), inputs, outputs, context, callee, attributes)
    return Call(label(node), describe(node), inputs, outputs, context, detached(node), callee)


def _list_unsupported(users: Mapping[str, Sequence[str]]) -> str:
    lines = ["these operators are not supported:"]
    for operator, labels in sorted(users.items()):
        more = f" and {len(labels) - _NAMES_SHOWN} more" if len(labels) > _NAMES_SHOWN else ""
        lines.append(f"  {repr(operator)[1:-1]}: {', '.join(map(repr, labels[:_NAMES_SHOWN]))}{more}")
    return "\n".join([*lines, "--outputs can cut the graph before them"])


def read_layers(nodes: Sequence[NodeProto], context: Context) -> list[Layer]:
    """Bind each node to its operator, or refuse with a list of every operator that is not supported."""
    supported: list[tuple[NodeProto, FunctionProto | Operator]] = []
    unsupported: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        home, name = domain(node.domain), text(node.op_type)
        local = context.functions.get((home, name, text(node.overload)))
        callee = local or _find_operator(home, name, context.opsets.get(home, 0))
        if isinstance(callee, str):
            unsupported[callee].append(label(node))
        else:
            supported.append((node, callee))
    require(not unsupported, _list_unsupported(unsupported))
    return [_read_layer(node, callee, context) for node, callee in supported]
