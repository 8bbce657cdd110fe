"""Encoded weights as kernels read them. `encoded_arrays.py` says how they lie on the device."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Self

import numpy as np

from ..ir import Node, Shape
from ..ir.codes import Code, FloatCode, SplitCode
from ..ir.expr import TRUE, Call, Expr, Literal, call, literal
from ..ir.index import Affine
from ..ir.live import symbols_in
from ..ir.ops import Cast, Constant, Decode, Rearrangement, Slice
from ..ir.ops.encoded import PerBlock, is_decode, product
from ..ir.types import FLOAT16, FLOAT32, INT32, round_up
from .encoded_arrays import PANEL as PANEL
from .encoded_arrays import Blocks, Viewed, Words
from .storage import Tensor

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


def _masked(word: Expr, mask: int, period: int) -> Expr:
    """With the mask repeated every `period` bits."""
    return call("bitand", word, literal(np.uint32(sum(mask << at for at in range(0, 32, period))).view(INT32), INT32))


@dataclass(frozen=True, eq=False)
class Encoded:
    """Encoded matrices [batch, k, n]. An element is its `steps` times its `scale`, plus any `offset`."""

    _viewed: Viewed
    planes: tuple[Tensor, ...]  # The words of the codes, or of their low nibbles and then of their high bits.
    _each: PerBlock[Blocks]

    @classmethod
    def of(cls, matrices: Node) -> Self | None:
        """None if they are not encoded, or if their views cut the blocks so small that the scales would multiply."""
        if not (is_encoded(matrices) and matrices.size):
            return None
        node, views = matrices, []
        while not isinstance(node.op, Decode):
            views += [] if isinstance(node.op, Cast) else [(node.op, node.inputs[0].type)]
            node = node.inputs[0]
        viewed = Viewed(node.op, tuple(reversed(views)), matrices.shape)
        codes, *each = (x.op.value for x in node.inputs if isinstance(x.op, Constant))
        planes = tuple(Tensor.of(Words(codes, viewed, plane)) for plane in range(len(node.op.numbers.planes)))
        found = cls(viewed, planes, node.op.per_block(each, lambda x, block: Blocks(x, viewed, block)))
        growth = max(blocks.growth for blocks in found._blocks)
        return found if growth <= found.words.buffer.nbytes // 8 + _FREE_BYTES else None

    @property
    def _blocks(self) -> tuple[Blocks, ...]:
        return self._each.zeros, *self._each.scales, *self._each.offsets

    @property
    def _code(self) -> Code:
        return self._viewed.decode.numbers

    @property
    def shape(self) -> Shape:
        return self._viewed.shape

    @property
    def words(self) -> Tensor:
        return self.planes[0]

    @property
    def bits(self) -> int:
        return self._code.bits

    @property
    def terms(self) -> int:
        """The codes in one of the `words`."""
        return 32 // self._code.planes[0]

    @property
    def nbytes(self) -> int:
        return sum(x.buffer.nbytes for x in (*self.planes, *(blocks.tensor for blocks in self._blocks)) if x)

    @property
    def is_dense(self) -> bool:
        """Whether filling the last panel and the last word adds at most a quarter."""
        return 4 * self.words.buffer.length * self.terms <= 5 * prod(self.shape)

    @property
    def has_offsets(self) -> bool:
        return bool(self._each.offsets)

    @cached_property
    def _depth(self) -> int:
        return gcd(*(blocks.depth for blocks in self._blocks), _LONGEST_RUN)

    @property
    def run(self) -> int:
        """Kernels unroll this many of k: whole words of every plane, and a single block if that is long enough."""
        return max(self._depth, self._code.group)

    @property
    def span(self) -> int:
        """How many of a run share their scale, zero point and offset, if that is whole `words`. Else 0."""
        return self._depth if self._depth >= self.terms else 0

    @property
    def has_even_runs(self) -> bool:
        """Whether one scale, zero point and offset serve a whole run."""
        return self.span == self.run

    def has_column(self, n: Affine) -> Expr:
        """The columns that fill the last panel may be read too. Their values are arbitrary."""
        return n < round_up(self.shape[2], PANEL)

    def scale(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return product([level.read(g, k, n, when) for level in self._each.scales])

    def offset(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return product([level.read(g, k, n, when) for level in self._each.offsets])

    def zero(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return self._each.zeros.read(g, k, n, when)

    def word(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return self.words.load((g, n // PANEL, k // self.terms, n % PANEL), when)

    def steps(self, g: Affine, k: Affine, n: Affine, zero: Expr, when: Expr = TRUE) -> Expr:
        """A code less its zero point. The printer's `field` subtracts a whole number for free."""
        code, raised = self._code, literal(self._viewed.raised, FLOAT32)
        if isinstance(code, SplitCode):  # Four codes share the work of merging their planes.
            word, shift = self.fields(g, k // 8 * 8 + k % 2, n, 8, when), k % 8 // 2 * 8
        else:
            word, shift = self.word(g, k, n, when), k % self.terms * self.bits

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
        return 0 if isinstance(self._code, FloatCode) else self.span

    def fields(self, g: Affine, k: Affine, n: Affine, bits: int, when: Expr = TRUE) -> Expr:
        """An int32 with an unsigned code in each field of 8 or 16 `bits`: that of k, and every `stride(bits)`-th after.

        So k must be among the first `stride(bits)` of its word.
        """
        code, shift = self._code, k % self.terms * self._code.planes[0]
        low = _masked(call("shr", self.word(g, k, n, when), shift), (1 << code.planes[0]) - 1, bits)
        if not isinstance(code, SplitCode):
            return low
        row, bit = code.high_place(k)
        high, places = self.planes[1].load((g, n // PANEL, row, n % PANEL), when), shift + bit
        if places.terms:
            high = call("shl", call("shr", high, places), literal(4, INT32))
        elif places.offset != 4:
            high = call("shr" if places.offset > 4 else "shl", high, literal(abs(places.offset - 4), INT32))
        return call("bitor", low, _masked(high, (1 << code.planes[1]) - 1 << 4, bits))

    def stride(self, bits: int) -> int:
        return bits // self._code.planes[0]

    def base(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        """An element is its unsigned code times its `scale`, plus this."""
        zero, raised = self.zero(g, k, n, when), self._viewed.raised
        if self.has_offsets and isinstance(zero, Literal) and zero.value + raised == 0:
            return self.offset(g, k, n, when)
        return self._scaled(call("sub", literal(-raised, FLOAT32), zero), g, k, n, when)

    @property
    def origin(self) -> int | None:
        """The unsigned code that stands for zero, if that is the same whole number for every element."""
        zeros = self._each.zeros.value
        is_shared = zeros.size == 1 and self._has_whole_zeros and not self.has_offsets
        return int(zeros.item()) + self._viewed.raised if is_shared else None

    @cached_property
    def _has_whole_zeros(self) -> bool:
        zeros = self._each.zeros.value
        return zeros.itemsize == 1 or (zeros.size == 1 and zeros.item() in range(-256, 256))

    def _scaled(self, steps: Expr, g: Affine, k: Affine, n: Affine, when: Expr) -> Expr:
        scaled = call("mul", steps, self.scale(g, k, n, when))
        return call("add", scaled, self.offset(g, k, n, when)) if self.has_offsets else scaled

    def element(self, g: Affine, k: Affine, n: Affine, when: Expr = TRUE) -> Expr:
        return self._scaled(self.steps(g, k, n, self.zero(g, k, n, when), when), g, k, n, when)
