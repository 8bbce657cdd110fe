"""Decompositions of the operators that find places in an order, and for which PyTorch has none."""

from typing import Any

import torch


def run_numbers(ends: Any, length: int) -> Any:
    """For each place below `length`, how many of the runs have ended by then."""
    marks = torch.zeros(length + 1, dtype=torch.long).index_add(0, ends, torch.ones_like(ends, dtype=torch.long))
    return marks.cumsum(0)[:length]


def repeat_interleave(repeats: Any, *, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    torch._assert_async((repeats.sum() == output_size) & (repeats >= 0).all(), "the repeats do not make output_size")
    return run_numbers(repeats.cumsum(0), output_size).to(repeats.dtype)


def search_sorted(
    ordered: Any, x: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Any:
    """It counts the elements that come before, which needs no order."""
    row, common = ordered if ordered.ndim == 1 else ordered.unsqueeze(-2), torch.result_type(ordered, x)
    row, x = row.to(common), x.to(common).unsqueeze(-1)
    is_after = row > x if right or side == "right" else row >= x
    return (~is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.long)


def multinomial(odds: Any, count: int, replacement: bool = False, *, generator: None = None) -> Any:
    """A race in which each class takes an exponential time at its own rate."""
    is_valid = (odds.isfinite() & (odds >= 0)).all() & (odds > 0).any(-1).all()
    torch._assert_async(is_valid, "probabilities must be finite, not negative, and not all zero")
    if not replacement:
        return (odds / torch.ops.aten.exponential(odds.float())).topk(count).indices
    totals = odds.float().cumsum(-1)
    return search_sorted(totals / totals[..., -1:], torch.rand(*odds.shape[:-1], count), right=True)


RULES = {
    torch.ops.aten.repeat_interleave.Tensor: repeat_interleave,
    torch.ops.aten.searchsorted.Tensor: search_sorted,
    torch.ops.aten.multinomial.default: multinomial,
}
