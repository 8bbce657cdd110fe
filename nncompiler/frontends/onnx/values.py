"""What a name in an ONNX graph can stand for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import ml_dtypes
import numpy as np

from ...ir import Array, CompileError, DType, Node, build, nn

_NARROW_INTEGERS = ("int2", "int4", "uint2", "uint4")
_NARROW_FLOATS = (
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)
WIDER: dict[DType, DType] = {  # For each narrow type, one that holds all its values.
    np.dtype(getattr(ml_dtypes, name)): np.dtype(wider)
    for names, wider in ((_NARROW_INTEGERS, np.int8), (_NARROW_FLOATS, np.float32))
    for name in names
}


@dataclass(frozen=True)
class TensorSequence:
    """ONNX's sequence type."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class Narrow:
    """A tensor of a type that no kernel computes in, such as bfloat16. `node` has the same values in a wider type."""

    node: Node
    dtype: DType


class Strings:
    """A classifier's labels, where they are text. They can only be left unread."""


# An optional is its element, or else None, like an input that is left out.
Value: TypeAlias = Node | TensorSequence | Narrow | Strings | None


def code_of(dtype: DType) -> str:
    """Six bits do not fill bytes evenly, so such floats are kept in eight."""
    return "float8_e4m3fn" if dtype.name.startswith("float6") else dtype.name


def weight(array: Array) -> Node | Narrow:
    if array.dtype not in WIDER:
        return build.constant(array)
    if WIDER[array.dtype].kind == "f":
        return Narrow(nn.widened_weights(code_of(array.dtype), array), array.dtype)
    return Narrow(build.constant(array, WIDER[array.dtype]), array.dtype)


def widened(value: Value) -> Value:
    return value.node if isinstance(value, Narrow) else value


def kind_of(value: Value) -> str:
    if isinstance(value, Node | Narrow):
        return f"of type {value.dtype}"
    if isinstance(value, Strings):
        return "of type string"
    return "an empty optional" if value is None else "a sequence"


def tensor(value: Value) -> Node:
    if not isinstance(value, Node):
        raise CompileError(f"only a tensor is supported here, and this is {kind_of(value)}")
    return value


def nodes_in(values: Iterable[Value]) -> Iterator[Node]:
    for value in (value for value in values if not isinstance(value, Strings | None)):
        yield from value.items if isinstance(value, TensorSequence) else [tensor(widened(value))]
