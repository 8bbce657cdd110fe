"""Bounds on the values of every tensor, by interval arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from math import inf, prod, sqrt
from typing import NamedTuple

import numpy as np

from . import ops
from .graph import Graph, Node
from .ops.control import carried_pairs
from .scalar import Monoid
from .scopes import Scope, Scopes
from .sizes import high, low
from .types import DType

_FAR = 1 << 100
_ULPS = 4
_MOST_TRIPS = 4096  # That are followed one by one, in all of a graph's loops.


class Range(NamedTuple):
    """Both ends are included. They are Python's own integers, which cannot overflow, unless the values are floats."""

    low: float
    high: float

    @classmethod
    def of(cls, dtype: DType) -> "Range":
        if dtype.kind in "iu":
            return cls(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return cls(-inf, inf) if dtype.kind == "f" else cls(0, 1)

    @classmethod
    def around(cls, *values: float) -> "Range":
        return cls(min(values), max(values))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def holds(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high

    def mirrored(self, magnitude: float) -> "Range":
        """Up to `magnitude`, and as far below zero if this range goes there."""
        return Range(-magnitude if self.low < 0 else 0, magnitude)


def _rounded(a: Range) -> Range:
    return Range(np.floor(a.low).item(), np.ceil(a.high).item())


def _product(a: Range, b: Range) -> Range:
    return Range.around(*(x * y if x and y else 0 for x in a for y in b))


def _power(base: Range, exponent: float) -> Range:
    """For any exponent up to this one. Past 64, a power that can grow at all has outgrown every type."""
    return base.mirrored(max(base.magnitude, 1) ** min(max(exponent, 0), 64))


def _bitwise(a: Range, b: Range) -> Range:
    top = 1 << int(max(~int(a.low), ~int(b.low), a.high, b.high, 0)).bit_length()
    return Range(-top if min(a.low, b.low) < 0 else 0, top - 1)


_ORDERINGS: dict[str, Callable[..., Range]] = {
    "max": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high)),
    "min": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high)),
    "floor": _rounded,
    "ceil": _rounded,
    "rint": _rounded,
}
_ARITHMETIC: dict[str, Callable[..., Range]] = {
    "neg": lambda a: Range(-a.high, -a.low),
    "abs": lambda a: Range(0, a.magnitude),
    "add": lambda a, b: Range(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "mul": _product,
    "rem": lambda a, b: Range(min(max(a.low, -b.magnitude), 0), max(min(a.high, b.magnitude), 0)),
}
_REAL_ARITHMETIC: dict[str, Callable[..., Range]] = {
    **_ARITHMETIC,
    "div": lambda a, b: _product(a, Range(1 / b.high, 1 / b.low)) if b.low > 0 or b.high < 0 else Range(-inf, inf),
    "sqrt": lambda a: Range(*(sqrt(max(end, 0)) for end in a)),
}
_INTEGER_ARITHMETIC: dict[str, Callable[..., Range]] = {
    **_ARITHMETIC,
    "div": lambda a, b: Range.around(0, *a) if b.low >= 0 else Range(-a.magnitude, a.magnitude),
    "pow": lambda a, b: _power(a, b.high),
    "shl": lambda a, b: _product(a, Range(0, 1 << min(max(b.high, 0), 64))),
    "shr": lambda a, b: Range.around(0, *a),
    **dict.fromkeys(("bitand", "bitor", "bitxor"), _bitwise),
}


def count_terms(node: Node) -> int:
    """How many elements of its input one element of a reduction or a product combines, at most."""
    x = node.inputs[0]
    match node.op:
        case ops.Reduce(_, axes):
            return high(prod(x.shape[axis] for axis in axes))
        case ops.Window(_, window):
            return high(prod(axis.size for axis in window))
        case ops.Scan(axis):
            return high(x.shape[axis])
        case ops.Convolution():
            return high(node.inputs[1].size // node.shape[1])
        case ops.Contraction():
            return high(x.shape[-1])
    return 1


def _combined(monoid: Monoid | None, x: Range, count: int) -> Range:
    """Of up to `count` values."""
    if monoid is Monoid.SUM:
        return _product(x, Range(0, count))
    return _power(x, count) if monoid is Monoid.PRODUCT else x


def _exact_range(node: Node, given: Sequence[Range]) -> Range:
    """Where the result would lie if it could not wrap around. Arithmetic on floats is not followed."""
    own = [end for x, ends in zip(node.inputs, given, strict=True) if x.dtype == node.dtype for end in ends]
    match node.op:
        case ops.Constant(value) if value.size and np.isfinite(value).all():
            return Range(value.min().item() + 0, value.max().item() + 0)
        case ops.Constant(value) if not value.size:
            return Range(0, 0)
        case ops.Extents(elements):
            return Range(min(map(low, elements)), max(map(high, elements)))
        case ops.Positions(count):
            return Range(0, high(count))
        case ops.Elementwise(function) if function in _ORDERINGS:
            return _ORDERINGS[function](*given)
        case ops.View() | ops.Select() if own:
            return Range.around(*own)
        case ops.Exit():
            return Range.around(*given[1], *given[-1])
        case _ if node.dtype.kind not in "iu":
            return Range.of(node.dtype)
        case ops.Cast():
            return Range(*(end if abs(end) == inf else int(end) for end in given[0]))
        case ops.Elementwise(function) if function in _INTEGER_ARITHMETIC:
            return _INTEGER_ARITHMETIC[function](*given)
        case ops.Sort(axis):
            return Range(0, high(node.inputs[0].shape[axis]))
        case ops.Suppress(axis):
            return Range(-1, high(node.inputs[0].shape[axis]))
        case ops.Reduce(monoid) if node.inputs[0].size:
            return _combined(monoid, given[0], count_terms(node))
        case ops.Scan(monoid=monoid) | ops.Window(monoid):
            return _combined(monoid, given[0], count_terms(node))
        case ops.Scatter():
            count = 1 + high(node.inputs[2].shape[node.op.axis])
            return _combined(node.op.monoid, Range.around(*given[0], *given[2]), count)
        case ops.Contraction():
            terms = node.inputs[0].shape[-1] if isinstance(node.op, ops.MatMul) else node.inputs[1].size
            return _combined(Monoid.SUM, _product(*given), high(terms))
    return Range.of(node.dtype)


def value_ranges(graph: Graph, inputs: Mapping[Node, Range]) -> dict[Node, Range]:
    """The range of each node, provided that these inputs stay in theirs. A result that may wrap spans its type."""
    ranges, given, trips_left = dict[Node, Range](), dict(inputs), iter(range(_MOST_TRIPS))

    def follow(scope: Scope) -> None:
        for item in scope.items:
            if isinstance(item, Scope):
                repeat(item)
            else:
                found = given.get(item) or _exact_range(item, [ranges[x] for x in item.inputs])
                ranges[item] = found if Range.of(item.dtype).holds(found) else Range.of(item.dtype)

    def repeat(scope: Scope) -> None:
        """What a loop carries widens with each trip, until it stops or there are no trips left."""
        pairs = [pair for pair in carried_pairs(scope.loop) if pair[0].dtype.kind != "f"] if scope.loop else []
        given.update({x: ranges[x.inputs[0]] for x, _ in pairs})
        follow(scope)
        for _ in range(scope.counter.high if scope.counter else 0):
            wider = {x: Range.around(*given[x], *ranges[y]) for x, y in pairs if not given[x].holds(ranges[y])}
            if not wider:
                break
            given.update(wider if next(trips_left, None) is not None else {x: Range.of(x.dtype) for x in wider})
            follow(scope)

    follow(Scopes(graph).top)
    return {node: ranges.get(node, Range(0, 0)) for node in graph.nodes}


def _real_range(node: Node, given: Sequence[Range]) -> Range | None:
    """Of arithmetic on floats, with room for a device to round each result as it will."""
    match node.op:
        case ops.Cast():
            found = given[0]
        case ops.Dequantise():
            levels, scale, zero = given
            found = _product(_ARITHMETIC["sub"](levels, zero), scale)
        case ops.Elementwise(function) if function in _REAL_ARITHMETIC:
            found = _REAL_ARITHMETIC[function](*given)
        case ops.Reduce(Monoid.SUM | Monoid.MAX | Monoid.MIN as monoid) | ops.Scan(monoid=Monoid.SUM as monoid):
            found = _combined(monoid, given[0], count_terms(node))
        case _:
            return None
    error = _ULPS * float(np.finfo(node.dtype).eps)
    return Range(found.low - abs(found.low) * error, found.high + abs(found.high) * error)


def expected_range(node: Node, given: Sequence[Range]) -> Range:
    """Where the result lies unless there is a NaN, or an integer of 32 bits or more overflows. It needs a check.

    The limits of such a type are no bound: an end that nothing else bounds is far beyond them.
    """
    whole = Range.of(node.dtype)
    found = (node.dtype.kind == "f" and _real_range(node, given)) or _exact_range(node, given)
    found = given[0] if isinstance(node.op, ops.Gather) else found
    if node.dtype.kind != "f" and node.dtype.itemsize < 4:
        return found if whole.holds(found) else whole
    if node.dtype.kind == "u":
        return found if whole.holds(found) and found != whole else Range(0, _FAR)
    far = inf if node.dtype.kind == "f" else _FAR
    least = min(found.low, whole.high, _FAR) if found.low > max(whole.low, -_FAR) else -far
    most = max(found.high, whole.low, -_FAR) if found.high < min(whole.high, _FAR) else far
    return Range(least, most)
