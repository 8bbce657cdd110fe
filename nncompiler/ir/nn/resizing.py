"""Resampling, one axis at a time, as gathers. Where the extents are fixed, their indices and weights fold to constants.

A caller says where in the input each output lies, as a fractional position, and picks a filter.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from math import ceil
from operator import add

from ..build import broadcast, cast, constant, elementwise, gather, positions, reshape, squeeze, unsqueeze, where
from ..graph import Node
from ..ops import Constant
from ..sizes import Extent, is_live, typical
from ..types import FLOAT64, INT32, Array, replaced
from .activations import clip, relu
from .indexing import is_within
from .operands import real_valued
from .statistics import along, total


@dataclass(frozen=True)
class Filter:
    """`weight` maps a distance to its share of the result, and is zero from `reach` on."""

    reach: Extent
    weight: Callable[[Node], Node]

    def stretch(self, factor: Node | float, most: Extent = 0) -> "Filter":
        """A wider filter, which keeps a shrinking axis from aliasing. A factor that is a node is at `most` so large."""
        if isinstance(factor, Node):
            return Filter(self.reach * most, lambda distance: self.weight(distance / cast(factor, distance.dtype)))
        return Filter(ceil(self.reach * factor), lambda distance: self.weight(distance / factor))


LINEAR = Filter(1, lambda distance: relu(1 - distance))


def cubic(a: float) -> Filter:
    """Keys' cubic convolution, whose slope at distance 1 is `a`."""

    def weight(distance: Node) -> Node:
        near = (distance - 1) * (distance * distance * (a + 2) - distance - 1)
        far = (distance - 1) * a * ((distance - 2) * (distance - 2))
        return where(elementwise("lt", distance, 1), near, where(elementwise("lt", distance, 2), far, 0))

    return Filter(2, weight)


def _as_node(values: Node | Array) -> Node:
    return values if isinstance(values, Node) else constant(values)


def sample(x: Node, axis: int, indices: Node | Array) -> Node:
    """The slices of `x` at whole-numbered `indices`. One that is out of range takes the nearest end."""
    return gather(x, cast(clip(_as_node(indices), 0, x.shape[axis] - 1), INT32), axis)


def repeat(x: Node, factors: Sequence[int]) -> Node:
    """Repeat each element along the last axes, which enlarges an image by nearest neighbours."""
    for axis, factor in enumerate(factors, x.rank - len(factors)):
        size = x.shape[axis] * factor
        if is_live(size):
            copies = broadcast(unsqueeze(x, [axis + 1]), replaced((1,) * (x.rank + 1), axis + 1, factor))
            x = x if factor == 1 else reshape(copies, replaced(x.shape, axis, size))
        elif factor != 1:
            x = sample(x, axis, positions(size) / factor)
    return x


def _interpolate(x: Node, axis: int, places: Node, filter: Filter, exclude_outside: bool) -> Node:
    """The taps are unrolled, unless their number is live."""
    if x.shape[axis] == 1 and not exclude_outside:  # Every tap is the one element, and their shares add up to 1.
        return broadcast(x, replaced(x.shape, axis, places.size))
    places = cast(places, FLOAT64 if isinstance(places.op, Constant) else x.dtype)  # Not every device has float64.
    below = elementwise("floor", places)

    def weight(tap: Node) -> Node:
        share = filter.weight(elementwise("abs", tap - places))
        return share * cast(is_within(tap, x.shape[axis]), share.dtype) if exclude_outside else share

    def normalized(share: Node, whole: Node) -> Node:
        return cast(share / where(elementwise("eq", whole, 0), 1, whole), x.dtype)

    if is_live(filter.reach):
        table = below + along(positions(2 * filter.reach) + (1 - filter.reach), 0, 2, places.dtype)
        shares = normalized(shares := weight(table), total(shares, [0]))
        terms = sample(x, axis, table) * reshape(shares, table.shape + (1,) * (x.rank - 1 - axis))
        return squeeze(total(terms, [axis]), [axis])
    weights = {tap: weight(tap) for tap in (below + offset for offset in range(1 - filter.reach, 1 + filter.reach))}
    whole = fold(add, weights.values())
    return fold(
        add, [sample(x, axis, tap) * along(normalized(w, whole), axis, x.rank, x.dtype) for tap, w in weights.items()]
    )


@real_valued
def interpolate(x: Node, axes: Mapping[int, tuple[Node | Array, Filter]], *, exclude_outside: bool = False) -> Node:
    """Filter `x` at fractional positions along each axis. Taps beyond an end repeat it, or are excluded.

    Only along the last axis do neighbours have different taps, so that is filtered while the tensor is smallest.
    """
    grows = all(typical(places.size) >= typical(x.shape[axis]) for axis, (places, _) in axes.items())
    for axis in sorted(axes, reverse=grows):
        places, filter = axes[axis]
        x = _interpolate(x, axis, _as_node(places), filter, exclude_outside)
    return x
