"""Any contraction as one matrix product, with the left matrix gathered on the fly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ...ir import Node, Precision
from ...ir.ops import Constant, Conv, Convolution, FilterGradient, MatMul
from ...ir.types import FLOAT32, HALVES
from ...targets import Target
from ..builder import KernelBuilder
from ..multiplies import Gemm, Multiply, multiplies
from ..multiplies.scratch import decoding_seconds
from ..multiplies.unit import UnitMultiply, unit_for
from ..samples import Resize
from .algorithm import Algorithm
from .loaders import Loader, UnfoldingLoader, loader_for
from .parts import summing_parts
from .patches import PatchLoader

_FEWEST_TO_UNFOLD = 128
_CONVERTING_SLOWDOWN = 2.0  # Of a CPU's multiply on halves, beside those that decode weights to floats themselves.


def _unfolds(gemm: Gemm, target: Target) -> bool:
    """Whether to copy the left matrix of a filter gradient. On a CPU that pays if it meets many columns."""
    pays = target.is_cpu and gemm.dtype == FLOAT32 and gemm.n >= _FEWEST_TO_UNFOLD
    return pays or bool(unit_for(gemm.precision, target))


@dataclass(frozen=True)
class ImplicitGemm(Algorithm):
    name = "gemm"
    multiply: Multiply

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        """One row reads each element of the right matrix once, so packing that at run time could only add to it."""
        gemm = loader_for(node, precision).gemm
        if isinstance(node.op, FilterGradient) and _unfolds(gemm, target):
            gemm = UnfoldingLoader(node, precision, node.op).gemm
        would_copy = isinstance(node.op, MatMul) and gemm.m == 1 and not isinstance(node.inputs[1].op, Constant)
        if not would_copy:
            yield from (cls(node, multiply) for multiply in multiplies(gemm, target))
        for loader in PatchLoader.candidates(node, precision, target):
            yield from (cls(node, multiply) for multiply in multiplies(loader.gemm, target))

    def _loader(self, node: Node) -> Loader:
        gemm = self.multiply.gemm
        if isinstance(node.op, Conv) and (gemm.shifts or gemm.diagonal > 1):
            return PatchLoader(node, gemm.precision, node.op, gemm.diagonal, bool(gemm.shifts))
        if isinstance(node.op, FilterGradient) and not gemm.is_scattered:
            return UnfoldingLoader(node, gemm.precision, node.op)
        return loader_for(node, gemm.precision)

    def resized(self, resize: Resize, target: Target) -> Self | None:
        loader = self._loader(node := resize(self.node))
        if isinstance(loader, PatchLoader) and not loader.is_legal:
            return None
        multiply = self.multiply.resized(replace(loader.gemm, is_computed=self.multiply.gemm.is_computed), target)
        return type(self)(node, multiply) if multiply else None

    @property
    def settings(self) -> dict[str, int | str]:
        gemm = self.multiply.gemm
        return super().settings | ({"diagonal": gemm.diagonal} if gemm.diagonal > 1 else {})

    def with_prologue(self, target: Target) -> Self | None:
        """A matrix unit's multiply can, where no window would repeat the work."""
        gemm = self.multiply.gemm
        if isinstance(self.multiply, UnitMultiply) and gemm.taps == 1 and gemm.depth % self.multiply.chunk == 0:
            multiply = self.multiply.resized(replace(gemm, is_computed=True), target)
            return type(self)(self.node, multiply) if multiply else None
        return None

    def seconds(self, target: Target) -> float:
        decoding = decoding_seconds(self.node.inputs[1], self.multiply.gemm.dtype, target)
        converts = bool(decoding) and target.is_cpu and self.multiply.gemm.dtype in HALVES
        return self.multiply.seconds(target) * (_CONVERTING_SLOWDOWN if converts else 1) + decoding

    def lower(self, builder: KernelBuilder) -> None:
        multiply, loader = self.multiply, self._loader(self.node)
        packing = multiply.packing_for(builder.result.buffer.type.dtype)
        is_staged = multiply.wants_staging(loader.edges(builder.fresh(), packing))
        staged = (
            builder.rearranged(self.node.inputs[0], loader.depth_last, multiply.gemm.left_dtype) if is_staged else None
        )
        with summing_parts(builder, self.node, loader.parts) as sink:
            edges = loader.edges(builder, packing, staged, sink)
            multiply.lower(builder, edges, "conv_gemm" if isinstance(self.node.op, Convolution) else "matmul")
