"""The general case: the op's own definition, through the loop generator."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Self

from ...ir import Node
from ...ir.graph import Operand
from ...ir.ops import Constant, Conv, Convolution
from ...ir.types import FLOAT16, FLOAT32
from ...passes.layout import channels_last, row_major
from ...targets import Target
from .. import cost
from ..site import Site
from .algorithm import Algorithm

_SLOWDOWN = 12  # Against the peak: nothing is reused, so every product needs two loads.


def filters(site: Site, node: Node, precision: str) -> Operand:
    """A convolution's weights, with output channels adjacent in memory if they can be packed at compile time."""
    w = node.inputs[1]
    if not isinstance(w.op, Constant):
        return site.operand(w)
    order = (*range(2, w.rank), 1, 0) if isinstance(node.op, Conv) else (*range(2, w.rank), 0, 1)
    dtype = FLOAT16 if precision == "fp16" and w.dtype == FLOAT32 else w.dtype
    return site.rearranged(w, order, dtype)


@dataclass(frozen=True)
class Direct(Algorithm):
    name = "direct"
    precision: str

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: str) -> Iterator[Self]:
        yield cls(node, precision)

    def seconds(self, target: Target) -> float:
        (x, w), node = self.node.inputs, self.node
        terms = w.size / node.shape[1] if isinstance(node.op, Convolution) else x.shape[-1]
        idle = max(1.0, 256 * target.compute_units / node.size) if target.local_memory else 1.0
        compute = cost.fma_seconds(prod(node.shape) * terms * _SLOWDOWN * idle, target)
        memory = cost.activation_seconds(4 * (x.size + node.size), target) + 2 * cost.weight_seconds(4 * w.size, target)
        return cost.launch_seconds(target) + compute + memory

    def emit(self, site: Site) -> None:
        node = self.node
        if isinstance(node.op, Convolution):
            operands = site.operand(node.inputs[0]), filters(site, node, self.precision)
            site.loop_over_anchor("conv_direct", channels_last(node.rank), lambda at: node.op.element(at, *operands))
        else:
            site.loop_over_anchor("matmul_direct", row_major(node.rank))
