"""The shared builder: NumPy-like functions that frontends and passes use to make nodes.

Axes may be negative, operands broadcast, Python numbers take the type of the tensor beside them, and an op on
constants gives a constant. Layers such as convolution, pooling and normalisation are in `nn`.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce as reduce_all
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import ops
from .errors import require
from .folding import fold_extents, from_elements
from .graph import Graph, Layers, Node, Op, postorder
from .interpreter import evaluate
from .live import find_measures, symbols_in
from .ops.pointwise import broadcast_shape
from .scalar import Monoid
from .sizes import Extent, Measured, Size, abridged, at_least, common, forget, high, is_live, low, maximum, minimum
from .sizes.symbols import middle
from .types import INT32, INT64, Shape, TensorType, ceil_div, format_shape, replaced


class GraphBuilder:
    """Collects a graph's inputs, and remembers which source layer made each node."""

    def __init__(self) -> None:
        forget()  # The extents measured for an earlier graph would also hash as those of this one do.
        self._inputs: dict[str, Node] = {}
        self._layers: dict[Node, Layers] = {}
        self._names: dict[str, int] = {}

    def input(self, name: str, type: TensorType) -> Node:
        require(name not in self._inputs, f"two inputs are named {name!r}")
        node = self._inputs[name] = ops.Input(name, type)()
        return node

    def label(self, layer: str, results: Iterable[Node]) -> None:
        """Attribute to `layer` every node behind `results` that no earlier layer made. Repeated names get a number."""
        count = self._names[layer] = self._names.get(layer, 0) + 1
        name = layer if count == 1 else f"{layer}#{count}"
        for node in postorder(results, known=self._layers):
            self._layers[node] = (name,) if node.inputs else ()

    def renumber(self, numbering: Mapping[str, int] | None) -> Mapping[str, int]:
        """Go back to a numbering of repeated names that this returned earlier, if one is given."""
        self._names = dict(self._names if numbering is None else numbering)
        return dict(self._names)

    @property
    def node_count(self) -> int:
        """How many nodes have been attributed so far."""
        return len(self._layers)

    def finish(self, outputs: Mapping[str, Node], checked: Iterable[Extent] = ()) -> Graph:
        """Whatever is measured for the `checked` extents is read even if no output has it in its shape."""
        measures = find_measures([*outputs.values(), *map(constant, checked)])
        for symbol, source in measures.items():
            self.label(symbol.name, [source])
        layers = {node: self._layers.get(node, ()) for node in postorder([*measures.values(), *outputs.values()])}
        return Graph(self._inputs, dict(outputs), layers, measures=measures)


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """A number, or a flat sequence of them, may have live extents."""
    if is_live(*(value if isinstance(value, tuple | list) else [value])):
        return from_elements(np.array(value, object), np.dtype(dtype or INT64))
    with np.errstate(over="ignore"):
        return ops.Constant(np.asarray(value, dtype))()


def is_zero(x: Node) -> bool:
    """Whether it is a constant, perhaps stretched, with no bit set."""
    while isinstance(x.op, ops.Broadcast):
        x = x.inputs[0]
    return isinstance(x.op, ops.Constant) and not any(x.op.value.tobytes())


def positions(count: Extent) -> Node:
    """The int32 vector 0, 1, ... count - 1."""
    return ops.Positions(count)() if is_live(count) else constant(np.arange(count, dtype=INT32))


def measure(x: Node, name: str, least: int, most: int, flag: str = "") -> Extent:
    """The int32 scalar `x` as an extent. The runners read it back, and refuse a value outside [least, most]."""
    require(x.type == TensorType(INT32, ()), f"an extent must be an int32 scalar, not {x.type}")
    return Measured(name, least, most, middle(least, most), x, flag).size


def apply(op: Op, *inputs: Node) -> Node:
    """A node for `op`, folded if its inputs are constants or live extents.

    A broadcast is never folded here: it may stretch a constant along the batch, and must then follow the batch size.
    Encoded weights are never folded at all.
    """
    node = op(*inputs)
    values = [x.op.value for x in inputs if isinstance(x.op, ops.Constant)]
    if len(values) < len(inputs):
        return fold_extents(node) or node
    if isinstance(op, ops.Broadcast | ops.Decode) or symbols_in(op):
        return node
    return constant(evaluate(node, values))


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))


# Requirements on extents. What the ranges leave open, the runners check.


def fixed(extent: Extent, what: str) -> int:
    require(not is_live(extent), f"{what} must be fixed, but is {extent}")
    return extent


def may_match(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    """Whether two shapes are the same for some input."""
    return len(a) == len(b) and all(low(m - n) <= 0 <= high(m - n) for m, n in zip(a, b, strict=True))


def may_divide(extent: Extent, divisor: Extent) -> bool:
    return high(divisor) > 0 and low(extent % divisor) <= 0


def provided(x: Node, slack: Extent, message: str) -> Node:
    """`x`, provided that `slack` is not negative."""
    require(high(slack) >= 0, message)
    return x if low(slack) >= 0 else ops.Expect(x.shape, slack, message)(x)


def expect(x: Node, shape: Sequence[Extent], message: str) -> Node:
    """`x`, which must have this shape."""
    require(may_match(x.shape, shape), message)
    return x if x.shape == tuple(shape) else ops.Expect(tuple(shape), 0, message)(x)


def expect_extent(x: Node, axis: int, extent: Extent, message: str) -> Node:
    return expect(x, replaced(x.shape, axis, extent), message)


# Pointwise


def _as_nodes(values: Sequence[Node | float]) -> list[Node]:
    dtype = next(value.dtype for value in values if isinstance(value, Node))
    return [value if isinstance(value, Node) else constant(value, dtype) for value in values]


def _align(nodes: Sequence[Node], unpaired: int = 0) -> list[Node]:
    """At one rank, and stretched where a live extent may turn out to be 1. The last `unpaired` axes are left alone."""
    rank = max(node.rank for node in nodes)
    nodes = [reshape(node, (1,) * (rank - node.rank) + node.shape) for node in nodes]
    if not any(is_live(*node.shape) for node in nodes):
        return nodes
    shared = [reduce_all(common, (node.shape[axis] for node in nodes)) for axis in range(rank - unpaired)]

    def stretched(x: Node) -> Node:
        pairs = zip(x.shape, shared, strict=False)
        shape = (*(new if is_live(old) and low(old) <= 1 else old for old, new in pairs), *x.shape[len(shared) :])
        return x if shape == x.shape else ops.Broadcast(shape)(x)

    return list(map(stretched, nodes))


def _extents(shape: Iterable[Extent]) -> Shape:
    return tuple(extent if isinstance(extent, Size) else int(extent) for extent in shape)


def pointwise(op: ops.Pointwise, *operands: Node) -> Node:
    return apply(op, *_align(operands))


def elementwise(function: str, *operands: Node | float) -> Node:
    """Apply one of `scalar.FUNCTIONS`."""
    return pointwise(ops.Elementwise(function), *_as_nodes(operands))


def _overload(operator: str, function: str) -> None:
    setattr(Node, f"__{operator}__", lambda self, other: elementwise(function, self, other))
    setattr(Node, f"__r{operator}__", lambda self, other: elementwise(function, other, self))


for _names in ("add", "add"), ("sub", "sub"), ("mul", "mul"), ("truediv", "div"):
    _overload(*_names)


def where(condition: Node, chosen: Node | float, otherwise: Node | float) -> Node:
    return pointwise(ops.Select(), condition, *_as_nodes([chosen, otherwise]))


def cast(x: Node, dtype: DTypeLike) -> Node:
    return x if x.dtype == dtype else apply(ops.Cast(np.dtype(dtype)), x)


# Views


def reshape(x: Node, shape: Iterable[int]) -> Node:
    """One extent may be -1, for whatever is left."""
    target = _extents(shape)
    if target.count(-1) == 1 and high(known := -prod(target)) > 0 and (is_live(x.size, known) or x.size % known == 0):
        target = tuple(x.size // known if extent == -1 else extent for extent in target)
    return x if target == x.shape else apply(ops.Reshape(target), x)


def squeeze(x: Node, axes: Iterable[int]) -> Node:
    dropped = normalize_axes(axes, x.rank)
    message = f"cannot squeeze axes {dropped} of {format_shape(x.shape)}"
    x = expect(x, [1 if axis in dropped else extent for axis, extent in enumerate(x.shape)], message)
    return reshape(x, (extent for axis, extent in enumerate(x.shape) if axis not in dropped))


def unsqueeze(x: Node, axes: Sequence[int]) -> Node:
    """`axes` are positions in the result."""
    shape = list(x.shape)
    added = normalize_axes(axes, x.rank + len(axes))
    require(len(added) == len(axes), f"axes {list(axes)} repeat")
    for axis in added:
        shape.insert(axis, 1)
    return reshape(x, shape)


def transpose(x: Node, order: Iterable[int]) -> Node:
    axes = tuple(normalize_axis(axis, x.rank) for axis in order)
    return x if axes == tuple(range(x.rank)) else apply(ops.Transpose(axes), x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def narrow(x: Node, axis: int, start: Extent, count: Extent, step: int = 1) -> Node:
    """`count` positions along one axis, all of which must be there."""
    axis = normalize_axis(axis, x.rank)
    op = ops.Slice(axis, start if count else 0, step if high(count) > 1 else 1, count)
    return x if op == ops.Slice(axis, 0, 1, x.shape[axis]) else apply(op, x)


def slice_axis(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    """x[start:stop:step] along one axis, by Python's rules."""
    axis = normalize_axis(axis, x.rank)
    require(step != 0, "a slice step must not be zero")
    extent = x.shape[axis]
    before, last = (0, extent) if step > 0 else (-1, extent - 1)

    def place(given: Extent | None, default: Extent) -> Extent:
        if given is None:
            return default
        (position,) = _extents([given])
        return minimum(maximum(position + extent * at_least(-1, position), before), last)

    first, end = map(place, (start, stop), (before, last) if step > 0 else (last, before))
    stride = min(abs(int(step)), max(high(extent), 1))
    span = abridged(maximum(end - first if step > 0 else first - end, 0))
    count = ceil_div(minimum(span, extent) if high(span) > high(extent) else span, stride)  # Bounds may be loose.
    return narrow(x, axis, first, count, stride if step > 0 else -stride)


def broadcast(x: Node, shape: Iterable[int]) -> Node:
    """Stretch `x` and `shape` to their common shape."""
    target = _extents(shape)
    x = reshape(x, (1,) * (len(target) - x.rank) + x.shape)
    target = (1,) * (x.rank - len(target)) + target
    target = tuple(map(common, x.shape, target)) if is_live(*x.shape, *target) else broadcast_shape([x.shape, target])
    return x if target == x.shape else apply(ops.Broadcast(target), x)


def stretch(x: Node, shape: Sequence[Extent]) -> Node:
    """`x`, ready to broadcast against `shape` without enlarging it. Fixed extents of 1 stay as they are."""
    target = tuple(1 if own == 1 else full for own, full in zip(x.shape, shape, strict=True))
    return x if target == x.shape else ops.Broadcast(target)(x)


def concat(parts: Sequence[Node], axis: int) -> Node:
    require(parts, "there is nothing to concatenate")
    return parts[0] if len(parts) == 1 else apply(ops.Concat(normalize_axis(axis, parts[0].rank)), *parts)


def covering(x: Node, axis: int, indices: Node) -> Node:
    """`x`, along whose axis every constant index must be in range."""
    if not (isinstance(indices.op, ops.Constant) and indices.size):
        return x
    needed = max(-int(indices.op.value.min()), int(indices.op.value.max()) + 1)
    return provided(x, x.shape[axis] - needed, f"an index is outside an axis of {x.shape[axis]}")


def gather(x: Node, indices: Node, axis: int, shared: int = 0) -> Node:
    axis = normalize_axis(axis, x.rank)
    return apply(ops.Gather(axis, shared), covering(x, axis, indices), indices)


def take_along(x: Node, indices: Node, axis: int) -> Node:
    """NumPy's take_along_axis."""
    require(x.rank == indices.rank, f"indices {format_shape(indices.shape)} do not fit {format_shape(x.shape)}")
    return move_axis(gather(move_axis(x, axis, -1), move_axis(indices, axis, -1), -1, x.rank - 1), -1, axis)


PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _crop_through(extent: Extent, before: Extent, after: Extent) -> tuple[Extent, Extent]:
    beyond_end, beyond_start = minimum(before + extent, 0), minimum(after + extent, 0)
    return before - beyond_end + beyond_start, after + beyond_end - beyond_start


def _padded_positions(extent: Extent, before: Extent, after: Extent, mode: PadMode) -> Node:
    if not is_live(extent, before, after):
        return constant(np.pad(np.arange(extent, dtype=INT32), (before, after), mode))
    at = positions(before + extent + after) - before
    if mode == "edge":
        return elementwise("min", elementwise("max", at, 0), extent - 1)
    period = {"wrap": extent, "symmetric": 2 * extent, "reflect": maximum(2 * extent - 2, 1)}[mode]
    phase = elementwise("rem", elementwise("rem", at, period) + period, period)
    return phase if mode == "wrap" else elementwise("min", phase, period - (mode == "symmetric") - phase)


def pad(x: Node, pads: Sequence[tuple[int, int]], mode: PadMode = "constant", fill: Node | float = 0) -> Node:
    """Pad as NumPy does, with a (before, after) pair for each axis. Negative amounts crop, before any padding."""
    require(len(pads) == x.rank, f"padding for {len(pads)} axes does not fit a tensor of rank {x.rank}")
    pads = [(before, after) for before, after in map(_extents, pads)]
    if mode == "constant":  # A crop may reach through the input, into the padding at its other end.
        pads = [_crop_through(extent, *pair) for extent, pair in zip(x.shape, pads, strict=True)]
    for axis, (before, after) in enumerate(pads):
        kept = x.shape[axis] + minimum(before, 0) + minimum(after, 0)
        require(high(kept) >= 0, "padding crops more than there is")
        x = x if kept == x.shape[axis] else apply(ops.Slice(axis, maximum(-before, 0) if kept else 0, 1, kept), x)
    grown = tuple((maximum(before, 0), maximum(after, 0)) for before, after in pads)
    if mode == "constant":
        return apply(ops.Pad(grown), x, reshape(_as_nodes([x, fill])[1], ())) if any(map(any, grown)) else x
    for axis, pair in enumerate(grown):
        if any(pair):
            require(x.shape[axis], f"an empty axis cannot be padded in {mode} mode")
            x = gather(x, _padded_positions(x.shape[axis], *pair, mode), axis)
    return x


# Reductions


def reduce(monoid: Monoid, x: Node, axes: Iterable[int], *, keepdims: bool = True) -> Node:
    reduced = normalize_axes(axes, x.rank)
    result = apply(ops.Reduce(monoid, reduced), x) if reduced else x
    return result if keepdims else squeeze(result, reduced)


def scan(monoid: Monoid, x: Node, axis: int) -> Node:
    return apply(ops.Scan(normalize_axis(axis, x.rank), monoid), x)


def argsort(x: Node, axis: int, count: int, *, descending: bool = False) -> Node:
    return apply(ops.Sort(normalize_axis(axis, x.rank), count, descending), x)


def scatter(x: Node, indices: Node, updates: Node, axis: int, monoid: Monoid | None = None) -> Node:
    return apply(ops.Scatter(normalize_axis(axis, x.rank), monoid), x, indices, updates)


def matmul(a: Node, b: Node) -> Node:
    """NumPy's matmul, vectors included."""
    require(a.rank and b.rank, "cannot multiply a scalar as a matrix")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2])
    return apply(ops.MatMul(), *_align([a, b], unpaired=2))
