"""Choosing a language model's next token."""

from dataclasses import dataclass

import numpy as np

from ..errors import require
from ..types import FLOAT32, FLOAT64, INT32, Array, TensorType
from .serial import Serial

SETTINGS = TensorType(FLOAT32, (4,))  # The temperature, top_k, top_p, and a uniform number in [0, 1).
_MOST_LOGITS = 2**24  # A float holds every position and every count.


@dataclass(frozen=True)
class Sample(Serial):
    """The int32 position of one of a vector of logits, or -1 if any is NaN or all are -inf.

    With no settings it is the first of the greatest. Otherwise each logit weighs exp((logit - greatest) / temperature),
    and the greatest 1 even if it is infinite. Of those that at least `top_k` others exceed, none is kept, unless
    `top_k` is 0. Of the rest, the fewest are kept that have `top_p` of their weight, from the greatest down, and equal
    logits stay or go together. The uniform number picks from the weights that are left, laid end to end in order.
    """

    axis: int = 0

    def infer(self, logits: TensorType, *settings: TensorType) -> TensorType:
        require(logits.dtype == FLOAT32 and logits.rank == 1, "sampling takes a vector of float32 logits")
        require(0 < logits.size <= _MOST_LOGITS, f"the vocabulary must have 1 to {_MOST_LOGITS} tokens")
        require(settings in ((), (SETTINGS,)), f"the settings of sampling must be {SETTINGS}")
        return TensorType(INT32, (1,))

    def evaluate(self, logits: Array, *settings: Array) -> Array:
        greatest = logits.max()
        if not greatest > -np.inf:
            return np.array([-1], INT32)
        if not settings:
            return np.array([logits.argmax()], INT32)
        temperature, top_k, top_p, uniform = settings[0].astype(FLOAT64)
        below = np.subtract(logits, greatest, out=np.zeros(logits.shape), where=logits < greatest, dtype=FLOAT64)
        weights, order = np.exp(below / temperature), np.argsort(-logits)
        if 0 < top_k < logits.size:
            weights[logits < logits[order[int(top_k) - 1]]] = 0
        if top_p < 1:
            ends = weights[order].cumsum()
            weights[logits < logits[order[ends.searchsorted(top_p * ends[-1])]]] = 0
        ends = weights.cumsum()
        return np.array([ends.searchsorted(uniform * ends[-1], "right")], INT32)
