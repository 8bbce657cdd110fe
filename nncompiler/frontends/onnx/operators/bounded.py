"""Second lowerings, for tensors whose shapes depend on data.

Only the operators that turn an extent into a value, or a value into an extent, need one. The ordinary lowering of any
other is lifted, by `probing`.
"""

from collections.abc import Sequence
from functools import partial

from ....ir import CompileError, Monoid, Node, build, nn, require
from ....ir.bounded import Bounded, Extent, as_bounded, extents, selection, views
from ....ir.bounded.extents import as_node, high
from ....ir.bounded.sizes import elements_of
from ....ir.bounded.tensor import filled, fitted, shortest, vector
from ....ir.nn import indexing as by_index
from ....ir.types import INT64, Array, replaced
from ..values import Tensor, TensorSequence, tensor
from . import containers, indexing, shapes
from .arguments import Ints, Lowering, counted, distinct_axes, ints, scalar


def _sizes(value: Tensor | Sequence[int] | None, name: str) -> list[Extent]:
    """An argument whose elements are known at compile time, or bounded."""
    if isinstance(value, Tensor) and value.dtype.kind != "f" and (elements := elements_of(value)) is not None:
        return list(elements.flat)
    if isinstance(value, Bounded):
        raise CompileError(f"its {name!r} depends on run-time data, and has no bound")
    return list(ints(value, name))


def _size(value: Tensor | int, name: str) -> Extent:
    return value if isinstance(value, int) else counted(_sizes(value, name), 1, name)[0]


def _fixed(value: Tensor | Sequence[int] | None) -> Ints:
    return tensor(value) if isinstance(value, Bounded) else value


# Shapes


def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Bounded:
    fill = shapes.constant_of_shape(build.constant([], INT64), value=value)
    return views.broadcast(as_bounded(fill), _sizes(shape, "shape"))


def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Bounded:
    step = int(scalar(tensor(delta), "delta"))
    require(start.dtype.kind == "i" and step, "a range whose length depends on run-time data needs integers and a step")
    length = views.steps(_size(start, "start"), _size(limit, "limit"), step)
    offsets = build.cast(extents.positions(length), start.dtype) * step
    return Bounded(offsets + build.reshape(as_bounded(start).node, ()), (length,))


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Bounded:
    """Only a zero that is known at compile time keeps the input's extent."""
    data, target = as_bounded(x), _sizes(shape, "shape")
    if not allowzero:
        require(0 not in target[data.rank :], "its shape keeps an axis that the input does not have")
        target = [extent or data.extents[axis] for axis, extent in enumerate(target)]
    if target.count(-1) == 1:
        target[target.index(-1)] = views.remainder(data.extents, [extent for extent in target if extent != -1])
    return views.reshape(data, target)


def squeeze(x: Tensor, axes: Tensor | Sequence[int] | None = None) -> Bounded:
    data = as_bounded(x)
    dropped = distinct_axes(_fixed(axes), data.rank)
    require(dropped, "with no axes, the rank of its result depends on run-time data")
    is_fit = all(extents.low(data.extents[axis]) <= 1 <= high(data.extents[axis]) for axis in dropped)
    require(is_fit, f"axes {dropped} do not all have an extent of 1")
    return views.reshape(data, [extent for axis, extent in enumerate(data.extents) if axis not in dropped])


def slice_(
    x: Tensor,
    starts: Tensor | Sequence[int],
    ends: Tensor | Sequence[int],
    axes: Tensor | Sequence[int] | None = None,
    steps: Tensor | None = None,
) -> Bounded:
    data, begins = as_bounded(x), _sizes(starts, "starts")
    count = len(begins)
    for axis, start, end, step in zip(
        counted(distinct_axes(range(count) if axes is None else _fixed(axes), x.rank), count, "axes"),
        begins,
        counted(_sizes(ends, "ends"), count, "ends"),
        counted(ints(_fixed(steps), "steps") or [1] * count, count, "steps"),
        strict=True,
    ):
        data = views.slice_axis(data, axis, start, end, step)
    return data


def pad(
    x: Tensor,
    pads: Tensor | Sequence[int],
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Bounded:
    require(mode == "constant", f"a tensor whose shape depends on run-time data cannot be padded in {mode} mode")
    data, padded = as_bounded(x), range(x.rank) if axes is None else distinct_axes(tensor(axes), x.rank)
    amounts = counted(_sizes(pads, "pads"), 2 * len(padded), "pads")
    fill = tensor(value) if isinstance(value, Node | Bounded) else build.constant(value or 0, x.dtype)
    for axis, before, after in zip(padded, amounts, amounts[len(padded) :], strict=False):
        data = views.pad(data, axis, before, after, build.reshape(fill, ()))
    return data


def tile(x: Tensor, repeats: Tensor) -> Bounded:
    data = as_bounded(x)
    pairs = list(zip(counted(_sizes(repeats, "repeats"), x.rank, "repeats"), data.extents, strict=True))
    once = views.reshape(data, [extent for _, own in pairs for extent in (1, own)])
    copies = views.broadcast(once, [extent for pair in pairs for extent in pair])
    return views.reshape(copies, [extents.product(copies.extents[2 * axis : 2 * axis + 2]) for axis in range(x.rank)])


# Reductions


def top_k(x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1) -> Sequence[Bounded]:
    return selection.top_k(as_bounded(x), _size(k, "K"), build.normalize_axis(axis, x.rank), largest=bool(largest))


def _reduced(result: Node, x: Bounded, axes: Sequence[int], keepdims: int) -> Bounded:
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.extents) if keepdims or axis not in axes]
    return Bounded(result if keepdims else build.squeeze(result, axes), tuple(shape))


def arg_extreme(monoid: Monoid, x: Bounded, *, axis: int, keepdims: int, select_last_index: int = 0) -> Bounded:
    """Padding can win only if it ties with every element, and then the last of those is right."""
    axis = build.normalize_axis(axis, x.rank)
    found = nn.arg_extreme(monoid, filled(x, monoid.identity(x.dtype), [axis]), axis, last=bool(select_last_index))
    return _reduced(build.cast(views.nearest(found, x.extents[axis]), INT64), x, [axis], keepdims)


def mean(
    x: Tensor, axes: Tensor | Sequence[int] | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Bounded:
    data = as_bounded(x)
    reduced = build.normalize_axes(ints(_fixed(axes), "axes") or range(0 if noop_with_empty_axes else x.rank), x.rank)
    count = as_node(extents.product(data.extents[axis] for axis in reduced))
    return _reduced(nn.mean(filled(data, 0, reduced), reduced, count), data, reduced, keepdims)


# Indexing. Indices are first resolved against the true extents, and then serve for the padded tensor.


def gather(x: Tensor, indices: Tensor, *, axis: int) -> Bounded:
    data, places, axis = as_bounded(x), as_bounded(indices), build.normalize_axis(axis, x.rank)
    extent = data.extents[axis]
    resolved = places.node if isinstance(extent, int) else views.nearest(places.node, extent)
    gathered = views.unless_empty(by_index.take(data.node, resolved, axis), [extent])
    return Bounded(gathered, data.extents[:axis] + places.extents + data.extents[axis + 1 :])


def _components(tuples: Bounded, shape: Sequence[Extent]) -> list[tuple[Node, Extent]]:
    depth = tuples.extents[-1] if tuples.rank else None
    require(isinstance(depth, int) and 0 < depth <= len(shape), "its indices do not fit its input")
    return [(build.slice_axis(tuples.node, -1, at, at + 1), shape[at]) for at in range(tuples.node.shape[-1])]


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Bounded:
    data, tuples = as_bounded(x), as_bounded(indices)
    require(0 <= batch_dims < min(x.rank, indices.rank), f"it does not have {batch_dims} batch axes")
    for axis in range(batch_dims):
        data, tuples = shortest([data, tuples], [axis, axis])
    parts = _components(tuples, data.extents[batch_dims:])
    resolved = build.concat([views.nearest(*part) for part in parts], -1)
    gathered = views.unless_empty(by_index.gather_slices(data.node, resolved, batch_dims), [n for _, n in parts])
    return Bounded(gathered, tuples.extents[:-1] + data.extents[batch_dims + len(parts) :])


def _corner(indices: Bounded, x: Bounded, axis: int) -> Bounded:
    """Indices for single elements, cut where they reach beyond `x` on another axis."""
    require(indices.rank == x.rank, "its indices do not fit its input")
    return fitted(
        indices.node, replaced(list(map(extents.minimum, indices.extents, x.extents)), axis, indices.extents[axis])
    )


def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Bounded:
    data, axis = as_bounded(x), build.normalize_axis(axis, x.rank)
    places, extent = _corner(as_bounded(indices), data, axis), data.extents[axis]
    gathered = by_index.gather_elements(data.node, views.nearest(places.node, extent), axis)
    return places.holding(views.unless_empty(gathered, [extent]))


def _agreeing(a: Bounded, b: Bounded, rank: int) -> list[Bounded]:
    require(rank <= min(a.rank, b.rank), "its updates do not fit its indices")
    for axis in range(rank):
        a, b = shortest([a, b], [axis, axis])
    return [a, b]


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Bounded:
    data, axis = as_bounded(x), build.normalize_axis(axis, x.rank)
    places, values = _agreeing(_corner(as_bounded(indices), data, axis), as_bounded(updates), x.rank)
    extent = data.extents[axis]
    resolved = filled(places.holding(views.or_dropped(places.node, extent)), high(extent))
    return data.holding(indexing.scatter_elements(data.node, resolved, values.node, axis=axis, reduction=reduction))


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Bounded:
    data = as_bounded(x)
    tuples, values = _agreeing(as_bounded(indices), as_bounded(updates), indices.rank - 1)
    parts = _components(tuples, data.extents)
    resolved = tuples.holding(build.concat([views.or_dropped(*part) for part in parts], -1))
    shape = tuples.extents[:-1] + data.extents[len(parts) :]
    require(len(shape) == values.rank, "its updates do not fit its indices")
    slices = fitted(filled(values, 0), shape).node
    return data.holding(
        indexing.scatter_nd(data.node, filled(resolved, data.node.shape[0]), slices, reduction=reduction)
    )


OPERATORS: dict[str, Lowering] = {
    "ArgMax": partial(arg_extreme, Monoid.MAX),
    "ArgMin": partial(arg_extreme, Monoid.MIN),
    "ConstantOfShape": constant_of_shape,
    "Expand": lambda x, shape: views.broadcast(as_bounded(x), _sizes(shape, "shape")),
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Pad": pad,
    "Range": range_,
    "ReduceMean": mean,
    "Reshape": reshape,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "SequenceConstruct": lambda *items: TensorSequence(tuple(map(tensor, items))),
    "SequenceInsert": lambda sequence, *operands: containers.insert(sequence, *map(tensor, operands)),
    "Shape": lambda x, start=0, end=None: vector(x.extents[start:end]),
    "Size": lambda x: vector([extents.product(x.extents)], ()),
    "Slice": slice_,
    "Squeeze": squeeze,
    "Tile": tile,
    "TopK": top_k,
}
