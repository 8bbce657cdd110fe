"""Views, copies and conversions. A node has no strides, so a view and a copy are the same to it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ....ir import Array, CompileError, Node, build, nn, require
from ....ir.build import PadMode
from ....ir.nn.mixing import Mixing, mix
from ....ir.sizes import is_live
from ....ir.types import BOOL, INT32, replaced
from .call import Call, Ints, Lowering, Table, Value, filled, tensor


def same(x: Node) -> Node:
    return x


def expand(x: Node, shape: Ints, *, implicit: bool = False) -> Node:
    return build.broadcast(x, (1 if extent == -1 else extent for extent in shape))


def broadcast_in_dim(x: Node, shape: Ints, dims: Ints) -> Node:
    return build.broadcast(build.unsqueeze(x, [axis for axis in range(len(shape)) if axis not in dims]), shape)


def squeeze(x: Node, dims: Ints | int | None = None) -> Node:
    named = range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims
    return build.squeeze(x, [axis for axis in named if x.shape[axis] == 1])


def slice_(x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    return build.slice_axis(x, dim, start, end, step)


def select(x: Node, dim: int, index: int) -> Node:
    require(isinstance(index, int), "the index depends on data")
    return build.squeeze(build.slice_axis(x, dim, index, index + 1 or None), [dim])


def split_with_sizes(x: Node, sizes: Ints, dim: int = 0) -> list[Node]:
    return [build.slice_axis(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def cat(parts: Sequence[Node], dim: int = 0, *, call: Call) -> Node:
    """An empty vector may stand among parts of any rank."""
    kept = [part for part in parts if part.shape != (0,)] or parts[:1]
    return build.concat([build.cast(part, call.dtype) for part in kept], dim)


def flip(x: Node, dims: Ints) -> Node:
    for axis in dims if x.rank else ():
        x = build.slice_axis(x, axis, None, None, -1)
    return x


def repeat(x: Node, repeats: Ints) -> Node:
    return nn.tile(build.unsqueeze(x, range(len(repeats) - x.rank)), repeats)


def _pairs(padding: Ints, rank: int) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first, and leaves out those that are not padded."""
    given = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (rank - len(given)) + given[::-1]


def constant_pad(x: Node, padding: Ints, value: Value = 0) -> Node:
    return build.pad(x, _pairs(padding, x.rank), fill=tensor(value, x.dtype))


def _padded_sources(extent: int, before: int, after: int, mode: PadMode) -> Mixing:
    """Negative padding crops the padded axis."""
    sources = np.pad(np.arange(extent), (max(before, 0), max(after, 0)), mode)
    return Mixing.of_copies(sources[max(-before, 0) : len(sources) + min(after, 0)], extent)


def _padding(mode: PadMode) -> tuple[Lowering, Lowering]:
    def forward(x: Node, padding: Ints) -> Node:
        for axis, pair in enumerate(_pairs(padding, x.rank)):
            x = nn.sample(x, axis, _padded_sources(x.shape[axis], *pair, mode).sources) if any(pair) else x
        return x

    def backward(gradient: Node, x: Node, padding: Ints) -> Node:
        for axis, pair in enumerate(_pairs(padding, x.rank)):
            gradient = (
                mix(gradient, axis, _padded_sources(x.shape[axis], *pair, mode).adjoint) if any(pair) else gradient
            )
        return gradient

    return forward, backward


def _overwritten(x: Node, axis: int, places: Array, part: Node) -> Node:
    if len(places) in (0, x.shape[axis]):
        return part if len(places) else x
    sources = np.full(x.shape[axis], -1)
    sources[places] = np.arange(len(places))
    new = nn.sample(build.cast(part, x.dtype), axis, sources)
    return build.where(nn.along(sources >= 0, axis, x.rank, BOOL), new, x)


def slice_scatter(
    x: Node, part: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    axis = build.normalize_axis(dim, x.rank)
    is_blank = build.is_zero(x)  # As for the gradient of a slice.
    if step != 1 or not (is_blank or is_live(x.shape[axis], start or 0, end or 0)):
        return _overwritten(x, axis, np.arange(x.shape[axis])[start:end:step], part)
    before, count = build.slice_axis(x, axis, 0, start or 0).shape[axis], part.shape[axis]
    pads = replaced(((0, 0),) * x.rank, axis, (before, x.shape[axis] - before - count))
    placed = build.pad(build.cast(part, x.dtype), pads)
    if is_blank:
        return placed
    is_new = build.pad(filled(replaced((1,) * x.rank, axis, count), True, BOOL), pads, fill=False)
    return build.where(is_new, placed, x)


def select_scatter(x: Node, part: Node, dim: int, index: int) -> Node:
    return slice_scatter(x, build.unsqueeze(part, [dim]), dim, index, index + 1 or None)


def _as_matrices(x: Node, offset: int, dim1: int, dim2: int) -> tuple[list[int], Array]:
    """The order that puts two axes last, and the row-major positions of a diagonal across them."""
    pair = [build.normalize_axis(dim, x.rank) for dim in (dim1, dim2)]
    rows, columns = (x.shape[axis] for axis in pair)
    places = np.arange(rows * columns).reshape(rows, columns).diagonal(offset)
    return [*(axis for axis in range(x.rank) if axis not in pair), *pair], places


def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    order, places = _as_matrices(x, offset, dim1, dim2)
    return nn.sample(nn.flatten(build.transpose(x, order), -2), -1, places)


def diagonal_scatter(x: Node, part: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    order, places = _as_matrices(x, offset, dim1, dim2)
    matrices = build.transpose(x, order)
    flat = _overwritten(nn.flatten(matrices, -2), x.rank - 2, places, part)
    return build.transpose(build.reshape(flat, matrices.shape), np.argsort(order))


def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    if not x.rank:
        return build.slice_axis(build.unsqueeze(x, [0]), 0, 0, size)
    axis = build.normalize_axis(dim, x.rank)
    places = np.add.outer(np.arange(0, x.shape[axis] - size + 1, step), np.arange(size))
    return build.move_axis(nn.sample(x, axis, places), axis + 1, -1)


def _storage_order(call: Call) -> tuple[int, ...]:
    if (order := call.source_order()) is None:
        raise CompileError("it addresses the storage of a view: make the tensor contiguous first")
    return order


def _addresses(shape: Ints, strides: Ints, offset: int | None) -> Node:
    addresses = build.constant(offset or 0, INT32)
    for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
        addresses += nn.along(np.arange(extent) * stride, axis, len(shape), INT32)
    return addresses


def as_strided(x: Node, shape: Ints, strides: Ints, offset: int | None = None, *, call: Call) -> Node:
    storage = build.reshape(build.transpose(x, _storage_order(call)), [x.size])
    return build.gather(storage, _addresses(shape, strides, offset), 0)


def as_strided_scatter(
    x: Node, part: Node, shape: Ints, strides: Ints, offset: int | None = None, *, call: Call
) -> Node:
    order = _storage_order(call)
    storage = build.transpose(x, order)
    flat, places, values = (build.reshape(t, [t.size]) for t in (storage, _addresses(shape, strides, offset), part))
    return build.transpose(build.reshape(build.scatter(flat, places, values, 0), storage.shape), np.argsort(order))


_PADDINGS = {"reflection": _padding("reflect"), "replication": _padding("edge")}

OPERATORS: Table = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "_to_copy"), same),
    **dict.fromkeys(("view.default", "_unsafe_view", "view_copy.default"), build.reshape),
    **{f"{mode}_pad{rank}d": pair[0] for mode, pair in _PADDINGS.items() for rank in (1, 2, 3)},
    **{f"{mode}_pad{rank}d_backward": pair[1] for mode, pair in _PADDINGS.items() for rank in (1, 2, 3)},
    "prims.convert_element_type": lambda x, _: x,
    "prims.broadcast_in_dim": broadcast_in_dim,
    "_local_scalar_dense": lambda x: build.reshape(x, ()),
    "copy": lambda x, source, non_blocking=False: build.broadcast(source, x.shape),
    "permute": build.transpose,
    "expand": expand,
    "squeeze": squeeze,
    "unsqueeze": lambda x, dim: build.unsqueeze(x, [dim]),
    "slice": slice_,
    "select": select,
    "split_with_sizes": split_with_sizes,
    "cat": cat,
    "flip": flip,
    "repeat": repeat,
    "constant_pad_nd": constant_pad,
    "slice_scatter": slice_scatter,
    "select_scatter": select_scatter,
    "diagonal": diagonal,
    "diagonal_scatter": diagonal_scatter,
    "unfold": unfold,
    "as_strided": as_strided,
    "as_strided_scatter": as_strided_scatter,
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.size,
}
