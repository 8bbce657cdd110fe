"""Einstein summation, as views, sums and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from ..build import expect, gather, matmul, narrow, positions, reduce, reshape, squeeze, stretch, transpose
from ..errors import require
from ..graph import Node
from ..scalar import Monoid
from ..sizes import common, is_live
from ..types import format_shape

Label: TypeAlias = str | int  # A letter, or an axis under the ellipsis, counted back from its end.


class _Term(NamedTuple):
    x: Node
    labels: list[Label]

    def extents(self, labels: Sequence[Label]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, labels: Sequence[Label]) -> Node:
        """The tensor with its axes in the order of `labels`, and an extent of 1 for each that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return reshape(transpose(self.x, order), self.extents(labels))

    def summed(self, kept: Collection[Label]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(reduce(Monoid.SUM, self.x, axes, keepdims=False), [k for k in self.labels if k in kept])


def _labels(subscripts: str, unnamed: int) -> list[Label]:
    require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", subscripts), f"{subscripts!r} is not a term of an equation")
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]


def _term(subscripts: str, x: Node) -> _Term:
    """A repeated letter takes a diagonal."""
    labels = _labels(subscripts, x.rank - len(subscripts.replace(".", "")))
    require(len(labels) == x.rank, f"{subscripts!r} does not fit shape {format_shape(x.shape)}")
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        x, labels = transpose(x, others + pair), [labels[axis] for axis in (*others, pair[0])]
        *leading, rows, columns = x.shape
        x = expect(x, (*leading, rows, rows), f"{repeated[0]!r} stands for both {rows} and {columns}")
        x = reshape(x, (*leading, rows * rows))
        x = gather(x, positions(rows) * (rows + 1), -1) if is_live(rows) else narrow(x, -1, 0, rows, rows + 1)
    return _Term(x, labels)


def _without_stretched_axes(terms: Sequence[_Term]) -> list[_Term]:
    extents: dict[Label, int] = {}
    for term in terms:
        for label, extent in zip(term.labels, term.x.shape, strict=True):
            if extent != 1:
                known = extents.setdefault(label, extent)
                fits = known == extent or is_live(known, extent)
                require(fits, f"an axis of {known} cannot be matched with one of {extent}")
                extents[label] = common(known, extent)

    def squeezed(x: Node, labels: list[Label]) -> _Term:
        x = stretch(x, [extents.get(label, 1) for label in labels])
        axes = [axis for axis, label in enumerate(labels) if x.shape[axis] == 1 and label in extents]
        return _Term(squeeze(x, axes), [label for axis, label in enumerate(labels) if axis not in axes])

    return [squeezed(*term) for term in terms]


def _multiply(a: _Term, b: _Term, kept: Collection[Label]) -> _Term:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows, columns = [k for k in a.labels if k not in b.labels], [k for k in b.labels if k not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)

    def matrices(term: _Term, first: list[Label], second: list[Label]) -> Node:
        shape = (*term.extents(batch), prod(term.extents(first)), prod(term.extents(second)))
        return reshape(term.arranged(batch + first + second), shape)

    product = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(reshape(product, a.extents(batch + rows) + b.extents(columns)), labels)


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    """NumPy's einsum. Operands are multiplied from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(left.count(",") + 1 == len(operands), f"equation {equation!r} does not take {len(operands)} operand(s)")
    terms = _without_stretched_axes(list(map(_term, left.split(","), operands)))
    present = {label for term in terms for label in term.labels}
    implicit = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = _labels(right if arrow else implicit, sum(isinstance(label, int) for label in present))
    require(len(present.intersection(output)) == len(output), f"the result of {equation!r} has a stray letter")

    total, *rest = terms
    while rest:
        term, *rest = rest
        total = _multiply(total, term, {*output, *(label for later in rest for label in later.labels)})
    return total.summed(output).arranged(output)
