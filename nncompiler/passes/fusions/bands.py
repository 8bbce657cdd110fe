"""Recognise the step of an attention that masks its scores causally, so that kernels can skip the hidden keys."""

import numpy as np

from ...ir import Node
from ...ir.fused import Attention
from ...ir.ops import Band, Broadcast, Constant, Elementwise, Reshape, Select
from ...ir.sizes import is_live, low
from ...ir.types import Array


def banded(step: Node) -> tuple[Node, Band] | None:
    """The scores before `step`, and the band outside which it hides them, if that leaves each query a key."""
    match step:
        case Node(Select(), (mask, scores, fill)) if _always_hides(fill):
            band = _band(_matrices(mask), step)
        case Node(Select(), (mask, fill, scores)) if _always_hides(fill) and (hidden := _table(mask)) is not None:
            band = _band_of_table(~hidden, step)
        case Node(Elementwise("add"), (scores, penalty)) if (table := _table(penalty)) is not None:
            band = _band_of_table(table == 0, step) if np.all((table == 0) | _hides(table)) else None
        case _:
            return None
    return (scores, band) if band and scores.shape == step.shape else None


def _matrices(mask: Node) -> Node:
    """Without the views that only repeat or regroup its matrices."""
    while isinstance(mask.op, Broadcast | Reshape) and mask.shape[-2:] == mask.inputs[0].shape[-2:]:
        mask = mask.inputs[0]
    return mask


def _table(mask: Node) -> Array | None:
    op = _matrices(mask).op
    return op.value if isinstance(op, Constant) else None


def _hides(values: Array) -> Array:
    """Exporters write either -infinity or about the lowest number."""
    return np.asarray(values <= np.finfo(values.dtype).min / 2)


def _always_hides(fill: Node) -> bool:
    op = (fill.inputs[0] if isinstance(fill.op, Broadcast) else fill).op
    return isinstance(op, Constant) and fill.dtype.kind == "f" and bool(_hides(op.value).all())


def _band(mask: Node, scores: Node) -> Band | None:
    match mask.op:
        case Band(queries, keys) if mask.shape == scores.shape[-2:] and low(keys - queries) >= 0:
            return mask.op
        case Constant(seen):
            return _band_of_table(seen, scores)
    return None


def _band_of_table(seen: Array, scores: Node) -> Band | None:
    """Every matrix of the table must be the same band."""
    queries, keys = scores.shape[-2:]
    if is_live(queries, keys) or seen.shape[-2:] != (queries, keys) or not Attention.is_large(queries, keys):
        return None
    window = int(seen.reshape(-1, keys)[-1].sum())
    band = Band(queries, keys, window % keys)
    return band if queries <= keys and np.all(seen == band.evaluate()) else None
