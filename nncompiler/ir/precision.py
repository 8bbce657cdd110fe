"""How far the operands of a product may be rounded."""

from enum import StrEnum

from .types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, DType


class Precision(StrEnum):
    EXACT = "exact"  # A plain float sum, whatever the options say: no algorithm may mix its terms, as Winograd's does.
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    HALF_SUMS = "half sums"  # FP16, where short runs of a product may be summed in half too.
    INT8 = "int8"  # That of an integer product, whatever the options say. Nothing is rounded.
    PAIRS = "pairs"  # The same after Winograd's transforms, with two shorts along k as one element.

    @property
    def storage(self) -> DType:
        """The type of operands in memory."""
        narrow = {Precision.FP16: FLOAT16, Precision.BF16: BFLOAT16, Precision.INT8: INT8}
        return narrow.get(self.in_floats, self.accumulator)

    @property
    def in_floats(self) -> "Precision":
        """The same operands, with no half arithmetic."""
        return Precision.FP16 if self is Precision.HALF_SUMS else self

    @property
    def accumulator(self) -> DType:
        return INT32 if self in (Precision.INT8, Precision.PAIRS) else FLOAT32

    @property
    def rounds_operands(self) -> bool:
        """To 11 bits or fewer, so that any form with more will do as well."""
        return self.in_floats in (Precision.TF32, Precision.FP16, Precision.BF16)

    @property
    def bound(self) -> float:
        """The relative error that a whole network may have."""
        return {Precision.TF32: 5e-3, Precision.FP16: 2e-2, Precision.BF16: 5e-2}.get(self.in_floats, 1e-4)

    def for_operands(self, dtype: DType) -> "Precision":
        """What a multiply sees of it. Halves are rounded already."""
        rounded = {FLOAT16: self if self is Precision.HALF_SUMS else Precision.FP16, BFLOAT16: Precision.BF16}
        return rounded.get(dtype, Precision.FP32 if self is Precision.EXACT else self)
