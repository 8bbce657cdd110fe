"""The sums of a filter gradient are few and very long, so they are taken in parts and added up afterwards.

That gives every compute unit a share, keeps each part's operands in the cache, and keeps rounding errors small.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import log
from typing import TypeAlias

from ...ir import Monoid, Node
from ...ir.expr import Expr, Fold
from ...ir.index import Affine, Index, atoms, variable
from ...ir.ops import FilterGradient
from ...ir.types import FLOAT32
from ...passes.layout import Order
from ..site import Site
from ..storage import Store

Sink: TypeAlias = Callable[[Affine, Index, Expr], Store]  # Takes a part, a position in the result, and its sum.

_BEST_LENGTH = 768
_MOST_PARTIAL_SUMS = 1 << 24


def count_parts(node: Node) -> int:
    """A part is a whole number of lines: runs along the last axis of the second input."""
    if not isinstance(node.op, FilterGradient):
        return 1
    gradient = node.inputs[1]
    terms = gradient.size // gradient.shape[1]
    lines = terms // gradient.shape[-1]
    choices = (n for n in range(1, min(lines, _MOST_PARTIAL_SUMS // node.size) + 1) if lines % n == 0)
    return min(choices, key=lambda n: abs(log(terms / n / _BEST_LENGTH)), default=1)


def filters_last(rank: int) -> Order:
    return (*range(2, rank), 1, 0)


@contextmanager
def summing_parts(site: Site, node: Node) -> Iterator[Sink]:
    """Where the launches added inside put their sums. If there are several parts, one more launch adds them up."""
    parts, order = count_parts(node), filters_last(node.rank)
    if parts == 1:
        yield lambda _, index, value: site.finish(index, value)
        return
    sums = site.scratch((parts, *node.shape), (0, *(axis + 1 for axis in order)))
    yield lambda part, index, value: sums.store((part, *index), value)
    each = variable("r", parts)
    site.loop_over_anchor(
        "add_parts", order, lambda at: Fold(Monoid.SUM, atoms([each]), sums.load((each, *at)), FLOAT32)
    )
