"""The bodies of ONNX functions: those that a model defines, and those in the schemas of standard operators."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from ...ir import CompileError, Node, Port, require
from ...ir.sizes import is_live
from .values import Value

M = TypeVar("M", bound=Message)


def detached(message: M) -> M:
    """A copy, because any part of a parsed file keeps all of it in memory."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _body_opsets(schema: defs.OpSchema, opset: int) -> tuple[list[int], list[int]]:
    """The opsets up to `opset` for which a schema has a fixed body, and those for which it can write one."""
    untyped = cast(Any, schema)  # onnx's type stubs lack most of what concerns functions.
    fixed, written = untyped.function_opset_versions, untyped.context_dependent_function_opset_versions
    return [since for since in fixed if since <= opset], [since for since in written if since <= opset]


def has_body(schema: defs.OpSchema, opset: int) -> bool:
    return any(_body_opsets(schema, opset))


def input_types(inputs: Iterable[Value]) -> tuple[Port | None, ...]:
    """A live extent is left open, so that the body serves its whole range."""

    def port(x: Node) -> Port:
        return Port("", x.dtype, tuple(None if is_live(extent) else extent for extent in x.shape))

    return tuple(port(value) if isinstance(value, Node) else None for value in inputs)


def _type_proto(type: Port | None) -> TypeProto:
    if type is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), type.shape)


def schema_function(schema: defs.OpSchema, opset: int, node: NodeProto, types: Sequence[Port | None]) -> FunctionProto:
    """The newest body that `opset` allows, for this node and these types of input."""
    (fixed, written), untyped = _body_opsets(schema, opset), cast(Any, schema)
    try:
        if max(fixed, default=0) > max(written, default=0):
            body = untyped.get_function_with_opset_version(max(fixed))
        else:
            serialized = [_type_proto(type).SerializeToString() for type in types]
            body = untyped.get_context_dependent_function_with_opset_version(
                max(written), node.SerializeToString(), serialized
            )
    except Exception as error:  # Each kind of C++ exception arrives as another class.
        raise CompileError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    function = FunctionProto.FromString(body)
    require(function.node, "ONNX does not define it for these inputs and attributes")
    for name, formal in schema.attributes.items():
        if formal.default_value.type:
            function.attribute_proto.append(formal.default_value)
            function.attribute_proto[-1].name = name
    return function


def _bind(node: NodeProto, attributes: Mapping[str, AttributeProto], absent: frozenset[str]) -> None:
    for position, name in enumerate(node.input):
        if name in absent:
            node.input[position] = ""
    for attribute in list(node.attribute):
        name, reference = attribute.name, attribute.ref_attr_name
        if not reference:
            for inner in attribute.g.node:
                _bind(inner, attributes, absent - {value.name for value in attribute.g.input})
        elif reference in attributes:
            attribute.CopyFrom(attributes[reference])
            attribute.name = name
        else:
            node.attribute.remove(attribute)


def instantiate(function: FunctionProto, call: NodeProto, is_given: Sequence[bool]) -> list[NodeProto]:
    """The function's nodes with the call's attributes filled in, and without the inputs that the call leaves out."""
    attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    given = {name for name, is_there in zip(function.input, is_given, strict=False) if is_there}
    nodes = list(map(detached, function.node))
    for node in nodes:
        _bind(node, attributes, frozenset(function.input) - given)
    return nodes
