"""Bounds on the values of every tensor, by interval arithmetic."""

from collections.abc import Callable, Mapping
from math import inf, prod
from typing import NamedTuple

import numpy as np

from ..ir import DType, Graph, Monoid, Node, ops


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
    return Range.around(*(x * y for x in a for y in b))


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
_INTEGER_ARITHMETIC: dict[str, Callable[..., Range]] = {
    "neg": lambda a: Range(-a.high, -a.low),
    "abs": lambda a: Range(0, a.magnitude),
    "add": lambda a, b: Range(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "mul": _product,
    "div": lambda a, b: Range.around(0, *a) if b.low >= 0 else Range(-a.magnitude, a.magnitude),
    "rem": lambda a, b: Range(min(max(a.low, -b.magnitude), 0), max(min(a.high, b.magnitude), 0)),
    "pow": lambda a, b: _power(a, b.high),
    "shl": lambda a, b: _product(a, Range(0, 1 << min(max(b.high, 0), 64))),
    "shr": lambda a, b: Range.around(0, *a),
    **dict.fromkeys(("bitand", "bitor", "bitxor"), _bitwise),
}


def count_terms(node: Node) -> int:
    """How many elements of its input one element of a reduction or a product combines."""
    x = node.inputs[0]
    match node.op:
        case ops.Reduce(_, axes):
            return prod(x.shape[axis] for axis in axes)
        case ops.Window(_, window):
            return prod(axis.size for axis in window)
        case ops.Scan(axis):
            return x.shape[axis]
        case ops.Convolution():
            return node.inputs[1].size // node.shape[1]
        case ops.Contraction():
            return x.shape[-1]
    return 1


def _combined(monoid: Monoid | None, x: Range, count: int) -> Range:
    """Of up to `count` values."""
    if monoid is Monoid.SUM:
        return _product(x, Range(0, count))
    return _power(x, count) if monoid is Monoid.PRODUCT else x


def _exact_range(node: Node, given: list[Range]) -> Range:
    """Where the result would lie if it could not wrap around. Arithmetic on floats is not followed."""
    own = [end for x, ends in zip(node.inputs, given, strict=True) if x.dtype == node.dtype for end in ends]
    match node.op:
        case ops.Constant(value) if value.size and np.isfinite(value).all():
            return Range(value.min().item() + 0, value.max().item() + 0)
        case ops.Elementwise(function) if function in _ORDERINGS:
            return _ORDERINGS[function](*given)
        case ops.View() | ops.Select() if own:
            return Range.around(*own)
        case _ if node.dtype.kind not in "iu":
            return Range.of(node.dtype)
        case ops.Cast():
            low, high = (end if abs(end) == inf else int(end) for end in given[0])
            return Range(low, high)
        case ops.Elementwise(function) if function in _INTEGER_ARITHMETIC:
            return _INTEGER_ARITHMETIC[function](*given)
        case ops.Sort(axis):
            return Range(0, node.inputs[0].shape[axis])
        case ops.Suppress(axis):
            return Range(-1, node.inputs[0].shape[axis])
        case ops.Reduce(monoid) if node.inputs[0].size:
            return _combined(monoid, given[0], count_terms(node))
        case ops.Scan(monoid=monoid) | ops.Window(monoid):
            return _combined(monoid, given[0], count_terms(node))
        case ops.Scatter():
            count = 1 + node.inputs[2].shape[node.op.axis]
            return _combined(node.op.monoid, Range.around(*given[0], *given[2]), count)
        case ops.Contraction():
            terms = node.inputs[0].shape[-1] if isinstance(node.op, ops.MatMul) else node.inputs[1].size
            return _combined(Monoid.SUM, _product(*given), terms)
    return Range.of(node.dtype)


def value_ranges(graph: Graph, inputs: Mapping[Node, Range]) -> dict[Node, Range]:
    """The range of each node, provided that these inputs stay in theirs. A result that may wrap spans its type."""
    ranges: dict[Node, Range] = {}
    for node in graph.nodes:
        found = inputs.get(node) or _exact_range(node, [ranges[x] for x in node.inputs])
        ranges[node] = found if Range.of(node.dtype).holds(found) else Range.of(node.dtype)
    return ranges
