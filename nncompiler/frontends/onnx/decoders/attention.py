"""Spell an exported decoder's attention as the fast kernels expect it.

Queries become [1, kv_heads, group, tokens, channels], so that the heads which an exporter repeats are read from the
cache itself, and a mask that is proved to be causal becomes a Band. Attention of any other form stays as it is.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf, prod

from ....ir import Graph, Monoid, Node, Shape, build, nn, require
from ....ir.folding import fill_of
from ....ir.graph import Operand, postorder
from ....ir.index import Affine, Index, ravel, unravel, variables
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
            if _reduces_rows(peak, Monoid.MAX, x) and _reduces_rows(total, Monoid.SUM, e):
                return x
    raise _OtherFormError


def _reduces_rows(node: Node, monoid: Monoid, x: Node) -> bool:
    return node.op == Reduce(monoid, (x.rank - 1,)) and node.inputs == (x,)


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


def _origin(view: Node, index: Index) -> tuple[Node, Index]:
    """The tensor that it rearranges or repeats, and where in that an element comes from."""
    if not isinstance(view.op, Rearrangement | Broadcast):
        return view, index
    (x,) = view.inputs
    place = view.op.element(index, Operand(x.type, lambda at, _: ravel(at, x.shape)))
    assert isinstance(place, Affine)
    return _origin(x, unravel(place, x.shape))


def _unrepeated(x: Node) -> Node:
    """The [1, kv_heads, keys, channels] of which `x` repeats each head for neighbouring heads of queries."""
    source, _ = _origin(x, variables("i", x.shape))
    if not (source.rank == 4 and source.shape == (1, source.shape[1], *x.shape[-2:])):
        raise _OtherFormError
    if prod(x.shape[:-2]) % source.shape[1] == 0:
        grouped = build.reshape(x, (1, source.shape[1], prod(x.shape[:-2]) // source.shape[1], *x.shape[-2:]))
        index = variables("i", grouped.shape)
        if _origin(grouped, index)[1] == index[:2] + index[3:]:
            return source
    raise _OtherFormError


def _hides(x: Node) -> bool:
    return (fill := fill_of(x)) is not None and bool(fill <= HIDING)


def _may_mask(step: Node, x: Node) -> bool:
    """Whether the step keeps or hides each of the scores `x` just as it would a zero."""
    if step.op == Elementwise("max") or isinstance(step.op, Select):
        a, b = step.inputs[-2:]
        return (x is a and _hides(b)) or (x is b and _hides(a))
    return step.op == Elementwise("add") and x in step.inputs


def _pairs_heads(left: Node, right: Node) -> bool:
    """Whether each matrix on the left of a product has its own on the right, or all have the same."""
    return right.shape[:-2] == left.shape[:-2] or prod(right.shape[:-2]) == 1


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
        x, *others = [x for x in scores.inputs if self.is_data(x)] or [scores]
        if others or not _may_mask(scores, x):
            return self.grouped(scores)
        zero = nn.with_rank(build.constant(0, x.dtype), x.rank)
        window = self.masks.window(scores.op(*(zero if y is x else y for y in scores.inputs)), *self.shape[-2:])
        if window is not None:
            self.windows += [window] * (window != UNMASKED)
            return self.unmasked(x)
        if scores.op == Elementwise("add"):  # A bias may as well come before the mask.
            return scores.op(*(self.unmasked(y) if y is x else self.operand(y, scores) for y in scores.inputs))
        return self.grouped(scores)

    def grouped(self, scores: Node) -> Node:
        self._count_step(scores)
        match scores:
            case Node(MatMul(), (queries, keys)):
                return self.product(queries, keys)
            case Node(Reshape(), (x,)) if _keeps_matrices(scores):
                return self.grouped(x)
            case Node(Pointwise()):
                return scores.op(*(self.operand(x, scores) for x in scores.inputs))
        raise _OtherFormError

    def product(self, queries: Node, keys: Node) -> Node:
        """A scale moves to the scores, so that the cache is read as it is."""
        (queries, left), (keys, right) = _unscaled(queries), _unscaled(keys)
        cache = _unrepeated(build.move_axis(keys, -1, -2))
        if cache.shape[1] != self.shape[1] or not _pairs_heads(queries, keys):
            raise _OtherFormError
        queries = build.reshape(queries, self.shape[:3] + queries.shape[-2:])
        return nn.scaled(build.matmul(queries, build.move_axis(build.unsqueeze(cache, [2]), -1, -2)), left * right)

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
    scores, cache = _scores(weights), _unrepeated(values)
    kv_heads, (queries, keys) = cache.shape[1], scores.shape[-2:]
    if not (isinstance(cache.op, Concat) and isinstance(cache.inputs[0].op, Input) and _pairs_heads(guarded, values)):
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
