"""What a graph says of the dimensions of its inputs: which follow from others, and which sizes each can take.

Names are no guide to this. An exporter calls a mask "past_sequence_length + 1" because it traced one new token.
"""

import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from ...ir import Graph
from ...ir.live import conditions_of
from ...ir.ops import Broadcast
from ...ir.sizes import Dimension, Extent, Size, Symbol, is_live, low, stretched_from, substitute, symbols_of

_SAMPLES = 6
_NEAR = 64  # How far from a solution others are looked for.


@dataclass(frozen=True)
class Relations:
    slacks: tuple[Extent, ...]  # None of them may be negative.
    differences: tuple[Extent, ...]  # Each must be 0, unless an extent is broadcast from 1.

    @classmethod
    def of(cls, graph: Graph) -> "Relations":
        slacks = dict.fromkeys(condition.slack for node in graph.nodes for condition in conditions_of(node))
        differences = [slack for slack in slacks if -slack in slacks]
        for node in graph.nodes:
            if isinstance(node.op, Broadcast):
                for old, new in zip(node.inputs[0].shape, node.shape, strict=True):
                    differences += (a - b for a, b in combinations((old, *stretched_from(new)), 2) if is_live(old))
        return cls(_on_inputs(slacks), _on_inputs(differences))

    def given(self, symbol: Dimension, extent: Extent) -> "Relations":
        sides = self.slacks, self.differences
        return Relations(*(_on_inputs(substitute(a, {symbol: extent}) for a in side) for side in sides))

    def solutions(self, symbol: Dimension) -> list[Extent]:
        """What the graph makes `symbol` equal to, the simplest first."""
        found = {
            root
            for difference in self.differences
            for root in _roots(difference, symbol)
            if low(root) >= 0 and _is_forced(difference, symbol, root)
        }
        return sorted(found, key=lambda root: (_depth(root), len(symbols_of(root)), str(root)))

    def allowed(self, symbol: Dimension, sizes: range, ignored: Collection[Dimension]) -> list[int]:
        """Those that it can take, if the other dimensions are least. A condition on an `ignored` one does not count."""
        own = (slack for slack in self.slacks if symbol in symbols_of(slack) and symbols_of(slack).isdisjoint(ignored))
        slacks = {substitute(slack, {s: s.low for s in symbols_of(slack) - {symbol}}) for slack in own}
        return [n for n in sizes if all(substitute(slack, {symbol: n}) >= 0 for slack in slacks)]


def _on_inputs(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    """Without those that are fixed, or depend on data."""
    live = filter(is_live, dict.fromkeys(extents))
    return tuple(a for a in live if all(isinstance(symbol, Dimension) for symbol in symbols_of(a)))


def _depth(a: Extent) -> int:
    return a.factors[-1].depth if isinstance(a, Size) else 0


def _roots(a: Extent, symbol: Symbol) -> Iterator[Extent]:
    """Guesses: where `a`, or something inside it, would be 0 if it were linear in `symbol`."""
    if isinstance(a, Size) and symbol in a.symbols:
        inside = [operand for factor in a.factors if symbol in factor.symbols for operand in factor.operands]
        for operand in inside:
            yield from _roots(operand, symbol)
        if not inside:
            rest = substitute(a, {symbol: 0})
            slope = substitute(a, {symbol: 1}) - rest
            rest, slope = (rest, slope) if low(slope) > 0 else (-rest, -slope)
            if low(slope) > 0:
                yield -rest // slope


def _is_forced(difference: Extent, symbol: Symbol, root: Extent) -> bool:
    """Whether `root` is the only solution, on small samples. For a mask that is cut to length, it is the least."""
    others = sorted(symbols_of(difference) - {symbol}, key=lambda other: other.rank)
    draw = random.Random(0).randint

    def holds(values: Mapping[Symbol, int]) -> bool:
        solution, fixed = substitute(root, values), substitute(difference, values)
        near = (*range(max(solution - _NEAR, 1), solution + _NEAR), 2 * solution + 2 * _NEAR, max(2 * solution, 1))
        found = {n for n in near if substitute(fixed, {symbol: n}) == 0}
        is_least = is_live(root) and found == {n for n in near if n >= solution}
        return found == {solution} or is_least or not solution

    def sample(other: Symbol) -> int:
        return min(other.low + draw(1, 24), other.high)

    samples = [{other: sample(other) for other in others} for _ in range(_SAMPLES)]
    return any(substitute(root, values) for values in samples) and all(map(holds, samples))
