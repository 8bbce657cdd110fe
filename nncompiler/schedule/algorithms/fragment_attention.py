"""Tensor attention on Intel's and AMD's matrix units, whose work-items move the operands themselves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Self

from ...ir import Node, Precision
from ...ir.fused import Attention
from ...ir.types import HALVES
from ...targets import Target
from ...targets.matrix_units import WARPGROUP_ROWS
from .. import cost
from ..multiplies.fragments import MOST_REGISTERS, exchange_bytes, operand_words, resident_groups
from ..multiplies.unit import ROW_BYTES, unit_for
from .tensor_attention import TensorAttention

_SPARE_REGISTERS = 64  # For addresses, the softmax and the copies.
_MOST_SUMS = 64  # Of one query, in a work-item.


@dataclass(frozen=True)
class FragmentAttention(TensorAttention):
    """A work-group takes `height` queries. Local memory has those, one `span` of keys, and their values transposed."""

    template = "attention/fragments"
    height: int

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        unit = unit_for(precision, target)
        if isinstance(node.op, Attention) and unit and unit.fragments and precision.storage in HALVES:
            for (warpgroups, blocks), span in product(((1, 1), (1, 2), (2, 1)), (32, 64)):
                found = cls(node, node.op, precision, unit, warpgroups, span, warpgroups * blocks * WARPGROUP_ROWS)
                is_oversized = span >= found.keys + 32 or found.rows >= found.queries + WARPGROUP_ROWS
                if found.is_worthwhile and found._fits(target) and not is_oversized:
                    yield found

    def _fits(self, target: Target) -> bool:
        local_bytes = self.local_bytes + exchange_bytes(self.unit, self.threads)
        has_room = local_bytes <= target.usable_tensor_local_memory and self.registers <= MOST_REGISTERS
        return has_room and self.threads <= min(target.max_work_group, 8 * self.span)

    @property
    def rows(self) -> int:
        return self.height

    @property
    def sides(self) -> int:
        """Each computes all the scores, which costs less than a spill."""
        return 1 if self.columns // self.unit.column_lanes <= _MOST_SUMS else 2

    @property
    def registers(self) -> int:
        """The sums, a step's scores and their weights as halves, and the operands of an instruction."""
        (left, right), own_rows = operand_words(self.unit), self.blocks * self.unit.rows_per_lane
        held = self.span // (8 * max(self.unit.column_lanes, 2)) * left
        sums = (self.columns // self.sides + self.span) // self.unit.column_lanes
        return own_rows * (sums + held) + 2 * right + _SPARE_REGISTERS

    @property
    def local_bytes(self) -> int:
        return ROW_BYTES * (self.slabs * (self.rows + self.span) + self.columns)

    def seconds(self, target: Target) -> float:
        """A warpgroup loads each operand once for all its blocks, and a work-group copies it once."""
        costs = target.coefficients["tensor_attention"]
        resident = resident_groups(self.unit, self.threads, self.registers, self.local_bytes)
        seen = self.flops / (2 * self.batch * self.queries * (self.depth + self.channels))
        steps, channels = min(self.steps, seen / self.span + 0.5), (self.depth + self.channels) / 128
        moving = channels * costs.product * ((1 + self.blocks) / 2 + 1 / self.warpgroups)
        step = self.span * (self.blocks * costs.score + moving) + costs.step
        work = self.warpgroups * self.sides * (steps * step + self.blocks * costs.result)
        alone = costs.lone * steps * step + costs.start
        return cost.launch_seconds(target) + cost.queued_seconds(prod(self.tiles), resident, work, alone, target)
