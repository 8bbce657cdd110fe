"""How encoded weights lie on the device. There is one layout for every target, multiply and number of rows.

The weights are matrices [batch, k, n], cut into panels of 16 columns. A column's codes fill 32-bit words along k, so a
row of a panel is one cache line, and a vector of words gives one k of several columns. The scales and the zero points
lie in arrays of their own, in the same order.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import gcd, prod
from typing import Any, Self

import numpy as np

from ..ir import Array, Node, Shape, TensorType
from ..ir.codes import FloatCode
from ..ir.expr import TRUE, Call, Expr, call, convert, literal, walk
from ..ir.graph import Op, Operand
from ..ir.index import ZERO, Affine, Division, Index, Quotient, Variable, atoms, ravel, variable, variables
from ..ir.live import symbols_in
from ..ir.ops import Cast, Constant, Decode, Rearrangement, Slice
from ..ir.ops.encoded import is_decode
from ..ir.types import FLOAT16, FLOAT32, INT32, UINT8, ceil_div, round_up
from .storage import Tensor, Weights

PANEL = 16
_WHOLE = 1 << 30  # The length of a block that covers its axis.
_LONGEST_RUN = 32
_FREE_BYTES = 4096  # Scales may grow by this much, however few the codes.


def is_encoded(node: Node) -> bool:
    """Whether it is a Decode of constants, seen through fixed rearrangements and slices.

    It may be cast to half too. A product computes in float, and need not round its weights first.
    """
    while (isinstance(node.op, Rearrangement | Slice) and not symbols_in(node.op)) or node.op == Cast(FLOAT16):
        if not node.inputs:  # A sample stands in for it.
            return False
        node = node.inputs[0]
    return is_decode(node)


@dataclass(frozen=True)
class _Viewed:
    """A Decode, and the views that make matrices of it, each with the type of its input."""

    decode: Decode
    views: tuple[tuple[Op, TensorType], ...]
    shape: Shape

    def place(self, each: Shape, index: Index) -> Affine:
        """Where an element's scale or zero point is, in an array of the shape `each`."""

        def own(at: Index, _: Expr) -> Expr:
            axes = zip(at, self.decode.block, each, strict=True)
            return ravel([ZERO if count == 1 else position // length for position, length, count in axes], each)

        read: Callable[[Index, Expr], Any] = own
        for op, source in self.views:
            read = partial(lambda op, x, at, _: op.element(at, x), op, Operand(source, read))
        found: Affine = read(index, TRUE)
        return found

    def block(self, each: Shape, axis: int) -> int:
        """The longest block along an axis of the matrices within which that place provably stays the same."""
        index = variables("i", self.shape)
        place, extent = self.place(each, index), self.shape[axis]
        if place.variables.isdisjoint(atoms([index[axis]])):
            return _WHOLE
        periods = {expr.divisor for expr in walk(place) if isinstance(expr, Division)}
        lengths = {length for period in periods for length in range(2, min(period, extent) + 1) if period % length == 0}
        for length in sorted(lengths, reverse=True):
            within = variable("within", length)
            position = variable("block", ceil_div(extent, length)) * length + within
            if within.atom not in self.place(each, (*index[:axis], position, *index[axis + 1 :])).variables:
                return length
        return 1


@dataclass(frozen=True, eq=False)
class _Words(Weights):
    """The codes, as [batch, panels, words, columns]. Signed ones are raised to start at zero."""

    viewed: _Viewed

    @property
    def type(self) -> TensorType:
        batch, k, n = self.viewed.shape
        return TensorType(INT32, (batch, ceil_div(n, PANEL), ceil_div(k * self.viewed.decode.numbers.bits, 32), PANEL))

    @property
    def key(self) -> Hashable:
        return id(self.value), self.viewed

    def evaluate(self) -> Array:
        decode, (batch, k, n) = self.viewed.decode, self.viewed.shape
        fields = decode.numbers.unpack(self.value, decode.shape)
        fields = fields.view(UINT8) + UINT8.type(_raise(decode)) if decode.numbers.is_signed else fields
        fields = reduce(lambda x, view: view[0].evaluate(x), self.viewed.views, fields).swapaxes(1, 2)
        columns = np.pad(fields, [(0, 0), (0, -n % PANEL), (0, -k % (32 // decode.numbers.bits))])
        return decode.numbers.pack(columns).view(INT32).reshape(batch, ceil_div(n, PANEL), PANEL, -1).swapaxes(2, 3)


@dataclass(frozen=True, eq=False)
class _Blocks(Weights):
    """Scales or zero points, as [batch, panels, blocks of k, columns]. Columns that share one make a panel of one."""

    viewed: _Viewed

    @cached_property
    def depth(self) -> int:
        return self.viewed.block(self.value.shape, 1)

    @cached_property
    def width(self) -> int:
        return self.viewed.block(self.value.shape, 2)

    @cached_property
    def type(self) -> TensorType:
        batch, k, n = self.viewed.shape
        columns = PANEL if self.width == 1 else 1
        shape = batch, ceil_div(n, self.width * columns), ceil_div(k, self.depth), columns
        return TensorType(self.value.dtype, shape)

    @property
    def key(self) -> Hashable:
        return id(self.value), self.viewed, self.value.shape

    def evaluate(self) -> Array:
        g, panel, block, column = np.indices(self.type.shape, sparse=True)
        n = np.minimum((panel * column.size + column) * self.width, self.viewed.shape[2] - 1)
        place = self.viewed.place(self.value.shape, variables("i", self.viewed.shape))
        taken = self.value.take(_values(place, {"i0": g, "i1": block * self.depth, "i2": n}))
        return np.broadcast_to(taken, self.type.shape)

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


def _values(index: Affine, known: dict[str, Array]) -> Any:
    def of(atom: Expr) -> Any:
        if isinstance(atom, Variable):
            return known[atom.name]
        assert isinstance(atom, Division)
        return (np.floor_divide if isinstance(atom, Quotient) else np.mod)(_values(atom.numerator, known), atom.divisor)

    return sum(of(atom) * scale for atom, scale in index.terms) + index.offset


def _raise(decode: Decode) -> int:
    return decode.numbers.is_signed << decode.numbers.bits - 1


@dataclass(frozen=True, eq=False)
class Encoded:
    """Encoded matrices [batch, k, n]. An element is its `steps` times its `scale`."""

    _viewed: _Viewed
    words: Tensor
    _scales: _Blocks
    _zeros: _Blocks

    @classmethod
    def of(cls, matrices: Node) -> Self | None:
        """None if they are not encoded, or if their views cut the blocks so small that the scales would multiply."""
        if not (is_encoded(matrices) and matrices.size):
            return None
        node, views = matrices, []
        while not isinstance(node.op, Decode):
            views += [] if isinstance(node.op, Cast) else [(node.op, node.inputs[0].type)]
            node = node.inputs[0]
        viewed = _Viewed(node.op, tuple(reversed(views)), matrices.shape)
        codes, scales, zeros = (x.op.value for x in node.inputs if isinstance(x.op, Constant))
        found = cls(viewed, Tensor.of(_Words(codes, viewed)), _Blocks(scales, viewed), _Blocks(zeros, viewed))
        growth = max(found._scales.growth, found._zeros.growth)
        return found if growth <= found.words.buffer.nbytes // 8 + _FREE_BYTES else None

    @property
    def shape(self) -> Shape:
        return self._viewed.shape

    @property
    def bits(self) -> int:
        return self._viewed.decode.numbers.bits

    @property
    def terms(self) -> int:
        """The codes in a word."""
        return 32 // self.bits

    @property
    def nbytes(self) -> int:
        return sum(tensor.buffer.nbytes for tensor in (self.words, self._scales.tensor, self._zeros.tensor) if tensor)

    @property
    def is_dense(self) -> bool:
        """Whether filling the last panel and the last word adds at most a quarter."""
        return 4 * self.words.buffer.length * self.terms <= 5 * prod(self.shape)

    @property
    def run(self) -> int:
        """Kernels unroll this many of k: whole words, with one scale and one zero point if the blocks allow."""
        return max(gcd(self._scales.depth, self._zeros.depth, _LONGEST_RUN), self.terms)

    @property
    def has_even_runs(self) -> bool:
        """Whether one scale and one zero point serve a whole run."""
        return gcd(self._scales.depth, self._zeros.depth) % self.run == 0

    def has_column(self, n: Affine) -> Expr:
        """The columns that fill the last panel may be read too. Their values are arbitrary."""
        return n < round_up(self.shape[2], PANEL)

    def scale(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return self._scales.read(g, k, n, when)

    def zero(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return self._zeros.read(g, k, n, when)

    def word(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return self.words.load((g, n // PANEL, k // self.terms, n % PANEL), when)

    def steps(self, g: Affine, k: Affine, n: Affine, zero: Expr, when: Expr = TRUE) -> Expr:
        """A code less its zero point. The printer's `field` subtracts a whole number for free."""
        word, shift, code = self.word(g, k, n, when), k % self.terms * self.bits, self._viewed.decode.numbers
        raised = literal(_raise(self._viewed.decode), FLOAT32)

        def less(whole: Expr) -> Expr:
            return Call("field", (word, shift, literal(2**self.bits - 1, INT32), whole), FLOAT32)

        if isinstance(code, FloatCode):
            return call("sub", code.value(call("shr", word, shift)), zero)
        if self._has_whole_zeros:
            return less(call("add", zero, raised) if raised.value else zero)
        return call("sub", less(raised), zero)

    @property
    def integer_depth(self) -> int:
        """How many of k, at most 32, may be summed as integer `fields` and then scaled together. 0 if none may."""
        is_integer = not isinstance(self._viewed.decode.numbers, FloatCode)
        return self.run if is_integer and self.has_even_runs else 0

    def fields(self, g: Affine, k: Affine, n: Affine, bits: int, when: Expr = TRUE) -> Expr:
        """An int32 with an unsigned code in each field of 8 or 16 `bits`: that of k, and every `stride(bits)`-th after.

        So k must be among the first `stride(bits)` of its word.
        """
        mask = sum((1 << self.bits) - 1 << at for at in range(0, 32, bits))
        moved = call("shr", self.word(g, k, n, when), k % self.terms * self.bits)
        return call("bitand", moved, literal(np.uint32(mask).view(INT32), INT32))

    def stride(self, bits: int) -> int:
        return bits // self.bits

    def base(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        """An element is its unsigned code times its `scale`, plus this."""
        lowest = call("sub", literal(-_raise(self._viewed.decode), FLOAT32), self.zero(g, k, n, when))
        return call("mul", lowest, self.scale(g, k, n, when))

    @cached_property
    def _has_whole_zeros(self) -> bool:
        zeros = self._zeros.value
        return zeros.itemsize == 1 or (zeros.size == 1 and zeros.item() in range(-256, 256))

    def element(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return call("mul", self.steps(g, k, n, self.zero(g, k, n, when), when), self.scale(g, k, n, when))
