"""What a name in an ONNX graph can stand for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from ...ir import CompileError, Node
from ...ir.bounded import Bounded, as_bounded


@dataclass(frozen=True)
class Tensors:
    """A sequence."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class Nibbles:
    """A weight of 4-bit integers, held as int8. It can only be dequantised, which gives the same for either type."""

    node: Node


class Strings:
    """A classifier's labels, where they are text. They can only be left unread."""


Tensor: TypeAlias = Node | Bounded
# An optional is its element, or else None, like an input that is left out.
Value: TypeAlias = Tensor | Tensors | Nibbles | Strings | None


def kind_of(value: Value) -> str:
    if isinstance(value, Tensor):
        return f"of type {value.dtype}"
    if isinstance(value, Nibbles):
        return "of a 4-bit type"
    if isinstance(value, Strings):
        return "of type string"
    return "an empty optional" if value is None else "a sequence"


def any_tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise CompileError(f"only a tensor is supported here, and this is {kind_of(value)}")
    return value


def tensor(value: Value) -> Node:
    x = as_bounded(any_tensor(value))
    if x.open_axes:
        raise CompileError("only a tensor of fixed shape is supported here, and this one's depends on run-time data")
    return x.node


def nodes_in(values: Iterable[Value]) -> Iterator[Node]:
    for value in (value for value in values if not isinstance(value, Strings | None)):
        yield from value.items if isinstance(value, Tensors) else [value if isinstance(value, Node) else value.node]
