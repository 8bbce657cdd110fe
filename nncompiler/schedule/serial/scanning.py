"""Running totals."""

from functools import partial

from ...ir import Node
from ...ir.expr import call, literal
from ...ir.ops import Scan
from ...ir.types import replaced
from ..builder import KernelBuilder
from ..layout import Order
from ..storage import Symbol
from .common import launch


def scan(builder: KernelBuilder, node: Node, op: Scan, order: Order) -> None:
    extent, total = node.shape[op.axis], Symbol("total", node.dtype)
    launch(
        builder,
        "scan",
        f"one work-item for each line of {extent}",
        replaced(node.shape, op.axis, 1),
        order,
        op.axis,
        extent=extent,
        dtype=node.dtype,
        total=total,
        identity=literal(op.monoid.identity(node.dtype), node.dtype),
        combine=partial(call, op.monoid.value, total),
        x=builder.operand(node.inputs[0]),
        finish=builder.finish,
    )
