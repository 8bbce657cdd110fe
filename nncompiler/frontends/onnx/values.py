"""What a name in an ONNX graph can stand for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from ...ir import CompileError, Node


@dataclass(frozen=True)
class Tensors:
    """A sequence."""

    items: tuple[Node, ...]


Value: TypeAlias = Node | Tensors | None  # An optional is its element, or else None, like an input that is left out.


def kind_of(value: Value) -> str:
    if isinstance(value, Node):
        return f"of type {value.dtype}"
    return "an empty optional" if value is None else "a sequence"


def tensor(value: Value) -> Node:
    if not isinstance(value, Node):
        raise CompileError(f"only a tensor is supported here, and this is {kind_of(value)}")
    return value


def nodes_in(values: Iterable[Value]) -> Iterator[Node]:
    for value in values:
        yield from value.items if isinstance(value, Tensors) else filter(None, [value])
