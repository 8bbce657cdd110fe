"""Integers that are known only at run time, with the interval arithmetic that bounds them at compile time."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np

from .. import build
from ..errors import require
from ..graph import Node
from ..interpreter import static_value
from ..types import INT32


@dataclass(frozen=True, eq=False)
class Count:
    """An int32 scalar that lies in [low, high]. A truth value is 0 or 1.

    The same arithmetic on the same counts gives the same object, so most axes that are equal are seen to be.
    """

    node: Node
    low: int
    high: int
    derived: dict[Hashable, "Extent"] = field(default_factory=dict, repr=False)

    @cached_property
    def positions(self) -> Node:
        """Every position that an axis of this extent can have."""
        return build.constant(np.arange(self.high, dtype=INT32))


Extent: TypeAlias = int | Count

_COMMUTATIVE = ("add", "mul", "min", "max")


def low(a: Extent) -> int:
    return a.low if isinstance(a, Count) else a


def high(a: Extent) -> int:
    return a.high if isinstance(a, Count) else a


def _require_int32(least: int, most: int) -> None:
    require(least >= -(2**31) and most < 2**31, "a size that depends on run-time data may not fit in 32 bits")


def as_node(a: Extent) -> Node:
    _require_int32(low(a), high(a))
    return a.node if isinstance(a, Count) else build.constant(a, INT32)


def positions(a: Extent) -> Node:
    return a.positions if isinstance(a, Count) else build.constant(np.arange(a, dtype=INT32))


def count(node: Node, most: int) -> Extent:
    """A scalar that is known to lie in [0, most]."""
    value = static_value(node) if most else 0
    return Count(node, 0, most) if value is None else int(value)


def _derive(name: str, operands: tuple[Extent, ...], ends: Sequence[int], make: Callable[..., Node]) -> Extent:
    least, most = min(ends), max(ends)
    if least == most:
        return least
    derived = next(a for a in operands if isinstance(a, Count)).derived
    if (name, operands) not in derived:
        _require_int32(least, most)
        derived[name, operands] = Count(build.cast(make(*map(as_node, operands)), INT32), least, most)
    return derived[name, operands]


def _monotone(function: str, meaning: Callable[[int, int], int], a: Extent, b: Extent) -> Extent:
    """The extremes of such a function lie at the corners."""
    if function in _COMMUTATIVE and isinstance(a, int):
        a, b = b, a
    corners = [int(meaning(x, y)) for x in (low(a), high(a)) for y in (low(b), high(b))]
    return _derive(function, (a, b), corners, lambda x, y: build.elementwise(function, x, y))


def add(a: Extent, b: Extent) -> Extent:
    return a if b == 0 else b if a == 0 else _monotone("add", operator.add, a, b)


def sub(a: Extent, b: Extent) -> Extent:
    difference = a if b == 0 else 0 if a == b else _monotone("sub", operator.sub, a, b)
    if isinstance(b, Count):  # Padding to a fixed length adds it back, or does so only if it is positive.
        for term, total in ((maximum(difference, 0), maximum(a, b)), (difference, a)):
            b.derived["add", (b, term)] = total
            if isinstance(term, Count):
                term.derived["add", (term, b)] = total
    return difference


def mul(a: Extent, b: Extent) -> Extent:
    return a if b == 1 else b if a == 1 else _monotone("mul", operator.mul, a, b)


def div(a: Extent, b: Extent) -> Extent:
    """Towards zero, by a positive divisor."""
    require(low(b) > 0, "a size that depends on run-time data is divided by a number that may not be positive")
    return a if b == 1 else _monotone("div", lambda x, y: x // y if x >= 0 else -(-x // y), a, b)


def minimum(a: Extent, b: Extent) -> Extent:
    return a if a == b or high(a) <= low(b) else b if high(b) <= low(a) else _monotone("min", min, a, b)


def maximum(a: Extent, b: Extent) -> Extent:
    return a if a == b or high(b) <= low(a) else b if high(a) <= low(b) else _monotone("max", max, a, b)


def less(a: Extent, b: Extent) -> Extent:
    return 0 if a == b else _monotone("lt", operator.lt, a, b)


def negation(a: Extent) -> Extent:
    return sub(1, a)


def differ(a: Extent, b: Extent) -> Extent:
    return maximum(less(a, b), less(b, a))


def select(condition: Extent, a: Extent, b: Extent) -> Extent:
    if isinstance(condition, int) or a == b:
        return a if condition else b
    ends = low(a), high(a), low(b), high(b)
    return _derive("select", (condition, a, b), ends, lambda c, x, y: build.where(build.elementwise("ne", c, 0), x, y))


def product(extents: Iterable[Extent]) -> Extent:
    return reduce(mul, [1, *extents])


def common(a: Extent, b: Extent) -> Extent:
    """The extent that two broadcast to. Where they do not, which is a fault in the model, it is the smaller."""
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    require(isinstance(a, Count) or isinstance(b, Count), f"extents {a} and {b} do not broadcast")
    for whole, part in ((a, b), (b, a)):
        if isinstance(whole, Count) and ("covers", part) in whole.derived:
            return whole
    result = select(differ(a, 1), select(differ(b, 1), minimum(a, b), a), b)
    if isinstance(result, Count) and result not in (a, b):
        result.derived.update(dict.fromkeys([("covers", a), ("covers", b)], result))
    return result


FUNCTIONS: dict[str, Callable[..., Extent]] = {  # Those of `scalar.FUNCTIONS` that sizes are computed with.
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "neg": lambda a: sub(0, a),
    "abs": lambda a: maximum(maximum(a, sub(0, a)), 0),
    **dict.fromkeys(("floor", "ceil", "rint"), lambda a: a),
    "min": minimum,
    "max": maximum,
    "and": minimum,
    "or": maximum,
    "not": negation,
    "lt": less,
    "le": lambda a, b: negation(less(b, a)),
    "ne": differ,
    "eq": lambda a, b: negation(differ(a, b)),
}
