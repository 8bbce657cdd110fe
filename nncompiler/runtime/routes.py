"""Choosing the plans that serve a call, and dealing its rows out over them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .plans import Plan, Run
from .shapes import wrong_shapes
from .sizes import Shape, tuple_getter
from .state import callers_ports


class Leg(NamedTuple):
    """A run that is made once for each of `starts`, on `rows` rows of the batch, or on all of them if that is 0."""

    run: Run
    starts: Sequence[int]
    rows: int


class Route(NamedTuple):
    plan: Plan  # Any that fits. A batch of no rows has no legs.
    legs: Sequence[Leg]
    outputs: tuple[Shape, ...] | None  # Unless only running the steps can tell.


class Router:
    def __init__(self, plans: Sequence[Plan], manifest: Mapping[str, Any]) -> None:
        self._plans, self._manifest = plans, manifest
        carried = [entry["input"] for entry in manifest.get("state", ())]
        order = [*callers_ports(manifest, "inputs"), *carried]
        self._in_order = tuple_getter([order.index(number) for number in range(len(order))])
        self._new_state = (None,) * len(carried)

    def route(self, given: tuple[Shape, ...], held: tuple[Shape, ...] | None) -> Route:
        shapes: tuple[Any, ...] = self._in_order(given + (held or self._new_state))
        if found := next(_best_fits((plan, shapes) for plan in self._plans), None):
            run = found[0].settle(found[1])
            return Route(run.plan, [Leg(run, (0,), 0)], run.outputs)
        batch = _rows_in(self._plans, shapes)
        legs = [] if batch is None else list(self._deal(shapes, max(batch, 1)))
        if batch is None or not legs or not (batch or all(slot.is_batched for slot in legs[0].run.plan.outputs)):
            raise wrong_shapes(self._manifest, self._plans, shapes)
        first = legs[0].run
        pairs = zip(first.plan.outputs, first.outputs or (), strict=True)
        outputs = tuple((batch, *shape[1:]) if slot.is_batched else shape for slot, shape in pairs)
        return Route(first.plan, legs if batch else [], outputs)

    def _deal(self, shapes: tuple[Shape, ...], batch: int) -> Iterator[Leg]:
        """Each run is the largest that would be more than half full, or else the smallest."""
        plans, row = [plan for plan in self._plans if plan.batch], 0
        while left := max(batch - row, 0):
            choices: dict[int, tuple[Plan, list[int]]] = {}
            for plan, registers in _best_fits((plan, _with_rows(plan, shapes, plan.rows_for(left))) for plan in plans):
                choices.setdefault(plan.rows_for(left), (plan, registers))
            if not choices:
                if row:
                    raise wrong_shapes(self._manifest, self._plans, shapes)
                return
            rows = min((rows for rows in choices if rows >= left), default=max(choices))
            if 2 * left <= rows:
                rows = max((fewer for fewer in choices if fewer < rows), default=rows)
            plan, registers = choices[rows]
            end = row + max(left // rows, 1) * rows
            yield Leg(plan.settle(registers), range(row, end, rows), rows)
            row = end


def _best_fits(trials: Iterable[tuple[Plan, tuple[Any, ...]]]) -> Iterator[tuple[Plan, list[int]]]:
    """The plans that fit their shapes, with their registers. Those that defer to others count only if none is left."""
    deferring, has_better = [], False
    for plan, shapes in trials:
        if (registers := plan.fit(shapes)) is None:
            continue
        if plan.is_preferred(registers):
            has_better = True
            yield plan, registers
        else:
            deferring.append((plan, registers))
    if not has_better:
        yield from deferring


def _rows_in(plans: Sequence[Plan], shapes: Sequence[Shape]) -> int | None:
    """How many rows the inputs have, if they may be split and agree on it."""
    slots = next((plan.inputs for plan in plans if plan.batch), ())
    rows = {shapes[number][:1] for number, slot in enumerate(slots) if slot.is_batched}
    return rows.pop()[0] if len(rows) == 1 and () not in rows else None


def _with_rows(plan: Plan, shapes: Sequence[Shape], rows: int) -> tuple[Shape, ...]:
    pairs = zip(plan.inputs, shapes, strict=True)
    return tuple((rows, *shape[1:]) if slot.is_batched else shape for slot, shape in pairs)
