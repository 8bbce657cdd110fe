"""A product's operands as a GPU multiplies them: in words, each of which is one number, or four bytes along k."""

from dataclasses import dataclass

from ...ir import Precision
from ...ir.expr import Call, Expr, call, literal, select, substitute
from ...ir.index import ZERO, Affine, affine, atoms, variable
from ...ir.sizes import Extent
from ...ir.types import INT32, ceil_div
from ...targets import Target
from ...targets.target import PTX_FOR_DP4A
from ..storage import Load, WordLoad
from .gemm import Edges, Gemm

_BYTE = variable("byte", 4)
_PLAIN_STEPS = 4  # Multiply-adds for a word of bytes. Where the device may lack a dot product, it is taken to.


def terms_of(gemm: Gemm) -> int:
    """How much of k is in a word."""
    return 4 if gemm.precision is Precision.INT8 else 1


def ptx_for(gemm: Gemm, target: Target) -> int:
    """The compute capability that a word's product needs. A target that emulates its matrix unit uses no PTX."""
    return PTX_FOR_DP4A if terms_of(gemm) > 1 and target.dot_product == "dp4a" and target.ptx else 0


def steps_for(gemm: Gemm, target: Target) -> int:
    """The instructions for the product of two words."""
    return 1 if terms_of(gemm) == 1 or target.dot_product == "dp4a" else _PLAIN_STEPS


@dataclass(frozen=True)
class Words:
    """Edges whose k counts words, in `taps` runs of `depth`. Taps that fill no whole words are all one run."""

    edges: Edges
    target: Target

    @property
    def terms(self) -> int:
        return terms_of(self.edges.gemm)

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
        return self.terms > 1 and self.dot == "dot_uchar"

    def a(self, g: Affine, m: Affine, k: Affine) -> Expr:
        return self.edges.a(g, m, k) if self.terms == 1 else _word(self.edges.a(g, m, k * 4 + _BYTE))

    def b(self, g: Affine, k: Affine, n: Affine) -> Expr:
        return self.edges.b(g, k, n) if self.terms == 1 else _word(self.edges.b(g, k * 4 + _BYTE, n))

    def product(self, g: Affine, m: Affine, k: Affine, n: Affine) -> Expr:
        a, b = self.a(g, m, k), self.b(g, k, n)
        if self.terms == 1:
            return call("mul", a, b)
        product = Call(self.dot, (literal(0, INT32), a, b), INT32)
        return call("sub", product, Call("excess", (literal(0, INT32), b), INT32)) if self.has_excess else product


def _word(level: Expr) -> Expr:
    """The four values of a level, the first in the lowest bits. If they are adjacent and aligned, that is one load."""
    (byte,) = atoms([_BYTE])
    match level:
        case Call("select", (condition, chosen, otherwise)) if byte not in condition.variables:
            return select(condition, _word(chosen), _word(otherwise))
        case Load(buffer, offset, guard) if offset.stride(byte) == 1 and byte not in guard.variables:
            if (first := substitute(offset, {byte: ZERO})).alignment % 4 == 0:
                return WordLoad(buffer, first // 4, guard)
    if level is literal(0, level.dtype):
        return literal(0, INT32)
    return Call("word", tuple(substitute(level, {byte: affine(at)}) for at in range(4)), INT32)
