"""One version of an operator: its schema, its lowering, and the checks that a node must pass to be bound to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

from onnx import AttributeProto, NodeProto, SparseTensorProto, TensorProto, defs, helper

from ...ir import CompileError, DType, Node, blame, require
from .functions import detached, has_body
from .operators import NEWEST_OPSETS, TABLES, find_lowering
from .operators.arguments import Lowering
from .operators.contrib import CONTRIB_OPERATORS, STANDARDIZED, schema_of
from .operators.signatures import ASSUMED, IGNORED, IGNORED_EVERYWHERE, Signature
from .tensors import DTYPES, NO_STRINGS, decode, text, type_name
from .values import Strings, TensorSequence, Value, kind_of

_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional
_VARIADIC = defs.OpSchema.FormalParameterOption.Variadic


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
        if isinstance(value, Node):
            return value.dtype in self.dtypes
        return self.takes_nothing if value is None else self.takes_sequence and isinstance(value, TensorSequence)


@dataclass(frozen=True)
class Operator:
    """One version of an operator: what its schema allows, and how it is lowered."""

    schema: defs.OpSchema
    lowering: Lowering | None  # With none, it is expanded from the function body in its schema.

    @cached_property
    def signature(self) -> Signature | None:
        return Signature.of(self.lowering) if self.lowering else None

    @cached_property
    def attributes_read(self) -> frozenset[str]:
        attributes = frozenset(self.schema.attributes)
        return attributes.intersection(self.signature.keywords) if self.signature else attributes

    @cached_property
    def inputs_read(self) -> int:
        if self.signature is None or (self.signature.is_variadic and self.schema.inputs[-1].option == _VARIADIC):
            return self.schema.max_input
        return min(len(self.signature.positional), self.schema.max_input)

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        values = {name: self.schema.attributes[name].default_value for name in self.attributes_read}
        return {name: _attribute_value(value, Path()) for name, value in values.items() if value.type}

    @cached_property
    def formals(self) -> Sequence[Formal]:
        """The last also serves any further inputs."""
        return list(map(Formal.read, self.schema.inputs))

    def check_arity(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        schema = self.schema
        if unread := [name for name in inputs[self.inputs_read :] if name]:
            raise CompileError(f"it cannot take {len(inputs)} input(s): {unread[0]!r} would not be read")
        require(schema.min_output <= len(outputs) <= schema.max_output, f"it cannot give {len(outputs)} output(s)")
        for position in (position for position, name in enumerate(inputs) if not name):
            formal = schema.inputs[min(position, len(schema.inputs) - 1)]
            require(formal.option == _OPTIONAL, f"its input {formal.name!r} is missing")

    def check_types(self, inputs: Sequence[str], values: Sequence[Value]) -> None:
        for position, value in enumerate(values):
            if isinstance(value, Strings):
                raise CompileError(f"its input {inputs[position]!r}: {NO_STRINGS}")
            if not self.formals[min(position, len(self.formals) - 1)].takes(value):
                raise CompileError(f"its input {inputs[position]!r} cannot be {kind_of(value)}")

    def read_attributes(self, node: NodeProto, model: Path) -> dict[str, Any]:
        values = dict(self.defaults)
        for attribute in node.attribute:
            name = text(attribute.name)
            with blame(f"attribute {name!r}"):
                require(not attribute.ref_attr_name, "it is not supported")
                if name in self.attributes_read:
                    values[name] = self._read_attribute(attribute, model)
                else:
                    self._require_harmless(attribute, model)
        for name in sorted(self.attributes_read - values.keys()):
            require(not self.schema.attributes[name].required, f"attribute {name!r} is missing")
        return values

    def keywords(self, attributes: Mapping[str, Any], inputs: int, outputs: int) -> dict[str, Any]:
        """Everything that the lowering gets by name. It may need an attribute that the schema leaves optional."""
        keywords = dict(attributes)
        if self.signature:
            keywords |= {"outputs": outputs} if "outputs" in self.signature.keywords else {}
            for name in self.signature.required(inputs):
                require(name in keywords, f"attribute {name!r} is missing")
        return keywords

    def _read_attribute(self, attribute: AttributeProto, model: Path) -> Any:
        kind = cast(Any, self.schema.attributes[attribute.name].type)  # An enum, but not to onnx's type stubs.
        require(attribute.type == kind.value, f"its type must be {kind.name}")
        if self.signature and self.signature.keywords[attribute.name].annotation is bool:
            require(attribute.i in (0, 1), f"it must be 0 or 1, not {attribute.i}")
        return _attribute_value(attribute, model)

    def _require_harmless(self, attribute: AttributeProto, model: Path) -> None:
        name, schema = text(attribute.name), self.schema
        if (value := ASSUMED.get(schema.name, {}).get(name)) is not None:
            is_plain = attribute.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING)
            require(is_plain and _attribute_value(attribute, model) == value, f"only {value!r} is supported")
        elif name not in (*IGNORED.get(schema.name, ()), *IGNORED_EVERYWHERE):
            require(name in schema.attributes, f"version {schema.since_version} of the operator does not have it")
            raise CompileError(NO_STRINGS if attribute.type == AttributeProto.STRINGS else "it is not supported")


def _schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):  # The latter for an opset that is no C int.
        return None


@cache
def find_operator(domain: str, op_type: str, opset: int) -> Operator | str:
    """The operator, or else how to list it among the unsupported ones."""
    schema, name = _schema(domain, op_type, opset), f"{domain}.{op_type}" if domain else op_type
    if schema is None and (standard := STANDARDIZED.get((domain, op_type))):
        return find_operator("", *standard)
    if schema is None and (lowering := CONTRIB_OPERATORS.get((domain, op_type))):
        return Operator(schema_of(op_type, lowering), lowering)
    if op_type not in TABLES.get(domain, {}):
        return Operator(schema, None) if schema and has_body(schema, opset) else name
    if schema is None:
        return f"{name}, which does not exist in opset {opset}"
    if schema.since_version > NEWEST_OPSETS[domain]:
        return f"{name} as of opset {opset} (opsets up to {NEWEST_OPSETS[domain]} are supported)"
    return Operator(schema, find_lowering(domain, op_type, opset))
