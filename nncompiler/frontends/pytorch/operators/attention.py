"""Scaled dot-product attention, as PyTorch records it for tensors on the CPU. Each is [batch, heads, steps, width]."""

from math import inf

from ....ir import Monoid, Node, build, nn, require
from ....ir.build import elementwise, matmul
from ....ir.nn.indexing import diagonals
from .call import Table


def _swapped(x: Node) -> Node:
    return build.move_axis(x, -1, -2)


def _for_each_head(x: Node, query: Node) -> Node:
    """A group of query heads may share one head of keys and values."""
    samples, heads, *rest = x.shape
    copies = build.broadcast(build.unsqueeze(x, [2]), (samples, heads, query.shape[1] // heads, *rest))
    return x if heads == query.shape[1] else build.reshape(copies, (samples, query.shape[1], *rest))


def _over_heads(gradient: Node, x: Node) -> Node:
    grouped = build.reshape(gradient, (*x.shape[:2], -1, *x.shape[2:]))
    return gradient if gradient.shape == x.shape else build.reduce(Monoid.SUM, grouped, [2], keepdims=False)


def _factor(query: Node, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(query: Node, key: Node, is_causal: bool, mask: Node | None, scale: float | None) -> Node:
    scores = nn.widen(matmul(query, _swapped(_for_each_head(key, query)))) * _factor(query, scale)
    scores = scores if mask is None else scores + build.cast(mask, scores.dtype)
    return build.where(elementwise("le", diagonals(scores.shape[-2:]), 0), scores, -inf) if is_causal else scores


def attention(
    query: Node,
    key: Node,
    value: Node,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, Node]:
    """The result, and the logarithm of each softmax's divisor. Both are zero for a row that is masked out whole."""
    require(dropout == 0, "this form of attention has no dropout")
    scores = _scores(query, key, is_causal, attn_mask, scale)
    result = matmul(build.cast(nn.softmax(scores, [-1]), value.dtype), _for_each_head(value, query))
    divisor = nn.log_sum_exp(scores, [-1])
    if attn_mask is not None:
        is_blind = elementwise("eq", build.reduce(Monoid.MAX, scores if is_causal else attn_mask, [-1]), -inf)
        result, divisor = build.where(is_blind, 0, result), build.where(is_blind, 0, divisor)
    return result, build.squeeze(divisor, [-1])


def attention_backward(
    gradient: Node,
    query: Node,
    key: Node,
    value: Node,
    result: Node,
    log_divisor: Node,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> tuple[Node, Node, Node]:
    """The weights are computed again, so that nothing quadratic is kept between the two passes."""
    weights = elementwise("exp", _scores(query, key, is_causal, attn_mask, scale) - build.unsqueeze(log_divisor, [-1]))
    weights = build.cast(weights, value.dtype)
    of_weights = matmul(gradient, _swapped(_for_each_head(value, query)))
    of_scores = weights * (of_weights - nn.total(gradient * result, [-1])) * _factor(query, scale)
    return (
        matmul(of_scores, _for_each_head(key, query)),
        _over_heads(matmul(_swapped(of_scores), query), key),
        _over_heads(matmul(_swapped(weights), gradient), value),
    )


OPERATORS: Table = {
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention_backward,
}
