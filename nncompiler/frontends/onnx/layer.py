"""One ONNX node: checked against its operator's schema, and bound to the lowering for the model's opset."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto, defs, helper

from ...ir import CompileError, DType, Node, blame, require
from .operators import NEWEST_OPSET, OLDEST_OPSET, OPERATORS
from .operators.arguments import Lowering
from .tensors import DTYPES, decode, text, type_name

STANDARD_DOMAINS = ("", "ai.onnx")
_NAMES_SHOWN = 5
_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional


def names(field: Iterable[str]) -> tuple[str, ...]:
    """A node's inputs or outputs. One that is left out has an empty name, or is missing from the end."""
    given = list(map(text, field))
    while given and not given[-1]:
        given.pop()
    return tuple(given)


def label(node: NodeProto) -> str:
    return text(node.name) or " ".join([text(node.op_type), *names(node.output)[:1]])


def describe(node: NodeProto) -> str:
    """How a message refers to a node."""
    return f"node {label(node)!r} ({text(node.op_type)})" if node.name else f"node {label(node)!r}"


def _attribute_value(attribute: AttributeProto, model: Path) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | SparseTensorProto):
        return decode(value, model)
    return text(value) if isinstance(value, bytes) else value


@dataclass(frozen=True)
class Operator:
    """One version of an operator: what its schema allows, and how it is lowered."""

    schema: defs.OpSchema
    lowering: Lowering
    parameters: frozenset[str]
    defaults: Mapping[str, Any]
    dtypes: Sequence[frozenset[DType]]  # For each input; the last entry also serves any further ones.

    def check_arity(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        schema = self.schema
        require(schema.min_input <= len(inputs) <= schema.max_input, f"it cannot take {len(inputs)} input(s)")
        require(schema.min_output <= len(outputs) <= schema.max_output, f"it cannot give {len(outputs)} output(s)")
        for position in (position for position, name in enumerate(inputs) if not name):
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            require(formal.option == _OPTIONAL, f"its input {formal.name!r} is missing")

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


def _allowed_dtypes(formal: defs.OpSchema.FormalParameter) -> frozenset[DType]:
    return frozenset(dtype for code, dtype in DTYPES.items() if f"tensor({type_name(code)})" in formal.types)


def _schema(op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None


@cache
def _find_operator(domain: str, op_type: str, opset: int) -> Operator | str:
    """The operator, or else how to list it among the unsupported ones."""
    if domain not in STANDARD_DOMAINS:
        return f"{domain}.{op_type}"
    if op_type not in OPERATORS:
        return op_type
    schema, oldest = _schema(op_type, opset), _schema(op_type, OLDEST_OPSET)
    if schema is None:
        return f"{op_type}, which does not exist in opset {opset}"
    if not (oldest.since_version if oldest else 0) <= schema.since_version <= NEWEST_OPSET:
        return f"{op_type} as of opset {opset} (opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported)"
    entry = OPERATORS[op_type]
    lowering = entry[max(since for since in entry if since <= opset)] if isinstance(entry, Mapping) else entry
    parameters = frozenset(inspect.signature(lowering).parameters)
    defaults = {
        name: _attribute_value(formal.default_value, Path())
        for name, formal in schema.attributes.items()
        if formal.default_value.type and name in parameters
    }
    return Operator(schema, lowering, parameters, defaults, list(map(_allowed_dtypes, schema.inputs)))


@dataclass(frozen=True)
class Layer:
    """A node that is ready to lower. It holds no part of the protobuf."""

    label: str
    description: str
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    def lower(self, inputs: Sequence[Node | None]) -> dict[str, Node]:
        """The node's results by name."""
        dtypes = self.operator.dtypes
        for position, x in enumerate(inputs):
            if x is not None and x.dtype not in dtypes[min(position, len(dtypes) - 1)]:
                raise CompileError(f"its input {self.inputs[position]!r} cannot be of type {x.dtype}")
        try:
            results = self.operator.lowering(*inputs, **self.attributes)
        except MemoryError:
            raise CompileError("the constants that it needs do not fit in memory") from None
        results = [results] if isinstance(results, Node) else results
        require(len(results) >= len(self.outputs), f"its output {self.outputs[-1]!r} is not supported")
        return {name: result for name, result in zip(self.outputs, results, strict=False) if name}


def _read_layer(node: NodeProto, operator: Operator, model: Path) -> Layer:
    inputs, outputs = names(node.input), names(node.output)
    with blame(describe(node)):
        operator.check_arity(inputs, outputs)
        attributes = operator.read_attributes(node, model)
    if "outputs" in operator.parameters:
        attributes["outputs"] = len(outputs)
    return Layer(label(node), describe(node), operator, inputs, outputs, attributes)


def _list_unsupported(users: Mapping[str, Sequence[str]]) -> str:
    lines = ["these operators are not supported:"]
    for operator, labels in sorted(users.items()):
        more = f" and {len(labels) - _NAMES_SHOWN} more" if len(labels) > _NAMES_SHOWN else ""
        lines.append(f"  {operator}: {', '.join(map(repr, labels[:_NAMES_SHOWN]))}{more}")
    return "\n".join([*lines, "--outputs can cut the graph before them"])


def read_layers(nodes: Sequence[NodeProto], opset: int, model: Path) -> list[Layer]:
    """Bind each node to its operator, or refuse with a list of every operator that is not supported."""
    supported: list[tuple[NodeProto, Operator]] = []
    unsupported: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        operator = _find_operator(text(node.domain), text(node.op_type), opset)
        if isinstance(operator, Operator):
            supported.append((node, operator))
        else:
            unsupported[operator].append(label(node))
    require(not unsupported, _list_unsupported(unsupported))
    return [_read_layer(node, operator, model) for node, operator in supported]
