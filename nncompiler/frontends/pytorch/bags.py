"""Decompositions of nn.EmbeddingBag and its gradients. What belongs to no bag goes to a spare one after the last."""

from typing import Any

import torch

from .searching import run_numbers

_MEAN, _MAX = 1, 2  # Modes, after the sum.


def embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any,
    scale_by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Any = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Any, Any, Any, Any]:
    """The result; then for its gradients the bag of each index, the size of each bag, and where each maximum lies."""
    count, places = offsets.shape[0] - int(has_last_offset), torch.arange(indices.shape[0])
    bags = torch.where(indices == padding, count, run_numbers(offsets[1:], indices.shape[0]))
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    rows = torch.embedding(table, indices) if weights is None else torch.embedding(table, indices) * weights[:, None]
    zeros = rows.new_zeros(count + 1, rows.shape[1])
    if mode != _MAX:
        total = zeros.index_add(0, bags, rows)[:count]
        return total / sizes.clamp(min=1)[:, None] if mode == _MEAN else total.clone(), bags, sizes, bags.new_empty(0)
    targets = bags[:, None].expand_as(rows)
    peaks = zeros.scatter_reduce(0, targets, rows, "amax", include_self=False)
    attaining = torch.where(rows == peaks[bags], places[:, None], indices.shape[0])
    firsts = zeros.long().scatter_reduce(0, targets, attaining, "amin", include_self=False)
    return peaks[:count].clone(), bags, sizes, firsts


def _of_each_row(gradient: Any, bags: Any) -> Any:
    return torch.nn.functional.pad(gradient, (0, 0, 0, 1))[bags]


def embedding_bag_backward(
    gradient: Any,
    indices: Any,
    offsets: Any,
    bags: Any,
    sizes: Any,
    firsts: Any,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Any,
    padding: int = -1,
) -> Any:
    if sparse or scale_by_frequency:
        return NotImplemented
    terms = _of_each_row(gradient / sizes.clamp(min=1)[:, None] if mode == _MEAN else gradient, bags)
    if mode == _MAX:
        terms = torch.where(firsts[bags] == torch.arange(indices.shape[0])[:, None], terms, 0)
    terms = terms if weights is None else terms * weights[:, None]
    return torch.ops.aten.embedding_dense_backward(terms, indices, rows, padding, False)


def weights_backward(gradient: Any, table: Any, indices: Any, offsets: Any, bags: Any, *_: int) -> Any:
    return (_of_each_row(gradient, bags) * torch.embedding(table, indices)).sum(1)


RULES = {
    torch.ops.aten._embedding_bag.default: embedding_bag,
    torch.ops.aten._embedding_bag_forward_only.default: embedding_bag,
    torch.ops.aten._embedding_bag_backward.default: embedding_bag_backward,
    torch.ops.aten._embedding_bag_per_sample_weights_backward.default: weights_backward,
}
