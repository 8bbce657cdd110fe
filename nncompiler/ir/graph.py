"""Ops, the immutable nodes that apply them, and graphs."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from .expr import TRUE, Expr
from .index import Affine, Index
from .sizes import Measured
from .types import Array, DType, Shape, TensorType


@dataclass(frozen=True)
class Operand:
    """An op's view of one of its inputs while a kernel is being generated."""

    type: TensorType
    read: Callable[[Index, Expr], Expr]

    def __call__(self, index: Iterable[Affine], when: Expr = TRUE) -> Expr:
        """The element at `index`. Where `when` is false the index may be out of range and the value is arbitrary."""
        return self.read(tuple(index), when)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


@dataclass(frozen=True)
class Op:
    """A primitive operation. Its attributes are its dataclass fields, and each method takes one argument per input."""

    def infer(self, *types: Any, **_: Any) -> TensorType:
        """The type of the result. Raises CompileError for inputs that the op does not take."""
        raise NotImplementedError

    def evaluate(self, *arrays: Any, **_: Any) -> Array:
        """The op's meaning in NumPy, which folds constants and checks kernels."""
        raise NotImplementedError

    def element(self, index: Index, /, *operands: Any, **_: Any) -> Expr:
        """The op's meaning for one element of the result, from which a plain kernel is generated."""
        raise NotImplementedError

    def carry(self, node: "Node", position: int, axis: int) -> int | None:
        """The result axis that `axis` of input `position` becomes, if the op treats each slice along it alone."""
        return None

    def __call__(self, *inputs: "Node") -> "Node":
        return Node(self, inputs, self.infer(*(node.type for node in inputs)))


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One tensor. Nodes compare by identity, and their arithmetic operators broadcast as NumPy's do."""

    op: Op
    inputs: tuple["Node", ...]
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> int:
        return self.type.size

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type}>"

    if TYPE_CHECKING:  # The builder is defined in terms of nodes, and gives them these.

        def __add__(self, other: "Node | float") -> "Node": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__


def postorder(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes that `roots` depend on, inputs first, stopping short of `known` ones."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return order


def _by_depth(order: list[Node]) -> list[Node]:
    depths: dict[Node, int] = {}
    for node in order:
        depths[node] = max((depths[x] + 1 for x in node.inputs), default=0)
    return sorted(order, key=depths.__getitem__)


Layers: TypeAlias = tuple[str, ...]
KEY = "(random key)"  # The input, and the output that feeds it, from which random operators draw: three uint32.


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from named inputs to named outputs. `layers` tells which source layers each node came from.

    `measures` has the int32 scalar behind each extent that depends on data. They come first among the `nodes`, so
    each is known before a node needs it. `state` names, for some outputs, the input that each is in the next call.
    """

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    layers: Mapping[Node, Layers] = field(default_factory=dict)
    measures: Mapping[Measured, Node] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    in_place: frozenset[str] = frozenset()  # Those of `state` that are their input, or append to it. A pass finds them.
    in_halves: frozenset[str] = frozenset()  # Those of `in_place` that every plan stores in 16 bits.
    is_training: bool = False  # Whether it is a whole step: a forward pass, its gradients and an update.

    def rebuilt(self, new: Mapping[Node, Node], layers: Mapping[Node, Layers]) -> "Graph":
        """The same function, of and to the `new` nodes that replace its own."""
        return replace(
            self,
            inputs={name: new[node] for name, node in self.inputs.items()},
            outputs={name: new[node] for name, node in self.outputs.items()},
            measures={symbol: new[node] for symbol, node in self.measures.items()},
            layers=layers,
        )

    @property
    def roots(self) -> list[Node]:
        return [*self.measures.values(), *self.outputs.values()]

    @cached_property
    def nodes(self) -> list[Node]:
        """Every input and every node that an output needs, in an order in which they can be computed.

        In training each comes as early as it can. A parameter's gradient then finds what it reads in the cache, and
        lets that go.
        """
        order = postorder([*self.inputs.values(), *self.roots])
        return _by_depth(order) if self.is_training else order

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The distinct nodes that read each node, in the order of `nodes`."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @cached_property
    def results(self) -> frozenset[Node]:
        return frozenset(self.roots)

    def layers_of(self, nodes: Iterable[Node]) -> Layers:
        return tuple(dict.fromkeys(layer for node in nodes for layer in self.layers.get(node, ())))

    def describe(self, node: Node) -> str:
        """How a message refers to a node."""
        layers = self.layers_of([node])
        return f"layer {layers[0]!r}" if layers else repr(node)
