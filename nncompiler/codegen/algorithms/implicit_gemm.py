"""Any contraction as one matrix product, with the left matrix gathered on the fly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ...ir import Node
from ...ir.graph import Operand
from ...ir.ops import Convolution
from ...passes.layout import channels_last, row_major
from ...targets import Target
from ..multiplies import Multiply, multiplies
from ..opencl import VECTOR_DTYPES
from ..site import Site
from .algorithm import Algorithm
from .loaders import loader_for


@dataclass(frozen=True)
class ImplicitGemm(Algorithm):
    name = "gemm"
    multiply: Multiply

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: str) -> Iterator[Self]:
        if node.dtype in VECTOR_DTYPES:
            yield from (cls(node, multiply) for multiply in multiplies(loader_for(node, precision).gemm, target))

    def seconds(self, target: Target) -> float:
        return self.multiply.seconds(target)

    def emit(self, site: Site) -> None:
        multiply, loader = self.multiply, loader_for(self.node, self.multiply.gemm.precision)
        staged = self._stage(site) if multiply.wants_staging(loader.edges(site.fresh(), multiply.packing)) else None
        edges = loader.edges(site, multiply.packing, staged)
        multiply.emit(site, edges, "conv_gemm" if isinstance(self.node.op, Convolution) else "matmul")

    def _stage(self, site: Site) -> Operand:
        """A copy of the first input, with its channels last and in the type that is multiplied."""
        x = self.node.inputs[0]
        order = channels_last(x.rank) if isinstance(self.node.op, Convolution) else row_major(x.rank)
        return site.rearranged(x, order, self.multiply.gemm.dtype)
