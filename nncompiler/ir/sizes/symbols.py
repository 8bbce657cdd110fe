"""Where live extents come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import isqrt
from typing import Any

from .arithmetic import Extent, Symbol, high, is_live, low, substitute, typical
from .conditions import Condition

_made = count()


@dataclass(frozen=True, eq=False)
class Dimension(Symbol):
    """An extent of the model's inputs. The symbol counts its steps, so that what divides the extent is known."""

    step: int
    offset: int
    flag: str  # What a user changes to widen the range.

    @property
    def extent(self) -> Extent:
        return self.size * self.step + self.offset

    @property
    def extents(self) -> range:
        return range(self.low * self.step + self.offset, self.high * self.step + self.offset + 1, self.step)

    def narrowed(self, low: int, high: int, typical: int) -> "Dimension":
        """All three are counted in steps."""
        return Dimension(self.name, low, high, min(max(typical, low), high), self.step, self.offset, self.flag)

    def __str__(self) -> str:
        return self.name if self.step == 1 else f"[{self.name}/{self.step}]"


def dimension(name: str, extents: range, flag: str) -> Dimension:
    least, most = extents[0] // extents.step, extents[-1] // extents.step
    return Dimension(name, least, most, middle(least, most), extents.step, extents[0] % extents.step, flag)


def middle(least: int, most: int) -> int:
    """Three quarters of the way up, in ratio: small extents are common, and large ones take the time."""
    return max(isqrt(isqrt(max(least, 1) * max(most, 0) ** 3)), least)


@dataclass(frozen=True, eq=False)
class Measured(Symbol):
    """A number that the model computes, and that a runner reads back from the device.

    `source` is that int32 scalar as it was imported. From then on a graph's `measures` say which node it is.
    """

    source: Any = field(repr=False)
    flag: str  # What a user changes to raise `high`, unless that follows from the graph.

    def __post_init__(self) -> None:
        vars(self).update(number=next(_made))

    @cached_property
    def rank(self) -> str:
        """In the order in which they were made, and so each after those that it depends on."""
        return f"000measured{vars(self)['number']:012}"

    def conditions(self, value: Extent) -> list[Condition]:
        """On the `value` that was read, which nothing is yet known about."""
        start, advice = (f"{self.name} is ", value), f": compile with a larger {self.flag}" if self.flag else ""
        return [
            Condition(self.high - value, (*start, f", and the bundle allows up to {self.high}{advice}")),
            Condition(value - self.low, (*start, f", and must be at least {self.low}")),
        ]


@dataclass(frozen=True, eq=False)
class Counter(Symbol):
    """How many trips a loop has made before this one. It exists only in the loop, so it is always below `trips`."""

    trips: Extent
    most: int  # The trips that there is room for.
    parent: "Counter | None" = field(repr=False)  # That of the loop around it.
    number: int = field(repr=False)  # In the order in which symbols were made.

    @property
    def operands(self) -> tuple[Extent, ...]:
        return (self.trips,) if is_live(self.trips) else ()

    @cached_property
    def rank(self) -> str:
        return f"{self.depth:03}Counter {self.name}"

    def below(self, scale: Extent, rest: Extent) -> int | None:
        first, last = low(rest), low(scale * (self.trips - 1) + rest)
        return first if low(scale) >= 0 else last if high(scale) <= 0 else min(first, last)

    def owns(self, symbol: Symbol) -> bool:
        """Whether that was made since this loop was begun, and so inside it."""
        return isinstance(symbol, Measured | Counter) and vars(symbol)["number"] >= self.number

    def bound(self, values: Mapping[Symbol, Extent]) -> "Counter":
        """That of the same loop, once these symbols are replaced."""
        return counter(
            substitute(self.trips, values), self.most, self.parent and self.parent.bound(values), self.number
        )


def counter(trips: Extent, most: int, parent: Counter | None = None, number: int | None = None) -> Counter:
    """With no `number`, that of a new loop."""
    most = min(most, high(trips))
    name, last = f"{parent.name}'" if parent else "trip", max(most - 1, 0)
    usual = min(max(typical(trips), 0) // 2, last)
    return Counter(name, 0, last, usual, trips, most, parent, next(_made) if number is None else number)
