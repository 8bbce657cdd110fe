"""Recurrent layers, unrolled. A cell gets its input already projected, so that all steps share that one product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..build import concat, elementwise, matmul, slice_axis, squeeze, unsqueeze, where
from ..graph import Node
from .statistics import along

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


def _step_of(x: Node, step: int) -> Node:
    """Steps that differ only in where they slice share their kernels."""
    return squeeze(slice_axis(x, 0, step, step + 1), [0])


def unroll(cell: Cell, x: Node, state: State, lengths: Node | None, *, reverse: bool) -> tuple[Node, State]:
    """The outputs for `x`, [steps, batch, features], and the last state.

    Beyond its length a sample keeps its state, and its outputs are zero.
    """
    outputs, direction = [], -1 if reverse else 1
    activity = lengths and elementwise("lt", along(np.arange(x.shape[0]), 0, 3, lengths.dtype), unsqueeze(lengths, [1]))
    for step in range(x.shape[0])[::direction]:
        after = cell(_step_of(x, step), state)
        output = after[0]
        if activity:
            is_active = _step_of(activity, step)
            after = [where(is_active, new, old) for new, old in zip(after, state, strict=True)]
            output = where(is_active, after[0], 0)
        state = after
        outputs.append(unsqueeze(output, [0]))
    return concat(outputs[::direction], 0), state
