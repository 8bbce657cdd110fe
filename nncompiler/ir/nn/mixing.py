"""Sparse linear maps along one axis, known in advance: adaptive pooling, and the gradients of pooling and resizing."""

from dataclasses import dataclass
from functools import reduce as fold
from operator import add

import numpy as np

from ..build import constant, gather, reduce, reshape, where
from ..graph import Node
from ..scalar import Monoid
from ..types import INT32, Array
from .operands import real_valued

_MOST_UNROLLED = 6


@dataclass(frozen=True)
class Mixing:
    """Output `targets[i]` gains input `sources[i]` times `weights[i]`."""

    targets: Array
    sources: Array
    weights: Array
    outputs: int
    inputs: int

    @classmethod
    def of_ranges(cls, starts: Array, stops: Array, weights: Array, inputs: int) -> "Mixing":
        """Each output is the sum of a range of inputs, times its weight."""
        targets = np.repeat(np.arange(len(starts)), stops - starts)
        return cls(targets, starts[targets] + _places_among_equals(targets), weights[targets], len(starts), inputs)

    @classmethod
    def of_copies(cls, sources: Array, inputs: int) -> "Mixing":
        return cls(np.arange(len(sources)), sources, np.ones(len(sources)), len(sources), inputs)

    @property
    def adjoint(self) -> "Mixing":
        return Mixing(self.sources, self.targets, self.weights, self.inputs, self.outputs)

    def tables(self) -> tuple[Array, Array]:
        """Sources and weights as [outputs, taps]. A tap that an output lacks has a weight of zero."""
        order = np.argsort(self.targets, stable=True)
        places = self.targets[order], _places_among_equals(self.targets[order])
        shape = self.outputs, places[1].max(initial=0) + 1
        sources, weights = np.zeros(shape, INT32), np.zeros(shape)
        sources[places], weights[places] = self.sources[order], self.weights[order]
        return sources, weights


def _places_among_equals(ascending: Array) -> Array:
    return np.asarray(np.arange(len(ascending)) - np.searchsorted(ascending, ascending))


@real_valued
def mix(x: Node, axis: int, mixing: Mixing) -> Node:
    def term(sources: Array, weights: Array) -> Node:
        shape = (*weights.shape, *(1 for _ in x.shape[axis + 1 :]))
        taken = gather(x, constant(sources), axis)
        if not weights.all():  # Multiplying by zero would not keep an infinity out.
            taken = where(reshape(constant(weights != 0), shape), taken, 0)
        return taken if np.isin(weights, (0, 1)).all() else taken * reshape(constant(weights, x.dtype), shape)

    sources, weights = mixing.tables()
    if sources.shape[1] > _MOST_UNROLLED:
        return reduce(Monoid.SUM, term(sources, weights), [axis + 1], keepdims=False)
    return fold(add, map(term, sources.T, weights.T))
