"""Scatters, turned inside out so that each element of the result has one writer."""

from functools import partial

from ...ir import Node
from ...ir.expr import call
from ...ir.index import Index, clamp
from ...ir.ops import Constant, Scatter, Sort
from ...ir.ops.pointwise import broadcast_index
from ...ir.types import INT32, replaced
from ..storage import Symbol
from .common import SerialBuilder
from .sorting import sort


def scatter(builder: SerialBuilder, node: Node, op: Scatter) -> None:
    """Sort the indices, so that the updates to each position lie together and can be found by bisection."""
    x, indices, updates = map(builder.group.operand, node.inputs)
    count, total = indices.shape[op.axis], Symbol("total", node.dtype)
    ascending = Sort(op.axis, count)
    if isinstance(node.inputs[1].op, Constant):
        ranked = builder.group.packed(node.inputs[1], ascending)
    else:
        ranked = builder.positions(indices.shape)
        sort(builder, indices, ascending, ranked.store)

    def unsorted(index: Index) -> Index:
        """Where the update lies that comes at `index` in sorted order."""
        position = clamp(ranked.load(broadcast_index(index, indices.shape)), count)
        return replaced(index, op.axis, position)

    bounds = builder.positions(replaced(indices.shape, op.axis, node.shape[op.axis] + 1))
    builder.launch(
        "scatter_bounds",
        f"each position bisects {count} sorted indices",
        bounds.shape,
        count=count,
        dtype=indices.dtype,
        destination=lambda index: indices(unsorted(index)),
        low=Symbol("low", INT32),
        sink=bounds.store,
    )
    builder.launch(
        "scatter",
        "each element combines its own updates, in their order",
        node.shape,
        count=count,
        dtype=node.dtype,
        total=total,
        combine=partial(call, op.monoid.value, total) if op.monoid else lambda value: value,
        x=x,
        bound=lambda index: bounds.load(broadcast_index(index, bounds.shape)),
        update=lambda index: updates(unsorted(index)),
    )
