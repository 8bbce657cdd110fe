"""A product whose epilogue combines each column with the one half a row on, as silu(gate) * up does."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

from ...ir import Node, build
from ...ir.expr import Expr, Literal, substitute
from ...ir.index import ZERO, Index
from ...ir.ops import Concat
from ...targets import Target
from ..builder import KernelBuilder
from ..multiplies.tensor import TensorMultiply
from ..samples import Resize
from ..storage import Rearrange, Store, Symbol, Tensor
from ..vectors import lane_of, lanes
from .algorithm import Algorithm
from .implicit_gemm import ImplicitGemm


class Gate(NamedTuple):
    """A store for each `place` in the left half of a product. Its `sums` stand for an element of each half."""

    place: Index
    sums: tuple[Expr, Expr]
    store: Store

    def applied(self, index: Index, run: Expr) -> Store:
        """To a vector of sums, in which the columns of the two halves take turns."""
        *row, column = index
        values = run, run
        if not isinstance(run, Literal):  # That would only ask where the result goes.
            lane = lane_of(run)
            assert isinstance(run, Symbol) and lane and column.stride(lane) == 1
            first, pairs = substitute(column, {lane: ZERO}), lanes(lane.extent // 2)
            assert first.alignment % 2 == 0
            column = first // 2 + pairs
            values = Symbol(f"{run.name}.even", run.dtype, pairs), Symbol(f"{run.name}.odd", run.dtype, pairs)
        places = {own.atom: at for own, at in zip(self.place, (*row, column), strict=True) if own.atom}
        return substitute(self.store, {**places, **dict(zip(self.sums, values, strict=True))})


@dataclass(frozen=True)
class GatedGemm(Algorithm):
    """Packing interleaves the halves, so each pair of sums is finished by one work-item and neither is stored.

    The weights of `node` may be a Concat of two constants, which stands for two products of one left matrix.
    """

    name = "gemm"
    product: ImplicitGemm
    gate: Gate

    @classmethod
    def over(cls, product: Algorithm, gate: Gate) -> Self | None:
        """None unless that algorithm finishes its sums in vectors of neighbouring columns."""
        if isinstance(product, ImplicitGemm) and isinstance(product.multiply, TensorMultiply):
            return cls(product.node, product, gate) if product.multiply.splits == 1 else None
        return None

    def resized(self, resize: Resize, target: Target) -> Self | None:
        product = self.product.resized(resize, target)
        return self.over(product, self.gate) if product else None

    @property
    def settings(self) -> dict[str, int | str]:
        return self.product.settings | {"gated": True}

    def seconds(self, target: Target) -> float:
        return self.product.seconds(target)

    def lower(self, builder: KernelBuilder) -> None:
        self.product.lower(_GatedBuilder(builder, self.node.inputs[1], self.gate))


class _GatedBuilder(KernelBuilder):
    """The edges of a product, with its columns interleaved."""

    def __init__(self, builder: KernelBuilder, weights: Node, gate: Gate) -> None:
        vars(self).update(vars(builder))
        self._weights, self._gate = weights, gate

    def fresh(self) -> KernelBuilder:
        found = copy(self)
        found.launches = []
        return found

    def finish(self, index: Index, value: Expr) -> Store:
        return self._gate.applied(index, value)

    def packed(self, node: Node, packing: Rearrange) -> Tensor:
        if node is self._weights and isinstance(node.op, Concat):
            first, second = node.inputs
            return super().packed(first, lambda x: packing(_interleaved(node.op(x, second))))
        if node is self._weights or node in self._encoded:
            return super().packed(node, lambda x: packing(_interleaved(x)))
        return super().packed(node, packing)


def _interleaved(matrices: Node) -> Node:
    halves = build.reshape(matrices, (*matrices.shape[:-1], 2, matrices.shape[-1] // 2))
    return build.reshape(build.move_axis(halves, -2, -1), matrices.shape)
