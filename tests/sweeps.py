"""Parameters for property tests: `make test` takes a sample, and `make sweep` takes the rest."""

from itertools import product

import pytest


def _case(values, is_sampled):
    return pytest.param(*values, marks=() if is_sampled else pytest.mark.sweep)


def seeds(sampled, total, *before):
    """The sample is the first ones. `before` are further parameters, which every case starts with."""
    return [_case((*before, seed), seed < sampled) for seed in range(total)]


def combinations(*axes):
    """The sample is a chequerboard: half of the combinations, among which every value of every axis occurs."""
    return [
        _case((value for _, value in cell), sum(place for place, _ in cell) % 2 == 0)
        for cell in product(*map(enumerate, axes))
    ]
