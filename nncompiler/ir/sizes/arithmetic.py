"""Sizes as polynomials over bounded factors. They are interned, so equal ones are the same object."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias
from zlib import crc32

from ..errors import CompileError
from ..interning import Interning

Extent: TypeAlias = int  # Or a Size, which type checkers take for an int.
_MOST_RELAXED = 8  # Each derived factor that a bound looks into doubles its work.
_MOST_TERMS = 3
_remembered = lru_cache(1 << 17)  # This also keeps sizes alive, and with them the bounds that have been proved.


class UndecidedError(CompileError):
    """The answer differs within the range of a live extent."""


class Factor(metaclass=Interning):
    """An integer in [low, high] that polynomials treat as opaque."""

    low: int
    high: int

    @property
    def operands(self) -> tuple[Extent, ...]:
        return ()

    def rebuild(self, *operands: Extent) -> Extent:
        raise NotImplementedError

    def below(self, scale: Extent, rest: Extent) -> int | None:
        """A lower bound of `self * scale + rest`, from what this factor has in common with the two."""
        return None

    @cached_property
    def symbols(self) -> "frozenset[Symbol]":
        return symbols_of(*self.operands)

    @cached_property
    def rank(self) -> str:
        """Orders factors the same way in every process, each after those that it is made of."""
        return f"{self.depth:03}{type(self).__name__}({','.join(map(_spelled, self.operands))})"

    @cached_property
    def depth(self) -> int:
        return max((f.depth + 1 for operand in self.operands for term in _terms(operand) for f in term), default=0)

    @cached_property
    def digest(self) -> int:
        return crc32(str(self).encode())

    @property
    def size(self) -> Extent:
        return self.low if self.low == self.high else _polynomial({(self,): 1})


@dataclass(frozen=True, eq=False)
class Symbol(Factor):
    """A factor whose value a runner finds. Kernels are chosen for its `typical` one."""

    name: str
    low: int
    high: int
    typical: int

    @cached_property
    def symbols(self) -> "frozenset[Symbol]":
        return frozenset([self])

    @cached_property
    def rank(self) -> str:
        return f"000 {self.name}"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Floor(Factor):
    """The quotient, rounded down. A divisor below 1 counts as 1."""

    numerator: Extent
    divisor: Extent

    def __post_init__(self) -> None:
        ends = product((low(self.numerator), high(self.numerator)), (low(self.divisor), high(self.divisor)))
        corners = [numerator // max(divisor, 1) for numerator, divisor in ends]
        vars(self).update(low=min(corners), high=max(corners))

    @property
    def operands(self) -> tuple[Extent, ...]:
        return self.numerator, self.divisor

    def rebuild(self, *operands: Extent) -> Extent:
        numerator, divisor = operands
        return numerator // (divisor if is_live(divisor) else max(divisor, 1))

    def below(self, scale: Extent, rest: Extent) -> int | None:
        divisor, is_rising = self.divisor, low(scale) >= 0
        if not (is_rising or high(scale) <= 0):
            return None
        multiple = self.numerator - (divisor - 1 if is_rising else 0)
        plain = low(scale * (self.low if is_rising else self.high) + rest)
        if not is_live(divisor):
            return max(plain, -(-low(scale * multiple + rest * divisor) // divisor))
        times = _exact_quotient(scale, divisor) if low(divisor) > 0 else None
        return plain if times is None else max(plain, low(times * multiple + rest))

    def __str__(self) -> str:
        return f"({_operand(self.numerator)} // {_operand(self.divisor)})"


@dataclass(frozen=True, eq=False)
class Excess(Factor):
    """max(of, 0). Every maximum and minimum is made of one."""

    of: Extent

    def __post_init__(self) -> None:
        vars(self).update(low=0, high=high(self.of))

    @property
    def operands(self) -> tuple[Extent, ...]:
        return (self.of,)

    def rebuild(self, *operands: Extent) -> Extent:
        return maximum(operands[0], 0)

    def below(self, scale: Extent, rest: Extent) -> int:
        return (max if low(scale) >= 0 else min)(low(scale * self.of + rest), low(rest))

    def __str__(self) -> str:
        return f"max({self.of}, 0)"


@dataclass(frozen=True, eq=False)
class Common(Factor):
    """What several extents broadcast to, where any of them may turn out to be 1."""

    extents: tuple[Extent, ...]

    def __post_init__(self) -> None:
        vars(self).update(low=min(map(low, self.extents)), high=max(map(high, self.extents)))

    @property
    def operands(self) -> tuple[Extent, ...]:
        return self.extents

    def rebuild(self, *operands: Extent) -> Extent:
        return reduce(common, operands)

    def __str__(self) -> str:
        return f"common({', '.join(map(str, self.extents))})"


@dataclass(frozen=True, eq=False)
class Opaque(Factor):
    """An extent of which only the range is to be seen, as its formula would slow every proof and help none."""

    of: Extent
    name: str

    def __post_init__(self) -> None:
        vars(self).update(low=low(self.of), high=high(self.of))

    @property
    def operands(self) -> tuple[Extent, ...]:
        return (self.of,)

    def rebuild(self, *operands: Extent) -> Extent:
        return opaque(operands[0], self.name)

    def __str__(self) -> str:
        return self.name


Monomial: TypeAlias = tuple[Factor, ...]  # By rank, the highest first.

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


@dataclass(frozen=True, eq=False, repr=False)
class Size(_Integer, metaclass=Interning):
    """A sum of monomials with their coefficients, the leading one first. It is never a constant."""

    terms: tuple[tuple[Monomial, int], ...]
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to the methods here.

    @cached_property
    def factors(self) -> list[Factor]:
        return sorted({factor for monomial, _ in self.terms for factor in monomial}, key=lambda factor: factor.rank)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(factor.symbols for factor in self.factors))

    @cached_property
    def low(self) -> int:
        """By intervals, or if that is tighter by looking into the last factor."""
        last, rough = self.factors[-1], _interval_low(self)
        is_linear = all(monomial.count(last) < 2 for monomial, _ in self.terms)
        if not is_linear or not 0 < sum(bool(factor.operands) for factor in self.factors) <= _MOST_RELAXED:
            return rough
        scale = _polynomial({monomial[1:]: n for monomial, n in self.terms if last in monomial})
        closer = last.below(scale, _polynomial({monomial: n for monomial, n in self.terms if last not in monomial}))
        return rough if closer is None else max(rough, closer)

    @cached_property
    def high(self) -> int:
        return -low(-self)

    @cached_property
    def typical(self) -> int:
        return substitute(self, {symbol: symbol.typical for symbol in self.symbols})

    @cached_property
    def _hash(self) -> int:
        return hash(tuple((n, *(factor.digest for factor in monomial)) for monomial, n in self.terms))

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Any) -> Extent:
        return _sum(self, other) if _is_integer(other) else NotImplemented

    def __mul__(self, other: Any) -> Extent:
        return _product(self, other) if _is_integer(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __abs__(self) -> Extent:
        return maximum(self, -self)

    def __sub__(self, other: Any) -> Extent:
        return self + -other if _is_integer(other) else NotImplemented

    def __rsub__(self, other: Any) -> Extent:
        return -self + int(other) if isinstance(other, Integral) else NotImplemented

    def __floordiv__(self, divisor: Any) -> Extent:
        return _floor(self, divisor if isinstance(divisor, Size) else operator.index(divisor))

    def __rfloordiv__(self, numerator: Any) -> Extent:
        return _floor(operator.index(numerator), self)

    def __mod__(self, divisor: Extent) -> Extent:
        return self - self // divisor * divisor

    def __rmod__(self, numerator: Extent) -> Extent:
        return numerator - numerator // self * self

    def __lt__(self, other: Extent) -> bool:
        if high(self - other) >= 0 > low(self - other):
            raise UndecidedError(f"whether {self} is less than {other} is not known until run time")
        return high(self - other) < 0

    def __le__(self, other: Extent) -> bool:
        return self < other + 1

    def __gt__(self, other: Extent) -> bool:
        return not self <= other

    def __ge__(self, other: Extent) -> bool:
        return not self < other

    def __index__(self, *_: object) -> NoReturn:
        raise UndecidedError(f"it needs a fixed extent, and {self} is not known until run time")

    __int__ = __float__ = __truediv__ = __rtruediv__ = __index__

    def __repr__(self) -> str:
        def term(monomial: Monomial, coefficient: int) -> str:
            parts = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + list(map(str, monomial))
            return f" {'-' if coefficient < 0 else '+'} {'*'.join(parts)}"

        text = "".join(term(*pair) for pair in self.terms)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


def _is_integer(a: object) -> bool:
    return isinstance(a, (int, Size, Integral))


@_remembered
def _sum(a: Extent, b: Extent) -> Extent:
    total = _terms(a)
    for monomial, coefficient in _terms(b).items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return _polynomial(total)


@_remembered
def _product(a: Extent, b: Extent) -> Extent:
    total: dict[Monomial, int] = {}
    for (left, m), (right, n) in product(_terms(a).items(), _terms(b).items()):
        monomial = _monomial((*left, *right)) if left and right else left or right
        total[monomial] = total.get(monomial, 0) + m * n
    return _polynomial(total)


def forget() -> None:
    """A measured extent holds on to the graph that computes it, weights and all."""
    for function in (_sum, _product, _floor):
        function.cache_clear()


def _terms(a: Extent | Integral) -> dict[Monomial, int]:
    return dict(a.terms) if isinstance(a, Size) else {(): int(a)}


def _monomial(factors: Iterable[Factor]) -> Monomial:
    return tuple(sorted(factors, key=lambda factor: factor.rank, reverse=True))


def _order(monomial: Monomial) -> tuple[Any, ...]:
    return len(monomial), [factor.rank for factor in monomial]


def _spelled(a: Extent) -> str:
    return "+".join("*".join([*(factor.rank for factor in monomial), str(n)]) for monomial, n in _terms(a).items())


def _polynomial(terms: Mapping[Monomial, int]) -> Extent:
    kept = sorted((term for term in terms.items() if term[1]), key=lambda term: _order(term[0]), reverse=True)
    return Size(tuple(kept)) if kept and kept[0][0] else terms.get((), 0)


def _operand(a: Extent) -> str:
    return f"({a})" if isinstance(a, Size) and _only_factor(a) is None else str(a)


def _only_factor(a: Extent) -> Factor | None:
    return a.factors[0] if isinstance(a, Size) and a.terms == (((a.factors[0],), 1),) else None


def _interval_low(size: Size) -> int:
    """Each factor is counted from its low end, which makes the bound exact for a product of rising sizes."""
    signs = {n > 0 for monomial, n in size.terms if monomial}
    if len(signs) == 1 and all(factor.low >= 0 for factor in size.factors):
        return sum(n * math.prod(f.low if n > 0 else f.high for f in monomial) for monomial, n in size.terms)
    shifted: dict[Monomial, int] = {}
    for monomial, coefficient in size.terms:
        for keeps in product((False, True), repeat=len(monomial)):
            kept = tuple(factor for factor, keep in zip(monomial, keeps, strict=True) if keep)
            scale = math.prod(factor.low for factor, keep in zip(monomial, keeps, strict=True) if not keep)
            shifted[kept] = shifted.get(kept, 0) + coefficient * scale
    return sum(n * math.prod(f.high - f.low for f in kept) for kept, n in shifted.items() if n < 0 or not kept)


def _long_division(numerator: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """The quotient of two polynomials, and what is left."""
    lead, scale = next(iter(_terms(divisor).items()))

    def multiples(a: Extent) -> Iterator[Extent]:
        for monomial, coefficient in _terms(a).items():
            if coefficient and coefficient % scale == 0 and Counter(lead) <= Counter(monomial):
                yield _polynomial({_monomial((Counter(monomial) - Counter(lead)).elements()): coefficient // scale})

    quotient = 0
    while part := next(multiples(numerator), 0):
        quotient, numerator = quotient + part, numerator - part * divisor
    return quotient, numerator


def _exact_quotient(numerator: Extent, divisor: Extent) -> Extent | None:
    quotient, rest = _long_division(numerator, divisor)
    return quotient if rest == 0 else None


@_remembered
def _floor(numerator: Extent, divisor: Extent) -> Extent:
    """A live divisor is taken to be positive: where it is an extent of 0, there are no elements to divide among."""
    if isinstance(divisor, Size):
        quotient, rest = _long_division(numerator, divisor)
        if rest in (0, -1):
            return quotient + rest
        carry = next((n for n in (0, -1) if low(rest - n * divisor) >= 0 > high(rest - (n + 1) * divisor)), None)
        return Floor(numerator, divisor).size if carry is None else quotient + carry
    if divisor < 0:
        return _floor(-numerator, -divisor)
    carry, offset = divmod(_terms(numerator).get((), 0), divisor)
    quotient, rest = _long_division(numerator - carry * divisor - offset, divisor)
    if isinstance(rest, Size) and rest.terms[0][1] < 0:  # So that rounding up has one form, however it is written.
        return quotient + carry - (divisor - 1 - offset - rest) // divisor
    unit = math.gcd(divisor, content(rest))
    if unit > 1:
        rest, offset, divisor = _long_division(rest, unit)[0], offset // unit, divisor // unit
    if isinstance(inner := _only_factor(rest), Floor) and not is_live(inner.divisor):
        return quotient + carry + (inner.numerator + offset * inner.divisor) // (inner.divisor * divisor)
    return quotient + carry + (Floor(rest + offset, divisor).size if rest else 0)


def is_live(*extents: Extent) -> bool:
    return Size in map(type, extents)


def low(a: Extent) -> int:
    return a.low if isinstance(a, Size) else a


def high(a: Extent) -> int:
    return a.high if isinstance(a, Size) else a


def typical(a: Extent) -> int:
    """For decisions that affect only speed."""
    return a.typical if isinstance(a, Size) else a


def symbols_of(*extents: Extent) -> frozenset[Symbol]:
    return frozenset().union(*(a.symbols for a in extents if isinstance(a, Size)))


def content(a: Extent) -> int:
    """A number that divides every value; zero for the constant zero."""
    return math.gcd(*(coefficient for _, coefficient in a.terms)) if isinstance(a, Size) else abs(a)


def factored(a: Extent) -> tuple[int, Extent, int]:
    """A live extent as scale * core + offset, with the same core for all that differ only in the other two."""
    offset = _terms(a).get((), 0)
    scale = content(a - offset) * (1 if next(iter(_terms(a).values())) > 0 else -1)
    return scale, (a - offset) // scale, offset


def gcd(a: Extent, b: Extent) -> Extent:
    """A common divisor, which for two ints is the greatest. It is live only if both are."""
    unit = math.gcd(content(a), content(b))
    if isinstance(a, Size) and isinstance(b, Size):
        for part, whole in ((a // content(a), b), (b // content(b), a)):
            if low(part) >= 0 and _exact_quotient(whole, part) is not None:
                return part * unit
    return unit


def maximum(a: Extent, b: Extent) -> Extent:
    difference = a - b
    if not isinstance(difference, Size) or not difference.low < 0 < difference.high:
        return a if low(difference) >= 0 else b
    return b + Excess(difference).size if difference.terms[0][1] > 0 else a + Excess(-difference).size


def minimum(a: Extent, b: Extent) -> Extent:
    return a + b - maximum(a, b)


def opaque(a: Extent, name: str) -> Extent:
    return Opaque(a, name).size if is_live(a) else a


def abridged(a: Extent) -> Extent:
    """An extent that is never negative, as a single factor if it is long. Products of long sums would explode."""
    return Excess(a).size if isinstance(a, Size) and len(a.terms) > _MOST_TERMS else a


def at_least(a: Extent, b: Extent) -> Extent:
    """1 where a >= b, and otherwise 0."""
    return minimum(maximum(a - b + 1, 0), 1)


def common(a: Extent, b: Extent) -> Extent:
    """The extent that two broadcast to, if they do."""
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    if settled := [extent for extent in (a, b) if not low(extent) <= 1 <= high(extent)]:
        return min(settled, key=lambda extent: (is_live(extent), _spelled(extent)))
    return Common(tuple(sorted({*stretched_from(a), *stretched_from(b)}, key=_spelled))).size


def stretched_from(a: Extent) -> tuple[Extent, ...]:
    """The extents that were broadcast to give it, or else itself."""
    return factor.extents if isinstance(factor := _only_factor(a), Common) else (a,)


def substitute(a: Extent, values: Mapping[Symbol, Extent]) -> Extent:
    if not isinstance(a, Size) or a.symbols.isdisjoint(values):
        return a

    def value(factor: Factor) -> Extent:
        if isinstance(factor, Symbol):
            return values.get(factor, factor.size)
        return factor.rebuild(*(substitute(operand, values) for operand in factor.operands))

    new = {factor: value(factor) for factor in a.factors}
    return sum(coefficient * math.prod(map(new.__getitem__, monomial)) for monomial, coefficient in a.terms)
