"""Recurrent layers. A cell gets its input already projected, so that all steps share that one product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..build import cast, concat, elementwise, matmul, positions, slice_axis, unsqueeze, where
from ..control import Trip, is_short, repeat, row
from ..graph import Node
from ..sizes import Extent

Activation: TypeAlias = Callable[[Node], Node]
State: TypeAlias = Sequence[Node]  # Each part is [batch, hidden]. The first is the output.
Cell: TypeAlias = Callable[[Node, State], State]


def gates(x: Node, count: int) -> list[Node]:
    size = x.shape[-1] // count
    return [slice_axis(x, -1, at * size, (at + 1) * size) for at in range(count)]


@dataclass(frozen=True)
class ElmanCell:
    weights: Node  # [hidden, hidden]
    activation: Activation

    def __call__(self, x: Node, state: State) -> State:
        return [self.activation(matmul(state[0], self.weights) + x)]


@dataclass(frozen=True)
class GruCell:
    """Gates are in the order update, reset, candidate."""

    gate_weights: Node  # [hidden, 2 * hidden]
    candidate_weights: Node
    candidate_bias: Node
    gate: Activation
    candidate: Activation
    resets_product: bool  # And not the state that goes into it.

    def __call__(self, x: Node, state: State) -> State:
        (hidden,), split = state, self.gate_weights.shape[-1]
        update, reset = gates(self.gate(matmul(hidden, self.gate_weights) + slice_axis(x, -1, 0, split)), 2)
        if self.resets_product:
            memory = (matmul(hidden, self.candidate_weights) + self.candidate_bias) * reset
        else:
            memory = matmul(reset * hidden, self.candidate_weights) + self.candidate_bias
        return [(1 - update) * self.candidate(memory + slice_axis(x, -1, split, None)) + update * hidden]


@dataclass(frozen=True)
class LstmCell:
    """Gates are in the order input, output, forget, candidate. The state is the output and the memory."""

    weights: Node  # [hidden, 4 * hidden]
    peepholes: Sequence[Node]  # None, or one for each of the first three gates.
    gate: Activation
    candidate: Activation
    output: Activation
    is_coupled: bool  # Whether it forgets exactly as much as it takes in.

    def __call__(self, x: Node, state: State) -> State:
        hidden, memory = state
        sums = gates(matmul(hidden, self.weights) + x, 4)

        def gate(at: int, memory: Node) -> Node:
            return self.gate(sums[at] + memory * self.peepholes[at] if self.peepholes else sums[at])

        take = gate(0, memory)
        memory = (1 - take if self.is_coupled else gate(2, memory)) * memory + take * self.candidate(sums[3])
        return [gate(1, memory) * self.output(memory), memory]


def recur(cell: Cell, x: Node, state: State, lengths: Node | None, *, reverse: bool) -> tuple[Node, State]:
    """The outputs for `x`, [steps, batch, features], and the last state.

    Beyond its length a sample keeps its state, and its outputs are zero.
    """
    steps, is_active = x.shape[0], None
    if lengths:
        is_active = elementwise("lt", unsqueeze(cast(positions(steps), lengths.dtype), [1, 2]), unsqueeze(lengths, [1]))

    def advance(trip: Extent, state: State) -> Trip:
        step = steps - 1 - trip if reverse else trip
        after = cell(row(x, step), state)
        if is_active:
            mask = row(is_active, step)
            after = [where(mask, new, old) for new, old in zip(after, state, strict=True)]
            return Trip(after, [where(mask, after[0], 0) if is_short(steps) else after[0]])
        return Trip(after, after[:1])

    if is_short(steps):
        rows = []
        for trip in range(steps):
            state, (output,), *_ = advance(trip, state)
            rows.append(unsqueeze(output, [0]))
        return concat(rows[:: -1 if reverse else 1], 0), state
    state, (outputs,) = repeat(steps, state, advance)  # The outputs are then the states, and are stored only once.
    outputs = slice_axis(outputs, 0, None, None, -1 if reverse else 1)
    return where(is_active, outputs, 0) if is_active else outputs, state
