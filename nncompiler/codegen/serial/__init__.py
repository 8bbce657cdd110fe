"""Kernels for scans, sorts and scatters.

Every element of a result has exactly one writer, which reads only what earlier launches wrote. So none of them needs a
barrier or an atomic, and each gives the same bits on every run.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import TypeAlias

from ..ir import Node, Shape, TensorType
from ..ir.expr import Expr, call, literal
from ..ir.graph import Operand
from ..ir.index import Affine, Index, clamp, unravel
from ..ir.ops import Constant, Scan, Scatter, Sort
from ..ir.ops.pointwise import broadcast_index
from ..ir.types import INT32, ceil_div
from ..passes.layout import Order
from .kernel import Jobs
from .opencl import value_type
from .site import Site
from .storage import Buffer, Space, Store, Symbol, Tensor

_WAYS = 16  # Runs that one launch merges. More would mean fewer launches, but more comparisons.

Sink: TypeAlias = Callable[[Index, Expr], Store]


def emit(site: Site, node: Node, order: Order) -> str:
    """Generate the launches for `node`, whose axes lie in `order`, and return the name of their algorithm."""
    match node.op:
        case Scan():
            _scan(site, node, node.op, order)
        case Sort():
            _sort(site, site.operand(node.inputs[0]), node.op, order, site.finish)
        case Scatter():
            _scatter(site, node, node.op, order)
    return type(node.op).__name__.lower()


def _resized(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _launch(site: Site, template: str, how: str, shape: Shape, order: Order, axis: int, **context: object) -> None:
    """One job for each point of `shape`. A template finds its own with `locate`, and its line's others with `along`."""
    extents = [shape[own] for own in order]

    def locate(job: Affine) -> Index:
        index = unravel(job, extents)
        return tuple(index[order.index(own)] for own in range(len(shape)))

    def along(index: Index, position: Affine) -> Index:
        return (*index[:axis], position, *index[axis + 1 :])

    jobs = Jobs.deal(extents, site.target)
    site.launch(template, jobs.grid, template, how, jobs=jobs, axis=axis, locate=locate, along=along, **context)


def _scan(site: Site, node: Node, op: Scan, order: Order) -> None:
    extent, total = node.shape[op.axis], Symbol("total", node.dtype)
    _launch(
        site,
        "scan",
        f"one work-item for each line of {extent}",
        _resized(node.shape, op.axis, 1),
        order,
        op.axis,
        extent=extent,
        type=value_type(node.dtype),
        total=total,
        identity=literal(op.monoid.identity(node.dtype), node.dtype),
        combine=partial(call, op.monoid.value, total),
        x=site.operand(node.inputs[0]),
        finish=site.finish,
    )


def _precedes(op: Sort, a: Expr, b: Expr) -> Expr:
    low, high = (b, a) if op.descending else (a, b)
    is_less = call("lt", low, high)
    return call("or", is_less, call("eq", low, low) & call("ne", high, high)) if a.dtype.kind == "f" else is_less


def _sort(site: Site, x: Operand, op: Sort, order: Order, finish: Sink) -> None:
    """A merge sort of positions, in which no run keeps more than the `op.count` that can still be wanted."""
    extent = x.shape[op.axis]
    key, rival = Symbol("key", x.dtype), Symbol("rival", x.dtype)

    def slots(run: int) -> Shape:
        return _resized(x.shape, op.axis, ceil_div(extent, run) * min(run, op.count))

    def merge(run: int, source: Callable[[Index], Expr], sink: Sink) -> None:
        _launch(
            site,
            "sort",
            f"merging runs of {run}, {_WAYS} at a time, in lines of {extent}",
            slots(run),
            order,
            op.axis,
            extent=extent,
            run=run,
            runs=ceil_div(extent, run),
            ways=_WAYS,
            kept=min(run, op.count),
            merged=min(run * _WAYS, op.count),
            type=value_type(x.dtype),
            key_wins=_precedes(op, key, rival),
            rival_wins=_precedes(op, rival, key),
            origin=Symbol("origin", INT32),
            x=x,
            source=source,
            sink=sink,
        )

    run = 1
    source: Callable[[Index], Expr] = itemgetter(op.axis)  # A run of one holds its own position.
    while run * _WAYS < extent:
        positions = _positions(slots(run * _WAYS), order)
        merge(run, source, positions.store)
        run, source = run * _WAYS, positions.load
    merge(run, source, finish)


def _positions(shape: Shape, order: Order) -> Tensor:
    return Tensor.over(Buffer(Space.ARENA, TensorType(INT32, shape)), order)


def _scatter(site: Site, node: Node, op: Scatter, order: Order) -> None:
    """Sort the indices, so that the updates to each position lie together and can be found by bisection."""
    x, indices, updates = map(site.operand, node.inputs)
    count, total = indices.shape[op.axis], Symbol("total", node.dtype)
    sort = Sort(op.axis, count)
    if isinstance(node.inputs[1].op, Constant):
        ranked = site.packed(node.inputs[1], sort)
    else:
        ranked = _positions(indices.shape, order)
        _sort(site, indices, sort, order, ranked.store)

    def unsorted(index: Index) -> Index:
        """Where the update lies that comes at `index` in sorted order."""
        position = clamp(ranked.load(broadcast_index(index, indices.shape)), count)
        return (*index[: op.axis], position, *index[op.axis + 1 :])

    bounds = _positions(_resized(indices.shape, op.axis, node.shape[op.axis] + 1), order)
    _launch(
        site,
        "scatter_bounds",
        f"each position bisects {count} sorted indices",
        bounds.shape,
        order,
        op.axis,
        count=count,
        type=value_type(indices.dtype),
        destination=lambda index: indices(unsorted(index)),
        low=Symbol("low", INT32),
        sink=bounds.store,
    )
    _launch(
        site,
        "scatter",
        "each element combines its own updates, in their order",
        node.shape,
        order,
        op.axis,
        count=count,
        type=value_type(node.dtype),
        total=total,
        combine=partial(call, op.monoid.value, total) if op.monoid else lambda value: value,
        x=x,
        bound=lambda index: bounds.load(broadcast_index(index, bounds.shape)),
        update=lambda index: updates(unsorted(index)),
        finish=site.finish,
    )
