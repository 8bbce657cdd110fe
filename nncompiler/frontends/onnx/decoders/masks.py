"""Prove that what a model computes from its extents alone is a causal mask, for every extent in their ranges.

A key's age is how many positions it lies before a query. One element of the mask, as an expression, is evaluated for a
whole span of ages at once, and gives every value that it may have there.
"""

from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from ....ir import Array, DType, Node
from ....ir.expr import Call, Expr, Literal, literal, select
from ....ir.graph import Operand
from ....ir.index import ZERO, Affine, Below, Index, affine, ravel, variable, variables
from ....ir.ops import Band, Constant, Extents, Pointwise, Positions, Reshape, Scatter, View
from ....ir.scalar import FUNCTIONS
from ....ir.sizes import Extent, high, is_live, low

HIDING = -1e4  # The least penalty that exporters put on a score. Its weight in a softmax is 0.
UNMASKED = -1

_Value: TypeAlias = Affine | float  # Integers are linear forms.
_MOST_VALUES = 16


class _UnprovedError(Exception):
    pass


class _Span:
    """The pairs of a query and a key whose age is between two ends, both included."""

    def __init__(self, key: Affine, age: Affine, youngest: int, oldest: int) -> None:
        self._key, self._age, self._ends = key, age, (youngest, oldest)
        self.values: Callable[[Expr], frozenset[_Value]] = cache(self._values)

    def _values(self, expr: Expr) -> frozenset[_Value]:
        match expr:
            case Literal():
                return frozenset([affine(expr.value) if expr.dtype.kind in "iu" else expr.value])
            case Affine():
                return frozenset([expr])
            case Below(index, bound):
                return frozenset(self._is_negative(index - bound))
            case Call("select", (condition, chosen, otherwise)):
                return frozenset().union(*(self.values(chosen if x else otherwise) for x in self.values(condition)))
            case Call("and", arguments):
                return frozenset(map(all, product(*map(self.values, arguments))))
            case Call(_, arguments):
                found = frozenset(y for x in product(*map(self.values, arguments)) for y in self._call(expr, *x))
                if len(found) <= _MOST_VALUES:
                    return found
        raise _UnprovedError

    def _is_negative(self, x: Affine) -> set[bool]:
        """Bounds follow from the ranges of the query and the key, and from those of the query and the age."""
        slope = -(x.stride(self._key.atom) or 0) if self._key.atom else 0
        rest, ends = x - self._age * slope, [slope * end for end in self._ends]
        least = max(low(x.low), min(low(rest.low + end) for end in ends))
        most = min(high(x.high), max(high(rest.high + end) for end in ends))
        return {least < 0, most < 0}

    def _call(self, call: Call, *arguments: Any) -> set[Any]:
        dtype = call.arguments[0].dtype
        if not any(isinstance(x, Affine) and _is_open(x) for x in arguments):
            return {_folded(call, [np.array(x.offset if isinstance(x, Affine) else x, dtype) for x in arguments])}
        match call.function, arguments:
            case "lt", (a, b):
                return self._is_negative(a - b)
            case "le", (a, b):
                return self._is_negative(a - b - 1)
            case "min" | "max", (a, b):
                return {a if is_less == (call.function == "min") else b for is_less in self._is_negative(a - b)}
            case "cast", (a,):
                return {_held(a, call.dtype)}
            case "add", (a, b):
                return {_held(a + b, dtype)}
            case "sub", (a, b):
                return {_held(a - b, dtype)}
            case "mul", (a, b) if not (a.terms and b.terms):
                return {_held(a * b.offset if a.terms else b * a.offset, dtype)}
        raise _UnprovedError


def _is_open(x: Affine) -> bool:
    return bool(x.terms) or is_live(x.offset)


def _folded(call: Call, arguments: list[Array]) -> _Value:
    with np.errstate(all="ignore"):
        result = arguments[0] if call.function == "cast" else FUNCTIONS[call.function].evaluate(*arguments)
        value = np.asarray(result).astype(call.dtype).item()
    return affine(value) if call.dtype.kind in "iu" else value


def _held(x: Affine, dtype: DType) -> Affine:
    """Linear forms do not wrap around."""
    if dtype.kind not in "iu" or low(x.low) < np.iinfo(dtype).min or high(x.high) > np.iinfo(dtype).max:
        raise _UnprovedError
    return x


def _entry(table: Array, index: Index) -> Expr:
    """Of a constant that is the same all over, or on each side of its diagonal, as GPT-2's stored mask is."""
    if table.size and table.ndim > 1 and table.size == table.shape[-2] * table.shape[-1]:
        matrix, band = table.reshape(table.shape[-2:]), Band(*table.shape[-2:])
        below, above = matrix[-1, 0], matrix[0, -1]
        if np.array_equal(matrix, np.where(band.evaluate(), below, above)):
            return select(band.element(index[-2:]), literal(below, table.dtype), literal(above, table.dtype))
    if not table.size or (table != table.flat[0]).any():
        raise _UnprovedError
    return literal(table.flat[0], table.dtype)


class Masks:
    """For one graph, whose layers mostly share their masks."""

    def __init__(self) -> None:
        self._element: Callable[[Node, Index], Expr] = cache(self._expression)
        self._window: Callable[[Expr, Extent, Extent], int] = cache(_window)

    def window(self, penalty: Node, queries: Extent, keys: Extent) -> int | None:
        """That of the Band which hides the same keys as adding `penalty` to the scores does, if there is one.

        It is UNMASKED if the penalty is 0 everywhere.
        """
        index = variables("outer", penalty.shape[:-2]) + _query_and_key(queries, keys)
        with suppress(_UnprovedError, RecursionError):
            own = tuple(ZERO if extent == 1 else at for at, extent in zip(index, penalty.shape, strict=True))
            return self._window(self._element(penalty, own), queries, keys)
        return None

    def _expression(self, node: Node, index: Index) -> Expr:
        match node:
            case Node(Constant(table)):
                return _entry(table, index)
            case Node(Scatter(0, None), (x, places, updates)) if x.rank == 1 and self._counts(places, x.size):
                return self._element(updates, index)
            case Node(View() | Pointwise() | Extents() | Positions() | Band()):
                operands = (Operand(x.type, partial(lambda x, at, _: self._element(x, at), x)) for x in node.inputs)
                return node.op.element(index, *operands)
        raise _UnprovedError

    def _counts(self, places: Node, count: Extent) -> bool:
        """Whether a flattened tensor is 0, 1, ... count - 1. Exporters write `mask[...] = other` as such a scatter."""
        whole = places.inputs[0] if isinstance(places.op, Reshape) else places
        index = variables("place", whole.shape)
        found = _Span(ZERO, ZERO, 0, 0).values(self._element(whole, index))
        return whole.size == count and found == {ravel(index, whole.shape)}


def _query_and_key(queries: Extent, keys: Extent) -> Index:
    return variable("query", queries), variable("key", keys)


def _window(penalty: Expr, queries: Extent, keys: Extent) -> int:
    query, key = _query_and_key(queries, keys)
    soonest, oldest = 1 - high(queries), high(keys) - 1

    def values(first: int, last: int) -> frozenset[Any]:
        return _Span(key, query + (keys - queries) - key, first, last).values(penalty) if first <= last else frozenset()

    if values(soonest, oldest) == {0}:
        return UNMASKED
    seen = bisect(range(oldest + 1), False, key=lambda age: values(0, age) != {0})
    if not seen or not all(value <= HIDING for value in values(soonest, -1) | values(seen, oldest)):
        raise _UnprovedError
    return 0 if seen > oldest else seen
