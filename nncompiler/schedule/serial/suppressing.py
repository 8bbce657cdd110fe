"""Non-maximum suppression."""

from math import prod

from ...ir import Node
from ...ir.ops import Suppress
from ...ir.ops.pointwise import broadcast_index
from ...ir.sizes import typical
from ...ir.types import FLOAT32, INT32, ceil_div, replaced, round_up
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
    scores, *corners, overlap = map(builder.group.operand, node.inputs)
    extent, lines = scores.shape[op.axis], prod(replaced(node.shape, op.axis, 1))
    team = _team(typical(extent), builder.group.target)
    width = builder.group.target.lanes(FLOAT32) if team == 1 else 1
    slots = round_up(ceil_div(extent, team), width) * team
    builder.launch(
        "suppress",
        f"picking up to {op.count} of {extent} boxes, with {team * width} compared at a time",
        replaced(node.shape, op.axis, 1),
        team,
        extent=extent,
        count=op.count,
        width=width,
        slots=slots,
        fields=builder.group.scratch((lines, _FIELDS, slots)).buffer,
        origins=builder.group.scratch((lines, slots), dtype=INT32).buffer,
        scores=scores,
        corners=corners,
        overlap=overlap,
        read=lambda x, index: x(broadcast_index(index, x.shape)),
        winner=Symbol("winner", INT32),
    )
