"""Build loops and branches from functions that build their bodies."""

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple, TypeAlias

import numpy as np

from . import build
from .errors import require
from .folding import elements_of, from_elements, holds
from .graph import Node, postorder
from .live import find_measures, symbols_in
from .measuring import UnboundedError
from .ops import Carried, Either, Entry, Last, Loop, Stacked, Yield
from .sizes import (
    Counter,
    Extent,
    Measured,
    collecting,
    counter,
    high,
    is_live,
    low,
    maximum,
    minimum,
    substitute,
    symbols_of,
)
from .types import INT32

_MOST_UNROLLED = 32  # Up to this many trips, each gets launches of its own and is folded and fused with the others.
ENDLESS = 1 << 30  # As a number of trips.
_MOST_TRIPS = 1 << 24  # A larger limit counts as none.
_current: ContextVar[Counter | None] = ContextVar("counter", default=None)


class Trip(NamedTuple):
    carried: Sequence[Node]  # For the next trip.
    rows: Sequence[Node] = ()  # To be stacked.
    goes_on: Extent = 1  # 0 ends the loop.
    checked: Sequence[Extent] = ()  # All that it has measured.


Body: TypeAlias = Callable[[Extent, Sequence[Node]], Trip]  # Takes the number of the trip, and what it is handed.


def is_short(trips: Extent) -> bool:
    """Whether a loop is better unrolled."""
    return not is_live(trips) and trips <= _MOST_UNROLLED


def row(x: Node, at: Extent) -> Node:
    """x[at], which is a view. Unrolled trips that differ only in that share their kernels."""
    return build.squeeze(build.narrow(x, 0, at, 1), [0])


def _inside(loop: Counter, body: Callable[[], Trip]) -> tuple[Trip, tuple[Extent, ...]]:
    """What it builds, and where a loop around it might tempt a node out of it, what that assumes of outer extents."""
    token = _current.set(loop)
    try:
        with collecting() as conditions:
            trip = body()
    finally:
        _current.reset(token)
    slacks = dict.fromkeys(condition.slack for condition in conditions if loop.parent)
    return trip, tuple(slack for slack in slacks if not any(map(loop.owns, symbols_of(slack))))


def _varies(extent: Extent, loop: Counter) -> bool:
    """Whether it may differ from trip to trip."""
    symbols = symbols_of(extent)
    sources = [symbol.source for symbol in symbols if isinstance(symbol, Measured)]
    sources += find_measures(sources).values()
    return loop in symbols or any(loop in symbols_in(node.op) for node in postorder(sources))


def _required(bound: int | None, what: str, *causes: Extent) -> int:
    if bound is None:
        error = UnboundedError(what)
        error.source = build.constant(causes)
        raise error
    return bound


def _as_data(extent: Extent) -> Node:
    return build.constant(extent, INT32)


@dataclass(frozen=True)
class _Linear:
    """A number that is `start` in the first trip, and grows by `step` in each."""

    start: Extent
    step: Extent = 0

    def at(self, trip: Extent) -> Extent:
        return self.start + self.step * trip

    def revised(self, after: Extent, loop: Counter) -> "_Linear | None":
        """In view of what a trip made of it."""
        if after == self.at(loop.size + 1):
            return self
        return None if self.step or _varies(after, loop) else _Linear(self.start, after - self.start)


@dataclass(frozen=True)
class _Free:
    """An extent that follows no such rule. It is carried as data, and read back in every trip."""

    most: int
    flag: str = ""

    def measured(self, length: Node) -> Extent:
        return build.measure(length, "an extent that a loop carries", 0, self.most, self.flag)


@dataclass(frozen=True)
class _Guess:
    """How a carried tensor changes. It is taken to stay as it is, until the body that is built on that shows otherwise.

    Whole numbers that only count, as the index of a `while` does, stay extents and take no memory.
    """

    initial: Node
    shape: tuple[_Linear | _Free, ...]
    elements: tuple[_Linear, ...] | None
    is_stored: bool = False

    @classmethod
    def of(cls, x: Node) -> "_Guess":
        known = elements_of(x) if x.dtype.kind != "f" else None
        return cls(x, tuple(map(_Linear, x.shape)), None if known is None else tuple(map(_Linear, known.flat)))

    def at(self, trip: Extent) -> Node:
        """Unless it is stored."""
        if not self.elements or not any(law.step for law in self.elements):
            return self.initial
        elements = np.array([law.at(trip) for law in self.elements], object)
        return from_elements(elements.reshape(self.initial.shape), self.initial.dtype)

    def revised(self, after: Node, loop: Counter, bound: int | None) -> "_Guess":
        x = self.initial
        require((x.dtype, x.rank) == (after.dtype, after.rank), f"a trip takes {x.type} and gives {after.type}")
        if not self.is_stored and after is x and self.at(1) is x:
            return self
        if self.elements and after.type == x.type and (found := elements_of(after)) is not None:
            laws = [law.revised(n, loop) for law, n in zip(self.elements, found.flat, strict=True)]
            if all(law and holds(x.dtype, law.at(loop.size + 1)) for law in laws):
                return replace(self, elements=tuple(filter(None, laws)))

        def extent(law: _Linear | _Free, first: Extent, new: Extent) -> _Linear | _Free:
            if isinstance(law, _Linear):
                return law.revised(new, loop) or _Free(max(high(first), high(new)))
            if high(new) <= law.most or law.flag:
                return law
            return _Free(max(_required(bound, "the shape of a tensor that it carries", new), high(first)), "--bound")

        return _Guess(x, tuple(map(extent, self.shape, x.shape, after.shape)), None, is_stored=True)


class _Draft:
    """A loop whose body is built on guesses."""

    def __init__(self, loop: Counter, guesses: Sequence[_Guess], body: Body) -> None:
        self.counter, self._guesses = loop, guesses
        self._carried: list[Node] = []
        self._lengths: dict[tuple[int, int], Node] = {}  # The free extents, by tensor and axis.
        self._given = [self._handed(number, guess) for number, guess in enumerate(guesses)]
        self.trip, self._assumed = _inside(loop, lambda: body(loop.size, self._given))

    def _carry(self, initial: Node, changes: Sequence[Extent | None] = ()) -> Node:
        entry = Entry(self.counter, len(self._carried))(initial)
        self._carried.append(Carried(self.counter, tuple(changes))(entry))
        return self._carried[-1]

    def _changes(self, number: int, trip: Extent, length: Callable[[Node], Node]) -> tuple[Extent | None, ...]:
        def extent(axis: int, law: _Linear | _Free) -> Extent | None:
            if isinstance(law, _Free):
                return law.measured(length(self._lengths[number, axis]))
            return law.at(trip) if law.step else None

        return tuple(starmap(extent, enumerate(self._guesses[number].shape)))

    def _handed(self, number: int, guess: _Guess) -> Node:
        if not guess.is_stored:
            return guess.at(self.counter.size)
        for axis, law in enumerate(guess.shape):
            if isinstance(law, _Free):
                self._lengths[number, axis] = self._carry(_as_data(guess.initial.shape[axis]))
        return self._carry(guess.initial, self._changes(number, self.counter.size, lambda length: length))

    def finish(self) -> tuple[list[Node], list[Node]]:
        loop, trip = self.counter, self.trip
        for y in trip.rows:
            require(not any(_varies(n, loop) for n in y.shape), f"it stacks {y.type}, which differs between trips")
        after = dict(zip(self._given, trip.carried, strict=True))
        after |= {x: _as_data(trip.carried[number].shape[axis]) for (number, axis), x in self._lengths.items()}
        handed = {x: Yield(loop, number)(after[x]) for number, x in enumerate(self._carried)}
        yields = list(handed.values())
        rows = {y.inputs[0]: y for x, y in handed.items() if x.type == y.type == x.inputs[0].type}
        for y in trip.rows:
            if y not in rows:
                yields.append(rows.setdefault(y, Yield(loop, len(yields))(y)))
        end = Loop(loop, len(handed), trip.goes_on, tuple(trip.checked), self._assumed)(*handed, *yields)

        trips = minimum(loop.trips, loop.most)
        if trip.goes_on != 1 or trips != loop.trips:
            trips = build.measure(end, "the number of trips", int(low(trips) > 0 and loop.most > 1), loop.most)

        def last(x: Node, changes: tuple[Extent | None, ...] = ()) -> Node:
            return Last(loop, trips, changes)(end, handed[x], *x.inputs)

        finals = [
            last(x, self._changes(number, trips, last)) if guess.is_stored else guess.at(trips)
            for number, (x, guess) in enumerate(zip(self._given, self._guesses, strict=True))
        ]
        return finals, [Stacked(loop, trips)(end, rows[y]) for y in trip.rows]


def _sure_end(goes_on: Extent, loop: Counter) -> tuple[int, bool] | None:
    """The number of trips after which the ranges say that it ends, and whether it cannot end sooner."""
    last = bisect(range(loop.most), False, key=lambda trip: high(substitute(goes_on, {loop: trip})) < 1)
    if last == loop.most:
        return None
    return last + 1, not last or low(substitute(goes_on, {loop: counter(last, last).size})) > 0


def repeat(
    trips: Extent, initial: Sequence[Node], body: Body, bound: int | None = None
) -> tuple[list[Node], list[Node]]:
    """What the last trip hands on, and each row stacked. `body` is called several times, and only the last call counts.

    `bound` limits the trips if they may be ENDLESS and the body does not, and any extent that may grow without end.
    """
    is_open, is_counted = high(trips) > _MOST_TRIPS, False
    loop = counter(trips, _MOST_TRIPS, _current.get())
    guesses = list(map(_Guess.of, initial))
    while True:
        draft = _Draft(loop, guesses, body)
        revised = [guess.revised(x, loop, bound) for guess, x in zip(guesses, draft.trip.carried, strict=True)]
        end = None if is_counted else _sure_end(draft.trip.goes_on, loop)
        if revised != guesses:
            guesses = revised
            continue
        if end and (end[1] or end[0] < loop.most):
            (most, is_counted), is_open = end, False
            loop = counter(minimum(trips, most), most, loop.parent)
        elif is_open:
            most = _required(bound, "its trip count", trips, draft.trip.goes_on)
            loop, is_open = counter(trips, min(most, ENDLESS - 1), loop.parent), False
        else:
            draft.trip = draft.trip._replace(goes_on=1) if is_counted else draft.trip
            return draft.finish()
        if any(isinstance(law, _Free) for guess in guesses for law in guess.shape):  # Their bounds may now be less.
            guesses = list(map(_Guess.of, initial))


class Branch:
    """What `body` builds, for a place that is reached only where `runs` is 1. Its results are the trip's `rows`."""

    def __init__(self, runs: Extent, body: Callable[[], Trip]) -> None:
        self.counter = counter(runs, 1, _current.get())
        (_, self.results, _, self.checked), self._assumed = _inside(self.counter, body)

    def owns(self, extent: Extent) -> bool:
        """Whether only running it can tell."""
        return any(map(self.counter.owns, symbols_of(extent)))

    def end(self, results: Iterable[Node]) -> Node:
        yields = (Yield(self.counter, number)(x) for number, x in enumerate(results))
        return Loop(self.counter, 0, 1, tuple(self.checked), self._assumed)(*yields)


def either(first: Branch, second: Branch) -> list[Node]:
    """The results of the branch that runs. Exactly one must, and both must give the same types and ranks."""
    pairs = list(zip(first.results, second.results, strict=True))
    extents = dict.fromkeys(pair for a, b in pairs for pair in zip(a.shape, b.shape, strict=True))
    read = [(m, n) for m, n in extents if first.owns(m) or second.owns(n)]
    values = [*pairs, *((_as_data(m), _as_data(n)) for m, n in read)]
    loops = first.end(a for a, _ in values), second.end(b for _, b in values)

    def merged(number: int, changes: tuple[Extent | None, ...] = ()) -> Node:
        return Either(first.counter, changes)(*(x for loop in loops for x in (loop, loop.inputs[number])))

    def extent(m: Extent, n: Extent) -> Extent | None:
        least, most = min(low(m), low(n)), max(high(m), high(n))
        if (m, n) in read:
            return build.measure(merged(len(pairs) + read.index((m, n))), "an extent of a branch", max(least, 0), most)
        return None if m == n else minimum(maximum(n + first.counter.trips * (m - n), least), most)

    changes = {pair: extent(*pair) for pair in extents}
    return [merged(at, tuple(map(changes.get, zip(a.shape, b.shape, strict=True)))) for at, (a, b) in enumerate(pairs)]
