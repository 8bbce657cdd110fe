"""Non-maximum suppression."""

from math import prod

from ...ir import Node
from ...ir.ops import Suppress
from ...ir.ops.pointwise import broadcast_index
from ...ir.sizes import typical
from ...ir.types import FLOAT32, INT32, INT64, ceil_div, replaced, round_up
from ...targets import Target
from ..storage import Symbol
from .common import SerialBuilder

_FIELDS = 5  # A score and four coordinates.
_LARGEST_TEAM = 128


def _team(extent: int, target: Target) -> int:
    """How many work-items share a line. Each needs two words of local memory."""
    most = min(target.work_group, target.usable_local_memory // 16, _LARGEST_TEAM, extent)
    return 1 << max(most.bit_length() - 1, 0)


def suppress(builder: SerialBuilder, node: Node, op: Suppress) -> None:
    """A GPU sweeps all boxes for each pick. A CPU takes them from a heap, and compares only those that it reaches."""
    scores, *corners, overlap = map(builder.group.operand, node.inputs)
    target, scratch = builder.group.target, builder.group.scratch
    extent, lines = scores.shape[op.axis], replaced(node.shape, op.axis, 1)
    has_heap = target.is_cpu and target.has_long
    team = 1 if has_heap else _team(typical(extent), target)
    width = target.lanes(FLOAT32) if team == 1 else 1
    if has_heap:
        slots = round_up(op.count, width)
        room = {"heaps": scratch((prod(lines), extent + 1), dtype=INT64), "picks": scratch((prod(lines), 4, slots))}
    else:
        slots = round_up(ceil_div(extent, team), width) * team
        room = {"fields": scratch((prod(lines), _FIELDS, slots)), "origins": scratch((prod(lines), slots), dtype=INT32)}
    builder.launch(
        "suppress_heap" if has_heap else "suppress",
        f"picking up to {op.count} of {extent} boxes, with {team * width} compared at a time",
        lines,
        team,
        extent=extent,
        count=op.count,
        width=width,
        slots=slots,
        scores=scores,
        corners=corners,
        overlap=overlap,
        read=lambda x, index: x(broadcast_index(index, x.shape)),
        winner=Symbol("winner", INT32),
        room={name: tensor.buffer for name, tensor in room.items()},
    )
