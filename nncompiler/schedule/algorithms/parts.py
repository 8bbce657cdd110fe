"""The sums of a filter gradient are few and very long, so they are taken in parts and added up afterwards.

That gives every compute unit a share, keeps each part's operands in the cache, and keeps rounding errors small.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import gcd, log, prod
from typing import TypeAlias

from ...ir import Monoid, Node
from ...ir.expr import Expr, Fold, literal
from ...ir.index import Affine, Index, atoms, variable, variables
from ...ir.ops import FilterGradient
from ...ir.sizes import is_live, typical
from ...ir.types import arithmetic_dtype
from ..builder import KernelBuilder
from ..layout import Order
from ..storage import Store

Sink: TypeAlias = Callable[[Affine, Index, Expr], Store]  # Takes a part, a position in the result, and its sum.

_BEST_LENGTH, _SHORTEST = 768, 128
_MOST_PARTIAL_SUMS = 1 << 24
_FILTERS_TOGETHER = 16


def count_parts(node: Node) -> int:
    """A part is a whole number of lines: runs along the last axis of the second input.

    Where the batch is live, each sample has parts of its own, if it is large enough.
    """
    if not isinstance(node.op, FilterGradient) or is_live(*node.inputs[1].shape[1:]):
        return 1
    samples, _, *image = node.inputs[1].shape
    runs, terms = (samples, prod(image)) if is_live(samples) else (1, samples * prod(image))
    lines, most = terms // image[-1], _MOST_PARTIAL_SUMS // (node.size * typical(runs))
    choices = [n for n in range(1, min(lines, most) + 1) if lines % n == 0]
    if not choices or (is_live(samples) and terms < _SHORTEST):
        return 1
    return runs * min(choices, key=lambda n: abs(log(terms / n / _BEST_LENGTH)))


def count_even_parts(node: Node) -> int:
    """Of a filter gradient whose parts may end anywhere."""
    terms = typical(node.inputs[1].size // node.shape[0])
    return max(min(terms // _BEST_LENGTH, _MOST_PARTIAL_SUMS // node.size), 1)


def filters_last(rank: int) -> Order:
    return (*range(2, rank), 1, 0)


@contextmanager
def summing_parts(builder: KernelBuilder, node: Node, parts: int) -> Iterator[Sink]:
    """Where the launches added inside put their sums. One more launch adds up the parts, if there are several.

    It is added for a single part too if filters lie far apart in the result. It then writes a few of them from end to
    end, where a product would come back to each cache line once for each tap.
    """
    filter, *rest = variables("i", node.shape)
    is_scattered = isinstance(node.op, FilterGradient) and _is_strided(builder.fresh(), (filter, *rest))
    if parts == 1 and not is_scattered:
        yield lambda _, index, value: builder.finish(index, value)
        return
    dtype = arithmetic_dtype(node.dtype)
    sums = builder.scratch((parts, *node.shape), (0, *(axis + 1 for axis in filters_last(node.rank))), dtype)
    yield lambda part, index, value: sums.store((part, *index), value)
    width = gcd(node.shape[0], _FILTERS_TOGETHER) if is_scattered else node.shape[0]
    block, member, part = variable("block", node.shape[0] // width), variable("member", width), variable("r", parts)
    index = block * width + member, *rest
    total = Fold(Monoid.SUM, atoms([part]), sums.load((part, *index)), dtype)
    builder.loop("add_parts", (block, *rest, member), builder.finish(index, total))


def _is_strided(builder: KernelBuilder, index: Index) -> bool:
    address = builder.finish(index, literal(0, builder.group.epilogue[0].dtype)).offset
    return any(address.stride(atom) != 1 for atom in atoms(index[:1]))
