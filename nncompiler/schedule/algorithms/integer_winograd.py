"""Winograd for bytes, exactly, on a CPU whose fastest product is that of shorts anyway.

With their denominators cleared, the transformed tiles and filters fit 16 bits. The sums may wrap around: they end as a
fixed multiple of the true ones modulo 2^32, from which those follow if they are small enough. The filters are
transformed at each call, so the bundle holds only their bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import lcm
from typing import Any, Self

import numpy as np

from ...ir import Node, Precision
from ...ir.expr import Expr, call, literal
from ...ir.index import Index
from ...ir.ops import Constant, IntegerConv
from ...ir.types import INT8, INT32
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..launch import Jobs
from ..multiplies import Panels, multiplies
from ..storage import Store, Tensor
from .loaders import loader_for
from .winograd import Transforms, Winograd, chunks, staggered, transforms

_SHORTS = 16  # In a vector that the transforms work on.
_WIDEST_ROW = 15  # The sum of the magnitudes in a row of the filter's transform, so that 15 * 15 * 128 fits a short.


@cache
def whole_transforms(outputs: int) -> tuple[Transforms, int]:
    """Transforms of whole numbers, and how many times too large their results are."""
    plain = transforms(outputs, 3)
    multiple = lcm(*np.rint(1 / abs(plain.filter[plain.filter != 0])).astype(int).tolist())
    rows = np.rint(plain.filter * multiple).astype(int)
    factors = np.array([next(f for f in (1, 2, 4) if abs(row).sum() <= f * _WIDEST_ROW) for row in rows])
    whole = Transforms(plain.input.astype(int), rows // factors[:, None], plain.output.astype(int) * factors)
    return whole, multiple**2


def _spare_bits(multiple: int) -> int:
    return (multiple & -multiple).bit_length() - 1


def _largest_sum(node: Node) -> int:
    x, w = node.inputs
    assert isinstance(w.op, Constant)
    rising, falling = (np.maximum(sign * w.op.value.astype(np.int16), 0).sum((1, 2, 3)) for sign in (1, -1))
    return int((128 * (rising + falling) if x.dtype == INT8 else 255 * np.maximum(rising, falling)).max(initial=0))


@dataclass(frozen=True)
class IntegerWinograd(Winograd):
    """Its product's k counts pairs of channels."""

    precision = Precision.PAIRS

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        op, (x, w) = node.op, node.inputs
        if not (isinstance(op, IntegerConv) and target.is_cpu and target.vector_width >= 4 and not target.matrix_unit):
            return
        is_plain = op.groups == 1 and [(a.size, a.stride, a.dilation) for a in op.window] == [(3, 1, 1)] * 2
        if is_plain and isinstance(w.op, Constant) and x.shape[1] % _SHORTS == 0:
            for outputs in 2, 4:
                if _largest_sum(node) < 1 << 31 - _spare_bits(whole_transforms(outputs)[1]):
                    gemm, _ = chunks(node, op, outputs, target, cls.precision)
                    yield from (cls(node, op, outputs, multiply) for multiply in multiplies(gemm, target))

    @property
    def transforms(self) -> Transforms:
        return whole_transforms(self.outputs)[0]

    def _filter_seconds(self, target: Target) -> float:
        """The product then finds them in the cache, and its own estimate is too high by about as much."""
        return cost.launch_seconds(target) + cost.activation_seconds(self.multiply.gemm.b_bytes, target) / 2

    def _prepare(self, builder: KernelBuilder) -> tuple[Tensor, dict[str, Any], dict[str, Any]]:
        """The filters' bytes lie as they would for the plain product, which another plan may prefer."""
        gemm, packing = self.multiply.gemm, self.multiply.packing
        assert isinstance(packing, Panels)
        filters = loader_for(self.node, Precision.INT8).edges(builder, Panels(packing.width, INT8, terms=2)).packed
        panels = staggered(builder, (gemm.batch, filters.shape[1], gemm.k, packing.width), INT32)
        width = min(packing.width & -packing.width, _SHORTS // 2)
        extents = [*panels.shape[1:3], packing.width // width]
        jobs = Jobs.distribute(extents, builder.target)
        context = {"filters": filters, "panels": panels, "matrix": self.transforms.filter.tolist(), "width": width}
        builder.launch(
            "winograd/integer_filter", jobs.grid, "winograd_filter", self.how, jobs=jobs, extents=extents, **context
        )

        def finish(index: Index, sums: Expr) -> Store:
            multiple = whole_transforms(self.outputs)[1]
            bits = _spare_bits(multiple)
            inverse = np.array(pow(multiple >> bits, -1, 2**32), np.uint32).view(INT32).item()
            scaled = sums if inverse == 1 else call("mul", sums, literal(inverse, INT32))
            return builder.finish(index, call("shr", scaled, literal(bits, INT32)))

        return panels, {"template": "winograd/integer_input", "width": _SHORTS // 2}, {"finish": finish}
