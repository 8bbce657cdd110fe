"""Branches and loops. A plan is a flat list of launches, so loops are unrolled and branches chosen or merged."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ....ir import Node, build, require
from ....ir.interpreter import static_value
from ....ir.measuring import Measurer
from ...common.limits import require_node_count
from ..values import TensorSequence, Value, tensor
from .arguments import Table, counted, needs_values, scalar

Subgraph: TypeAlias = Callable[[Sequence[Value]], list[Value]]  # Each call lowers it anew.


def if_(choice: Node, *, then_branch: Subgraph, else_branch: Subgraph, measure: Measurer) -> list[Value]:
    """A condition from run-time data computes both branches, which is safe because no op can trap."""
    condition = build.reshape(tensor(choice), ())
    if (is_true := static_value(condition)) is not None:
        return then_branch([]) if is_true else else_branch([])
    chosen, otherwise = (list(map(tensor, branch([]))) for branch in (then_branch, else_branch))
    first, second = (", ".join(str(x.type) for x in results) for results in (chosen, otherwise))
    if [(x.dtype, x.rank) for x in chosen] != [(x.dtype, x.rank) for x in otherwise]:
        raise needs_values(condition, f"its branches give {first} and {second}, so its condition")

    def either(a: Node, b: Node) -> Node:
        (which,) = [0] if a.shape == b.shape else measure(condition, "condition")
        shape = [n + which * (m - n) for m, n in zip(a.shape, b.shape, strict=True)]
        a, b = (build.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)]) for x in (a, b))
        return build.where(condition, a, b)

    return list(map(either, chosen, otherwise))


def _stack(parts: Sequence[Value], axis: int = 0) -> Node:
    return build.concat([build.unsqueeze(tensor(part), [axis]) for part in parts], axis)


def _step(body: Subgraph, arguments: Sequence[Value], carried: int) -> tuple[list[Value], list[Value]]:
    """What one iteration hands to the next, and what it adds to the stacked outputs."""
    results = body(arguments)
    require(len(results) >= carried, f"its body must give at least {carried} output(s), not {len(results)}")
    return results[:carried], results[carried:]


def loop(limit: Node | None, condition: Node | None, *initial: Value, body: Subgraph) -> list[Value]:
    require(limit or condition, "it has neither a trip count nor a condition, so it never ends")
    most = None if limit is None else int(scalar(tensor(limit), "trip count"))
    state: list[Value] = [condition or build.constant(True), *initial]
    history: list[list[Value]] = []
    while (most is None or len(history) < most) and (condition is None or scalar(tensor(state[0]), "condition")):
        state, outputs = _step(body, [build.constant(len(history), np.int64), *state], len(state))
        history.append(outputs)
    if history:
        return [*state[1:], *map(_stack, zip(*history, strict=True))]
    _, outputs = _step(body, [build.constant(0, np.int64), *state], len(state))  # Only to learn their types.
    return [*initial, *(build.slice_axis(_stack([output]), 0, 0, 0) for output in outputs)]


def scan(
    *inputs: Node,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def settings(given: Sequence[int], count: int, name: str) -> Sequence[int]:
        return counted(given or [0] * count, count, name)

    require(0 < num_scan_inputs <= len(inputs), f"it does not have {num_scan_inputs} input(s) to scan")
    state: list[Value] = list(inputs[:-num_scan_inputs])
    sequences = [
        build.slice_axis(build.move_axis(tensor(x), axis, 0), 0, None, None, -1 if is_reversed else 1)
        for x, axis, is_reversed in zip(
            inputs[-num_scan_inputs:],
            settings(scan_input_axes, num_scan_inputs, "scan_input_axes"),
            settings(scan_input_directions, num_scan_inputs, "scan_input_directions"),
            strict=True,
        )
    ]
    steps = sequences[0].shape[0]
    require(all(x.shape[0] == steps for x in sequences), "the inputs that it scans differ in length")
    require_node_count(steps)
    history = []
    for step in range(steps):
        state, outputs = _step(body, [*state, *(_row(x, step) for x in sequences)], len(state))
        history.append(outputs)
    if not history:  # One step on made-up rows shows the types of the outputs.
        rows = (build.broadcast(build.constant(0, x.dtype), x.shape[1:]) for x in sequences)
        history.append(_step(body, [*state, *rows], len(state))[1])
    count = len(history[0])
    stacked = (
        build.slice_axis(_stack(parts[::-1] if is_reversed else parts, axis), axis, 0, steps)
        for parts, axis, is_reversed in zip(
            zip(*history, strict=True),
            settings(scan_output_axes, count, "scan_output_axes"),
            settings(scan_output_directions, count, "scan_output_directions"),
            strict=True,
        )
    )
    return [*state, *stacked]


def _row(x: Node, at: int) -> Node:
    return build.squeeze(build.slice_axis(x, 0, at, at + 1), [0])


def scan_each_sample(
    lengths: Node | None, *given: Node, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> list[Value]:
    """Opset 8 has a batch axis in front of every tensor, which the body does not see."""
    require(lengths is None, "'sequence_lens' is not supported")
    inputs = list(map(tensor, given))
    batches = {x.shape[:1] for x in inputs}
    require(len(batches) == 1 and batches.isdisjoint([(), (0,)]), "its inputs do not share a batch axis")
    samples = [
        scan(
            *(_row(x, at) for x in inputs), body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        for at in range(inputs[0].shape[0])
    ]
    return list(map(_stack, zip(*samples, strict=True)))


def sequence_map(sequence: TensorSequence, *others: TensorSequence | Node, body: Subgraph, outputs: int) -> list[Value]:
    """The body gets one item of each sequence, and the whole of each tensor."""
    count = len(sequence.items)
    columns = [x.items if isinstance(x, TensorSequence) else [x] * count for x in (sequence, *others)]
    require(all(len(column) == count for column in columns), "its sequences differ in length")
    results = [_step(body, arguments, outputs)[0] for arguments in zip(*columns, strict=True)]
    return [TensorSequence(tuple(tensor(result[at]) for result in results)) for at in range(outputs)]


OPERATORS: Table = {"If": if_, "Loop": loop, "Scan": {8: scan_each_sample, 9: scan}, "SequenceMap": sequence_map}
