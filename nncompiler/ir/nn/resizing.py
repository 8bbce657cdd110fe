"""Resampling, one axis at a time, as gathers with constant indices and weights.

A caller says where in the input each output lies, as a fractional position, and picks a filter.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from math import ceil
from operator import add

import numpy as np

from ..build import constant, gather
from ..graph import Node
from ..types import INT32, Array
from .operands import real_valued
from .statistics import along


@dataclass(frozen=True)
class Filter:
    """`weight` maps a distance to its share of the result, and is zero from `radius` on."""

    radius: float
    weight: Callable[[Array], Array]

    def stretch(self, factor: float) -> "Filter":
        """A wider filter, which keeps a shrinking axis from aliasing."""
        return Filter(self.radius * factor, lambda distance: self.weight(distance / factor))


LINEAR = Filter(1, lambda distance: np.maximum(1 - distance, 0))


def cubic(a: float) -> Filter:
    """Keys' cubic convolution, whose slope at distance 1 is `a`."""

    def weight(distance: Array) -> Array:
        near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
        far = a * (distance - 1) * (distance - 2) ** 2
        return np.where(distance < 1, near, np.where(distance < 2, far, 0))

    return Filter(2, weight)


def sample(x: Node, axis: int, indices: Array) -> Node:
    """The slices of `x` at whole-numbered `indices`. One that is out of range takes the nearest end."""
    return gather(x, constant(indices.clip(0, x.shape[axis] - 1), INT32), axis)


def repeat(x: Node, factors: Sequence[int]) -> Node:
    """Repeat each element along the last axes, which enlarges an image by nearest neighbours."""
    for axis, factor in enumerate(factors, x.rank - len(factors)):
        x = x if factor == 1 else sample(x, axis, np.arange(x.shape[axis] * factor) // factor)
    return x


@real_valued
def interpolate(x: Node, axes: Mapping[int, tuple[Array, Filter]], *, exclude_outside: bool = False) -> Node:
    """Filter `x` at fractional positions along each axis. Taps beyond an end repeat it, or are excluded."""
    for axis, (positions, filter) in axes.items():
        reach = ceil(filter.radius)
        taps = np.add.outer(np.arange(1 - reach, 1 + reach), np.floor(positions))
        weights = filter.weight(abs(taps - positions))
        if exclude_outside:
            weights *= (taps >= 0) & (taps < x.shape[axis])
        sums = weights.sum(axis=0)
        weights /= np.where(sums == 0, 1, sums)
        pairs = zip(taps, weights, strict=True)
        x = fold(add, [sample(x, axis, tap) * along(weight, axis, x.rank, x.dtype) for tap, weight in pairs])
    return x
