"""A product that reads encoded weights where they lie. The plain `gemm` would first decode them into scratch space."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from ...ir import Node, Precision
from ...ir.ops import Convolution
from ...ir.types import FLOAT32
from ...targets import Target
from ..builder import KernelBuilder
from ..multiplies import Gemm, Multiply
from ..multiplies.decoding import FewRowsMultiply, ManyRowsMultiply
from ..multiplies.row import RowMultiply
from ..multiplies.shorts import FewShortsMultiply, ManyShortsMultiply
from ..multiplies.simt import SimtMultiply
from ..multiplies.teams import TeamMultiply
from ..samples import Resize
from .algorithm import Algorithm
from .loaders import loader_for
from .parts import summing_parts

_LOADER_SLOWDOWN = 1.15  # Of the `simt` multiply, when it decodes.
_WITHOUT_BARRIERS = (FewRowsMultiply, ManyRowsMultiply, FewShortsMultiply, ManyShortsMultiply)


@lru_cache(maxsize=256)
def _multiplies(gemm: Gemm, target: Target) -> tuple[Multiply, ...]:
    """Only `simt` is quick to find its way through a convolution's taps."""
    tiled: tuple[Multiply, ...] = tuple(SimtMultiply.candidates(gemm, target))
    if gemm.sums_in_half:
        return *tiled, *_multiplies(gemm.in_floats, target)
    if gemm.taps > 1:
        return tiled
    if tiled:
        return *tiled, *TeamMultiply.candidates(gemm, target), *RowMultiply.candidates(gemm, target)
    return tuple(found for kind in _WITHOUT_BARRIERS for found in kind.candidates(gemm, target))


def _gemm(node: Node, precision: Precision) -> Gemm | None:
    """A product of halves has their precision even where the options allow no further rounding."""
    loader = loader_for(node, precision)
    if weights := loader.encoded:
        depth = weights.integer_depth if node.dtype == FLOAT32 else 0
        return replace(loader.gemm, encoded_bytes=weights.nbytes, integer_depth=depth)
    return None


@dataclass(frozen=True)
class DecodingGemm(Algorithm):
    name = "gemm"
    multiply: Multiply
    decodes: bool = True  # It tells these settings from those of the plain `gemm`.

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        if gemm := _gemm(node, precision):
            yield from (cls(node, multiply) for multiply in _multiplies(gemm, target))

    def resized(self, resize: Resize, target: Target) -> Self | None:
        node = resize(self.node)
        gemm = _gemm(node, self.multiply.gemm.precision)
        multiply = self.multiply.resized(gemm, target) if gemm else None
        return type(self)(node, multiply) if multiply else None

    @property
    def stages_left(self) -> bool:
        return isinstance(self.multiply, RowMultiply)

    def seconds(self, target: Target) -> float:
        return self.multiply.seconds(target) * (_LOADER_SLOWDOWN if isinstance(self.multiply, SimtMultiply) else 1)

    def lower(self, builder: KernelBuilder) -> None:
        loader = loader_for(self.node, self.multiply.gemm.precision)
        assert loader.encoded
        is_staged = builder.target.is_cpu and self.multiply.wants_staging(loader.edges(builder.fresh(), loader.encoded))
        staged = builder.rearranged(self.node.inputs[0], loader.depth_last, FLOAT32) if is_staged else None
        with summing_parts(builder, self.node, loader.parts) as sink:
            edges = loader.edges(builder, loader.encoded, staged, sink)
            self.multiply.lower(builder, edges, "conv_gemm" if isinstance(self.node.op, Convolution) else "matmul")
