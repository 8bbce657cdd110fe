"""Kernels for the ops that work their way along an axis.

Every element of a result has exactly one writer, and none needs an atomic. So each gives the same bits on every run.
"""

from ...ir import Node
from ...ir.ops import Scan, Scatter, Sort, Suppress
from ..builder import KernelBuilder
from ..layout import Order
from .scanning import scan
from .scattering import scatter
from .sorting import sort
from .suppressing import suppress


def lower(builder: KernelBuilder, node: Node, order: Order) -> str:
    """Generate the launches for `node`, whose axes lie in `order`, and return the name of their algorithm."""
    match node.op:
        case Scan():
            scan(builder, node, node.op, order)
        case Sort():
            sort(builder, builder.operand(node.inputs[0]), node.op, order, builder.finish)
        case Scatter():
            scatter(builder, node, node.op, order)
        case Suppress():
            suppress(builder, node, node.op, order)
    return type(node.op).__name__.lower()
