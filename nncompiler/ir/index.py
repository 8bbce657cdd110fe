"""Index arithmetic: linear forms over bounded atoms, with range-aware division and remainder.

The simplifier is what lets a chain of views collapse into one plain address, and what proves that the lanes
of a vector are adjacent in memory. Any scale, offset, divisor or extent may be live.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import TypeAlias
from zlib import crc32

from . import sizes
from .expr import FALSE, TRUE, Expr, convert, literal
from .sizes import Extent, content, is_live
from .types import BOOL, INT32, DType, Shape, ceil_div


class Atom(Expr):
    """An integer in [0, extent) that linear forms treat as opaque."""

    dtype = INT32
    extent: Extent

    @property
    def rank(self) -> int:
        """Orders terms the same way in every process, so that generated code is reproducible."""
        return hash(self.extent)


@dataclass(frozen=True, eq=False)
class Variable(Atom):
    name: str
    extent: Extent

    @cached_property
    def variables(self) -> frozenset[Expr]:
        return frozenset([self])

    @cached_property
    def rank(self) -> int:
        return crc32(self.name.encode())


@dataclass(frozen=True, eq=False)
class Division(Atom):
    """The numerator is never negative, so C's truncating operators agree with Python's flooring ones."""

    numerator: "Affine"
    divisor: Extent

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.numerator,)

    @cached_property
    def rank(self) -> int:
        terms = tuple((atom.rank, scale) for atom, scale in self.numerator.terms)
        return hash((terms, self.numerator.offset, self.divisor, self.extent))


class Quotient(Division):
    @cached_property
    def extent(self) -> int:  # type: ignore[override]
        return self.numerator.high // self.divisor + 1

    def rebuild(self, numerator: "Affine | Atom") -> Expr:
        return affine(numerator) // self.divisor


class Remainder(Division):
    @cached_property
    def extent(self) -> int:  # type: ignore[override]
        return self.divisor

    @cached_property
    def quotient(self) -> "Affine":
        return self.numerator // self.divisor

    def rebuild(self, numerator: "Affine | Atom") -> Expr:
        return affine(numerator) % self.divisor


@dataclass(frozen=True, eq=False)
class Clamped(Atom):
    """Any integer value, forced into range: how run-time data becomes an index."""

    value: Expr
    extent: Extent

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuild(self, value: Expr) -> Expr:
        return clamp(value, self.extent)


Term: TypeAlias = tuple[Atom, Extent]


@dataclass(frozen=True, eq=False)
class Affine(Expr):
    """offset + the sum of atom * scale, with the largest scale first."""

    terms: tuple[Term, ...]
    offset: Extent
    dtype = INT32

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(atom for atom, _ in self.terms)

    def rebuild(self, *operands: "Affine | Atom") -> Expr:
        return dot(map(affine, operands), (scale for _, scale in self.terms)) + self.offset

    @cached_property
    def low(self) -> int:
        return self.offset + sum(scale * (atom.extent - 1) for atom, scale in self.terms if is_negative(scale))

    @cached_property
    def high(self) -> int:
        return self.offset + sum(scale * (atom.extent - 1) for atom, scale in self.terms if not is_negative(scale))

    @property
    def alignment(self) -> int:
        """A number that divides every value; zero for the constant zero."""
        return gcd(content(self.offset), *(content(scale) for _, scale in self.terms))

    @property
    def atom(self) -> Atom | None:
        """The only atom, if this is that atom plus a constant."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 else None

    def stride(self, variable: Expr) -> int | None:
        """The change for each step of `variable`, or None if that is not constant."""
        if any(atom is not variable and variable in atom.variables for atom, _ in self.terms):
            return None
        return next((scale for atom, scale in self.terms if atom is variable), 0)

    def __add__(self, other: "Affine | int") -> "Affine":
        if not isinstance(other, Affine):
            return Affine(self.terms, self.offset + other)
        return _linear((*self.terms, *other.terms), self.offset + other.offset)

    __radd__ = __add__

    def __sub__(self, other: "Affine | int") -> "Affine":
        return self + other * -1

    def __rsub__(self, other: int) -> "Affine":
        return self * -1 + other

    def __mul__(self, factor: int) -> "Affine":
        return _linear([(atom, scale * factor) for atom, scale in self.terms], self.offset * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> "Affine":
        whole, rest = self._split(divisor)
        if _is_below(rest.high, divisor):
            return whole
        if factored := rest._factor(divisor):
            unit, coarse, _ = factored
            return whole + coarse // (divisor // unit)
        match rest.atom:
            case Quotient(inner, first):
                return whole + (inner + rest.offset * first) // (first * divisor)
            case Remainder(inner, modulus) if modulus % divisor == 0 and rest.offset == 0:
                return whole + inner // divisor % (modulus // divisor)
        return whole + affine(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> "Affine":
        _, rest = self._split(divisor)
        if _is_below(rest.high, divisor):
            return rest
        if factored := rest._factor(divisor):
            unit, coarse, fine = factored
            return coarse % (divisor // unit) * unit + fine
        match rest.atom:
            case Remainder(inner, modulus) if modulus % divisor == 0:
                return (inner + rest.offset) % divisor
        return affine(Remainder(rest, divisor))

    def __lt__(self, bound: int) -> Expr:
        if _is_below(self.high, bound):
            return TRUE
        if _is_below(bound - 1, self.low):
            return FALSE
        for unit, coarse, fine in self._scales(0):  # Drop small terms that cannot change the answer.
            if (limit := ceil_div(bound - fine.low, unit)) == ceil_div(bound - fine.high, unit):
                return coarse < limit
        return Below(Affine(self.terms, 0), bound - self.offset)

    def __ge__(self, bound: int) -> Expr:
        return self * -1 < 1 - bound

    def within(self, extent: int) -> Expr:
        return (self >= 0) & (self < extent)

    def _split(self, divisor: int) -> "tuple[Affine, Affine]":
        """(whole, rest) with self == whole * divisor + rest, and 0 <= rest.low, which is below a fixed divisor."""
        rest = Affine(tuple(term for term in self.terms if term[1] % divisor != 0), self.offset)
        is_settled = is_live(divisor) and not is_live(rest.low) and rest.low >= 0  # A carry would only cost a division.
        carry = 0 if is_settled else rest.low // divisor
        whole = _linear([(atom, scale // divisor) for atom, scale in self.terms if scale % divisor == 0], carry)
        return whole, rest - carry * divisor

    def _scales(self, multiple: int) -> "Iterator[tuple[int, Affine, Affine]]":
        """Ways to write self as unit * coarse + fine, where unit > 1 divides `multiple`."""
        unit = multiple
        for _, scale in self.terms:
            if (unit := sizes.gcd(unit, scale)) == 1:
                return
            yield unit, *self._split(unit)

    def _factor(self, divisor: int) -> "tuple[int, Affine, Affine] | None":
        return next((way for way in self._scales(divisor) if _is_below(way[2].high, way[0])), None)


@dataclass(frozen=True, eq=False)
class Below(Expr):
    index: Affine
    bound: Extent
    dtype = BOOL

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.index,)

    def rebuild(self, index: Affine) -> Expr:
        return index < self.bound


def _is_below(a: Extent, b: Extent) -> bool:
    return sizes.high(a - b) < 0


def is_negative(scale: Extent) -> bool:
    """A live scale is a stride or its negative. The runners check that no extent is negative, even if it seems able."""
    return sizes.high(scale) <= 0 or sizes.typical(scale) < 0


def _magnitude(scale: Extent) -> int:
    return max(sizes.high(scale), -sizes.low(scale))


def _linear(terms: Iterable[Term], offset: int) -> Affine:
    scales: dict[Atom, int] = {}
    for atom, scale in terms:
        scales[atom] = scales.get(atom, 0) + scale
    scales = {atom: scale for atom, scale in scales.items() if scale and (is_live(atom.extent) or atom.extent > 1)}
    for low, scale in scales.items():
        if isinstance(low, Remainder) and (joined := _rejoin(low, scale, scales)):
            high, whole = joined
            others = [term for term in scales.items() if term[0] not in (low, high)]
            return _linear(others, offset) + whole * scale
    return Affine(tuple(sorted(scales.items(), key=lambda term: (-_magnitude(term[1]), term[0].rank))), offset)


def _rejoin(low: Remainder, scale: int, scales: dict[Atom, int]) -> tuple[Atom, Affine] | None:
    """x % c + x // c * c == x, and x % c + x // c % b * c == x % (b * c)."""
    for high, high_scale in scales.items():
        if high_scale == scale * low.divisor:
            if low.quotient.atom is high:
                return high, low.numerator - low.quotient.offset * low.divisor
            if isinstance(high, Remainder) and high.numerator is low.quotient:
                return high, low.numerator % (high.divisor * low.divisor)
    return None


Index: TypeAlias = tuple[Affine, ...]
ZERO = Affine((), 0)


def affine(value: Affine | Atom | int) -> Affine:
    if isinstance(value, Affine):
        return value
    return _linear([(value, 1)], 0) if isinstance(value, Atom) else Affine((), value)


def number(extent: Extent, dtype: DType) -> Expr:
    """An extent as a value."""
    return convert(affine(extent), dtype) if is_live(extent) else literal(extent, dtype)


def variable(name: str, extent: int) -> Affine:
    return affine(Variable(name, extent))


def variables(prefix: str, shape: Sequence[int]) -> Index:
    return tuple(variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def atoms(index: Iterable[Affine]) -> tuple[Atom, ...]:
    """The variables behind an index made by `variables`. Those of extent 1 have become zero and are left out."""
    return tuple(position.atom for position in index if position.atom)


def clamp(value: Expr, extent: int) -> Affine:
    if isinstance(value, Affine) and value.within(extent) is TRUE:
        return value
    return affine(Clamped(value, extent))


def dot(index: Iterable[Affine], scales: Iterable[int]) -> Affine:
    pairs = list(zip(index, scales, strict=True))
    terms = [(atom, scale * factor) for position, factor in pairs for atom, scale in position.terms]
    return _linear(terms, sum(position.offset * factor for position, factor in pairs))


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(index: Sequence[Affine], shape: Sequence[int]) -> Affine:
    return dot(index, row_major_strides(shape))


def unravel(flat: Affine, shape: Sequence[int]) -> Index:
    """The inverse of `ravel`. If `flat` is too large, so is the outermost position."""
    index: list[Affine] = []
    for axis in reversed(range(len(shape))):
        is_outermost = prod(shape[:axis]) == 1
        index.append(ZERO if shape[axis] == 1 else flat if is_outermost else flat % shape[axis])
        flat //= shape[axis]
    return tuple(reversed(index))
