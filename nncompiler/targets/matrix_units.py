"""Matrix units as data. One tiling serves every unit that is described here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir import Precision
from ..ir.index import Affine, Index, unravel

WARPGROUP_ROWS = 64


class OperandType(NamedTuple):
    spelling: str  # In the unit's instructions.
    gain: float = 1.0  # What makes up, on average, for a unit that cuts its operands off where it should round them.
    size: int = 32  # The bytes of k that one instruction takes.


class Fragments(NamedTuple):
    """How work-items feed a unit that has no instructions to move its operands. A chunk is 16 bytes of k.

    The instruction computes the transposed product, so each work-item holds neighbouring columns of one row. That
    suits an epilogue's stores and a softmax.
    """

    sums: int  # That one instruction adds to, in each work-item.
    chunks: int  # Of its row, that a work-item loads at a time: a whole quarter, or its own one of the owners'.
    widest: int  # The most columns for a sub-group, so that its share of a tile is nearly square.
    spare: int  # The registers that the vendor's compiler takes for itself, by trial.
    local_pool: int = 128 << 10  # The local memory that the work-groups on one compute unit share.
    reads_blocks: bool = False  # Whether a sub-group loads a quarter of eight columns as one run of memory.
    takes_unsigned: bool = True  # Bytes.
    is_emulated: bool = False  # Whether plain OpenCL C stands in for the vendor's built-in functions.


@dataclass(frozen=True, eq=False)
class MatrixUnit:
    """A sub-group of `row_lanes` by `column_lanes` work-items multiplies together, and shares out the sums.

    A lane holds every `row_lanes`-th row from its *line* on. The *owners* of a row take turns to hold `run`
    neighbouring columns. A warpgroup is as many sub-groups as cover 64 rows.
    """

    instructions: str  # The file in templates/kernels/instructions that spells them.
    operands: Mapping[Precision, OperandType]
    row_lanes: int
    column_lanes: int
    run: int
    fragments: Fragments | None = None  # NVIDIA's units have none.
    ptx: int = 0  # The compute capability that its instructions need, if they are PTX.
    runs_alone: bool = False  # Whether it reads its tiles by itself, so that a few work-items can keep it busy.
    is_proven: bool = False  # Whether it has run on its hardware. If not, the runners check it at first use.

    @property
    def lanes(self) -> int:
        return self.row_lanes * self.column_lanes

    @property
    def rows_per_lane(self) -> int:
        return max(self.column_lanes // 2, 1)

    @property
    def warpgroup(self) -> int:
        """Its work-items."""
        return WARPGROUP_ROWS * self.column_lanes // self.rows_per_lane

    @property
    def holds_operands(self) -> bool:
        """Whether it has NVIDIA's layout, on which the kernels rely that make their own operands in registers."""
        return not self.fragments

    @property
    def line_chunks(self) -> int:
        """How many chunks of one column lie side by side in packed weights."""
        return 2 if self.fragments and self.fragments.reads_blocks else 1

    def locate(self, thread: Affine, *warpgroups: int) -> Index:
        """A work-item's place along each axis of `warpgroups`, and then its sub-group there, its line and its owner."""
        outer = *warpgroups, self.warpgroup // self.lanes
        if not self.fragments:
            return unravel(thread, (*outer, self.row_lanes, self.column_lanes))
        *place, owner, line = unravel(thread, (*outer, self.column_lanes, self.row_lanes))
        return *place, line, owner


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
    ptx=80,
    is_proven=True,
)


def _operands(byte: str, size: int) -> dict[Precision, OperandType]:
    halves = {Precision.FP16: OperandType("f16"), Precision.BF16: OperandType("bf16")}
    return halves | {Precision.INT8: OperandType(byte, size=size)}


_OF_OTHER_VENDORS = {  # Row lanes, column lanes and run; then sums, chunks, the widest share and spare registers.
    "dpas8": MatrixUnit("dpas", _operands("i8", 32), 8, 1, 8, Fragments(8, 2, 32, 40, reads_blocks=True)),
    "dpas16": MatrixUnit("dpas", _operands("i8", 32), 16, 1, 8, Fragments(8, 2, 64, 40, reads_blocks=True)),
    "wmma-gfx11": MatrixUnit("wmma", _operands("iu8", 16), 16, 2, 1, Fragments(8, 2, 64, 32)),
    "wmma-gfx12": MatrixUnit("wmma", _operands("iu8", 16), 16, 2, 8, Fragments(8, 1, 64, 32)),
    "mfma": MatrixUnit("mfma", _operands("i8", 32), 16, 4, 4, Fragments(4, 1, 64, 32, 64 << 10, takes_unsigned=False)),
}


def _emulated(unit: MatrixUnit) -> MatrixUnit:
    assert unit.fragments
    return replace(unit, fragments=unit.fragments._replace(is_emulated=True), is_proven=True)


MATRIX_UNITS = {  # By a target's `tensor_cores`.
    "mma": _AMPERE,
    "wgmma": replace(_AMPERE, instructions="wgmma", runs_alone=True),  # Hopper's, with Ampere's to fall back on.
    "emulated": replace(_AMPERE, instructions="emulated", ptx=0),
    **_OF_OTHER_VENDORS,
    **{f"emulated-{name}": _emulated(unit) for name, unit in _OF_OTHER_VENDORS.items()},
}
