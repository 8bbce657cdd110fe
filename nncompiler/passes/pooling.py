"""Move pooling into the convolution before it, so that the larger image is never stored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ..ir import Array, Graph, Monoid, Node, TensorType
from ..ir.expr import Expr, greatest
from ..ir.graph import Layers, Operand
from ..ir.index import Index
from ..ir.ops import Constant, Conv, Elementwise, Select, Sliding, Window
from .rewrite import Uses, transform, with_inputs

_HALVING = Window(Monoid.MAX, (Sliding(), Sliding(), Sliding(2, 2), Sliding(2, 2)))


@dataclass(frozen=True)
class PooledConv(Conv):
    """A 2-D convolution that keeps only the greatest of each 2x2 block of pixels."""

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        return _HALVING.infer(super().infer(x, w))

    def evaluate(self, x: Array, w: Array) -> Array:
        return _HALVING.evaluate(super().evaluate(x, w))

    def element(self, index: Index, x: Operand, w: Operand) -> Expr:
        (sample, channel, row, column), plain = index, super().element
        cells = (plain((sample, channel, row * 2 + i, column * 2 + j), x, w) for i, j in product(range(2), repeat=2))
        return greatest(cells)


def pool_size(node: Node) -> int:
    """Along each axis of the image, how many of a convolution's pixels make one of its result."""
    return 2 if isinstance(node.op, PooledConv) else 1


def _is_uniform(node: Node, above: float = -np.inf) -> bool:
    """Whether it is a finite constant, greater than `above`, and the same for all pixels."""
    if not isinstance(node.op, Constant) or node.shape[2:] not in ((), (1, 1)):
        return False
    return bool(np.all((above < node.op.value) & (node.op.value < np.inf)))


def _rising_step(node: Node) -> list[Node]:
    """If `node` is a function that never falls as its input grows: its nodes from the last, and then that input."""
    match node:
        case Node(Elementwise("add" | "sub" | "max" | "min"), (x, bound)) if _is_uniform(bound):
            return [node, x]
        case Node(Elementwise("mul" | "div"), (x, factor)) if _is_uniform(factor, above=0):
            return [node, x]
        case Node(Select(), (Node(Elementwise("lt"), (x, Node(Constant(zero)))) as test, leak, kept)):
            is_leaky = leak.op == Elementwise("mul") and leak.inputs[0] is x and _is_uniform(leak.inputs[1], above=0)
            return [node, leak, test, x] if is_leaky and kept is x and zero.size == 1 and zero == 0 else []
    return []


def _conv_and_steps(pool: Node, graph: Graph) -> list[Node]:
    """The convolution that only `pool` reads, and the rising steps between them. A maximum commutes with those."""
    chain = [pool.inputs[0]]
    while step := _rising_step(chain[-1]):
        chain[-1:] = step
    readers = {pool, *chain}
    is_private = all(readers.issuperset(graph.users[node]) and node not in graph.results for node in chain)
    is_conv = type(chain[-1].op) is Conv and chain[-1].shape == chain[0].shape
    return chain[::-1] if is_private and is_conv else []


def fuse_max_pools(graph: Graph, *, pays: Callable[[Node, Node], bool]) -> Graph:
    """`pays` compares a PooledConv with the plain convolution, which needs a launch to pool it."""
    new: dict[Node, Node] = {}
    layers: dict[Node, Layers] = {}

    def fuse(old: Node, inputs: list[Node]) -> Node:
        new[old] = with_inputs(old, inputs)
        if old.op == _HALVING and (chain := _conv_and_steps(old, graph)):
            conv, *steps = chain
            assert isinstance(conv.op, Conv)
            pooled = {conv: PooledConv(conv.op.window, conv.op.groups)(*new[conv].inputs)}
            if pays(pooled[conv], new[conv]):
                for step in steps:
                    pooled[step] = step.op(*(pooled.get(x, new[x]) for x in step.inputs))
                layers.update({made: graph.layers.get(node, ()) for node, made in pooled.items()})
                new[old] = pooled[chain[-1]]
                layers[new[old]] = graph.layers_of([chain[-1], old])
        return new[old]

    result = transform(graph, fuse)
    return replace(result, layers={**result.layers, **layers})


def average_before_mixing(node: Node, uses: Uses) -> Node | None:
    """An average over pixels commutes with a 1x1 convolution, which then has fewer pixels to work on."""
    match node:
        case Node(
            Elementwise("div"), (Node(Window(Monoid.SUM, window), (Node(Conv() as op, (x, w)) as y,)) as sums, count)
        ):
            is_spatial = set(window[:2]) == set(op.window) == {Sliding()} and count.shape[:2] in ((), (1, 1))
            is_cheaper = sums.size < y.size and x.size <= 4 * y.size
            if is_spatial and is_cheaper and _is_average(count) and uses.is_private(y) and uses.is_private(sums):
                return op(sums.op(x) / count, w)
    return None


def _is_average(count: Node) -> bool:
    return isinstance(count.op, Constant) and count.dtype.kind == "f" and bool(np.all(count.op.value >= 1))
