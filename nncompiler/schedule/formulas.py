"""Extents that change from trip to trip, as a kernel that runs a whole loop works them out."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from math import prod

from ..ir.expr import Expr, call, literal
from ..ir.index import variable
from ..ir.sizes import Counter, Extent, Factor, Size, factored, is_live, symbols_of
from ..ir.sizes.arithmetic import Excess, Floor, Opaque
from ..ir.types import INT32
from .storage import Symbol

_TRIP = Symbol("trip", INT32)


class NoFormulaError(Exception):
    """Only a runner can compute the extent."""


def formula(extent: Extent, counter: Counter | None, name: Callable[[Extent], str]) -> Expr:
    """In terms of `trip` and of live extents that stay the same, each of which is given a `name`."""
    if not isinstance(extent, Size) or counter not in symbols_of(extent):
        return Symbol(name(extent), INT32) if is_live(extent) else literal(extent, INT32)

    def factor(x: Factor) -> Expr:
        match x:
            case Counter():
                return _TRIP
            case Floor(numerator, int(divisor)) if counter and factored(numerator)[1] == counter.size:
                scale, _, offset = factored(numerator)
                return (variable(_TRIP.name, counter.most) * scale + offset) // divisor
            case Excess(of):
                return call("max", formula(of, counter, name), literal(0, INT32))
            case Opaque(of):
                return formula(of, counter, name)
        raise NoFormulaError

    scales: dict[tuple[Factor, ...], Extent] = defaultdict(int)
    for monomial, coefficient in extent.terms:
        varying = tuple(x for x in monomial if counter in x.symbols)
        scales[varying] += coefficient * prod(x.size for x in monomial if x not in varying)
    terms = (
        [*map(factor, varying), *([] if varying and scale == 1 else [formula(scale, counter, name)])]
        for varying, scale in scales.items()
    )
    return reduce(lambda a, b: call("add", a, b), (reduce(lambda a, b: call("mul", a, b), term) for term in terms))
