"""The registers of a plan with live extents, and the instructions that set them."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Value = int | Mapping[str, int]  # As a manifest has it: a number, or {"size": register}.
Instruction = tuple[int, Callable[[int, int], int], int, int]  # Each operand is a register.

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "div": lambda a, b: a // b if b > 1 else a,
}


class Dim(NamedTuple):
    """A range that a plan serves. Register `size` takes the extent of `axis` of input number `input`."""

    name: str
    flag: str
    extents: range
    size: int
    input: int
    axis: int

    def nearest(self, extent: int) -> int:
        """The least of its extents that is no less than `extent`, or else the greatest."""
        extents = self.extents
        return min(extents[-1], max(extents[0], extent + (extents[0] - extent) % extents.step))


def dims_of(plan: Mapping[str, Any]) -> list[Dim]:
    return [
        Dim(d["name"], d["flag"], range(d["low"], d["high"] + 1, d["step"]), d["size"], d["input"], d["axis"])
        for d in plan.get("dims", ())
    ]


class Registers:
    """Decodes values. Each number gets a register of its own after the plan's, so that every value is an index."""

    def __init__(self, count: int) -> None:
        self.initial = [0] * count
        self._numbers: dict[int, int] = {}

    def add(self, contents: int = 0) -> int:
        self.initial.append(contents)
        return len(self.initial) - 1

    def index(self, value: Value) -> int:
        if not isinstance(value, int):
            return value["size"]
        if value not in self._numbers:
            self._numbers[value] = self.add(value)
        return self._numbers[value]

    def code(self, instructions: Iterable[Sequence[Any]]) -> list[Instruction]:
        return [(result, OPERATIONS[name], self.index(a), self.index(b)) for result, name, a, b in instructions]


def compute(code: Iterable[Instruction], registers: list[int]) -> None:
    for result, operation, a, b in code:
        registers[result] = operation(registers[a], registers[b])


def tuple_getter(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `itemgetter`, which gives a tuple only for two indices or more."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda items: (items[indices[0]],) if indices else ()
