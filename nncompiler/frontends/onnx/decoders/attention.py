"""Spell an exported decoder's attention as the fast kernels expect it.

Queries become [1, kv_heads, group, tokens, channels], so that the heads which an exporter repeats are read from the
cache itself, and a mask that is proved to be causal becomes a Band. Attention of any other form stays as it is.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf, prod
from typing import Any

from ....ir import Graph, Monoid, Node, Shape, build, nn, require
from ....ir.expr import TRUE, Expr
from ....ir.folding import fill_of
from ....ir.graph import Operand, postorder
from ....ir.index import Index, ravel, variables
from ....ir.ops import (
    Band,
    Broadcast,
    Concat,
    Elementwise,
    Input,
    MatMul,
    Pointwise,
    Rearrangement,
    Reduce,
    Reshape,
    Select,
)
from ....ir.sizes import high
from ....ir.transform import transform, with_inputs
from .masks import HIDING, UNMASKED, Masks

_MOST_STEPS = 24  # Between a product and the softmax.


class _OtherFormError(Exception):
    pass


def _keeps_matrices(node: Node) -> bool:
    return isinstance(node.op, Reshape) and node.shape[-2:] == node.inputs[0].shape[-2:]


def _scores(weights: Node) -> Node:
    """The input of their softmax."""
    match weights:
        case Node(Reshape(), (x,)) if _keeps_matrices(weights):
            return _scores(x)
        case Node(Elementwise("div"), (Node(Elementwise("exp"), (Node(Elementwise("sub"), (x, peak)),)) as e, total)):
            last = (weights.rank - 1,)
            if (peak.op, *peak.inputs, total.op, *total.inputs) == (
                Reduce(Monoid.MAX, last),
                x,
                Reduce(Monoid.SUM, last),
                e,
            ):
                return x
    raise _OtherFormError


def _without_nan_guard(weights: Node) -> Node:
    """PyTorch zeroes the weights of a query that sees no key. Under a Band each sees its own."""
    match weights:
        case Node(Select(), (Node(Elementwise("ne"), (a, b)), zero, x)) if a is b is x and fill_of(zero) == 0:
            return x
    return weights


def _unscaled(x: Node) -> tuple[Node, float]:
    match x:
        case Node(Elementwise("mul"), (y, factor)) if y.shape == x.shape and (fill := fill_of(factor)) is not None:
            return y, fill.item()
    return x, 1


def _unrepeated(x: Node, heads: int) -> Node:
    """The [1, kv_heads, keys, channels] of which `x` repeats each head for neighbouring heads of queries."""
    views = []
    source = x
    while isinstance(source.op, Rearrangement | Broadcast):
        views.append(source)
        (source,) = source.inputs
    if not (source.rank == 4 and source.shape[0] == 1 and prod(x.shape[:-2]) in (1, heads)):
        raise _OtherFormError
    kv_heads, copies = source.shape[1], prod(x.shape[:-2])
    if source.shape[2:] != x.shape[-2:] or copies % kv_heads != 0:
        raise _OtherFormError
    grouped = build.reshape(x, (1, kv_heads, copies // kv_heads, *x.shape[-2:]))
    read: Callable[[Index, Expr], Any] = lambda at, _: ravel(at, source.shape)  # noqa: E731
    for view in (*reversed(views), *[grouped] * (grouped is not x)):
        read = partial(lambda op, operand, at, _: op.element(at, operand), view.op, Operand(view.inputs[0].type, read))
    index = variables("i", grouped.shape)
    if read(index, TRUE) is not ravel((*index[:2], *index[3:]), source.shape):
        raise _OtherFormError
    return source


def _hides(x: Node) -> bool:
    return (fill := fill_of(x)) is not None and bool(fill <= HIDING)


@dataclass
class _Layer:
    """One attention, as it is being spelled again."""

    shape: Shape  # Of the scores: [1, kv_heads, group, queries, keys].
    is_data: Callable[[Node], bool]
    masks: Masks
    windows: list[int] = field(default_factory=list)  # Of the masks that were left out.
    keeps_mask: bool = False
    steps: int = 0

    def unmasked(self, scores: Node) -> Node:
        """Without those of its last steps that a Band can stand for."""
        self._count_step(scores)
        if _keeps_matrices(scores):
            return self.unmasked(scores.inputs[0])
        data = [x for x in scores.inputs if self.is_data(x)]
        match scores, data:
            case Node(Elementwise("add")), [x]:
                pass
            case Node(Elementwise("max") | Select(), (*_, a, b)), [x] if (x is a and _hides(b)) or (
                x is b and _hides(a)
            ):
                pass
            case _:
                return self.grouped(scores)
        penalty = scores.op(*(nn.with_rank(build.constant(0, x.dtype), x.rank) if y is x else y for y in scores.inputs))
        if (window := self.masks.window(penalty, *self.shape[-2:])) is None:
            return scores.op(
                *(
                    self.unmasked(y) if y is x and scores.op == Elementwise("add") else self.operand(y, scores)
                    for y in scores.inputs
                )
            )
        self.windows += [window] * (window != UNMASKED)
        return self.unmasked(x)

    def grouped(self, scores: Node) -> Node:
        self._count_step(scores)
        match scores:
            case Node(MatMul(), (queries, keys)) if prod(queries.shape[:-2]) == prod(self.shape[:-2]):
                (queries, left), (keys, right) = _unscaled(queries), _unscaled(keys)
                cache = _unrepeated(build.move_axis(keys, -1, -2), prod(self.shape[:-2]))
                if cache.shape[1] == self.shape[1]:
                    queries = build.reshape(queries, self.shape[:3] + queries.shape[-2:])
                    return nn.scaled(
                        build.matmul(queries, build.move_axis(build.unsqueeze(cache, [2]), -1, -2)), left * right
                    )
            case Node(Reshape(), (x,)) if _keeps_matrices(scores):
                return self.grouped(x)
            case Node(Pointwise()):
                return scores.op(*(self.operand(x, scores) for x in scores.inputs))
        raise _OtherFormError

    def operand(self, x: Node, step: Node) -> Node:
        if self.is_data(x):
            return self.grouped(x)
        self.keeps_mask |= x.shape[-2] != 1
        if prod(x.shape[:-2]) == 1:
            return build.reshape(x, (1, 1, 1, *x.shape[-2:]))
        return build.reshape(build.broadcast(x, step.shape[:-2] + x.shape[-2:]), self.shape[:3] + x.shape[-2:])

    def _count_step(self, scores: Node) -> None:
        self.steps += 1
        if self.steps > _MOST_STEPS or scores.size != prod(self.shape) or scores.shape[-2:] != self.shape[-2:]:
            raise _OtherFormError


def _attention(product: Node, is_data: Callable[[Node], bool], masks: Masks, is_causal: bool) -> Node:
    guarded, values = product.inputs
    weights, heads = _without_nan_guard(guarded), prod(product.shape[:-2])
    scores, cache = _scores(weights), _unrepeated(values, heads)
    kv_heads, (queries, keys) = cache.shape[1], scores.shape[-2:]
    if not (isinstance(cache.op, Concat) and isinstance(cache.inputs[0].op, Input)):
        raise _OtherFormError
    layer = _Layer((1, kv_heads, heads // kv_heads, queries, keys), is_data, masks)
    scores = layer.unmasked(scores)
    message = "its attention has no causal mask, so it cannot take a prompt in blocks: export it as one model"
    require(is_causal or layer.windows or layer.keeps_mask or high(queries) == 1, message)
    if is_causal or layer.windows:
        scores = build.where(Band(queries, keys, min(filter(None, layer.windows), default=0))(), scores, -inf)
    regrouped = nn.softmax(scores, [-1])
    if weights is not guarded and layer.keeps_mask:
        regrouped = build.where(nn.is_nan(regrouped), 0, regrouped)
    return build.reshape(build.matmul(regrouped, build.unsqueeze(cache, [2])), product.shape)


def group_attention(graph: Graph, *, is_causal: bool) -> Graph:
    """If it `is_causal`, it gets a Band even where it has no mask."""
    masks, known = Masks(), dict[Node, bool]()

    def is_data(x: Node) -> bool:
        """Whether it depends on more than extents."""
        for node in postorder([x], known):
            known[node] = isinstance(node.op, Input) or any(map(known.get, node.inputs))
        return known[x]

    def regroup(old: Node, inputs: list[Node]) -> Node:
        node = with_inputs(old, inputs)
        with suppress(_OtherFormError):
            return _attention(node, is_data, masks, is_causal) if node.op == MatMul() else node
        return node

    return transform(graph, regroup)
