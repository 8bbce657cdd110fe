"""Write the numbers that a model computes from data as polynomials, so that equal ones are seen to be equal."""

from collections import ChainMap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from . import build
from .folding import evaluate_extents, holds, is_small
from .graph import Node, postorder
from .ops import Cast, Constant, Elementwise, Extents, Input, Reduce, Reshape, View
from .ranges import Range, expected_range
from .scalar import Monoid
from .sizes import Extent, Size, Symbol, high, is_live, low, substitute, symbols_of
from .types import BOOL, INT32, INT64, Array

_MOST_FACTORS = 6  # Bounds take time that doubles with each. A longer formula counts as one unknown.
_MOST_TERMS = 4  # Of a reduction that is written out.


@dataclass(frozen=True, eq=False)
class Unknown(Symbol):
    """Element number `at` of a node, which has not been read."""

    node: Node = field(repr=False)
    at: int


def unknowns_of(a: Extent) -> list[Unknown]:
    return [symbol for symbol in symbols_of(a) if isinstance(symbol, Unknown)]


def without_offset(a: Extent) -> Extent:
    return a - dict(a.terms).get((), 0) if isinstance(a, Size) else 0


class Tracer:
    """It remembers which nodes compute the same, and the range of each that is too large to follow by element."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Node] = {}
        self._originals: dict[Node, Node] = {}
        self._numbers: dict[Node, int] = {}
        self._ranges: dict[Node, Range] = {}
        self._large: set[Node] = set()

    def elements(self, x: Node, known: Mapping[Extent, Extent]) -> Array:
        """Of a small tensor of integers. `known` has what some polynomials with no offset were measured to be."""
        self._visit(x)
        found: dict[Node, Array | None] = {}
        ranges = ChainMap[Node, Range]({}, self._ranges)
        for node in postorder([x], known=self._large):
            ranges[node] = expected_range(node, [ranges[operand] for operand in node.inputs])
            array = self._followed(node, [found.get(operand) for operand in node.inputs], ranges[node])
            if array is not None:
                array = _array([_resolved(a, known) for a in array.flat], node)
                if array.size:
                    ranges[node] = Range(min(map(low, array.flat)), max(map(high, array.flat)))
            found[node] = array
        return np.asarray(found[x], object)

    def _visit(self, x: Node) -> None:
        for node in postorder([x], known=self._originals):
            key: Hashable = (node.op, *(self._originals[operand] for operand in node.inputs))
            if isinstance(node.op, Input | Constant):
                key = (node.type, node.op.value.tobytes()) if isinstance(node.op, Constant) and is_small(node) else node
            self._originals[node] = self._first.setdefault(key, node)
            self._numbers[node] = len(self._numbers)
            self._ranges[node] = expected_range(node, [self._ranges[operand] for operand in node.inputs])
            if not is_small(node):
                self._large.add(node)

    def _followed(self, node: Node, operands: list[Array | None], limits: Range) -> Array | None:
        """None for floats that may not be whole."""
        if isinstance(node.op, Extents):
            return node.op.array
        if isinstance(node.op, Constant):
            values = node.op.value.ravel().tolist()
            is_whole = all(isinstance(value, int) or value.is_integer() for value in values)
            return _array(list(map(int, values)), node) if is_whole else None
        if (mask := _summed_mask(node)) is not None and holds(node.dtype, high(mask.size)):
            return _array([self._count(mask)], node)
        exact = _exact(node, operands)
        if node.dtype.kind == "f":
            return None if any(a is None for a in exact) else _array(exact, node)
        return _array([self._unknown(node, at, limits) if a is None else a for at, a in enumerate(exact)], node)

    def _unknown(self, node: Node, at: int, limits: Range) -> Extent:
        original, least, most = self._originals[node], int(limits.low), int(limits.high)
        return Unknown(f"{self._numbers[original]}.{at}", least, most, least, original, at).size

    def _count(self, mask: Node) -> Extent:
        if mask.op == Elementwise("not"):
            return mask.size - self._count(mask.inputs[0])
        total = build.reduce(Monoid.SUM, build.cast(mask, INT32), range(mask.rank))
        self._visit(total)
        return self._unknown(total, 0, Range(0, high(mask.size)))


def _array(elements: list[Extent | None] | list[Extent], node: Node) -> Array:
    return np.array(elements, object).reshape(node.shape)


def _resolved(a: Extent, known: Mapping[Extent, Extent]) -> Extent:
    a = substitute(a, {unknown: known.get(unknown.size, unknown.size) for unknown in unknowns_of(a)})
    bare = without_offset(a)
    return a - bare + known.get(bare, bare)


def _summed_mask(node: Node) -> Node | None:
    if not (isinstance(node.op, Reduce) and node.op.monoid is Monoid.SUM and node.size == 1):
        return None
    (x,) = node.inputs
    while isinstance(x.op, Reshape) or (isinstance(x.op, Cast) and x.dtype != BOOL):
        (x,) = x.inputs
    return x if x.dtype == BOOL else None


def _exact(node: Node, operands: list[Array | None]) -> list[Extent | None]:
    """Each element that is a short formula of the operands' elements, and that its type holds or is wide enough for."""
    arrays = [array for array in operands if array is not None]
    is_long = isinstance(node.op, Reduce) and not 0 < node.inputs[0].size <= _MOST_TERMS * node.size if arrays else True
    found = None if is_long or len(arrays) < len(operands) else evaluate_extents(node, arrays)
    if found is None:
        return [None] * node.size

    def is_kept(a: Extent) -> bool:
        if isinstance(node.op, View) or (not is_live(a) and holds(node.dtype, a)):
            return True
        if isinstance(a, Size) and (_weight(a) > _MOST_FACTORS or max(len(term) for term, _ in a.terms) > 2):
            return False
        narrows = isinstance(node.op, Cast) and not np.can_cast(node.inputs[0].dtype, node.dtype)
        is_wide = node.dtype == INT64 or (node.dtype == INT32 and bool(unknowns_of(a)))
        return holds(node.dtype, a) or (is_wide and is_live(a) and not narrows)

    return [a if a is not None and is_kept(a) else None for a in np.ravel(found)]


def _weight(a: Extent) -> int:
    """How many distinct factors it has, those inside others included."""
    factors = list(a.factors) if isinstance(a, Size) else []
    for factor in factors:
        inner = (part for operand in factor.operands if isinstance(operand, Size) for part in operand.factors)
        factors += [part for part in inner if part not in factors]
    return len(factors)
