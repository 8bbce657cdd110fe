"""How encoded weights lie on the device. There is one layout for every target, multiply and number of rows.

The weights are matrices [batch, k, n], cut into panels of 16 columns. A column's codes fill 32-bit words along k, so a
row of a panel is one cache line, and a vector of words gives one k of several columns. The high bits of a `SplitCode`,
the zero points, and each level of the scales and offsets lie in arrays of their own, in the same order.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..ir import Array, Shape, TensorType
from ..ir.expr import TRUE, Expr, convert, literal, walk
from ..ir.graph import Op, Operand
from ..ir.index import ZERO, Affine, Division, Index, Quotient, Variable, atoms, ravel, variable, variables
from ..ir.ops import Decode, Transpose
from ..ir.types import FLOAT32, INT32, UINT8, ceil_div
from .storage import Tensor, Weights

PANEL = 16
_WHOLE = 1 << 30  # The length of a block that covers its axis.
_PIECE = 1 << 17  # Elements of an array that are laid out at once. They fit the cache.


@dataclass(frozen=True)
class Viewed:
    """A Decode, and the views that make matrices of it, each with the type of its input."""

    decode: Decode
    views: tuple[tuple[Op, TensorType], ...]
    shape: Shape

    @property
    def raised(self) -> int:
        """What is added to each code, so that signed ones start at zero."""
        return self.decode.numbers.is_signed << self.decode.numbers.bits - 1

    def place(self, each: Shape, block: Shape, index: Index) -> Affine:
        """Where an element's block is, in an array of the shape `each`."""

        def own(at: Index, _: Expr) -> Expr:
            axes = zip(at, block, each, strict=True)
            return ravel([ZERO if count == 1 else position // length for position, length, count in axes], each)

        read: Callable[[Index, Expr], Any] = own
        for op, source in self.views:
            read = partial(lambda op, x, at, _: op.element(at, x), op, Operand(source, read))
        found: Affine = read(index, TRUE)
        return found

    @lru_cache(maxsize=1024)  # noqa: B019  It holds only shapes, which layers and candidates share.
    def length(self, each: Shape, block: Shape, axis: int) -> int:
        """The longest block along an axis of the matrices within which that place provably stays the same."""
        index = variables("i", self.shape)
        place, extent = self.place(each, block, index), self.shape[axis]
        if place.variables.isdisjoint(atoms([index[axis]])):
            return _WHOLE
        periods = {expr.divisor for expr in walk(place) if isinstance(expr, Division)}
        lengths = {length for period in periods for length in range(2, min(period, extent) + 1) if period % length == 0}
        for length in sorted(lengths, reverse=True):
            within = variable("within", length)
            position = variable("block", ceil_div(extent, length)) * length + within
            if within.atom not in self.place(each, block, (*index[:axis], position, *index[axis + 1 :])).variables:
                return length
        return 1


@dataclass(frozen=True, eq=False)
class _Panels(Weights):
    """An array [batch, panels, rows, columns], which is made a few panels at a time."""

    viewed: Viewed

    @abstractmethod
    def _panels(self, g: int, columns: Array) -> Array:
        """Those of one matrix that have the `columns`, which are [panels, 1, columns]."""

    def pieces(self) -> Iterator[Array]:
        batch, panels, rows, width = self.type.shape
        step = ceil_div(_PIECE, rows * width)
        for g, first in product(range(batch), range(0, panels, step)):
            yield self._panels(g, np.arange(first * width, min(first + step, panels) * width).reshape(-1, 1, width))


@dataclass(frozen=True, eq=False)
class Words(_Panels):
    """One of the `planes` of the codes, as [batch, panels, words, columns]."""

    plane: int

    @cached_property
    def _words(self) -> list[int]:
        """Those that each plane has in a group of codes."""
        code = self.viewed.decode.numbers
        return [code.group * bits // 32 for bits in code.planes]

    @cached_property
    def type(self) -> TensorType:
        batch, k, n = self.viewed.shape
        groups = ceil_div(k, self.viewed.decode.numbers.group)
        return TensorType(INT32, (batch, ceil_div(n, PANEL), groups * self._words[self.plane], PANEL))

    @cached_property
    def _position(self) -> Affine:
        shape = self.viewed.decode.shape
        return self.viewed.place(shape, (1,) * len(shape), variables("i", self.viewed.shape))

    @property
    def key(self) -> Hashable:
        return id(self.value), self.viewed.decode, self.viewed.shape, self._position, self.plane

    @cached_property
    def _start(self) -> Affine | None:
        """The group at which a column starts, if each is a stretch of whole groups. Then no word is taken apart."""
        group, k = self.viewed.decode.numbers.group, variables("i", self.viewed.shape)[1]
        start = self._position - k
        counts = self.viewed.shape[1], prod(self.viewed.decode.shape), start.offset, *(n for _, n in start.terms)
        is_whole = start.variables.isdisjoint(atoms([k])) and all(count % group == 0 for count in counts)
        return start // group if is_whole else None

    def pieces(self) -> Iterator[Array]:
        return self._repacked().pieces() if self._start is None else super().pieces()

    def _repacked(self) -> "Words":
        """The same words, from a copy of the codes in which each column is a stretch of whole groups."""
        decode, code = self.viewed.decode, self.viewed.decode.numbers
        numbers = reduce(lambda x, view: view[0].evaluate(x), self.viewed.views, code.unpack(self.value, decode.shape))
        pads = (0, 0), (0, 0), (0, -self.viewed.shape[1] % code.group)
        columns = np.pad(numbers.swapaxes(1, 2), pads, constant_values=-self.viewed.raised)
        source, view = TensorType(FLOAT32, columns.shape), Transpose((0, 2, 1))
        viewed = Viewed(Decode(decode.code, columns.shape, (1, 1, 1)), ((view, source),), view.infer(source).shape)
        return Words(code.pack(columns), viewed, self.plane)

    def _panels(self, g: int, columns: Array) -> Array:
        assert self._start is not None
        code, (_, k, n), size = self.viewed.decode.numbers, self.viewed.shape, sum(self._words)
        starts = _values(self._start, {"i0": g, "i2": np.minimum(columns[:, 0], n - 1)}) + np.zeros_like(columns[:, 0])
        words = sliding_window_view(self.value.view(INT32), k // code.group * size)[starts * size]
        if code.is_signed:
            words ^= code.pack(np.full(code.group, self.viewed.raised, UINT8)).view(INT32)
        first = sum(self._words[: self.plane])
        own = words.reshape(len(columns), PANEL, -1, size)[..., first : first + self._words[self.plane]]
        return np.asarray(own.reshape(len(columns), PANEL, -1).swapaxes(1, 2))


@dataclass(frozen=True, eq=False)
class Blocks(_Panels):
    """A number for each block, as [batch, panels, blocks of k, columns]. Columns that share one make a panel of one."""

    block: Shape

    @cached_property
    def depth(self) -> int:
        return self.viewed.length(self.value.shape, self.block, 1)

    @cached_property
    def width(self) -> int:
        return self.viewed.length(self.value.shape, self.block, 2)

    @cached_property
    def type(self) -> TensorType:
        batch, k, n = self.viewed.shape
        columns = PANEL if self.width == 1 else 1
        shape = batch, ceil_div(n, self.width * columns), ceil_div(k, self.depth), columns
        return TensorType(self.value.dtype, shape)

    @cached_property
    def _place(self) -> Affine:
        return self.viewed.place(self.value.shape, self.block, variables("i", self.viewed.shape))

    @property
    def key(self) -> Hashable:
        return id(self.value), self.viewed.shape, self._place, self.type

    def _panels(self, g: int, columns: Array) -> Array:
        k = np.arange(self.type.shape[2])[:, None] * self.depth
        n = np.minimum(columns * self.width, self.viewed.shape[2] - 1)
        taken = self.value.take(_values(self._place, {"i0": g, "i1": k, "i2": n}))
        return np.broadcast_to(taken, (len(columns), *self.type.shape[2:]))

    @cached_property
    def tensor(self) -> Tensor | None:
        """A single number needs none."""
        return Tensor.of(self) if self.value.size > 1 else None

    @property
    def growth(self) -> int:
        """The bytes beyond twice those that came, not counting the columns that fill a panel."""
        batch, k, n = self.viewed.shape
        return (batch * ceil_div(k, self.depth) * ceil_div(n, self.width) - 2 * self.value.size) * self.value.itemsize

    def read(self, g: Affine, k: Affine, n: Affine, when: Expr) -> Expr:
        if self.tensor is None:
            return literal(self.value.item(), FLOAT32)
        panel, column = (n // PANEL, n % PANEL) if self.width == 1 else (n // self.width, ZERO)
        inside = TRUE if self.width == 1 or self.width % PANEL == 0 else panel < self.type.shape[1]
        return convert(self.tensor.load((g, panel, k // self.depth, column), when & inside), FLOAT32)


def _values(index: Affine, known: dict[str, Any]) -> Any:
    def of(atom: Expr) -> Any:
        if isinstance(atom, Variable):
            return known[atom.name]
        assert isinstance(atom, Division)
        return (np.floor_divide if isinstance(atom, Quotient) else np.mod)(_values(atom.numerator, known), atom.divisor)

    return sum(of(atom) * scale for atom, scale in index.terms) + index.offset
