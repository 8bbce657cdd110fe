"""Matrix units as data. One tiling and one emulation serve every unit that is described here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir import Precision


class OperandType(NamedTuple):
    spelling: str  # In the unit's instructions. One of them takes 32 bytes of k, whatever the type.
    gain: float = 1.0  # What makes up, on average, for a unit that cuts its operands off where it should round them.


@dataclass(frozen=True, eq=False)
class MatrixUnit:
    """A sub-group of `row_lanes` by `column_lanes` work-items multiplies together, and shares out the sums.

    Lane l holds every `row_lanes`-th row from l // column_lanes on. Along a row, the lanes take turns to hold `run`
    neighbouring columns. A sub-group covers half as many rows as it has lanes, so 128 work-items always cover 64.
    """

    instructions: str  # The file in templates/kernels/instructions that spells them.
    operands: Mapping[Precision, OperandType]
    row_lanes: int
    column_lanes: int
    run: int
    holds_operands: bool = False  # Whether sums lie as a left operand does, so that one product can feed the next.
    ptx: int = 0  # The compute capability that its instructions need, if they are PTX.
    runs_alone: bool = False  # Whether it reads its tiles by itself, so that a few work-items can keep it busy.
    is_proven: bool = False  # Whether it has run on its hardware. If not, the runners check it at first use.

    @property
    def lanes(self) -> int:
        return self.row_lanes * self.column_lanes

    @property
    def rows_per_lane(self) -> int:
        return self.column_lanes // 2


_TF32_GAIN = 1 + 2 * 0.7213 * 2**-11  # For the cuts of both operands. Through fifty layers they would add up.
_AMPERE = MatrixUnit(
    "mma",
    {
        Precision.FP16: OperandType("f16"),
        Precision.BF16: OperandType("bf16"),
        Precision.TF32: OperandType("tf32", _TF32_GAIN),
        Precision.INT8: OperandType("s8"),
    },
    row_lanes=8,
    column_lanes=4,
    run=2,
    holds_operands=True,
    ptx=80,
    is_proven=True,
)

MATRIX_UNITS = {  # By a target's `tensor_cores`.
    "mma": _AMPERE,
    "wgmma": replace(_AMPERE, instructions="wgmma", runs_alone=True),  # Hopper's, with Ampere's to fall back on.
    "emulated": replace(_AMPERE, instructions="emulated", ptx=0),
}
