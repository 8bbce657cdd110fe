"""Running totals."""

from functools import partial

from ...ir import Node
from ...ir.expr import call, literal
from ...ir.ops import Scan
from ...ir.types import replaced
from ..storage import Symbol
from .common import SerialBuilder


def scan(builder: SerialBuilder, node: Node, op: Scan) -> None:
    extent, total = node.shape[op.axis], Symbol("total", node.dtype)
    builder.launch(
        "scan",
        f"one work-item for each line of {extent}",
        replaced(node.shape, op.axis, 1),
        extent=extent,
        dtype=node.dtype,
        total=total,
        identity=literal(op.monoid.identity(node.dtype), node.dtype),
        combine=partial(call, op.monoid.value, total),
        x=builder.group.operand(node.inputs[0]),
    )
