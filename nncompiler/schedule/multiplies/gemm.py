"""The matrix product that convolutions and matmuls reduce to, and what a way of computing it must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from ...ir import DType, Precision
from ...ir.expr import TRUE, Expr, literal, padded
from ...ir.index import ZERO, Affine, unravel, variable
from ...ir.ops import Contraction
from ...ir.sizes import Extent, is_live
from ...ir.types import UINT8
from ...targets import Target
from ..builder import KernelBuilder
from ..encoded import Encoded
from ..storage import Load, Store, Tensor
from ..vectors import aligned_load, lanes
from .packing import Packing, Panels, Slabs


@dataclass(frozen=True)
class Gemm:
    """`batch` products of [m, k] by [k, n], where k runs over `taps` runs of `depth` channels."""

    batch: Extent
    m: Extent
    n: Extent
    taps: Extent
    depth: Extent
    a_size: Extent  # Distinct elements behind the left matrix, which repeats them when windows overlap.
    precision: Precision = Precision.FP32
    is_scattered: bool = False  # A hint that the left matrix is a model's input, and so not laid out for us.
    is_computed: bool = False  # Whether it is the result of pointwise ops, which the multiply applies as it loads.
    diagonal: int = 1  # The right matrix of each tap is zero but for so many equal blocks along its diagonal.
    shifts: tuple[tuple[int, int], ...] = ()  # If taps only shift the rows: along each axis, how many and by how much.
    useful_flops: Extent = 0  # If some of its rows or blocks are there only for convenience.
    pooled_rows: int = 1  # Of each run of this many rows, one value for each column is finished.
    is_signed: bool = True  # Whether the left matrix is, if it is bytes. The right one always is.
    encoded_bytes: int = 0  # Of the right matrix, if the multiply decodes it.
    integer_depth: int = 0  # Then, how many of k may be summed as integer codes.
    exact_type: str = ""  # For doubles and plain integers: the type in which they are multiplied and summed.

    @property
    def k(self) -> int:
        return self.taps * self.depth

    @property
    def dtype(self) -> DType:
        return np.dtype(self.exact_type or self.precision.storage)

    @property
    def accumulator(self) -> DType:
        return np.dtype(self.exact_type or self.precision.accumulator)

    @property
    def sums_in_half(self) -> bool:
        return self.precision is Precision.HALF_SUMS

    @property
    def in_floats(self) -> "Gemm":
        """For a multiply that has no half arithmetic."""
        return replace(self, precision=self.precision.in_floats)

    @property
    def left_dtype(self) -> DType:
        return UINT8 if self.precision is Precision.INT8 and not self.is_signed else self.dtype

    @property
    def b_size(self) -> int:
        return self.batch * self.k * self.n

    @property
    def b_bytes(self) -> int:
        return self.encoded_bytes or self.b_size * self.dtype.itemsize

    @property
    def c_size(self) -> int:
        return self.batch * self.m * self.n

    @property
    def flops(self) -> int:
        return self.useful_flops or (4 if self.precision is Precision.PAIRS else 2) * self.c_size * self.k

    def shift(self, tap: Affine) -> Affine:
        steps = unravel(tap, [count for count, _ in self.shifts])
        return sum((step * stride for step, (_, stride) in zip(steps, self.shifts, strict=True)), ZERO)

    def __str__(self) -> str:
        return f"{f'{self.batch} x ' if self.batch != 1 else ''}[{self.m} x {self.k}] by [{self.k} x {self.n}]"


# From (matrix, row, tap, channel, a guard) to an element of the left matrix, and when that is not padding.
Locate: TypeAlias = Callable[[Affine, Affine, Affine, Affine, Expr], tuple[Expr, Expr]]


@dataclass(frozen=True)
class Edges:
    """Where a product's operands come from and where its result goes. Layout, windows and the epilogue hide in here."""

    gemm: Gemm
    locate: Locate
    packing: Packing | Encoded
    packed: Tensor  # The right matrix, or its codes.
    finish: Callable[[Affine, Affine, Affine, Expr], Store]
    pool: Callable[[Iterable[Expr]], Expr] = Contraction().pool  # From the sums of a run of pooled rows.
    may_skip_zeros: bool = False  # Of the left matrix, whatever they would multiply.

    @property
    def encoded(self) -> Encoded:
        assert isinstance(self.packing, Encoded)
        return self.packing

    def a(self, g: Affine, m: Affine, k: Affine) -> Expr:
        """Zero past the end of m or k."""
        return padded(*self.locate_a(g, m, k))

    def unguarded_a(self, g: Affine, m: Affine, channel: Affine) -> Expr:
        """Of a product with one tap, at a place that the caller knows to be inside."""
        return self.locate(g, m, ZERO, channel, TRUE)[0]

    def locate_a(self, g: Affine, m: Affine, k: Affine) -> tuple[Expr, Expr]:
        gemm = self.gemm
        tap, channel = (ZERO, k) if is_live(gemm.depth) and gemm.taps == 1 else (k // gemm.depth, k % gemm.depth)
        return self.locate(g, m, tap, channel, (m < gemm.m) & (k < gemm.k))

    def b(self, g: Affine, k: Affine, n: Affine) -> Expr:
        """Zero past the end of k. Past the end of n it may be anything."""
        return padded(*self.locate_b(g, k, n))

    def locate_b(self, g: Affine, k: Affine, n: Affine) -> tuple[Expr, Expr]:
        if isinstance(self.packing, Encoded):
            inside = (k < self.gemm.k) & self.packing.has_column(n)
            return self.packing.element(g, k, n, inside), inside
        index, inside = self.packing.locate(self.packed.shape, g, k, n)
        return self.packed.load(index, inside), inside

    def locate_line(self, g: Affine, k: Affine, line: Affine) -> tuple[Expr, Expr]:
        """An element of slabs, by its place there and not by its column."""
        assert isinstance(self.packing, Slabs)
        index, inside = self.packing.locate_line(self.packed.shape, g, k, line)
        return self.packed.load(index, inside), inside

    def c(self, g: Affine, m: Affine, n: Affine, value: Expr) -> Store:
        """Dropped past the end of m or n."""
        return self.finish(g, m, n, value).when((m < self.gemm.m) & (n < self.gemm.n))

    @property
    def result_dtype(self) -> DType:
        return self.finish(ZERO, ZERO, ZERO, literal(0, self.gemm.accumulator)).buffer.type.dtype

    def channel_run(self, width: int) -> Load | None:
        """The load of `width` channels of the left matrix, if they are adjacent and aligned wherever they start."""
        gemm = self.gemm
        g, m, tap, run = map(variable, "gmtr", (gemm.batch, gemm.m, gemm.taps, gemm.depth // width))
        source, _ = self.locate(g, m, tap, run * width + lanes(width), TRUE)
        return aligned_load(source, width) if gemm.depth % width == 0 else None


def plain(tensor: Tensor) -> Locate:
    """For a left matrix that is simply a [batch, m, k] tensor."""
    return lambda g, m, tap, channel, when: (tensor.load((g, m, channel), when), when)


@dataclass(frozen=True)
class Multiply(ABC):
    """One configuration of one kernel for `gemm`."""

    gemm: Gemm

    @classmethod
    @abstractmethod
    def candidates(cls, gemm: Gemm, target: Target) -> Iterator[Self]:
        """Every configuration that is legal on `target`, for a product of fixed size."""

    def resized(self, gemm: Gemm, target: Target) -> Self | None:
        """The same configuration for a product of another size, which may be live, if it is legal for that."""
        return replace(self, gemm=gemm)

    @property
    def packing(self) -> Packing:
        """It must not depend on m, so that plans for different batch sizes share their weights."""
        return Panels.single(self.gemm.n, self.gemm.dtype)

    def packing_for(self, result: DType) -> Packing:
        """The one that suits a result of this type best."""
        return self.packing

    def wants_staging(self, edges: Edges) -> bool:
        """Whether the left matrix is so ill laid out that a launch to copy it first would pay."""
        return False

    @abstractmethod
    def seconds(self, target: Target) -> float:
        """The predicted time."""

    @abstractmethod
    def lower(self, builder: KernelBuilder, edges: Edges, stem: str) -> None: ...
