"""Scatters in which each element of the result has one writer, which takes its updates in their order."""

from functools import partial
from math import prod

from ...ir import Node
from ...ir.expr import TRUE, Expr, call
from ...ir.index import Index, clamp, variables
from ...ir.ops import Constant, Scatter, Sort
from ...ir.ops.pointwise import broadcast_index
from ...ir.sizes import high, typical
from ...ir.types import INT32, arithmetic_dtype, ceil_div, replaced
from ..storage import Store, Symbol, load
from .common import SerialBuilder, enough_lines
from .sorting import sort

_SHORTEST_SHARED_ROW = 32  # Threads that share out rows each test every index, which a row must be long enough to hide.
_SHORT_LINE = 32  # Updates that a GPU's work-item makes in about the time of the launches that would sort them.


def scatter(builder: SerialBuilder, node: Node, op: Scatter) -> None:
    """A GPU follows the definition too if there are lines enough to keep it busy, or if they are short."""
    target, updates = builder.group.target, node.inputs[2]
    count, lines = updates.shape[op.axis], typical(prod(replaced(updates.shape, op.axis, 1)))
    is_parallel = high(count) <= _SHORT_LINE or lines >= enough_lines(target)
    in_order = target.is_cpu or (is_parallel and not isinstance(node.inputs[1].op, Constant))
    (_in_order if in_order else _inside_out)(builder, node, op)


def _in_order(builder: SerialBuilder, node: Node, op: Scatter) -> None:
    """Copy the first input, and update the copy. It is the result itself, unless an epilogue or a rounding follows."""
    group, dtype, index = builder.group, arithmetic_dtype(node.dtype), variables("i", node.shape)
    x, indices, updates = map(group.operand, node.inputs)
    rows, unfinished = tuple(index[axis] for axis in builder.order), Symbol("total", dtype)
    finished = group.finish(index, unfinished)
    is_final = finished.value is unfinished and finished.buffer.type.dtype == dtype
    put = group.finish if is_final else group.scratch(node.shape, builder.order, dtype).store

    def get(at: Index) -> Expr:
        place = put(at, unfinished)
        return load(place.buffer, place.offset, TRUE)

    def update(at: Index, source: Index) -> Store:
        return put(at, call(op.monoid.value, get(at), updates(source)) if op.monoid else updates(source))

    group.loop("copy", rows, put(index, x(index)))
    columns, extent = prod(node.shape[axis] for axis in builder.inner), node.shape[op.axis]
    moves_rows = all(indices.shape[axis] == 1 for axis in builder.inner)
    shares_rows = group.target.is_cpu and moves_rows and typical(columns) >= _SHORTEST_SHARED_ROW
    parts = builder.threads_for_each(node.shape) if shares_rows else 1
    builder.launch_columns(
        "scatter_in_order",
        f"{indices.shape[op.axis]} updates in their order",
        node.shape,
        builder.vector_width(node) if moves_rows else 1,
        high(columns),
        parts=parts,
        share=ceil_div(extent, parts),
        extent=extent,
        count=indices.shape[op.axis],
        moves_rows=moves_rows,
        destination=lambda at: indices(broadcast_index(at, indices.shape)),
        update=update,
    )
    if not is_final:
        group.loop("finish", rows, group.finish(index, get(index)))


def _inside_out(builder: SerialBuilder, node: Node, op: Scatter) -> None:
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
        combine=op.monoid and partial(call, op.monoid.value, total),
        x=x,
        bound=lambda index: bounds.load(broadcast_index(index, bounds.shape)),
        update=lambda index: updates(unsorted(index)),
    )
