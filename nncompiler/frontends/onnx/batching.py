"""Prove that an import at one batch size stands for all, by following that size wherever the model reads it.

Shape arithmetic folds away, so the graph cannot show that a model would take another path for a batch of 7. The import
is therefore tracked, at a prime batch size. Every extent and every number that comes from the batch size must be a
multiple of it, which is also how they are recognised, and nothing may depend on how large they are.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...ir import Array, Node, require
from ...ir.interpreter import static_value
from ...ir.live import symbols_in
from ...ir.ops import Broadcast, Reshape
from ...ir.sizes import Counter, is_live
from .layer import Lowered
from .operators.arguments import EXTENT_LIMIT, ints
from .values import Value, nodes_in

_DEPENDS = "it depends on the batch size"
_READERS = ("Shape", "Size")
_MOVERS = ("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
_SHAPE_INPUTS = {
    "AffineGrid": 1,
    "ConstantFill": 0,
    "ConstantOfShape": 0,
    "Expand": 1,
    "Range": 1,
    "Reshape": 1,
    "Resize": 3,
    "Slice": 2,
    "Tile": 1,
}

# On multiples of the batch size, each of these is constant or a multiple throughout if it is at both extremes.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Max": lambda *operands: reduce(np.maximum, operands),
    "Min": lambda *operands: reduce(np.minimum, operands),
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Equal": lambda a, b: np.sign(a - b),
    "ReduceProd": lambda x, axes=None: np.prod(x),
    "Where": np.where,
}


class BatchTracker:
    """It is shown each layer in turn, and raises CompileError at the first that may tell batch sizes apart."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._sizes: set[Node] = set()  # Numbers, of which some are multiples of the batch size.
        self._iotas: set[Node] = set()  # Linear in the number of their row.
        self._opaque: set[Node] = set()  # Any other function of that number. Only their shapes may be used.

    def __call__(self, layer: Lowered, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        name, results = layer.operator.schema.name, list(nodes_in(outputs))
        symbols = symbols_in(tuple(y.type for y in results))
        require(all(isinstance(x, Counter) for x in symbols), "the shape of its result depends on run-time data")
        if name not in _READERS:
            self._check_extents(layer, inputs, results)
            data = list(nodes_in(x for at, x in enumerate(inputs) if at != _SHAPE_INPUTS.get(name)))
            self._follow_iotas(name, inputs, data, results)
            if self._sizes.isdisjoint(data):
                return
            require(self._keeps_multiples(name, data, results), _DEPENDS)
        for y in results:
            numbers = _numbers(y)
            require(not self._varies(numbers / self._batch).any(), _DEPENDS)  # That would be its square.
            if self._varies(numbers).any():
                self._sizes.add(y)

    def _varies(self, numbers: Array) -> Array:
        return np.asarray((numbers % self._batch == 0) & (numbers != 0))

    def _at(self, batch: int, numbers: Array) -> Array:
        return np.where(self._varies(numbers), numbers / self._batch * batch, numbers)

    def _is_batched(self, extent: int) -> bool:
        return not is_live(extent) and bool(self._varies(np.array(extent)))

    def _has_rows(self, x: Node) -> bool:
        return any(map(self._is_batched, x.shape))

    def _check_extents(self, layer: Lowered, inputs: Sequence[Value], results: Sequence[Node]) -> None:
        """No layer may take some of the rows, or add a fixed number to them."""
        name, operands = layer.operator.schema.name, list(nodes_in(inputs))
        if name == "Slice":
            self._check_slice(*inputs, **layer.attributes)
        if any(map(self._has_rows, operands[:1] if name == "CastLike" else operands)):
            require(all(self._has_rows(y) or not y.size for y in results), "it works across the rows of the batch")
            has_axes = len(operands) > 1 or "axes" in layer.attributes
            require(name != "Squeeze" or has_axes, "it treats a batch of one differently")

    def _check_slice(self, x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None) -> None:
        """A slice stops at the end of its axis, so it may take every row of one batch and not of a larger one."""
        assert isinstance(x, Node) and isinstance(starts, Node | list) and isinstance(ends, Node | list)
        assert isinstance(axes, Node | list | None)
        follows = isinstance(ends, Node) and ends in self._sizes
        sliced = ints(axes, "axes") or range(x.rank)
        for axis, start, end in zip(sliced, ints(starts, "starts"), ints(ends, "ends"), strict=False):
            is_batch_end = follows and self._is_batched(end)
            if is_batch_end or self._is_batched(x.shape[axis]):
                is_whole = end >= x.shape[axis] and (is_batch_end or end >= EXTENT_LIMIT - 1)
                require(start == 0 and is_whole and self._is_batched(x.shape[axis]), _DEPENDS)

    def _follow_iotas(self, name: str, inputs: Sequence[Value], data: Sequence[Node], results: Sequence[Node]) -> None:
        require(self._opaque.isdisjoint(data), _DEPENDS)
        if name == "Range" and not self._sizes.isdisjoint(nodes_in(inputs)):
            require([_numbers(x).item() for x in data] == [0, 1], _DEPENDS)
            self._iotas.update(results)
            return
        if name in ("Gather", "GatherND") and isinstance(results[0].op, Reshape | Broadcast):
            data = data[:1]  # Its indices only counted along an axis, and are gone.
        if count := sum(x in self._iotas for x in data):
            require(self._sizes.isdisjoint(data), _DEPENDS)
            is_linear = name in ("Add", "Sub") or (name == "Mul" and count == 1)
            marked = self._iotas if is_linear or _moves(name, data, self._iotas, results) else self._opaque
            marked.update(y for y in results if static_value(y) is not None)

    def _keeps_multiples(self, name: str, data: Sequence[Node], results: Sequence[Node]) -> bool:
        if name not in _ARITHMETIC:
            return _moves(name, data, self._sizes, results)

        def result(batch: int) -> Array:
            operands = (self._at(batch, _numbers(x)) if x in self._sizes else _numbers(x) for x in data)
            return np.asarray(_ARITHMETIC[name](*operands), np.float64)

        with np.errstate(all="ignore"):
            return all(np.array_equal(self._at(n, result(self._batch)), result(n)) for n in (1, EXTENT_LIMIT))


def _numbers(x: Node) -> Array:
    value = static_value(x)
    require(value is not None, "it uses the batch size as data")
    return np.asarray(value, np.float64)


def _moves(name: str, data: Sequence[Node], marked: set[Node], results: Sequence[Node]) -> bool:
    """Whether the marked inputs only lend their elements to the results."""
    if name == "Cast":
        return results[0].dtype.itemsize >= 4
    return name in _MOVERS and (name == "Concat" or marked.isdisjoint(data[1:]))
