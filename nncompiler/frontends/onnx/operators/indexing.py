"""Gathers, scatters, sorts and running totals."""

from collections.abc import Callable
from functools import partial

from ....ir import Monoid, Node, build, nn, require
from ....ir.build import cast, elementwise, where
from ....ir.nn import indexing
from ....ir.sizes import high, low
from ....ir.types import BOOL, INT32, INT64, format_shape, replaced
from ..tensors import element_type
from .arguments import EXTENT_LIMIT, Table, choose, integer, scalar

_REDUCTIONS = {"none": None, "add": Monoid.SUM, "mul": Monoid.PRODUCT, "max": Monoid.MAX, "min": Monoid.MIN}
_LOGICAL = {Monoid.SUM: Monoid.MAX, Monoid.PRODUCT: Monoid.MIN}


def _scattered(scatter: Callable[[Node, Node, Monoid | None], Node], x: Node, updates: Node, reduction: str) -> Node:
    monoid = choose("reduction", reduction, {**_REDUCTIONS, "mean": Monoid.SUM})
    if reduction != "mean":
        return scatter(x, updates, _LOGICAL.get(monoid, monoid) if monoid and x.dtype == BOOL else monoid)
    require(x.dtype != BOOL, "there is no mean of bool")
    wide = nn.widen(x) if x.dtype.kind == "f" else cast(x, x.dtype.kind + "8")
    total = scatter(wide, cast(updates, wide.dtype), monoid)
    one = build.constant(1, INT32)
    count = cast(scatter(build.broadcast(one, x.shape), build.broadcast(one, updates.shape), monoid), wide.dtype)
    if x.dtype.kind == "i":  # The mean rounds down, and division towards zero.
        return cast(total / count - cast(elementwise("lt", elementwise("rem", total, count), 0), wide.dtype), x.dtype)
    return cast(total / count, x.dtype)


def scatter_elements(x: Node, indices: Node, updates: Node, *, axis: int, reduction: str = "none") -> Node:
    return _scattered(lambda y, new, how: indexing.scatter_elements(y, indices, new, axis, how), x, updates, reduction)


def scatter_nd(x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return _scattered(lambda y, new, how: indexing.scatter_slices(y, indices, new, how), x, updates, reduction)


def tensor_scatter(cache: Node, update: Node, starts: Node | None = None, *, axis: int, mode: str) -> Node:
    """No two updates meet, so each position can work out which of them is its own."""
    axis = build.normalize_axis(axis, cache.rank)
    mismatch = f"update {format_shape(update.shape)} does not fit cache {format_shape(cache.shape)} on axis {axis}"
    require(axis > 0 and update.rank == cache.rank, mismatch)
    extent, count = cache.shape[axis], update.shape[axis]
    update = build.expect(update, replaced(cache.shape, axis, count), mismatch)
    cache = build.provided(cache, extent - count, mismatch)
    if not update.size:
        return cache
    update = build.pad(update, replaced([(0, 0)] * cache.rank, axis, (0, int(low(count) <= 0))))  # Never empty.
    offset = cast(nn.positions(cache, axis), INT64)
    offset = offset if starts is None else offset - indexing.per_sample(starts, cache, 0)
    if choose("mode", mode, {"linear": False, "circular": True}):
        offset = indexing.from_front(elementwise("rem", offset, extent), extent)
    is_new = indexing.is_within(offset, count)
    return where(is_new, build.take_along(update, cast(where(is_new, offset, 0), INT32), axis), cache)


def one_hot(indices: Node, depth: Node, values: Node, *, axis: int, from_end: bool = True) -> Node:
    count = scalar(depth, "depth").item()
    require(1 <= high(count) < EXTENT_LIMIT, f"a depth of {count} is out of range")
    values = build.expect(values, [2], f"its 'values' must be a pair, not of shape {format_shape(values.shape)}")
    classes, count = cast(indices, INT64), integer(depth, "depth")
    is_hot = indexing.one_hot(indexing.from_front(classes, count) if from_end else classes, count, axis)
    return where(is_hot, build.slice_axis(values, 0, 1, 2), build.slice_axis(values, 0, 0, 1))


def trilu(x: Node, k: Node | None = None, *, upper: int) -> Node:
    require(x.rank >= 2, f"the input must have rank 2 or more, not {x.rank}")
    edge, diagonals = 0 if k is None else build.reshape(k, ()), indexing.diagonals(x.shape[-2:])
    return where(elementwise("le", edge, diagonals) if upper else elementwise("le", diagonals, edge), x, 0)


def eye_like(x: Node, *, k: int, dtype: int | None = None) -> Node:
    require(x.rank == 2, f"the input must have rank 2, not {x.rank}")
    return cast(elementwise("eq", indexing.diagonals(x.shape), k), x.dtype if dtype is None else element_type(dtype))


def reverse_sequence(x: Node, lengths: Node, *, batch_axis: int, time_axis: int) -> Node:
    require(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "batch and time must be the first two axes")
    return indexing.reverse_prefixes(x, indexing.per_sample(lengths, x, batch_axis), time_axis)


def cumulative(monoid: Monoid, x: Node, axis: Node, *, exclusive: int, reverse: int) -> Node:
    return indexing.cumulative(monoid, x, int(scalar(axis, "axis")), exclusive=bool(exclusive), reverse=bool(reverse))


def top_k(x: Node, k: Node | int, *, axis: int, largest: int = 1) -> list[Node]:
    positions = build.argsort(x, axis, integer(k, "K") if isinstance(k, Node) else k, descending=bool(largest))
    return [build.take_along(x, positions, axis), cast(positions, INT64)]


OPERATORS: Table = {
    "CumProd": partial(cumulative, Monoid.PRODUCT),
    "CumSum": partial(cumulative, Monoid.SUM),
    "EyeLike": eye_like,
    "Gather": indexing.take,
    "GatherElements": indexing.gather_elements,
    "GatherND": lambda x, indices, batch_dims=0: indexing.gather_slices(x, indices, batch_dims),
    "OneHot": {9: partial(one_hot, from_end=False), 11: one_hot},
    "ReverseSequence": reverse_sequence,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "TensorScatter": tensor_scatter,
    "TopK": top_k,
    "Trilu": trilu,
}
