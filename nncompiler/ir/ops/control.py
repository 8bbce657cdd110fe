"""The ops that loops are made of. A branch is a loop of one trip or none.

A loop lies in the same graph as everything else, so passes and the scheduler meet its nodes like any others:

    initial -> Entry -> Carried -> ... -> Yield -> Loop -> Last, Stacked or Either

No edge leads back. `Loop` pairs each `Carried` with the `Yield` that it becomes in the next trip. Between those two,
ordinary nodes may read any tensor from outside, and `ir/scopes.py` works out which of them run in every trip.
"""

from dataclasses import dataclass
from typing import TypeAlias

from ..errors import require
from ..expr import Expr
from ..graph import Node, Op, Operand
from ..index import Index
from ..sizes import Counter, Extent, assume, at_least, high
from ..types import INT32, Array, TensorType
from .pointwise import common_dtype
from .views import Rearrangement

Changes: TypeAlias = tuple[Extent | None, ...]  # For each axis its extent, or None where all the inputs agree on that.


@dataclass(frozen=True)
class Control(Op):
    """It belongs to the loop of `counter`. No pass may fold it away, even if it is empty or constant."""

    counter: Counter


@dataclass(frozen=True)
class Handover(Control, Rearrangement):
    """Its input, stored where the loop expects it. `number` keeps equal values apart."""

    number: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def element(self, index: Index, x: Operand) -> Expr:
        return x(index)

    def destination(self, index: Index, x: TensorType) -> Index:
        return index

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis


@dataclass(frozen=True)
class Entry(Handover):
    """What the first trip is handed."""


@dataclass(frozen=True)
class Yield(Handover):
    """What a trip hands on: to the next one, or out of the loop."""


def _changed(changes: Changes, first: TensorType, *others: TensorType) -> TensorType:
    require(all(x.rank == len(changes) for x in (first, *others)), "the ranks of its tensors differ")
    shape = tuple(old if new is None else new for old, new in zip(first.shape, changes, strict=True))
    for axis, new in enumerate(changes):
        require(
            new is not None or all(x.shape[axis] == shape[axis] for x in others), "the shapes of its tensors differ"
        )
    return TensorType(common_dtype(first, *others), shape)


@dataclass(frozen=True)
class Carried(Control):
    """What this trip was handed: its input, an Entry, and in any later trip a Yield of the one before."""

    changes: Changes

    def infer(self, entry: TensorType) -> TensorType:
        return _changed(self.changes, entry)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis if self.changes[axis] is None else None


@dataclass(frozen=True)
class Loop(Control):
    """The end of a trip. Another follows if the counter has one left and `goes_on` is 1, not 0.

    Its inputs are `carried` Carried nodes, their Yields in the same order, and any other Yields. Its value, the number
    of trips made, may be measured, but no kernel can read it.
    """

    carried: int
    goes_on: Extent
    checked: tuple[Extent, ...]  # What a trip measures, and must check whether or not anything uses it.
    assumed: tuple[Extent, ...]  # The slacks of those of its conditions that must not be checked if it makes no trips.

    def infer(self, *inputs: TensorType) -> TensorType:
        require(0 <= 2 * self.carried <= len(inputs), "a loop must hand on all that it carries")
        for old, new in zip(inputs[: self.carried], inputs[self.carried :], strict=False):
            require((old.dtype, old.rank) == (new.dtype, new.rank), f"a trip takes {old} and gives {new}")
        trips, most, step = self.counter.trips, self.counter.most, self.counter.size
        if high(trips) > most:
            wanted = step + 1 + self.goes_on * at_least(trips, step + 2)
            message = f"the loop needs more than {most} trips: compile with a larger --bound"
            assume(most - (trips if self.goes_on == 1 else wanted), message)
        return TensorType(INT32, ())


def carried_pairs(loop: Node) -> list[tuple[Node, Node]]:
    """Each Carried node of a Loop with its Yield."""
    assert isinstance(loop.op, Loop)
    return list(zip(loop.inputs[: loop.op.carried], loop.inputs[loop.op.carried :], strict=False))


@dataclass(frozen=True)
class Exit(Control):
    """A result of a loop. Its inputs are that Loop, one of its Yields, and whatever else it may turn out to be."""

    def _require_room(self, trips: Extent) -> None:
        for slack in (trips, self.counter.most - trips):
            assume(slack, "its loop cannot make ", trips, " trips")


@dataclass(frozen=True)
class Last(Exit):
    """What the last of `trips` handed on, or with no trips the third input, an Entry."""

    trips: Extent
    changes: Changes

    def infer(self, loop: TensorType, handed: TensorType, entry: TensorType) -> TensorType:
        self._require_room(self.trips)
        return _changed(self.changes, entry, handed)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis if self.changes[axis] is None else None


@dataclass(frozen=True)
class Stacked(Exit):
    """What each of `trips` yielded, along a new first axis."""

    trips: Extent

    def infer(self, loop: TensorType, row: TensorType) -> TensorType:
        self._require_room(self.trips)
        return row.with_shape((self.trips, *row.shape))

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis + 1


@dataclass(frozen=True)
class Either(Exit):
    """What the branch that ran has yielded. The other branch's Loop and Yield are the last two inputs."""

    changes: Changes

    def infer(self, loop: TensorType, first: TensorType, other: TensorType, second: TensorType) -> TensorType:
        return _changed(self.changes, first, second)

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return axis if self.changes[axis] is None else None
