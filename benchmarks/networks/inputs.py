"""The kinds of input that networks take, and random samples of each."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..graph import Graph, Tensor

Feeds: TypeAlias = dict[str, NDArray[Any]]  # By name, in the order of the network's inputs.


class Inputs(Protocol):
    def declare(self, graph: Graph) -> list[Tensor]: ...

    def sample(self, batch: int, random: np.random.Generator) -> Feeds: ...


@dataclass(frozen=True)
class Images:
    """Square, with three colours."""

    size: int = 224

    def declare(self, graph: Graph) -> list[Tensor]:
        return [graph.input("x", 3, self.size, self.size)]

    def sample(self, batch: int, random: np.random.Generator) -> Feeds:
        """Images of unit variance with detail at several scales.

        White noise would not do: pooling averages it away, and leaves much the same logits for every image.
        """
        cells = (1, 8, self.size // 4, self.size)
        images = np.zeros((batch, 3, self.size, self.size), np.float32)
        for cell in cells:
            noise = random.standard_normal((batch, 3, self.size // cell, self.size // cell), np.float32)
            images += noise.repeat(cell, axis=2).repeat(cell, axis=3)
        images /= len(cells) ** 0.5
        return {"x": images}


@dataclass(frozen=True)
class Sentences:
    """Token ids, padded to one length, and a mask that is 0 on the padding."""

    tokens: int
    vocabulary: int

    def declare(self, graph: Graph) -> list[Tensor]:
        return [graph.input(name, self.tokens, dtype=np.int64) for name in ("input_ids", "attention_mask")]

    def sample(self, batch: int, random: np.random.Generator) -> Feeds:
        """Between an eighth and a half of each sentence is padding."""
        lengths = random.integers(self.tokens // 2, self.tokens * 7 // 8, (batch, 1), endpoint=True)
        mask = (np.arange(self.tokens) < lengths).astype(np.int64)
        return {"input_ids": mask * random.integers(1, self.vocabulary, mask.shape), "attention_mask": mask}


@dataclass(frozen=True)
class Prompts:
    """Token ids, without padding."""

    tokens: int
    vocabulary: int

    def declare(self, graph: Graph) -> list[Tensor]:
        return [graph.input("input_ids", self.tokens, dtype=np.int64)]

    def sample(self, batch: int, random: np.random.Generator) -> Feeds:
        return {"input_ids": random.integers(self.vocabulary, size=(batch, self.tokens))}


@dataclass(frozen=True)
class Spectrograms:
    bands: int
    frames: int

    def declare(self, graph: Graph) -> list[Tensor]:
        return [graph.input("input_features", self.bands, self.frames)]

    def sample(self, batch: int, random: np.random.Generator) -> Feeds:
        return {"input_features": random.standard_normal((batch, self.bands, self.frames), np.float32)}
