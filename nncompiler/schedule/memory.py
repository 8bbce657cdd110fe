"""Place tensors in arenas so that those alive at the same time never overlap."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Lifetime:
    """`size` bytes that are needed from step `first` to step `last`, inclusive."""

    size: int
    first: int
    last: int

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


@dataclass(frozen=True)
class Arenas:
    sizes: list[int]
    places: list[tuple[int, int]]  # The arena and the byte offset of each lifetime.


def peak_bytes(lifetimes: Sequence[Lifetime]) -> int:
    """The most that is alive at once: no placement can need less."""
    changes: defaultdict[int, int] = defaultdict(int)
    for life in lifetimes:
        changes[life.first] += life.size
        changes[life.last + 1] -= life.size
    return max(accumulate(changes[step] for step in sorted(changes)), default=0)


def plan_memory(lifetimes: Sequence[Lifetime], largest: int) -> Arenas:
    """Arenas of at most `largest` bytes, except where a single tensor is larger.

    First fit is only as good as the order in which it meets the tensors, so a few orders are tried.
    """
    floor = peak_bytes(lifetimes)
    orders = (
        lambda life: (-life.size, life.first),
        lambda life: (-life.size * len(life.steps), life.first),
        lambda life: (-len(life.steps), -life.size),
        lambda life: (life.first, -life.size),
        lambda life: (-life.last, -life.size),
    )
    tried: list[Arenas] = []
    for order in orders:
        keys = list(map(order, lifetimes))
        tried.append(_first_fit(lifetimes, sorted(range(len(lifetimes)), key=keys.__getitem__), largest))
        if sum(tried[-1].sizes) <= floor * 1.02:
            break
    return min(tried, key=lambda arenas: sum(arenas.sizes))


def _first_fit(lifetimes: Sequence[Lifetime], order: Sequence[int], largest: int) -> Arenas:
    arenas = Arenas([], [(0, 0)] * len(lifetimes))
    taken: defaultdict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)  # By arena and step.
    for number in order:
        life = lifetimes[number]
        for arena in range(len(arenas.sizes) + 1):
            offset = 0
            for start, end in sorted({span for step in life.steps for span in taken[arena, step]}):
                if start - offset >= life.size:
                    break
                offset = max(offset, end)
            if offset == 0 or offset + life.size <= max(largest, arenas.sizes[arena]):
                break
        if arena == len(arenas.sizes):
            arenas.sizes.append(0)
        arenas.sizes[arena] = max(arenas.sizes[arena], offset + life.size)
        arenas.places[number] = arena, offset
        for step in life.steps:
            taken[arena, step].append((offset, offset + life.size))
    return arenas
