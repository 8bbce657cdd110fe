"""Any contraction as one matrix product, with the left matrix gathered on the fly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...ir import Node, Precision
from ...ir.ops import Constant, Convolution, MatMul
from ...ir.types import HALVES
from ...targets import Target
from ..builder import KernelBuilder
from ..multiplies import Multiply, multiplies
from ..multiplies.scratch import decoding_seconds
from ..samples import Resize
from .algorithm import Algorithm
from .loaders import loader_for
from .parts import summing_parts

_CONVERTING_SLOWDOWN = 2.0  # Of a CPU's multiply on halves, beside those that decode weights to floats themselves.


@dataclass(frozen=True)
class ImplicitGemm(Algorithm):
    name = "gemm"
    multiply: Multiply

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        """One row reads each element of the right matrix once, so packing that at run time could only add to it."""
        gemm = loader_for(node, precision).gemm
        would_copy = isinstance(node.op, MatMul) and gemm.m == 1 and not isinstance(node.inputs[1].op, Constant)
        if not would_copy:
            yield from (cls(node, multiply) for multiply in multiplies(gemm, target))

    def resized(self, resize: Resize, target: Target) -> Self | None:
        node = resize(self.node)
        multiply = self.multiply.resized(loader_for(node, self.multiply.gemm.precision).gemm, target)
        return type(self)(node, multiply) if multiply else None

    def seconds(self, target: Target) -> float:
        decoding = decoding_seconds(self.node.inputs[1], self.multiply.gemm.dtype, target)
        converts = bool(decoding) and target.is_cpu and self.multiply.gemm.dtype in HALVES
        return self.multiply.seconds(target) * (_CONVERTING_SLOWDOWN if converts else 1) + decoding

    def lower(self, builder: KernelBuilder) -> None:
        multiply, loader = self.multiply, loader_for(self.node, self.multiply.gemm.precision)
        is_staged = multiply.wants_staging(loader.edges(builder.fresh(), multiply.packing))
        staged = (
            builder.rearranged(self.node.inputs[0], loader.depth_last, multiply.gemm.left_dtype) if is_staged else None
        )
        with summing_parts(builder, self.node) as sink:
            edges = loader.edges(builder, multiply.packing, staged, sink)
            multiply.lower(builder, edges, "conv_gemm" if isinstance(self.node.op, Convolution) else "matmul")
