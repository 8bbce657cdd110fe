"""Attention and rotary embeddings. Between their ends, tensors are [batch, heads, steps, width]."""

from collections.abc import Sequence
from math import inf

import numpy as np

from .....ir import CompileError, Node, build, nn, require
from .....ir.build import cast, elementwise, where
from .....ir.folding import elements_of
from .....ir.nn.indexing import diagonals, is_within, per_sample, take
from .....ir.ops import Band
from .....ir.sizes import Extent, at_least, high, is_live, maximum, minimum
from .....ir.types import BOOL, FLOAT32, INT32, format_shape
from ..arguments import Lowering, counted, integer
from .fused import biased

_LOWEST = float(np.finfo(FLOAT32).min)


def _heads(x: Node, count: int) -> Node:
    fits = x.rank == 3 and count > 0 and build.fixed(x.shape[2], "its width") > 0 and x.shape[2] % count == 0
    require(fits, f"shape {format_shape(x.shape)} does not divide into {count} heads")
    return build.transpose(build.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _joined(x: Node) -> Node:
    return nn.flatten(build.transpose(x, (0, 2, 1, 3)), 2)


def _for_each_head(x: Node, query: Node) -> Node:
    """A group of query heads may share one head of keys and values."""
    mismatch = f"keys or values {format_shape(x.shape)} do not fit queries {format_shape(query.shape)}"
    require(
        x.rank == 4 and build.fixed(x.shape[1], "its number of heads") and query.shape[1] % x.shape[1] == 0, mismatch
    )
    x, group = build.expect_extent(x, 0, query.shape[0], mismatch), query.shape[1] // x.shape[1]
    return x if group == 1 else nn.flatten(build.broadcast(build.unsqueeze(x, [2]), (group, 1, 1)), 1, 2)


def _scores(query: Node, key: Node, scale: float) -> Node:
    """A scale of zero stands for the usual one."""
    product = build.matmul(query, build.move_axis(_for_each_head(key, query), -1, -2))
    return nn.scaled(nn.widen(product), scale or build.fixed(query.shape[-1], "the width of a head") ** -0.5)


def _weighted(scores: Node, value: Node, sinks: Node | None = None) -> Node:
    """A sink is one more score for each query, whose weight goes to no value."""
    column = [build.broadcast(nn.stretched(sinks, scores), (*scores.shape[:3], 1))] if sinks else []
    weights = build.slice_axis(nn.softmax(build.concat([scores, *column], 3), [-1]), 3, 0, scores.shape[3])
    return build.matmul(cast(weights, value.dtype), _for_each_head(value, scores))


# Rotary embeddings


def _rotated(x: Node, positions: Node, cosines: Node, sines: Node, *, interleaved: bool) -> Node:
    """Turn pairs of channels by the angles of their step. Channels beyond the tables' pairs stay as they are."""
    mismatch = f"angles {format_shape(cosines.shape)} do not fit heads of {x.shape[3]} channels"
    require(cosines.rank == positions.rank == 2, mismatch)
    require(2 * cosines.shape[1] <= build.fixed(x.shape[3], "the width of a head"), mismatch)
    sines = build.expect(sines, cosines.shape, mismatch)
    mismatch = f"positions {format_shape(positions.shape)} do not fit {x.shape[2]} steps"
    positions = build.expect_extent(positions, 1, x.shape[2], mismatch)
    pairs, member = cosines.shape[1], 4 if interleaved else 3
    cos, sin = (build.unsqueeze(nn.widen(take(table, positions, 0)), [1, member]) for table in (cosines, sines))
    turned = nn.widen(build.slice_axis(x, 3, 0, 2 * pairs))
    paired = build.reshape(turned, (*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))))
    partners = build.slice_axis(paired, member, None, None, -1) * nn.along(np.array([-1, 1]), member, 5, turned.dtype)
    turned = cast(build.reshape(nn.affine(paired, cos) + nn.affine(partners, sin), turned.shape), x.dtype)
    return turned if turned.shape == x.shape else build.concat([turned, build.slice_axis(x, 3, 2 * pairs, None)], 3)


def rotary_embedding(
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    """A lone position is that of the first step."""
    require(x.rank in (3, 4) and cosines.rank == 2 and cosines.size, "it needs an input of rank 3 or 4, and a table")
    heads = x if x.rank == 4 else _heads(x, num_heads or x.shape[2] // (2 * cosines.shape[1]))
    if positions.rank < 2:
        positions = build.reshape(positions, ()) + nn.along(build.positions(heads.shape[2]), 1, 2, positions.dtype)
    width = rotary_embedding_dim or heads.shape[3]
    # onnxruntime reads a wider table as if its rows had only that width, and so takes the angles of other steps.
    require(width == 2 * cosines.shape[1], f"its tables must have one angle for each pair of {width} channels")
    turned = _rotated(heads, positions, cosines, sines, interleaved=interleaved)
    return turned if x.rank == 4 else _joined(turned)


# Attention with a mask


def _is_seen(mask: Node, scores: Node) -> Node:
    """A mask has a flag for each key, or for each query and key, or it is the number of keys of each sample."""
    require(mask.dtype == INT32 and 1 <= mask.rank <= 3, f"a mask of type {mask.type} is not supported")
    if mask.rank == 1:
        return elementwise("lt", nn.positions(scores, 3), per_sample(mask, scores, 0))
    return elementwise("lt", 0, build.unsqueeze(mask, range(1, 5 - mask.rank)))


def _attend(
    query: Node,
    new: Sequence[Node],
    past: Sequence[Node],
    mask: Node | None,
    bias: Node | None,
    unidirectional: bool,
    mask_filter_value: float,
    scale: float,
) -> list[Node]:
    """The result, and all the keys and values so far. Masks are finite, so a row with no key to see is not NaN."""
    key, value = (build.concat(pair, 2) for pair in zip(past, new, strict=True)) if past else new
    scores = biased(_scores(query, key, scale), bias)
    penalty = mask and where(_is_seen(mask, scores), build.constant(0, scores.dtype), mask_filter_value)
    if unidirectional and high(query.shape[2]) > 1:
        # There onnxruntime shows the last query every key, and lines the others up with the first keys.
        hidden = new[0].shape[2] * (1 if query.shape[2] == new[0].shape[2] else at_least(query.shape[2], 2))
        message = "with 'unidirectional', it cannot have more new keys than queries"
        scores = build.provided(scores, query.shape[2] - hidden, message)
        is_later = elementwise("lt", key.shape[2] - hidden, diagonals(scores.shape[2:]))
        penalty = where(is_later, _LOWEST, penalty or build.constant(0, scores.dtype))
    return [_joined(_weighted(biased(scores, penalty), value)), key, value]


def self_attention(
    parts: Sequence[Node],
    past: Node | None,
    bias: Node | None,
    mask: Node | None,
    heads: int,
    unidirectional: bool,
    mask_filter_value: float,
    scale: float,
) -> list[Node]:
    """`parts` are the queries, the keys and the values. The past and the present have the latter two in one tensor."""
    query, *new = (_heads(part, heads) for part in parts)
    earlier = [build.squeeze(part, [0]) for part in nn.split(past, 0, [1, 1])] if past else []
    y, key, value = _attend(query, new, earlier, mask, bias, unidirectional, mask_filter_value, scale)
    return [y, build.concat([build.unsqueeze(z, [0]) for z in (key, value)], 0)] if key.shape == value.shape else [y]


def attention(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: bool = False,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> list[Node]:
    parts = nn.split(biased(build.matmul(x, weights), bias), -1, counted(qkv_hidden_sizes or [1] * 3, 3, "sizes"))
    return self_attention(parts, past, attention_bias, mask, num_heads, unidirectional, mask_filter_value, scale)


def multi_head_attention(
    query: Node,
    key: Node,
    value: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    num_heads: int,
    unidirectional: bool = False,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> list[Node]:
    """Keys and values of rank 4 come from a cache, and have their heads and their bias already."""
    require(query.rank == 3 and key.rank == value.rank in (3, 4), "packed queries, keys and values are not supported")
    require(bool(past_key) == bool(past_value), "it needs both past keys and past values, or neither")
    operands = [query, key, value]
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in operands]
    biases = nn.split(bias, 0, widths) if bias else [None] * 3
    query, *new = (_heads(biased(x, b), num_heads) if x.rank == 3 else x for x, b in zip(operands, biases, strict=True))
    earlier = [past_key, past_value] if past_key and past_value else []
    return _attend(query, new, earlier, mask, attention_bias, unidirectional, mask_filter_value, scale)


# Attention with a length for each sample


def _appended(past: Node | None, new: Node, start: Node, length: int) -> Node:
    """A cache of `length` steps: the past up to `start`, then the new steps, then zeros."""
    steps = nn.along(build.positions(length), 2, 4, INT32) - start
    cache = where(is_within(steps, new.shape[2]), build.take_along(new, nn.clip(steps, 0, new.shape[2] - 1), 2), 0)
    if past is None or not past.size:
        return cache
    kept = build.pad(past, [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)])
    return where(elementwise("lt", steps, 0), nn.stretched(kept, cache), cache)


def _follows_past(past: Node | None, last_steps: Node, count: Extent, total: Extent) -> bool:
    """Whether it is known that every sample's steps come right after the whole of its cache."""
    lasts = elements_of(last_steps)
    is_whole = past is not None and past.shape[2] + count == total
    return is_whole and lasts is not None and all(last == total - 1 for last in lasts.flat)


def _either(flag: Extent, chosen: Node, otherwise: Node) -> Node:
    if not is_live(flag):
        return chosen if flag else otherwise
    return where(build.constant(flag, BOOL), chosen, cast(otherwise, chosen.dtype))


def group_query_attention(
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_steps: Node,
    total_length: Node,
    cosines: Node | None = None,
    sines: Node | None = None,
    positions: Node | None = None,
    attention_bias: Node | None = None,
    sinks: Node | None = None,
    key_scale: Node | None = None,
    value_scale: Node | None = None,
    query_norm: Node | None = None,
    key_norm: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> list[Node]:
    """Causal attention. A first prompt starts at step 0, and anything else ends at its sample's last step."""
    require(local_window_size > 0 or local_window_size == -1, f"a window of {local_window_size} steps is empty")
    require(bool(key) == bool(value) and bool(past_key) == bool(past_value), "its keys and values do not pair up")
    require(not (key_scale or value_scale), "a quantised cache is not supported")
    require(bool(query_norm) == bool(key_norm), "it needs norms of both queries and keys, or of neither")
    counts = num_heads, kv_num_heads, kv_num_heads
    parts = (query, key, value) if key and value else nn.split(query, -1, counts)
    query, key, value = map(_heads, parts, counts)
    if query_norm and key_norm:
        query = nn.rms_norm(query, query_norm, [-1], q_norm_epsilon or qk_norm_epsilon)
        key = nn.rms_norm(key, key_norm, [-1], k_norm_epsilon or qk_norm_epsilon)
    count, total = query.shape[2], integer(total_length, "total_sequence_length")
    mismatch = f"its steps do not fit a total length of {total}"
    query = build.provided(query, minimum(count - 1, total - count), mismatch)
    key, value = (build.expect_extent(x, 2, count, mismatch) for x in (key, value))
    is_first = at_least(count, total)

    require(all(x.rank == 4 for x in (past_key, past_value) if x), "its cache must have rank 4")
    last = per_sample(cast(build.reshape(last_steps, [-1]), INT32), query, 0)
    appends = _follows_past(past_key, last_steps, count, total)
    start = last + (1 - count)
    start = start if appends else _either(is_first, build.constant([[[[0]]]], INT32), start)
    steps = start + nn.positions(query, 2)

    if do_rotary:
        if cosines is None or sines is None:
            raise CompileError("it has no angles to rotate by")
        places = build.squeeze(steps, [1, 3])
        if positions:  # Every sample of a first prompt counts on from the very first position.
            counted_on = places + cast(nn.crop(positions, [1, 1], [0, 0]), INT32)
            places = _either(is_first, counted_on, positions)
        query, key = (_rotated(x, places, cosines, sines, interleaved=rotary_interleaved) for x in (query, key))
    if appends and past_key and past_value:
        key, value = build.concat([past_key, key], 2), build.concat([past_value, value], 2)
    else:
        length = maximum(total, past_key.shape[2] if past_key else 0)
        key, value = _appended(past_key, key, start, length), _appended(past_value, value, start, length)

    scores = _scores(query, build.slice_axis(key, 2, 0, total), scale)
    scores = biased(elementwise("tanh", scores / softcap) * softcap if softcap > 0 else scores, attention_bias)
    reach = local_window_size if local_window_size > 0 else total
    if appends:
        is_seen = Band(count, total, max(local_window_size, 0))()
    else:
        keys = nn.positions(scores, 3)
        is_seen = elementwise("and", is_within(steps - keys, reach), elementwise("le", keys, last))
    sinks = nn.per_channel(sinks, scores) if sinks else build.constant(0) if smooth_softmax == 1 else None
    y = _weighted(where(is_seen, scores, -inf), build.slice_axis(value, 2, 0, total), sinks)
    # The padding of a short prompt may lie a whole window beyond its last key.
    if is_first and not appends and local_window_size > 0 and high(count) > reach:
        y = where(elementwise("lt", steps - last, reach), y, 0)
    return [_joined(y), key, value]


OPERATORS: dict[str, Lowering] = {
    "Attention": attention,
    "GroupQueryAttention": group_query_attention,
    "MultiHeadAttention": multi_head_attention,
    "RotaryEmbedding": rotary_embedding,
}
