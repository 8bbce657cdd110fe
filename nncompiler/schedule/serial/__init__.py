"""Kernels for the ops that work their way along an axis.

Every element of a result has exactly one writer, and none needs an atomic. So each gives the same bits on every run.
"""

from ...ir import Node
from ...ir.ops import Sample, Scan, Scatter, Serial, Sort, Suppress
from ..builder import KernelBuilder
from ..layout import Order
from .common import SerialBuilder, enough_lines
from .sampling import sample
from .scanning import scan
from .scattering import scatter
from .sorting import sort
from .suppressing import suppress

__all__ = ["enough_lines", "lower"]


def lower(builder: KernelBuilder, node: Node, order: Order) -> str:
    """Generate the launches for `node`, whose axes lie in `order`, and return the name of their algorithm."""
    assert isinstance(node.op, Serial)
    serial = SerialBuilder(builder, order, node.op.axis)
    match node.op:
        case Scan():
            scan(serial, node, node.op)
        case Sort():
            sort(serial, builder.operand(node.inputs[0]), node.op, builder.finish)
        case Scatter():
            scatter(serial, node, node.op)
        case Suppress():
            suppress(serial, node, node.op)
        case Sample():
            sample(serial, node)
    return type(node.op).__name__.lower()
