"""Tensors in device memory, and the expressions that read and write them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from math import prod

from ..ir import Array, DType, Node, Shape, TensorType, require
from ..ir.expr import FALSE, TRUE, Expr, literal, walk
from ..ir.graph import Graph
from ..ir.index import ZERO, Affine, Atom, dot, row_major_strides
from ..ir.interpreter import interpret
from ..ir.ops import Input
from ..ir.sizes import Counter, Extent, high, is_live, low, symbols_of, typical
from ..ir.types import BOOL, INT32

ALIGNMENT = 256  # Every buffer starts at a multiple of this many bytes.
_MOST_ELEMENTS = (1 << 31) - (1 << 20)  # Kernels index with int, and may count a little past the end.
_FEWEST_LIVE = 64

Rearrange = Callable[[Node], Node]


@dataclass(frozen=True, eq=False)
class Weights(ABC):
    """A constant laid out for a kernel. The work is put off until the weights are written, and then done once."""

    value: Array

    @property
    @abstractmethod
    def type(self) -> TensorType: ...

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Equal for the same work on the same array, for as long as that array lives."""

    @abstractmethod
    def pieces(self) -> Iterator[Array]:
        """Its elements in row-major order, as any number of arrays."""


@dataclass(frozen=True, eq=False)
class PackedConstant(Weights):
    """Those that ops can make."""

    packing: Rearrange

    @cached_property
    def recipe(self) -> Graph:
        source = Input("", TensorType(self.value.dtype, self.value.shape))()
        return Graph({"": source}, {"": self.packing(source)})

    @property
    def type(self) -> TensorType:
        return self.recipe.outputs[""].type

    @cached_property
    def key(self) -> Hashable:
        return id(self.value), tuple(node.op for node in self.recipe.nodes)

    def pieces(self) -> Iterator[Array]:
        yield interpret(self.recipe, {"": self.value})[""]


class Space(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHTS = "weights"
    ARENA = "arena"
    IMAGE = "image"  # Over a segment of the weights. Only an argument lies there.


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of elements that is placed as a whole."""

    space: Space
    type: TensorType
    port: int = 0  # Which input or output.
    constant: Weights | None = None

    def __post_init__(self) -> None:
        require(self.length <= _MOST_ELEMENTS, f"a tensor of {self.type.bound} is too large for 32-bit indices")

    @cached_property
    def length(self) -> int:
        """The elements that it has room for. A load whose guard is false reads the first few, however few are live."""
        size = self.type.size
        return max(min(high(size), self.type.bound.size), _FEWEST_LIVE) if is_live(size) else size

    @property
    def readable(self) -> int:
        """The elements that are there in every run. A caller's array ends with its live extents."""
        return self.length if self.space is Space.ARENA else max(low(self.type.size), 0)

    @property
    def nbytes(self) -> int:
        return self.length * self.type.dtype.itemsize


def state_bytes(graph: Graph, output: str) -> int:
    """Of a buffer that can hold this output, and the input that it is in the next call."""
    sides = graph.outputs[output], graph.inputs[graph.state[output]]
    itemsize = 2 if output in graph.in_halves else sides[0].dtype.itemsize
    return max(Buffer(Space.INPUT, node.type).length for node in sides) * itemsize


def traffic(buffer: Buffer, address: Affine, width: int = 1) -> Extent:
    """The bytes that a launch moves at such an address: the whole buffer, a few rows of a table, or a trip's part."""
    if any(isinstance(symbol, Counter) for symbol in symbols_of(address.offset)):
        return prod(atom.extent for atom, _ in address.terms) * width * buffer.type.dtype.itemsize
    if any(isinstance(part, Load) for part in walk(address)):
        count = prod(atom.extent for atom in address.variables if isinstance(atom, Atom)) * width
        return min(count * buffer.type.dtype.itemsize, buffer.type.nbytes, key=typical)
    if buffer.type.rank == 1 and not is_live(buffer.type.size):  # Such as one parameter among many.
        return min((high(address.high) - low(address.low) + width) * buffer.type.dtype.itemsize, buffer.type.nbytes)
    return buffer.type.nbytes


@dataclass(frozen=True)
class Tensor:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Extent = 0

    @classmethod
    def over(cls, buffer: Buffer, order: Sequence[int] | None = None) -> "Tensor":
        """The whole of a buffer, with its axes in `order` from the outermost to the innermost."""
        shape = buffer.type.shape
        axes = list(range(len(shape)) if order is None else order)
        strides = row_major_strides([shape[axis] for axis in axes])
        return cls(buffer, shape, tuple(strides[axes.index(axis)] for axis in range(len(shape))))

    @classmethod
    def of(cls, constant: Weights) -> "Tensor":
        return cls.over(Buffer(Space.WEIGHTS, constant.type, constant=constant))

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -high(self.strides[axis])))

    def part(self, axis: int, start: Extent, shape: Shape) -> "Tensor":
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def address(self, index: Iterable[Affine]) -> Affine:
        return dot(index, self.strides) + self.offset

    def load(self, index: Iterable[Affine], when: Expr = TRUE) -> Expr:
        return load(self.buffer, self.address(index), when)

    def store(self, index: Iterable[Affine], value: Expr, when: Expr = TRUE) -> "Store":
        return Store(self.buffer, self.address(index), value, when)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """Where `guard` is false, nothing outside the buffer is touched and the value is arbitrary."""

    buffer: Buffer
    offset: Affine
    guard: Expr

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.type.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.offset, self.guard

    def rebuild(self, offset: Affine, guard: Expr) -> Expr:
        return load(self.buffer, offset, guard)


@dataclass(frozen=True, eq=False)
class WordLoad(Load):
    """Four bytes, or two halves, as one int32. The offset counts such words."""

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return INT32

    def rebuild(self, offset: Affine, guard: Expr) -> Expr:
        return literal(0, INT32) if guard is FALSE else WordLoad(self.buffer, offset, guard)


def table_of(value: Expr) -> Array | None:
    """The constant that this is an element of, if it is a load of one that lies as it came."""
    constant = value.buffer.constant if type(value) is Load and value.guard is TRUE else None
    return constant.value if isinstance(constant, PackedConstant) and len(constant.recipe.nodes) == 1 else None


def load(buffer: Buffer, offset: Affine, guard: Expr) -> Expr:
    return literal(0, buffer.type.dtype) if guard is FALSE else Load(buffer, offset, guard)


@dataclass(frozen=True, eq=False)
class Store(Expr):
    """Where `guard` is false, `value` is not even computed."""

    buffer: Buffer
    offset: Affine
    value: Expr
    guard: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.offset, self.value, self.guard

    def rebuild(self, offset: Affine, value: Expr, guard: Expr) -> Expr:
        return Store(self.buffer, offset, value, guard)

    def when(self, condition: Expr) -> "Store":
        return Store(self.buffer, self.offset, self.value, self.guard & condition)


@dataclass(frozen=True, eq=False)
class Symbol(Expr):
    """A value that a template holds in a variable: a vector, if `lane` is the lane variable."""

    name: str
    dtype: DType
    lane: Affine = ZERO

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.lane,)

    def rebuild(self, lane: Affine) -> Expr:
        if lane.terms:
            return Symbol(self.name, self.dtype, lane)
        name = f"{self.name}.s{lane.offset:x}"
        return Symbol(f"({name} != 0)" if self.dtype == BOOL else name, self.dtype)  # In a vector, true is -1.
