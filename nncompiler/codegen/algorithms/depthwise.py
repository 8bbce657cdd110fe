"""Convolutions in which each output channel reads one input channel, or the few of a narrow group."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import Self

from ...ir import Node, Shape
from ...ir.expr import Expr, literal, select
from ...ir.index import Affine, Index
from ...ir.ops import Conv
from ...ir.ops.sliding import slide_index
from ...ir.types import FLOAT32, ceil_div
from ...targets import Target
from .. import cost
from ..kernel import Jobs
from ..opencl import VECTOR_DTYPES
from ..site import Site
from ..storage import operand_dtype
from .algorithm import Algorithm
from .direct import filters

_WIDEST_KERNEL = 15
_DEEPEST_GROUP = 32
_ITEMS_TO_FILL_UNIT = 512


@dataclass(frozen=True)
class Depthwise(Algorithm):
    """A job is `pixels` neighbouring outputs of one vector of channels, which share the inputs that they load."""

    name = "depthwise"
    op: Conv
    precision: str
    pixels: int
    width: int

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: str) -> Iterator[Self]:
        op = node.op
        if not (isinstance(op, Conv) and op.groups > 1 and node.dtype in VECTOR_DTYPES):
            return
        if op.kernel[-1] <= _WIDEST_KERNEL and node.inputs[1].shape[1] <= _DEEPEST_GROUP:
            widths = {gcd(node.shape[1], target.lanes(dtype)) for dtype in (FLOAT32, operand_dtype(precision))}
            for width, pixels in product(sorted(widths), range(min(node.shape[-1], target.vector_registers // 4))):
                yield cls(node, op, precision, pixels + 1, width)

    @property
    def lines(self) -> Shape:
        """What a job loops over: the taps of every axis but the last, and the channels of its group."""
        return *self.op.kernel[:-1], self.node.inputs[1].shape[1]

    @property
    def extents(self) -> list[int]:
        samples, channels, *outer, last = self.node.shape
        return [samples, *outer, ceil_div(last, self.pixels), channels // self.width]

    @property
    def columns(self) -> dict[int, list[tuple[int, int]]]:
        """For each input column that a job loads, the (pixel, tap) pairs that use it."""
        axis = self.op.window[-1]
        users: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(axis.size):
                users.setdefault(pixel * axis.stride + tap * axis.dilation, []).append((pixel, tap))
        return dict(sorted(users.items()))

    def seconds(self, target: Target) -> float:
        jobs, size = prod(self.extents), self.op.kernel[-1]
        slots = prod(self.lines) * (3 * (len(self.columns) + size) + self.pixels * size) + 6 * self.pixels + 20
        ragged = 1.2 if self.node.shape[-1] % self.pixels else 1.0
        busy = jobs if target.runs_loops else max(jobs, _ITEMS_TO_FILL_UNIT * target.compute_units)
        compute = cost.fma_seconds(busy * slots * ragged * max(self.width, target.vector_width), target)
        traffic = (self.node.inputs[0].size + self.node.size) * operand_dtype(self.precision).itemsize
        memory = cost.activation_seconds(traffic, target)
        return cost.launch_seconds(target) + cost.overlap(compute, memory)

    def emit(self, site: Site) -> None:
        x, window = site.operand(self.node.inputs[0]), self.op.window
        width, depth = self.node.shape[1] // self.op.groups, self.lines[-1]

        def source(sample: Affine, channel: Affine, member: Affine, line: Index, column: Affine) -> Expr:
            inside = column.within(x.shape[-1])
            value = x((sample, channel // width * depth + member, *line, column), inside)
            return select(inside, value, literal(0, x.dtype))

        jobs = Jobs.deal(self.extents, site.target)
        site.launch(
            "depthwise",
            jobs.grid,
            "conv_depthwise",
            f"{self.pixels} pixels by {self.width} channels at a time",
            flops=2 * self.node.size * prod(self.op.kernel) * depth,
            tile=self,
            jobs=jobs,
            axis=window[-1],
            lines=prod(self.lines),
            line=lambda outputs, taps: slide_index(window[:-1], outputs, taps, x.shape[2:-1]),
            source=source,
            weight=filters(site, self.node, self.precision),
            finish=site.finish,
        )
