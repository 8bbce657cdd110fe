"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ....ir import Node, build, nn, require
from ....ir.nn import recurrent
from ....ir.nn.recurrent import Activation, Cell
from ....ir.types import format_shape
from .arguments import Table, choose, counted
from .signatures import forwards_to

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _tanh(x: Node) -> Node:
    return build.elementwise("tanh", x)


# Each with the defaults of its alpha and its beta, as far as it has those.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], Sequence[float | None]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, [1, 0]),
    "elu": (nn.elu, [1]),
    "hardsigmoid": (nn.hard_sigmoid, [0.2, 0.5]),
    "leakyrelu": (nn.leaky_relu, [0.01]),
    "relu": (nn.relu, []),
    "scaledtanh": (lambda x, alpha, beta: _tanh(x * beta) * alpha, [None, None]),
    "sigmoid": (nn.sigmoid, []),
    "softplus": (nn.softplus, []),
    "softsign": (nn.softsign, []),
    "tanh": (_tanh, []),
    "thresholdedrelu": (nn.thresholded_relu, [1]),
}


def _activation(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    """It takes the next alpha and the next beta only if it needs them."""
    function, defaults = choose("activation", name.lower(), _ACTIVATIONS)
    values = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
    require(None not in values, f"activation {name!r} needs an alpha and a beta")
    return lambda x: function(x, *values)


class Direction(NamedTuple):
    """The parameters of one direction, with gates along the last axis."""

    number: int
    weights: Node
    input_bias: Node
    state_bias: Node
    activations: Sequence[Activation]
    clip: float | None

    def clipped(self, at: int) -> Activation:
        activation, bound = self.activations[at], self.clip
        return activation if bound is None else lambda x: activation(nn.clip(x, -bound, bound))


def _expect(name: str, x: Node, *shape: int) -> Node:
    return build.expect(x, shape, f"its {name!r} must have shape {format_shape(shape)}, not {format_shape(x.shape)}")


def _part(x: Node, number: int, axis: int = 0) -> Node:
    return nn.widen(build.squeeze(build.slice_axis(x, axis, number, number + 1), [axis]))


@dataclass(frozen=True)
class Recurrence:
    """What the three operators have in common: their first inputs, and most of their attributes."""

    x: Node
    w: Node
    r: Node
    bias: Node | None
    lengths: Node | None
    _: KW_ONLY
    direction: str
    hidden_size: int | None = None
    layout: int = 0  # The axis that steps lie along. The batch takes the other of the first two.
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None

    def run(
        self,
        gates: int,
        usual_activations: list[str],
        initial: Sequence[Node | None],
        make_cell: Callable[[Direction], tuple[Cell, Node]],
    ) -> list[Node]:
        """All outputs and each part of the last state. `make_cell` also gives the bias that joins the cell's input."""
        reversals = choose("direction", self.direction, _IS_REVERSED)
        require(self.x.rank == self.r.rank == 3 and self.layout in (0, 1), "X and R must have rank 3, in layout 0 or 1")
        x = build.move_axis(nn.widen(self.x), self.layout, 0)
        (steps, batch, features), count, size = x.shape, len(reversals), self.hidden_size or self.r.shape[2]
        require(steps, "the sequence is empty")
        w = _expect("W", self.w, count, gates * size, features)
        r = _expect("R", self.r, count, gates * size, size)
        biases = self.bias and _expect("B", self.bias, count, 2 * gates * size)
        lengths = self.lengths and _expect("sequence_lens", self.lengths, batch)
        leading = (batch, count) if self.layout else (count, batch)
        initial = [state and _expect("initial state", state, *leading, size) for state in initial]

        zero = build.constant(0, x.dtype)
        results = []
        for direction, reverse in zip(self._directions(r, biases, usual_activations), reversals, strict=True):
            (cell, bias), number = make_cell(direction), direction.number
            projected = build.matmul(x, build.transpose(_part(w, number), (1, 0))) + bias
            start = [_part(s, number, self.layout) if s else build.broadcast(zero, (batch, size)) for s in initial]
            outputs, last = recurrent.recur(cell, projected, start, lengths, reverse=reverse)
            results.append([build.unsqueeze(outputs, [1]), *(build.unsqueeze(part, [0]) for part in last)])
        joined = (build.cast(build.concat(parts, -3), self.x.dtype) for parts in zip(*results, strict=True))
        return [build.move_axis(result, -2, 0) if self.layout else result for result in joined]

    def _directions(self, r: Node, bias: Node | None, usual: list[str]) -> Iterator[Direction]:
        count = r.shape[0]
        names = self.activations or usual * count
        if len(usual) == 1 and len(names) == 2:  # RNN's default lists two, whatever its direction.
            names = names[:count]
        parameters = [iter(self.activation_alpha), iter(self.activation_beta)]
        functions = [_activation(name, parameters) for name in counted(names, len(usual) * count, "activations")]
        bias = bias or build.constant(np.zeros((count, 2 * r.shape[1]), self.x.dtype))
        for number in range(count):
            input_bias, state_bias = recurrent.gates(_part(bias, number), 2)
            own = functions[number * len(usual) : (number + 1) * len(usual)]
            weights = build.transpose(_part(r, number), (1, 0))
            yield Direction(number, weights, input_bias, state_bias, own, self.clip)


@forwards_to(Recurrence)
def rnn(
    x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None, h: Node | None = None, **common: Any
) -> list[Node]:
    def make_cell(own: Direction) -> tuple[Cell, Node]:
        return recurrent.ElmanCell(own.weights, own.clipped(0)), own.input_bias + own.state_bias

    return Recurrence(x, w, r, b, lengths, **common).run(1, ["Tanh"], [h], make_cell)


@forwards_to(Recurrence)
def gru(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    lengths: Node | None = None,
    h: Node | None = None,
    *,
    linear_before_reset: int,
    **common: Any,
) -> list[Node]:
    def make_cell(own: Direction) -> tuple[Cell, Node]:
        size = own.weights.shape[0]
        of_gates = partial(build.slice_axis, axis=-1, start=0, stop=2 * size)
        of_candidate = partial(build.slice_axis, axis=-1, start=2 * size, stop=None)
        weights = of_gates(own.weights), of_candidate(own.weights), of_candidate(own.state_bias)
        cell = recurrent.GruCell(*weights, own.clipped(0), own.clipped(1), bool(linear_before_reset))
        return cell, own.input_bias + build.pad(of_gates(own.state_bias), [(0, size)])

    return Recurrence(x, w, r, b, lengths, **common).run(3, ["Sigmoid", "Tanh"], [h], make_cell)


@forwards_to(Recurrence)
def lstm(
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    lengths: Node | None = None,
    h: Node | None = None,
    c: Node | None = None,
    p: Node | None = None,
    *,
    input_forget: int,
    before_product: Activation = lambda hidden: hidden,
    **common: Any,
) -> list[Node]:
    def make_cell(own: Direction) -> tuple[Cell, Node]:
        peepholes = recurrent.gates(_part(_expect("P", p, r.shape[0], 3 * r.shape[2]), own.number), 3) if p else []
        activations = own.clipped(0), own.clipped(1), own.activations[2]
        cell = recurrent.LstmCell(own.weights, peepholes, *activations, bool(input_forget))
        return lambda x, state: cell(x, [before_product(state[0]), state[1]]), own.input_bias + own.state_bias

    return Recurrence(x, w, r, b, lengths, **common).run(4, ["Sigmoid", "Tanh", "Tanh"], [h, c], make_cell)


OPERATORS: Table = {"GRU": gru, "LSTM": lstm, "RNN": rnn}
