"""Rotary position embeddings: their frequencies under each kind of scaling, and the rotation in a graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...ir import Array, Node, build, nn, require
from ...ir.sizes import Extent
from ...ir.types import FLOAT32


class Reach(NamedTuple):
    """The context beyond which a scaling takes other frequencies, which would outdate the keys in the cache."""

    tokens: int
    scaling: str

    @property
    def refusal(self) -> str:
        return f"{self.scaling} scaling is supported only within the model's original context of {self.tokens} tokens"


@dataclass(frozen=True, eq=False)
class Rotary:
    """Channels i and i + len(frequencies) of each head turn by position * frequencies[i]. Any further ones stay."""

    base: float
    frequencies: Array  # They round as transformers' do, since a far position magnifies the last bit.
    gain: float = 1  # Of the cosines and sines.
    reach: Reach | None = None

    @staticmethod
    def plain(base: float, channels: int, head_size: int) -> "Rotary":
        require(0 < channels <= head_size and channels % 2 == 0, f"{channels} of {head_size} channels cannot rotate")
        require(base > 1, f"the rotary base must be above 1, not {base}")
        exponents = np.arange(0, channels, 2, dtype=FLOAT32) / channels
        return Rotary(base, 1 / (base ** exponents.astype(float)).astype(FLOAT32))

    def slowed(self, factors: float | Sequence[float] | Array) -> "Rotary":
        """By one factor, or by one for each frequency."""
        divisors, count = np.asarray(factors, FLOAT32), len(self.frequencies)
        require(divisors.shape in ((), (count,)), f"{divisors.size} rotary factors do not fit {count} frequencies")
        require((divisors > 0).all(), "the rotary factors must be positive")
        return replace(self, frequencies=self.frequencies / divisors)

    def _blended(self, factor: float, share: Array) -> "Rotary":
        """Each frequency goes its `share` of the way to being slowed by `factor`."""
        share = share.clip(0, 1).astype(FLOAT32)
        return replace(self, frequencies=self.frequencies / factor * share + self.frequencies * (1 - share))

    def llama3(self, factor: float, context: int, fewest_turns: float, most_turns: float) -> "Rotary":
        """Slows what turns seldom within the original context, keeps what turns often, and blends in between."""
        require(fewest_turns <= most_turns, "'low_freq_factor' is above 'high_freq_factor'")
        turns = self.frequencies * (context / math.tau)
        return self._blended(factor, (most_turns - turns) / (most_turns - fewest_turns or 1e-9))

    def yarn(self, factor: float, context: int, fewest_turns: float, most_turns: float, *, whole: bool) -> "Rotary":
        """As `llama3`, but the blend is linear in the channel, and may start and end at `whole` channels."""
        count = len(self.frequencies)
        first, last = (
            count * math.log(context / (turns * math.tau), self.base) for turns in (most_turns, fewest_turns)
        )
        first, last = (math.floor(first), math.ceil(last)) if whole else (first, last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        return self._blended(factor, (np.arange(count) - first) / (last - first or 1e-3))


def yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def waves(rotary: Rotary, past: Extent, tokens: Extent) -> Node:
    """[1, tokens, 1, 4, frequencies]: cos, cos, -sin and sin. They are one tensor, so that one kernel computes them."""
    positions = build.reshape(build.cast(build.positions(tokens) + past, FLOAT32), (1, tokens, 1, 1, 1))
    angles = positions * build.constant(np.tile(rotary.frequencies, (4, 1)))
    is_cosine = build.constant([[True], [True], [False], [False]])
    gains = build.constant(rotary.gain * np.array([[1], [1], [-1], [1]]), FLOAT32)
    return build.where(is_cosine, build.elementwise("cos", angles), build.elementwise("sin", angles)) * gains


def rotated(x: Node, waves: Node) -> Node:
    """`x` is [1, tokens, heads, channels]."""
    (cosines, sines), count = nn.cut(waves, -2, [2, 2]), waves.shape[-1]
    turning, *staying = nn.cut(x, -1, [n for n in (2 * count, x.shape[-1] - 2 * count) if n])
    pairs = build.reshape(turning, (*x.shape[:-1], 2, count))
    turned = pairs * cosines + build.narrow(pairs, -2, 1, 2, step=-1) * sines
    return build.concat([build.reshape(turned, turning.shape), *staying], -1)
