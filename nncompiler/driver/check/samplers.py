"""Check the tokens that a language model's bundle chooses, given its own logits."""

from pathlib import Path

import numpy as np

from ...ir import require
from ...ir.ops import Sample
from ...runtime.bundle import read_manifest
from ...runtime.executable import open_queue
from ...runtime.language import LanguageModel
from ...runtime.sampling import Sampling
from ..compilation import Compilation

_SETTINGS = (0, 0, 1), (1, 0, 1), (0.7, 40, 1), (1.5, 0, 0.9), (2, 40, 0.9)  # The temperature, top_k and top_p.
_SEEDS = 3
_SLACK = 1e-3  # How far the rounding of a sum may move a draw, as a share of all the weight.


def check_samplers(unit: Compilation, *, directory: Path, device: str | None) -> Compilation:
    with LanguageModel.read(open_queue(device), directory, read_manifest(directory)) as model:
        assert isinstance(model, LanguageModel)
        (logits,) = model.call([np.zeros((1, 1), np.int64)])
        for sampling in (Sampling(t, k, p, seed) for t, k, p in _SETTINGS for seed in range(_SEEDS)):
            (token,) = model.generate([0], 1, sampling, None, ())
            shifts = np.outer((-_SLACK, _SLACK), (0, 0, 0, 1))
            draws = [[sampling.settings(1) + shift] for shift in shifts] if sampling.temperature else [[], []]
            first, last = (Sample().evaluate(logits, *draw).item() for draw in draws)
            wanted = first if first == last else f"{first}..{last}"
            require(first <= token <= last, f"check failed: for {sampling}, the token is {token}, not {wanted}")
    return unit
