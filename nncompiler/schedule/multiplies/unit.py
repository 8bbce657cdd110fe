"""What the multiplies on a matrix unit share: their packed weights, and how they come by the left matrix."""

from dataclasses import dataclass
from typing import Literal

from ...ir import DType, Precision
from ...ir.expr import TRUE, walk
from ...ir.index import variable
from ...ir.sizes import gcd, typical
from ...targets import MatrixUnit, Target
from ...targets.costs import Coefficients
from .. import cost
from ..storage import Load
from ..vectors import aligned_load, lane_of, lanes
from .gemm import Edges, Gemm
from .packing import Slabs
from .tiled import TiledMultiply

ROW_BYTES = 128  # One row of a tile: eight chunks of 16 bytes.
_FEWEST_TO_STAGE = 128


def unit_for(precision: Precision, target: Target) -> MatrixUnit | None:
    return unit if (unit := target.matrix_unit) and precision in unit.operands else None


def slab_depth(gemm: Gemm) -> int:
    return ROW_BYTES // gemm.dtype.itemsize


@dataclass(frozen=True)
class UnitMultiply(TiledMultiply):
    unit: MatrixUnit

    @property
    def precision(self) -> Precision:
        return self.gemm.precision

    @property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return self.depth // 8

    @property
    def packing(self) -> Slabs:
        return self.packing_for(self.gemm.dtype)

    def packing_for(self, result: DType) -> Slabs:
        """The neighbouring sums of a work-item make 16 bytes of the result, so a warp's stores leave no gaps."""
        unit, wanted = self.unit, min(max(16 // result.itemsize, 4, self.unit.run), self.chunk)
        width = gcd(wanted, max(self.columns, 32) // (unit.column_lanes * self.gemm.diagonal))
        gain = unit.operands[self.precision].gain
        return Slabs(self.depth, self.gemm.dtype, gain, unit.column_lanes, unit.run, width, False, unit.line_chunks)

    def left(self, edges: Edges) -> Literal["copy", "compute", "gather"]:
        """How a chunk of the left matrix comes: as it lies, from runs of other tensors, or element by element."""
        gemm = self.gemm
        if (run := edges.channel_run(self.chunk)) and run.dtype == gemm.left_dtype:
            return "copy"
        if gemm.depth % self.chunk:
            return "gather"
        g, m, tap, number = map(variable, "gmtr", (gemm.batch, gemm.m, gemm.taps, gemm.depth // self.chunk))
        source, _ = edges.locate(g, m, tap, number * self.chunk + lanes(self.chunk), TRUE)
        loads = [x for x in walk(source) if isinstance(x, Load) and lane_of(x)]
        return "compute" if all(aligned_load(x, self.chunk) for x in loads) else "gather"

    def wants_staging(self, edges: Edges) -> bool:
        return self._could_copy and not self.gemm.is_computed and self.left(edges) != "copy"

    @property
    def _could_copy(self) -> bool:
        """Whether the channels are whole chunks, and enough of them to be worth a staged copy."""
        return self.gemm.depth % self.chunk == 0 and typical(self.gemm.k) >= _FEWEST_TO_STAGE

    @property
    def _is_gathered(self) -> bool:
        """As far as can be told without the edges."""
        return (self.gemm.is_scattered and not self._could_copy) or self.gemm.depth % self.chunk != 0

    def _costs(self, section: str, target: Target) -> Coefficients:
        return target.coefficients[cost.section_for(section, self.precision)]
