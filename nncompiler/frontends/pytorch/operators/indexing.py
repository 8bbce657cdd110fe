"""Reading and writing at positions that are tensors. As in PyTorch, one that is out of range is an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Self

from ....ir import Monoid, Node, Shape, build, nn, require
from ....ir.build import elementwise
from ....ir.nn.indexing import from_front, gather_elements, scatter_elements
from ....ir.nn.mixing import Mixing, mix
from ....ir.ops import Constant
from ....ir.ops.pointwise import broadcast_shape
from ....ir.sizes import high, is_live
from ....ir.types import BOOL, INT32
from .call import Call, Table, Value, filled, tensor

_FEW_ROWS = 4
_MONOIDS = {"sum": Monoid.SUM, "add": Monoid.SUM, "mean": Monoid.SUM, "amax": Monoid.MAX, "amin": Monoid.MIN}
_MONOIDS |= {"prod": Monoid.PRODUCT, "multiply": Monoid.PRODUCT}


def _checked(index: Node, extent: int, call: Call, *, wraps: bool = False) -> Node:
    require(index.dtype.kind == "i", "a mask selects a number of elements that depends on data: use torch.where")
    is_inside = elementwise("and", elementwise("le", -extent if wraps else 0, index), elementwise("lt", index, extent))
    call.check(is_inside, IndexError, "an index is out of range" + f" for an axis of {extent}" * (not is_live(extent)))
    return index


def _with_axis(x: Node) -> Node:
    """PyTorch lets a scalar be indexed as a vector."""
    return x if x.rank else build.unsqueeze(x, [0])


def embedding(weights: Node, indices: Node, *_: object, call: Call) -> Node:
    return build.gather(weights, _checked(indices, weights.shape[0], call), 0)


def embedding_backward(gradient: Node, indices: Node, rows: int, padding: int, scale_by_frequency: bool) -> Node:
    """A scatter drops an update whose index is negative."""
    targets = build.reshape(build.where(elementwise("eq", indices, padding), -1, indices), (indices.size, 1))

    def added(updates: Node) -> Node:
        if high(rows) <= _FEW_ROWS:  # A scatter would take each row's many updates in turn.
            is_own = elementwise("eq", targets, nn.along(build.positions(rows), 0, 3, targets.dtype))
            return build.reduce(Monoid.SUM, build.where(is_own, updates, 0), [1], keepdims=False)
        return build.scatter(filled((rows, updates.shape[1]), 0, updates.dtype), targets, updates, 0, Monoid.SUM)

    total = added(build.reshape(gradient, (indices.size, gradient.shape[-1])))
    return total / nn.clip(added(filled(targets.shape, 1, total.dtype)), 1, None) if scale_by_frequency else total


def index_select(x: Node, dim: int, index: Node, *, call: Call) -> Node:
    source = _with_axis(x)
    taken = build.gather(source, _checked(_with_axis(index), source.shape[dim], call), dim)
    return taken if x.rank else build.reshape(taken, ())


def gather(x: Node, dim: int, index: Node, *, call: Call, sparse_grad: bool = False) -> Node:
    if not index.size:
        return filled(index.shape, 0, x.dtype)
    x = _with_axis(x)
    return build.reshape(gather_elements(x, _checked(_with_axis(index), x.shape[dim], call), dim), index.shape)


def scatter(x: Node, dim: int, index: Node, source: Value, *, call: Call, reduce: str | None = None) -> Node:
    if not index.size:
        return x
    target, index, source = _with_axis(x), _with_axis(index), tensor(source, x.dtype)
    updates = nn.crop(source, index.shape, [0] * index.rank) if source.rank else build.broadcast(source, index.shape)
    monoid = _MONOIDS[reduce] if reduce else None
    monoid = Monoid.MAX if x.dtype == BOOL and monoid is Monoid.SUM else monoid
    return build.reshape(
        scatter_elements(target, _checked(index, target.shape[dim], call), updates, dim, monoid), x.shape
    )


def scatter_reduce(
    x: Node, dim: int, index: Node, source: Node, reduce: str, *, call: Call, include_self: bool = True
) -> Node:
    start = x if include_self else scatter(x, dim, index, _MONOIDS[reduce].identity(x.dtype), call=call)
    result = scatter(start, dim, index, source, call=call, reduce=reduce)
    if reduce != "mean":
        return result
    require(x.dtype.kind == "f", "the mean of integers is not supported")
    counts = scatter(filled(x.shape, include_self, x.dtype), dim, index, 1, call=call, reduce="sum")
    return result / nn.clip(counts, 1, None)


@dataclass(frozen=True)
class _Subscript:
    """x[indices], where None stands for a whole axis. The indices have one rank, and broadcast together."""

    shape: Shape  # Of x.
    indices: dict[int, Node]  # By axis.

    @classmethod
    def of(cls, x: Node, given: Sequence[Node | None], call: Call) -> Self:
        indices = {a: _checked(i, x.shape[a], call, wraps=True) for a, i in enumerate(given) if i is not None}
        rank = max(index.rank for index in indices.values())
        return cls(x.shape, {a: build.unsqueeze(index, range(rank - index.rank)) for a, index in indices.items()})

    @property
    def block(self) -> Shape:
        return broadcast_shape([index.shape for index in self.indices.values()])

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.indices]

    @property
    def is_adjacent(self) -> bool:
        return max(self.indices) - min(self.indices) < len(self.indices)

    @property
    def place(self) -> int:
        """Where the block lies in the result."""
        return min(self.indices) if self.is_adjacent else 0

    @property
    def order(self) -> list[int]:
        return [*self.others[: self.place], *self.indices, *self.others[self.place :]]

    @property
    def is_grid(self) -> bool:
        """Whether each index runs along its own axis alone, as when an image is resized."""
        pairs = enumerate(self.indices.values())
        return self.is_adjacent and all(i.rank == len(self.indices) and i.size == i.shape[own] for own, i in pairs)

    def around(self, middle: Sequence[int]) -> Shape:
        extents = [self.shape[axis] for axis in self.others]
        return (*extents[: self.place], *middle, *extents[self.place :])

    def joined(self, x: Node) -> Node:
        """`x` with the indexed axes as one."""
        return build.reshape(build.transpose(x, self.order), self.around([prod(self.shape[a] for a in self.indices)]))

    @property
    def flat(self) -> Node:
        """Positions along the joined axis."""
        steps = [(from_front(build.cast(i, INT32), self.shape[a]), self.shape[a]) for a, i in self.indices.items()]
        return reduce(lambda flat, step: flat * step[1] + step[0], steps[1:], steps[0][0])


def index(x: Node, indices: Sequence[Node | None], *, call: Call) -> Node:
    subscript = _Subscript.of(x, indices, call)
    if not subscript.is_grid:
        return build.gather(subscript.joined(x), subscript.flat, subscript.place)
    for axis, positions in subscript.indices.items():
        x = build.gather(x, build.reshape(positions, [positions.size]), axis)
    return x


def _put_under_mask(x: Node, axis: int, mask: Node, values: Node, accumulate: bool) -> Node:
    trailing = x.rank - axis - mask.rank
    is_uniform = prod(values.shape[: max(values.rank - trailing, 0)]) == 1
    require(is_uniform, "a mask takes a number of values that depends on data: use torch.where")
    values = build.reshape(values, values.shape[max(values.rank - trailing, 0) :])
    mask = build.reshape(build.cast(mask, BOOL), mask.shape + (1,) * trailing)
    return build.where(mask, x + values if accumulate else values, x)


def index_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False, *, call: Call) -> Node:
    values = build.cast(values, x.dtype)
    (first_axis, first), *rest = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if first.dtype.kind != "i" and not rest:
        return _put_under_mask(x, first_axis, first, values, accumulate)
    subscript = _Subscript.of(x, indices, call)
    shape, count = subscript.around(subscript.block), prod(subscript.block)
    values = build.broadcast(build.reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)
    known = {axis: index.op.value for axis, index in subscript.indices.items() if isinstance(index.op, Constant)}
    if accumulate and subscript.is_grid and len(known) == len(subscript.indices) and x.dtype.kind == "f" and count:
        for axis, positions in known.items():
            values = mix(values, axis, Mixing.of_copies(positions.ravel() % x.shape[axis], x.shape[axis]).adjoint)
        return x + values
    targets = build.reshape(
        subscript.flat, [count if axis == subscript.place else 1 for axis in range(len(subscript.others) + 1)]
    )
    updates, monoid = build.reshape(values, subscript.around([count])), Monoid.MAX if x.dtype == BOOL else Monoid.SUM
    joined = build.scatter(subscript.joined(x), targets, updates, subscript.place, monoid if accumulate else None)
    moved = build.reshape(joined, [x.shape[axis] for axis in subscript.order])
    return build.transpose(moved, map(subscript.order.index, range(x.rank)))


def masked_scatter(x: Node, mask: Node, source: Node, *, call: Call) -> Node:
    shape = build.broadcast(x, mask.shape).shape
    mask = build.broadcast(mask, shape)
    counts = build.scan(Monoid.SUM, build.reshape(build.cast(mask, INT32), [mask.size]), 0)
    call.check(elementwise("le", counts, source.size), RuntimeError, "the source has too few elements for the mask")
    taken = build.gather(build.reshape(source, [source.size]), nn.relu(counts - 1), 0)
    return build.where(mask, build.reshape(taken, shape), x)


def masked_scatter_backward(gradient: Node, mask: Node, shape: Shape) -> Node:
    is_taken = build.reshape(build.broadcast(mask, gradient.shape), [gradient.size])
    targets = build.where(is_taken, build.scan(Monoid.SUM, build.cast(is_taken, INT32), 0) - 1, -1)
    zeros = filled([prod(shape)], 0, gradient.dtype)
    return build.reshape(build.scatter(zeros, targets, build.reshape(gradient, [gradient.size]), 0), shape)


def put(x: Node, places: Node, values: Node, accumulate: bool = False, *, call: Call) -> Node:
    flat, places, values = (build.reshape(tensor, [tensor.size]) for tensor in (x, places, values))
    return build.reshape(index_put(flat, [places], values, accumulate, call=call), x.shape)


OPERATORS: Table = {
    "embedding": embedding,
    "embedding_dense_backward": embedding_backward,
    "index_select": index_select,
    "gather": gather,
    "scatter": scatter,
    "scatter_add": lambda *arguments, call: scatter(*arguments, call=call, reduce="sum"),
    "scatter_reduce": scatter_reduce,
    **dict.fromkeys(("index", "_unsafe_index"), index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), index_put),
    "put": put,
    "masked_scatter": masked_scatter,
    "masked_scatter_backward": masked_scatter_backward,
}
