"""Running totals."""

from functools import partial
from math import isqrt

from ...ir import Monoid, Node
from ...ir.expr import call, literal
from ...ir.ops import Scan
from ...ir.sizes import high
from .common import SerialBuilder

_LONGEST_RUN = 256  # Of a sum of floats that is taken in one piece.
_MOST_COLUMNS = 1024  # Of one job, whose totals lie on its stack.


def scan(builder: SerialBuilder, node: Node, op: Scan) -> None:
    extent = node.shape[op.axis]
    has_runs = op.monoid is Monoid.SUM and node.dtype.kind == "f" and high(extent) > _LONGEST_RUN
    builder.launch_columns(
        "scan",
        f"lines of {extent}",
        node.shape,
        builder.vector_width(node),
        _MOST_COLUMNS,
        extent=extent,
        run=1 << isqrt(high(extent)).bit_length() if has_runs else 0,
        dtype=node.dtype,
        identity=literal(op.monoid.identity(node.dtype), node.dtype),
        combine=partial(call, op.monoid.value),
        x=builder.group.operand(node.inputs[0]),
    )
