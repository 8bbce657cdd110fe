"""A convolution and the pointwise one after it as one tensor-core kernel, which stores nothing between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

from ...ir import Node, Precision
from ...ir.ops import Conv
from ...targets import Target
from ..builder import KernelBuilder
from ..multiplies import Edges, Gemm
from ..multiplies.paired import BackToBackMultiply, DepthwiseMultiply
from ..multiplies.tensor import TensorMultiply
from ..samples import Resize
from .algorithm import Algorithm
from .loaders import loader_for
from .sliding import Depthwise

_MOST_TAPS = 49


@dataclass(frozen=True)
class Pair(Algorithm):
    """It computes `first` and its epilogue on the way to `node`. They are the group of its builder's `producer`."""

    first: Node
    multiply: TensorMultiply

    def first_gemm(self, first: Node, node: Node) -> Gemm | None:
        """The product that `multiply` starts with, for these nodes, if it can serve them."""
        return loader_for(first, self.multiply.precision).gemm

    def resized(self, resize: Resize, target: Target) -> Self | None:
        first, node = resize(self.first), resize(self.node)
        multiply = self.multiply.resized(gemm, target) if (gemm := self.first_gemm(first, node)) else None
        return type(self)(node, first, multiply) if multiply else None

    def seconds(self, target: Target) -> float:
        return self.multiply.seconds(target)

    def _launch(self, builder: KernelBuilder, template: str, stem: str, how: str, last: Edges, **context: Any) -> None:
        """`last` are the edges of the product whose result is stored."""
        tile = self.multiply
        context |= {"tile": tile, "result": lambda split, *place: last.c(*place)}
        context |= {"ptx": tile.unit.ptx, "registers": tile.registers}
        builder.launch(f"contraction/{template}", tile.grid, stem, how, **context)


@dataclass(frozen=True)
class Separable(Pair):
    """A depthwise convolution fills the left tiles of the product, which would otherwise be copied."""

    name = "depthwise+gemm"
    multiply: DepthwiseMultiply

    @classmethod
    def after(cls, first: Node, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        op, x = first.op, first.inputs[0]
        if not (type(op) is Conv and op.groups == x.shape[1] == first.shape[1] and prod(op.kernel) <= _MOST_TAPS):
            return
        gemm, taps = replace(loader_for(node, precision).gemm, a_size=x.size), prod(op.kernel)
        for pixels in (count for count in (1, 2, 4) if first.shape[-1] % count == 0):
            inputs = prod(op.kernel[:-1]) * len(Depthwise(first, op, precision, pixels, 1).columns)
            for multiply in DepthwiseMultiply.around(gemm, target, pixels, taps, taps + inputs):
                yield cls(node, first, multiply)

    def first_gemm(self, first: Node, node: Node) -> Gemm | None:
        gemm = replace(loader_for(node, self.multiply.precision).gemm, a_size=first.inputs[0].size)
        return gemm if first.shape[-1] % self.multiply.pixels == 0 else None

    def lower(self, builder: KernelBuilder) -> None:
        multiply, op = self.multiply, self.first.op
        assert isinstance(op, Conv)
        first = Depthwise(self.first, op, multiply.precision, multiply.pixels, multiply.chunk)
        packing = multiply.packing_for(builder.result.buffer.type.dtype)
        edges = loader_for(self.node, multiply.precision).edges(builder, packing)
        how = f"{multiply.pixels} pixels at a time into {multiply.how}"
        context = {"edges": edges, "conv": first.edges(builder.producer), "flops": first.flops + edges.gemm.flops}
        self._launch(builder, "depthwise_pointwise", "conv_depthwise_gemm_tensor", how, edges, **context)


@dataclass(frozen=True)
class BackToBack(Pair):
    """Two products. The sums of the first stay in registers, as the left operand of the second."""

    name = "gemm+gemm"
    multiply: BackToBackMultiply

    @classmethod
    def after(cls, first: Node, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        gemm = loader_for(first, precision).gemm
        if gemm.batch == 1 and not gemm.is_scattered and gemm.is_signed == loader_for(node, precision).gemm.is_signed:
            yield from (cls(node, first, found) for found in BackToBackMultiply.around(gemm, target, node.shape[1]))

    def lower(self, builder: KernelBuilder) -> None:
        multiply, precision = self.multiply, self.multiply.precision
        edges = loader_for(self.first, precision).edges(builder.producer, multiply.packing)
        packing = replace(multiply, columns=multiply.turn).packing_for(builder.result.buffer.type.dtype)
        second = loader_for(self.node, precision).edges(builder, replace(packing, is_permuted=True))
        how = f"{multiply.how}, and then by {multiply.outputs} columns, {multiply.turn} at a time"
        context = {"edges": edges, "second": second, "left": multiply.left(edges)}
        flops = edges.gemm.flops + second.gemm.flops
        self._launch(builder, "back_to_back", "conv_gemm_gemm_tensor", how, second, flops=flops, **context)
