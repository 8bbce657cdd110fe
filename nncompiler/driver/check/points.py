"""The sizes at which a plan with ranges is checked."""

import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import TypeAlias

from ...ir import Graph
from ...ir.live import conditions_of, dimensions_of
from ...ir.sizes import Symbol, high, substitute, typical
from ...ir.stored import is_weight

Point: TypeAlias = dict[Symbol, int]

_AFFORDABLE = 2 * 10**8  # Elements for the interpreter to compute.
_BETWEEN, _DRAWS, _NEAR = 3, 200, 512


class Points:
    """Those that the graph takes, and that are its own plan's and not another's."""

    def __init__(self, graph: Graph, is_own: Callable[[Point], bool]) -> None:
        self._is_own = is_own
        self._slacks = {condition.slack for node in graph.nodes for condition in conditions_of(node)}
        self._sizes = Counter(node.size for node in graph.nodes if node.inputs and not is_weight(node))
        self._symbols = list(found := dimensions_of(graph))
        self._free = [symbol for symbol, (name, _) in found.items() if name not in graph.state.values()]

    def _holds(self, point: Point) -> bool:
        """As far as can be told without the data."""
        return all(high(substitute(slack, point)) >= 0 for slack in self._slacks) and self._is_own(point)

    def chosen(self) -> list[Point]:
        """For a first call: the low end, each high end, and then a few between. Only the first may be costly."""
        draw = random.Random(0).random

        def between(symbol: Symbol) -> int:
            return symbol.low + round(math.pow(symbol.high - symbol.low + 1, draw())) - 1

        drawn = [point for _ in range(_DRAWS) if self._holds(point := self._with({s: between(s) for s in self._free}))]
        least = self._end([]) or sorted(drawn, key=self._cost)[:1]
        ends = [point for raised in (*([s] for s in self._free), self._free) for point in self._end(raised)]
        cheap = _distinct(point for point in (*ends, *drawn) if self._cost(point) <= _AFFORDABLE)
        inner = [point for point in cheap if point not in (*least, *ends)]
        return _distinct([*least, *(point for point in cheap if point in ends), *inner[:_BETWEEN]])

    def _with(self, values: Mapping[Symbol, int]) -> Point:
        return {symbol: values.get(symbol, symbol.low) for symbol in self._symbols}

    def _end(self, raised: Collection[Symbol]) -> list[Point]:
        """The nearest point, if any, to that at which the `raised` dimensions are high and the others low."""

        def inward(symbol: Symbol, steps: int) -> int:
            steps = min(steps, symbol.high - symbol.low)
            return symbol.high - steps if symbol in raised else symbol.low + steps

        tried = (self._with({s: inward(s, steps) for s in self._free}) for steps in range(_NEAR))
        return list(islice(filter(self._holds, tried), 1))

    def _cost(self, point: Point) -> int:
        return sum(count * typical(substitute(size, point)) for size, count in self._sizes.items())


def _distinct(points: Iterable[Point]) -> list[Point]:
    return list({tuple(point.values()): point for point in points}.values())
