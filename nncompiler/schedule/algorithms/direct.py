"""The general case: the op's own definition, through the loop generator."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Self

from ...ir import Node
from ...ir.graph import Operand
from ...ir.index import variable, variables
from ...ir.ops import Conv, Convolution, FilterGradient
from ...ir.types import FLOAT16, FLOAT32
from ...passes.pooling import pool_size
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..layout import channels_last, row_major
from .algorithm import Algorithm
from .parts import count_parts, filters_last, summing_parts

_SLOWDOWN = 12  # Against the peak: nothing is reused, so every product needs two loads.


def filters(builder: KernelBuilder, node: Node, precision: str) -> Operand:
    """A convolution's weights, with output channels adjacent in memory."""
    w = node.inputs[1]
    order = filters_last(w.rank) if isinstance(node.op, Conv) else (*range(2, w.rank), 0, 1)
    dtype = FLOAT16 if precision == "fp16" and w.dtype == FLOAT32 else w.dtype
    return builder.rearranged(w, order, dtype)


@dataclass(frozen=True)
class Direct(Algorithm):
    name = "direct"
    precision: str

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: str) -> Iterator[Self]:
        yield cls(node, precision)

    def seconds(self, target: Target) -> float:
        (x, w), node = self.node.inputs, self.node
        filter_count = node.shape[0 if isinstance(node.op, FilterGradient) else 1]
        terms = w.size / filter_count * pool_size(node) ** 2 if isinstance(node.op, Convolution) else x.shape[-1]
        idle = max(1.0, 256 * target.compute_units / node.size / count_parts(node)) if target.local_memory else 1.0
        compute = cost.fma_seconds(prod(node.shape) * terms * _SLOWDOWN * idle, target)
        memory = cost.activation_seconds(4 * (x.size + node.size), target) + 2 * cost.weight_seconds(4 * w.size, target)
        return cost.launch_seconds(target) + compute + memory

    def emit(self, builder: KernelBuilder) -> None:
        node = self.node
        if isinstance(node.op, FilterGradient):
            self._emit_in_parts(builder, node.op)
        elif isinstance(node.op, Convolution):
            operands = builder.operand(node.inputs[0]), filters(builder, node, self.precision)
            builder.loop_over_anchor("conv_direct", channels_last(node.rank), lambda at: node.op.element(at, *operands))
        else:
            builder.loop_over_anchor("matmul_direct", row_major(node.rank))

    def _emit_in_parts(self, builder: KernelBuilder, op: FilterGradient) -> None:
        (x, gradient), parts = map(builder.operand, self.node.inputs), count_parts(self.node)
        part, index = variable("part", parts), variables("i", self.node.shape)
        with summing_parts(builder, self.node) as sink:
            rows = part, *(index[axis] for axis in filters_last(len(index)))
            builder.loop("conv_direct", rows, sink(part, index, op.element(index, x, gradient, part, parts)))
