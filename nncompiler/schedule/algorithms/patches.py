"""Other ways to see a convolution as a matrix product, which spare a matrix unit most of its loads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from ...ir import Node, Precision, Shape, build
from ...ir.expr import Expr, both
from ...ir.index import Affine, Index, row_major_strides, unravel
from ...ir.ops import Constant, Conv
from ...ir.sizes import is_live, typical
from ...ir.types import ceil_div
from ...targets import Target
from ..multiplies import Gemm
from ..multiplies.unit import slab_depth, unit_for
from .loaders import ConvLoader

_NARROWEST_GROUP = 16
_MOST_PADDING = 1.4  # Rows of a flat image, over its pixels.


@dataclass(frozen=True)
class PatchLoader(ConvLoader):
    """A `bundle` of narrow groups is one block-diagonal product, whose rows then fill a slab.

    If it `is_flat`, rows are the pixels of all the images in one run, with their padding between them. Each tap then
    meets the same rows at a fixed shift, so one patch of the input serves them all. Some rows have no result.
    """

    bundle: int = 1
    is_flat: bool = False

    @classmethod
    def candidates(cls, node: Node, precision: Precision, target: Target) -> Iterator["PatchLoader"]:
        unit, op = unit_for(precision, target), node.op
        if not (unit and unit.holds_operands and isinstance(op, Conv) and isinstance(node.inputs[1].op, Constant)):
            return
        plain = ConvLoader(node, precision, op).gemm
        bundle = max(slab_depth(plain) // plain.depth, 1)
        is_narrow = 1 < bundle <= min(op.groups, 4) and plain.n == plain.depth >= _NARROWEST_GROUP
        if plain.taps > 1 and plain.pooled_rows == 1 and (bundle == 1 or is_narrow):
            for is_flat in [False] * (bundle > 1) + [True] * unit.runs_alone:
                found = cls(node, precision, op, bundle, is_flat)
                if bundle * plain.depth % slab_depth(plain) == 0 and found.is_legal:
                    yield found

    @property
    def is_legal(self) -> bool:
        """The shifts must be fixed."""
        if not self.is_flat:
            return True
        if any(axis.stride > 1 or is_live(axis.before, axis.after) for axis in self.op.window):
            return False
        pixels = self.node.shape[2:]
        return not is_live(*pixels[1:]) and typical(prod(self._pitches)) <= _MOST_PADDING * typical(prod(pixels))

    @cached_property
    def _pitches(self) -> Shape:
        """The padding after one line is the padding before the next."""
        axes = zip(self.op.window, self.node.inputs[0].shape[2:], strict=True)
        return tuple(extent + max(a.before, a.after, a.before + a.after - a.span + 1) for a, extent in axes)

    @cached_property
    def gemm(self) -> Gemm:
        plain, bundle = ConvLoader(self.node, self.precision, self.op).gemm, self.bundle
        batch, n, depth = ceil_div(plain.batch, bundle), plain.n * bundle, plain.depth * bundle
        found = replace(plain, batch=batch, n=n, depth=depth, diagonal=bundle, useful_flops=plain.flops)
        if not self.is_flat:
            return found
        axes = zip(self.op.window, row_major_strides(self._pitches), strict=True)
        shifts = tuple((axis.size, axis.dilation * stride) for axis, stride in axes)
        return replace(found, m=self.node.shape[0] * prod(self._pitches), shifts=shifts)

    def left(self, g: Affine, m: Affine, tap: Affine, channel: Affine) -> tuple[Index, Expr]:
        x, own = self.node.inputs[0], g * self.gemm.depth + channel
        if not self.is_flat:
            index, inside = super().left(g, m, tap, channel)
            return index, inside & (own < x.shape[1])
        sample, *pixel = unravel(row := m + self.gemm.shift(tap), (x.shape[0], *self._pitches))
        source = [at - axis.before for at, axis in zip(pixel, self.op.window, strict=True)]
        return (sample, own, *source), both(
            row < self.gemm.m, own < x.shape[1], *map(Affine.within, source, x.shape[2:])
        )

    def right(self, weights: Node) -> Node:
        if self.bundle == 1:
            return super().right(weights)
        gemm, width = self.gemm, weights.shape[1]
        filters = build.reshape(weights, (-1, width, gemm.taps))
        filters = build.pad(filters, [(0, gemm.batch * gemm.n - weights.shape[0]), (0, 0), (0, 0)])
        groups = build.reshape(filters, (gemm.batch, self.bundle, 1, width, width, gemm.taps))
        # With `bundle` blocks of zeros after each group, the next lands one place further along in the next row.
        spaced = build.pad(groups, [(0, 0), (0, 0), (0, self.bundle), *[(0, 0)] * 3])
        blocks = build.reshape(spaced, (gemm.batch, self.bundle + 1, self.bundle, width, width, gemm.taps))
        square = build.slice_axis(blocks, 1, 0, self.bundle)
        return build.reshape(build.transpose(square, (0, 5, 1, 4, 2, 3)), (gemm.batch, gemm.k, gemm.n))

    def result(self, g: Affine, m: Affine, n: Affine) -> tuple[Index, Expr]:
        samples, filters, *extents = self.node.shape
        sample, *pixel = unravel(m, (samples, *(self._pitches if self.is_flat else extents)))
        own = g * self.gemm.n + n
        return (sample, own, *pixel), both(own < filters, *map(Affine.within, pixel, extents))
