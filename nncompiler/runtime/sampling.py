"""How the next token is chosen. The device does that, and the host gives it the settings and a random number."""

import math
import numbers
import secrets
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import InputError

_ALL_BITS = (1 << 64) - 1
_COLDEST, _HOTTEST = 1e-30, 1e30  # Any device can divide by these, and nothing beyond them samples otherwise.
_MOST_K = 1 << 24  # No vocabulary is larger.


def is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def uniform_at(seed: int, position: int) -> float:
    """The top 24 bits of SplitMix64's output of this number. So a token's draw depends on no earlier one."""
    x = (seed + position * 0x9E3779B97F4A7C15) & _ALL_BITS
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _ALL_BITS
    return (x >> 40) / (1 << 24)


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    seed: int

    @classmethod
    def checked(cls, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> "Sampling":
        if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
            raise InputError(f"temperature must be a finite number of at least 0, not {temperature!r}")
        if not is_count(top_k):
            raise InputError(f"top_k must be an integer of at least 0, not {top_k!r}")
        if not (isinstance(top_p, numbers.Real) and 0 <= float(top_p) <= 1):
            raise InputError(f"top_p must be a number from 0 to 1, not {top_p!r}")
        if not (seed is None or (is_count(seed) and seed <= _ALL_BITS)):
            raise InputError(f"a seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
        return cls(float(temperature), int(top_k), float(top_p), secrets.randbits(64) if seed is None else int(seed))

    @property
    def sampler(self) -> str:
        """The name of its plan."""
        return "random" if self.temperature else "greedy"

    def settings(self, position: int) -> NDArray[np.float32]:
        """The second input of the random sampler, for the token that has `position` others before it."""
        temperature, top_k = min(max(self.temperature, _COLDEST), _HOTTEST), min(self.top_k, _MOST_K)
        return np.array([temperature, top_k, self.top_p, uniform_at(self.seed, position)], np.float32)
