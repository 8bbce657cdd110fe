"""Branches and loops. What is known and short is resolved here, and the rest is left to run time."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Protocol, TypeVar

import numpy as np

from ....ir import CompileError, Node, build, control, require
from ....ir.control import ENDLESS, Branch, Trip, is_short, row
from ....ir.folding import elements_of
from ....ir.graph import postorder
from ....ir.live import conditions_of, find_measures
from ....ir.measuring import Measurer
from ....ir.ops import Carried, Contraction, Control, Input, Serial, Window
from ....ir.ranges import count_terms
from ....ir.sizes import Extent, high, is_live, maximum, minimum
from ....ir.types import INT32, INT64
from ..values import TensorSequence, Value, nodes_in, tensor
from .arguments import Table, counted, needs_values

T = TypeVar("T")

_CHEAP_WORK = 1 << 22  # Multiply-adds that take about as long as waiting for a condition.


class Subgraph(Protocol):
    """Each call lowers it anew, for that `trip`. Where it may not run exactly once, it needs a `measure` of its own."""

    def __call__(
        self, arguments: Sequence[Value], trip: Extent = 0, measure: Measurer | None = None, /
    ) -> list[Value]: ...


class Captor(Subgraph, Protocol):
    @property
    def captured(self) -> Iterable[Value]:
        """What it reads from the graphs around it."""


def _truth(condition: Value, measure: Measurer) -> Extent:
    """1 or 0."""
    x = tensor(condition)
    x = build.expect(x, (1,) * x.rank, f"its condition must be a single value, not {x.size}")
    return measure(build.cast(x, INT32), "condition", 0, 1, clamps=True)[0]


def _is_cheap(branch: Branch, outer: Iterable[Value]) -> bool:
    """Whether it is safe to run though it is not taken, and costs less than finding that out."""
    nodes = postorder(branch.results, known=set(nodes_in(outer)))
    heavy = (node for node in nodes if isinstance(node.op, Contraction | Window | Serial))
    may_fail = branch.checked or any(isinstance(node.op, Control) or conditions_of(node) for node in nodes)
    return not may_fail and sum(high(node.size) * high(count_terms(node)) for node in heavy) <= _CHEAP_WORK


def if_(condition: Node, *, then_branch: Captor, else_branch: Captor, measure: Measurer) -> list[Value]:
    trial = measure.nested()
    if not is_live(is_true := _truth(condition, trial)):
        measure.adopt(trial)
        return then_branch([]) if is_true else else_branch([])

    def lowered(body: Subgraph) -> Trip:
        own = measure.nested()
        return Trip((), list(map(tensor, body([], 0, own))), checked=own.checked)

    first, second = Branch(is_true, partial(lowered, then_branch)), Branch(1 - is_true, partial(lowered, else_branch))
    if [(x.dtype, x.rank) for x in first.results] != [(x.dtype, x.rank) for x in second.results]:
        one, other = (", ".join(str(x.type) for x in branch.results) for branch in (first, second))
        raise needs_values(condition, f"its branches give {one} and {other}, so its condition")
    is_alike = [x.type for x in first.results] == [x.type for x in second.results]
    if is_alike and _is_cheap(first, then_branch.captured) and _is_cheap(second, else_branch.captured):
        choice = build.reshape(condition, ())
        return [build.where(choice, a, b) for a, b in zip(first.results, second.results, strict=True)]
    measure.adopt(trial)
    return list(control.either(first, second))


def _stack(parts: Sequence[Value], axis: int = 0) -> Node:
    return build.concat([build.unsqueeze(tensor(part), [axis]) for part in parts], axis)


def _split(results: list[Value], carried: int) -> tuple[list[Value], list[Value]]:
    require(len(results) >= carried, f"its body must give at least {carried} output(s), not {len(results)}")
    return results[:carried], results[carried:]


def _rolled_or_not(rolled: Callable[[], list[Value]], unrolled: Callable[[], list[Value] | None]) -> list[Value]:
    """Only unrolling carries a sequence or a changing rank, gives constants, or knows any shape without reading it.

    Where data decides the trips, it gives None.
    """
    try:
        results = rolled()
    except CompileError:
        if flat := unrolled():
            return flat
        raise
    reads_shapes = any(isinstance(node.op, Carried) for node in find_measures(list(nodes_in(results))).values())
    if reads_shapes or not any(isinstance(node.op, Input) for node in postorder(nodes_in(results))):
        with suppress(CompileError):
            return unrolled() or results
    return results


def _known(x: Value) -> Extent | None:
    elements = elements_of(tensor(x))
    return None if elements is None or elements.size != 1 or is_live(elements.item()) else int(elements.item())


def loop(limit: Node | None, condition: Node | None, *initial: Value, body: Subgraph, measure: Measurer) -> list[Value]:
    require(limit or condition, "it has neither a trip count nor a condition, so it never ends")
    if limit:
        require(limit.size == 1, f"its trip count must be a single value, not {limit.size}")
    trips = maximum(minimum(measure(limit, "trip count", 0, ENDLESS, clamps=True)[0], ENDLESS), 0) if limit else ENDLESS
    start: list[Value] = [condition or build.constant(True), *initial]

    def unrolled(*, if_short: bool = False) -> list[Value] | None:
        state, history, trial = start, list[list[Value]](), measure.nested()
        for trip in count():
            goes_on = _known(state[0]) if condition else True
            if is_live(trips) or goes_on is None:
                return None
            if trip == trips or not goes_on:
                break
            if if_short and not is_short(trip + 1):
                return None
            state, rows = _split(body([build.constant(trip, INT64), *state], trip, trial), len(state))
            history.append(rows)
        measure.adopt(trial)
        if history:
            return [*state[1:], *map(_stack, zip(*history, strict=True))]
        rows = _split(body([build.constant(0, INT64), *state], 0, measure.nested()), len(state))[1]  # For their types.
        return [*initial, *(build.narrow(_stack([x]), 0, 0, 0) for x in rows)]

    def step(trip: Extent, state: Sequence[Node]) -> Trip:
        own, going = measure.nested(), build.constant(np.ones(state[0].shape, bool)) if condition else state[0]
        (goes_on, *carried), rows = _split(
            body([build.constant(trip, INT64), going, *state[1:]], trip, own), len(state)
        )
        after = [state[0] if condition else tensor(goes_on), *map(tensor, carried)]
        return Trip(after, list(map(tensor, rows)), _truth(goes_on, own) if condition else 1, own.checked)

    def rolled() -> list[Value]:
        if not all(isinstance(x, Node) for x in initial):
            raise needs_values(
                build.constant(trips) if is_live(trips) else tensor(start[0]), "to carry a sequence, its trip count"
            )
        runs = _truth(condition, measure) if condition else 1
        finals, stacks = control.repeat(trips * runs, list(map(tensor, start)), step, measure.bound)
        return [*finals[1:], *stacks]

    may_be_short = is_short(trips) or (condition and (trips == ENDLESS or _known(condition) == 0))
    return (may_be_short and unrolled(if_short=True)) or _rolled_or_not(rolled, unrolled)


def scan(
    *inputs: Node,
    body: Subgraph,
    measure: Measurer,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def settings(given: Sequence[int], count: int, name: str) -> Sequence[int]:
        return counted(given or [0] * count, count, name)

    def directed(x: Node, is_reversed: int) -> Node:
        return build.slice_axis(x, 0, None, None, -1 if is_reversed else 1)

    require(0 < num_scan_inputs <= len(inputs), f"it does not have {num_scan_inputs} input(s) to scan")
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = settings(scan_input_axes, num_scan_inputs, "scan_input_axes")
    moved = [build.move_axis(x, axis, 0) for x, axis in zip(scanned, axes, strict=True)]
    steps = moved[0].shape[0]
    sequences = [
        directed(build.expect(x, (steps, *x.shape[1:]), "the inputs that it scans differ in length"), is_reversed)
        for x, is_reversed in zip(
            moved, settings(scan_input_directions, len(moved), "scan_input_directions"), strict=True
        )
    ]

    def step(trip: Extent, state: Sequence[Value], own: Measurer) -> tuple[list[Value], list[Value]]:
        """With no steps, made-up rows show the types of the outputs."""
        rows = (row(x, trip) if steps else build.broadcast(build.constant(0, x.dtype), x.shape[1:]) for x in sequences)
        return _split(body([*state, *rows], trip, own), len(state))

    def placings(outputs: Sequence[T]) -> Iterable[tuple[T, int, int]]:
        axes = settings(scan_output_axes, len(outputs), "scan_output_axes")
        return zip(outputs, axes, settings(scan_output_directions, len(axes), "scan_output_directions"), strict=True)

    def unrolled() -> list[Value] | None:
        if is_live(steps):
            return None
        state: list[Value] = list(initial)
        history = [] if steps else [step(0, state, measure.nested())[1]]
        for trip in range(steps):
            state, rows = step(trip, state, measure)
            history.append(rows)
        return state + [
            build.slice_axis(_stack(parts[::-1] if is_reversed else parts, axis), axis, 0, steps)
            for parts, axis, is_reversed in placings(list(zip(*history, strict=True)))
        ]

    def advance(trip: Extent, state: Sequence[Node]) -> Trip:
        carried, rows = step(trip, state, own := measure.nested())
        return Trip(list(map(tensor, carried)), list(map(tensor, rows)), checked=own.checked)

    def rolled() -> list[Value]:
        finals, stacks = control.repeat(steps, initial, advance, measure.bound)
        return [*finals, *(build.move_axis(directed(x, flips), 0, axis) for x, axis, flips in placings(stacks))]

    return (is_short(steps) and unrolled()) or _rolled_or_not(rolled, unrolled)


def scan_each_sample(
    lengths: Node | None,
    *inputs: Node,
    body: Subgraph,
    measure: Measurer,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Opset 8 has a batch axis in front of every tensor, which the body does not see."""
    require(lengths is None, "'sequence_lens' is not supported")
    batches = {x.shape[:1] for x in inputs}
    require(len(batches) == 1 and batches.isdisjoint([(), (0,)]), "its inputs do not share a batch axis")

    def sample(arguments: Sequence[Value], at: Extent = 0, own: Measurer | None = None) -> list[Value]:
        def numbered(values: Sequence[Value], trip: Extent = 0, inner: Measurer | None = None) -> list[Value]:
            return body(values, at * inputs[-1].shape[1] + trip, inner)

        each = partial(scan, body=numbered, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        return each(*map(tensor, arguments), measure=own or measure)

    return scan(*inputs, body=sample, measure=measure, num_scan_inputs=len(inputs))


def sequence_map(sequence: TensorSequence, *others: TensorSequence | Node, body: Subgraph, outputs: int) -> list[Value]:
    """The body gets one item of each sequence, and the whole of each tensor."""
    length = len(sequence.items)
    columns = [x.items if isinstance(x, TensorSequence) else [x] * length for x in (sequence, *others)]
    require(all(len(column) == length for column in columns), "its sequences differ in length")
    results = [_split(body(arguments, at), outputs)[0] for at, arguments in enumerate(zip(*columns, strict=True))]
    return [TensorSequence(tuple(tensor(result[at]) for result in results)) for at in range(outputs)]


OPERATORS: Table = {"If": if_, "Loop": loop, "Scan": {8: scan_each_sample, 9: scan}, "SequenceMap": sequence_map}
