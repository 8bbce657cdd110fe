"""The ops that fusion makes. Each is defined by its decomposition into primitives, so none is ever saved."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import product
from math import inf
from typing import ClassVar

from . import build, nn
from .expr import Expr, call
from .graph import Graph, Node, Operand
from .index import Index
from .interpreter import interpret
from .ops import Band, Contraction, Conv, Input, Sliding, Window
from .scalar import Monoid
from .sizes import Extent, typical
from .types import FLOAT32, Array, Shape, TensorType


@dataclass(frozen=True)
class Fused(Contraction):
    """A product and the work around it. Its type and its meaning follow from `decompose`."""

    def decompose(self, *inputs: Node) -> Node:
        raise NotImplementedError

    def decomposition(self, *types: TensorType) -> Graph:
        inputs = {str(number): Input(str(number), type)() for number, type in enumerate(types)}
        return Graph(inputs, {"": self.decompose(*inputs.values())})

    def infer(self, *types: TensorType) -> TensorType:
        return self.decomposition(*types).outputs[""].type

    def evaluate(self, *arrays: Array) -> Array:
        graph = self.decomposition(*(TensorType(x.dtype, x.shape) for x in arrays))
        return interpret(graph, dict(zip(graph.inputs, arrays, strict=True)))[""]


@dataclass(frozen=True)
class PooledConv(Fused, Conv):
    """A 2-D convolution that keeps one value for each block of pixels. A subclass may pool in another way."""

    pool_size = 2
    monoid: ClassVar[Monoid] = Monoid.MAX

    @classmethod
    def pooling(cls) -> Window:
        return Window(cls.monoid, (Sliding(), Sliding(), *[Sliding(cls.pool_size, cls.pool_size)] * 2))

    def decompose(self, *inputs: Node) -> Node:
        return self.pooling()(Conv(self.window, self.groups)(*inputs))

    def pool(self, values: Iterable[Expr]) -> Expr:
        return reduce(partial(call, self.monoid.value), values)

    def element(self, index: Index, x: Operand, w: Operand) -> Expr:
        (sample, channel, row, column), size = index, self.pool_size
        pixels = ((row * size + i, column * size + j) for i, j in product(range(size), repeat=2))
        return self.pool(Conv.element(self, (sample, channel, *pixel), x, w) for pixel in pixels)


@dataclass(frozen=True)
class Attention(Fused):
    """softmax(scores(scale * queries @ keys, *extras)) @ values, with the softmax along the last axis.

    `scores` is a graph of pointwise ops and of reshapes that keep the last two axes. Its first input is the product,
    and the others, such as masks, are the node's inputs from the fourth on. A `band` masks its result.
    Kernels may then skip the keys outside, so a NaN among their values need not reach the query.
    """

    factors = 3
    shape: Shape
    scale: float
    drops_nan: bool  # Whether a row of weights that would be NaN, as a wholly masked one is, becomes zeros.
    scores: Graph = field(repr=False)
    window: int | None = None  # That of its band, if it has one.

    def band(self, keys: Extent) -> Band | None:
        return None if self.window is None else Band(self.shape[-2], keys, self.window)

    @staticmethod
    def is_large(queries: int, keys: int) -> bool:
        """Otherwise the scores are too few to matter."""
        return min(typical(queries), typical(keys)) >= 8

    def decompose(self, *inputs: Node) -> Node:
        queries, keys, values = (build.cast(x, FLOAT32) for x in inputs[:3])
        dots = build.cast(build.matmul(queries, keys) * self.scale, inputs[0].dtype)
        new = dict(zip(self.scores.inputs.values(), (dots, *inputs[3:]), strict=True))
        for node in self.scores.nodes[len(new) :]:
            new[node] = node.op(*(new[x] for x in node.inputs))
        scores = build.reshape(build.cast(new[self.scores.outputs[""]], FLOAT32), (*self.shape[:-1], keys.shape[-1]))
        if band := self.band(keys.shape[-1]):
            scores = build.where(band(), scores, -inf)
        weights = nn.softmax(scores, [-1])
        weights = build.where(nn.is_nan(weights), 0, weights) if self.drops_nan else weights
        return build.cast(build.matmul(weights, values), inputs[2].dtype)
