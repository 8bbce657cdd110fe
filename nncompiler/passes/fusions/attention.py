"""Recognise attention in the primitives that it was lowered to, however its exporter spelled it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ...ir import Graph, Monoid, Node, build
from ...ir.fused import Attention
from ...ir.graph import postorder
from ...ir.ops import (
    Band,
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Input,
    MatMul,
    Pointwise,
    Reduce,
    Reshape,
    Select,
)
from ...ir.transform import transform, with_inputs
from ...ir.types import BOOL, FLOAT16, FLOAT32
from .bands import banded
from .offer import Offer

_MOST_STEPS = 24  # Between a product and the softmax.


@dataclass
class _Match:
    """Old nodes, found by walking back from the second product."""

    members: list[Node]  # All that the fused node replaces.
    drops_nan: bool = False
    blanked: Node | None = None  # A Select that zeroes whole rows of weights.
    steps: list[Node] = field(default_factory=list)  # From the first product to the input of the softmax.


def _keeps_matrices(node: Node) -> bool:
    return isinstance(node.op, Reshape) and node.shape[-2:] == node.inputs[0].shape[-2:]


def _is_zero(node: Node) -> bool:
    return isinstance(node.op, Constant) and not node.op.value.any()


def _softmax_input(weights: Node, found: _Match) -> Node | None:
    match weights:
        case Node(Elementwise("div"), (Node(Elementwise("exp"), (shifted,)) as powers, total)):
            if shifted.op == Elementwise("sub"):
                (x, peak), last = shifted.inputs, (weights.rank - 1,)
                found.members += weights, powers, shifted, peak, total
                has_peak = peak.op == Reduce(Monoid.MAX, last) and peak.inputs == (x,)
                return x if has_peak and total.op == Reduce(Monoid.SUM, last) and total.inputs == (powers,) else None
    return None


def _scores(weights: Node, found: _Match) -> Node | None:
    """Walk back from the weights of the second product, through what exporters put after a softmax."""
    match weights:
        case Node(Cast() | Reshape(), (x,)) if x.dtype.kind == "f" and x.shape[-2:] == weights.shape[-2:]:
            pass
        case Node(Select(), (test, zero, x)) if _is_zero(zero) and (test.op, *test.inputs) == (Elementwise("ne"), x, x):
            found.members.append(test)
            found.drops_nan = True
        case Node(Select(), (rows, zero, x)) if _is_zero(zero) and rows.shape[-1] == 1 and not found.blanked:
            found.blanked = weights
        case _:
            return _softmax_input(weights, found)
    found.members.append(weights)
    return _scores(x, found) if len(found.members) < _MOST_STEPS else None


def _behind(scores: Node) -> Iterator[Node]:
    """The nodes that reach `scores` element by element, nearest first."""
    queue = [scores]
    for node in queue:
        yield node
        if isinstance(node.op, Pointwise) or _keeps_matrices(node):
            queue += (x for x in dict.fromkeys(node.inputs) if x.size == scores.size and x not in queue)


def _match(result: Node, graph: Graph) -> _Match | None:
    found = _Match([])
    weights = result.inputs[0]
    scores = _scores(weights, found) if weights.shape[:-1] == result.shape[:-1] else None
    if scores is None or scores.size != weights.size:
        return None
    near = list(islice(_behind(scores), _MOST_STEPS))
    product = next((node for node in near if isinstance(node.op, MatMul)), None)
    if product is None:
        return None
    found.steps = [product]
    beyond = {x for node in near for x in node.inputs if x not in near}
    for node in postorder([scores], known=beyond.union(product.inputs)):
        if node in near and any(x in found.steps for x in node.inputs):
            found.steps.append(node)
    found.members += found.steps
    inside = {*found.members, result}
    is_private = all(inside.issuperset(graph.users[node]) and node not in graph.results for node in found.members)
    is_plain = all(isinstance(node.op, Pointwise | Reshape) for node in found.steps[1:])
    dtypes = {x.dtype for node in (*found.steps, result) for x in node.inputs}
    outside = (result.inputs[1], *(found.blanked.inputs[:1] if found.blanked else ()))
    fits = is_private and is_plain and dtypes <= {FLOAT32, FLOAT16, BOOL} and inside.isdisjoint(outside)
    return found if fits and found.steps[-1] is scores else None


def _unscaled(node: Node) -> tuple[Node, float]:
    match node:
        case Node(Elementwise("mul" | "div" as function), (x, Node(Constant(factor)))) if factor.size == 1:
            if 2**-10 <= abs(factor.item()) <= 2**10:
                return x, factor.item() if function == "mul" else 1 / factor.item()
    return node, 1.0


def _blank_rows(found: _Match, like: Node, new: Mapping[Node, Node]) -> Node:
    """Which rows of `like` have their weights zeroed."""
    assert found.blanked
    rows = new[found.blanked.inputs[0]]
    if like.shape[:-1] == found.blanked.shape[:-1]:
        return rows
    return build.reshape(build.broadcast(rows, (*found.blanked.shape[:-1], 1)), (*like.shape[:-1], 1))


def _unstretched(node: Node) -> Node:
    """Without a broadcast that a pointwise op would do by itself."""
    x = node.inputs[0] if isinstance(node.op, Broadcast) else node
    return x if all(old in (1, new) for old, new in zip(x.shape, node.shape, strict=True)) else node


def _masking(found: _Match) -> tuple[Node, Node, Band] | None:
    """The last step that changes the scores, if it is a causal mask, with the scores before it and its band."""
    step = found.steps[-1]
    while (type(step.op) is Cast or _keeps_matrices(step)) and step.inputs[0].dtype.kind == "f":
        step = step.inputs[0]
    before = None if found.blanked else banded(step)
    return (step, *before) if before and before[0] in found.steps else None


def _fuse(found: _Match, result: Node, new: Mapping[Node, Node]) -> Node:
    """A blank row gets equal scores, so that its result is finite just where the values are."""
    masking, unmasked, band = _masking(found) or (None, None, None)
    product, *steps = found.steps
    inner = {product: Input("", product.type)()}
    extras: dict[Node, Node] = {}
    for node in steps:
        if unmasked and node is masking:
            inner[node] = inner[unmasked]
            continue
        for x in node.inputs:
            if x not in inner:
                extra = _unstretched(new[x])
                inner[x] = Input(str(len(extras)), extra.type)()
                extras[inner[x]] = extra
        inner[node] = node.op(*(inner[x] for x in node.inputs))
    scores = inner[found.steps[-1]]
    if found.blanked:
        for extra in (_blank_rows(found, scores, new), build.constant(np.zeros((1,) * scores.rank, scores.dtype))):
            extras[Input(str(len(extras)), extra.type)()] = extra
        scores = Select()(*list(extras)[-2:], scores)
    ports = {"": inner[product]} | {str(number): port for number, port in enumerate(extras)}
    (queries, left), (keys, right) = (_unscaled(new[x]) for x in product.inputs)
    op = Attention(
        result.shape, left * right, found.drops_nan, Graph(ports, {"": scores}), band.window if band else None
    )
    return op(queries, keys, new[result.inputs[1]], *extras.values())


def fuse_attention(old: Node, graph: Graph, new: Mapping[Node, Node]) -> Offer | None:
    if not (isinstance(old.op, MatMul) and (found := _match(old, graph))):
        return None
    fused = _fuse(found, old, new)
    result = build.where(_blank_rows(found, old, new), fused - fused, fused) if found.blanked else fused
    return Offer(fused, result, {fused: [*found.members, old]})


def widen_weights(graph: Graph, *, has_tensor_cores: bool) -> Graph:
    """Keep the weights of an unfused half attention in float. Rounding them pays only where tensor cores are busy."""

    def widened(node: Node) -> Node:
        match node:
            case Node(Cast(), (x,)) if x.dtype == FLOAT32:
                return x
            case Node(Select(), (condition, zero, x)):
                return build.where(condition, widened(zero), widened(x))
            case Node(Reshape(), (x,)):
                return node.op(widened(x))
        return build.cast(node, FLOAT32)

    def widen(old: Node, inputs: list[Node]) -> Node:
        is_half = isinstance(old.op, MatMul) and old.dtype == FLOAT16
        if is_half and not (has_tensor_cores and Attention.is_large(*inputs[0].shape[-2:])) and _match(old, graph):
            return build.cast(old.op(widened(inputs[0]), build.cast(inputs[1], FLOAT32)), FLOAT16)
        return with_inputs(old, inputs)

    return transform(graph, widen)
