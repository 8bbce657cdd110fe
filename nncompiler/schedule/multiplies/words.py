"""A product's operands as a GPU multiplies them: in words, each of which is a number, two halves or four bytes of k."""

from collections.abc import Callable
from dataclasses import dataclass

from ...ir import DType, Precision
from ...ir.expr import Call, Expr, call, literal, select, substitute
from ...ir.index import ZERO, Affine, affine, atoms, variable
from ...ir.sizes import Extent
from ...ir.types import FLOAT16, HALVES, INT32, ceil_div
from ...targets import Target
from ...targets.target import PTX_FOR_DP4A
from ..storage import Load, WordLoad
from ..vectors import lanes
from .gemm import Edges, Gemm
from .packing import Panels

_PLAIN_STEPS = 4  # Multiply-adds for a word of bytes. Where the device may lack a dot product, it is taken to.
_PTX_FOR_HALVES = 53
_VECTOR_BYTES = 16  # The most that a work-item loads at once.
MOST_HALF_WORDS = 16  # Of k, that are summed in half before the sum is widened.


def terms_of(gemm: Gemm) -> int:
    """How much of k is in a word."""
    return {Precision.INT8: 4, Precision.HALF_SUMS: 2}.get(gemm.precision, 1)


def ptx_for(gemm: Gemm, target: Target) -> int:
    """The compute capability that a word's product needs. A target that emulates its matrix unit uses no PTX."""
    if gemm.sums_in_half:
        return _PTX_FOR_HALVES if target.ptx else 0
    return PTX_FOR_DP4A if terms_of(gemm) > 1 and target.dot_product == "dp4a" and target.ptx else 0


def steps_for(gemm: Gemm, target: Target) -> int:
    """The instructions for the product of two words."""
    return _PLAIN_STEPS if gemm.precision is Precision.INT8 and target.dot_product != "dp4a" else 1


def sum_registers(gemm: Gemm) -> float:
    """For one sum. In half, it has a part that is not widened yet."""
    return 1.5 if gemm.sums_in_half else gemm.accumulator.itemsize / 4


@dataclass(frozen=True)
class Run:
    """Neighbouring words, as a work-item holds them in one vector of `width`. It is loaded in equal `parts`."""

    parts: tuple[Expr, ...]
    width: int
    dtype: DType
    halves: DType | None = None  # If it is pairs of these. They are widened where they are used: that waits for them.


@dataclass(frozen=True)
class Words:
    """Edges whose k counts words, in `taps` runs of `depth`. Taps that fill no whole words are all one run."""

    edges: Edges
    target: Target

    @property
    def terms(self) -> int:
        return terms_of(self.edges.gemm)

    @property
    def dtype(self) -> DType:
        return INT32 if self.terms > 1 else self.edges.gemm.accumulator

    @property
    def taps(self) -> Extent:
        return self.edges.gemm.taps if self.edges.gemm.depth % self.terms == 0 else 1

    @property
    def depth(self) -> Extent:
        gemm = self.edges.gemm
        return gemm.depth // self.terms if gemm.depth % self.terms == 0 else ceil_div(gemm.k, self.terms)

    @property
    def ptx(self) -> int:
        return ptx_for(self.edges.gemm, self.target)

    @property
    def dot(self) -> str:
        """The helper that multiplies words of integers."""
        if self.edges.gemm.precision is Precision.PAIRS:
            return "dot_pairs"
        return f"{'dp4a' if self.ptx else 'dot'}_{'char' if self.edges.gemm.is_signed else 'uchar'}"

    @property
    def has_excess(self) -> bool:
        """Whether that may be off by an amount that depends only on the right word, and that "excess" gives."""
        return self.terms == 4 and self.dot == "dot_uchar"

    def a(self, g: Affine, m: Affine, k: Affine) -> Expr:
        return _word(lambda at: self.edges.a(g, m, k * self.terms + at), self.terms)

    def b(self, g: Affine, k: Affine, n: Affine) -> Expr:
        return _word(lambda at: self.edges.b(g, k * self.terms + at, n), self.terms)

    def widest_left(self, most: int) -> int:
        """How many words of a row one load can take."""
        for width in (width for width in (8, 4, 2) if width <= most):
            load = self.edges.channel_run(width * self.terms)
            if load and (width <= 4 or width * self.terms * load.dtype.itemsize <= _VECTOR_BYTES):
                return width
        return 1

    def left(self, g: Affine, m: Affine, k: Affine, width: int) -> Run:
        load = self.edges.channel_run(width) if self.terms == 1 < width else None
        return self._run(lambda at: self.a(g, m, k + at), width, load.dtype if load else self.dtype)

    def right(self, g: Affine, k: Affine, n: Affine) -> Run:
        """Four columns. In half, they are those of the first of the two k, and then those of the second."""
        if not self.edges.gemm.sums_in_half:
            stored = self.edges.packed.buffer.type.dtype if isinstance(self.edges.packing, Panels) else self.dtype
            return self._run(lambda at: self.b(g, k, n + at), 4, stored)

        def pairs(row: Affine) -> Expr:
            return _word(lambda at: self.edges.b(g, row, n + lanes(2) * 2 + at), 2)

        return Run((pairs(k * 2), pairs(k * 2 + 1)), 4, INT32)

    def _run(self, word: Callable[[Affine], Expr], width: int, stored: DType) -> Run:
        if stored not in HALVES:
            return Run((word(lanes(width)),), width, self.dtype)
        return Run((_word(lambda at: word(lanes(width // 2) * 2 + at), 2, stored),), width // 2, INT32, stored)

    def product(self, g: Affine, m: Affine, k: Affine, n: Affine) -> Expr:
        a, b = self.a(g, m, k), self.b(g, k, n)
        if self.terms == 1:
            return call("mul", a, b)
        product = Call(self.dot, (literal(0, INT32), a, b), INT32)
        return call("sub", product, Call("excess", (literal(0, INT32), b), INT32)) if self.has_excess else product


def _word(element: Callable[[Affine], Expr], count: int, halves: DType = FLOAT16) -> Expr:
    """Four bytes or two halves, the first in the lowest bits. If they are adjacent and aligned, that is one load."""
    if count == 1:
        return element(ZERO)
    (term,) = atoms([variable("term", count)])

    def packed(value: Expr) -> Expr:
        match value:
            case Call("select", (condition, chosen, otherwise)) if term not in condition.variables:
                return select(condition, packed(chosen), packed(otherwise))
            case Load(buffer, offset, guard) if offset.stride(term) == 1 and term not in guard.variables:
                first = substitute(offset, {term: ZERO})
                if first.alignment % count == 0 and (count == 4 or value.dtype == halves):
                    return WordLoad(buffer, first // count, guard)
        if value is literal(0, value.dtype):
            return literal(0, INT32)
        terms = tuple(substitute(value, {term: affine(at)}) for at in range(count))
        return Call("word" if count == 4 else "pair" if halves == FLOAT16 else "bfloat_pair", terms, INT32)

    return packed(element(affine(term)))
