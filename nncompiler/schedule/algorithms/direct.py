"""The general case: the op's own definition, through the loop generator."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Self

from ...ir import Node, Precision, build
from ...ir.graph import Operand
from ...ir.index import variable, variables
from ...ir.ops import Conv, Convolution, FilterGradient
from ...ir.types import FLOAT32
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..layout import channels_last, row_major
from .algorithm import Algorithm
from .loaders import loader_for
from .parts import count_parts, filters_last, summing_parts


def filters(builder: KernelBuilder, node: Node, precision: Precision) -> Operand:
    """A convolution's weights, with output channels adjacent in memory."""
    w = node.inputs[1]
    order = filters_last(w.rank) if isinstance(node.op, Conv) else (*range(2, w.rank), 0, 1)
    dtype = precision.storage if w.dtype == FLOAT32 else w.dtype
    return builder.rearranged(w, order, dtype)


@dataclass(frozen=True)
class Direct(Algorithm):
    name = "direct"
    precision: Precision

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        yield cls(node, precision)

    def seconds(self, target: Target) -> float:
        (x, w), node = self.node.inputs, self.node
        filter_count = node.shape[0 if isinstance(node.op, FilterGradient) else 1]
        terms = w.size / filter_count * node.op.pool_size**2 if isinstance(node.op, Convolution) else x.shape[-1]
        wanted = cost.items_to_fill(target, "direct") if target.local_memory else 0
        idle = max(1.0, wanted / node.size / count_parts(node))
        compute = cost.fma_seconds(prod(node.shape) * terms * target.coefficients["slowdown"].direct * idle, target)
        memory = cost.activation_seconds(4 * (x.size + node.size), target) + 2 * cost.weight_seconds(4 * w.size, target)
        return cost.launch_seconds(target) + compute + memory

    def lower(self, builder: KernelBuilder) -> None:
        node = self.node
        if isinstance(node.op, FilterGradient):
            self._lower_in_parts(builder, node.op)
        elif isinstance(node.op, Convolution):
            operands = builder.operand(node.inputs[0]), filters(builder, node, self.precision)
            builder.loop_over_anchor("conv_direct", channels_last(node.rank), lambda at: node.op.element(at, *operands))
        else:
            x, w = node.inputs
            if matrices := loader_for(node, self.precision).encoded:
                w = build.reshape(build.cast(builder.decoded(matrices), w.dtype), w.shape)
            operands = builder.operand(x), builder.operand(w)
            builder.loop_over_anchor("matmul_direct", row_major(node.rank), lambda at: node.op.element(at, *operands))

    def _lower_in_parts(self, builder: KernelBuilder, op: FilterGradient) -> None:
        (x, gradient), parts = map(builder.operand, self.node.inputs), count_parts(self.node)
        part, index = variable("part", parts), variables("i", self.node.shape)
        with summing_parts(builder, self.node, parts) as sink:
            rows = part, *(index[axis] for axis in filters_last(len(index)))
            builder.loop("conv_direct", rows, sink(part, index, op.element(index, x, gradient, part, parts)))
