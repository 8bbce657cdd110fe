"""What an algorithm for a heavy op must offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ...ir import Node, Precision
from ...ir.ops import Contraction, Convolution, MatMul
from ...targets import Target
from ..builder import KernelBuilder
from ..multiplies import Multiply


def _numbers(config: object) -> dict[str, int | str]:
    return {name: value for name, value in vars(config).items() if isinstance(value, int)}


@dataclass(frozen=True)
class Algorithm(ABC):
    """One configured way to compute the contraction `node`, with its epilogue."""

    name: ClassVar[str]
    ops: ClassVar[tuple[type[Contraction], ...]] = (Convolution, MatMul)  # Those that it may have candidates for.
    node: Node

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        """The configurations that are legal for `node` on `target`, within `precision`. None means "not mine"."""
        yield from ()

    @property
    def settings(self) -> dict[str, int | str]:
        """What tells this candidate from the others for the same node."""
        found: dict[str, int | str] = {"algorithm": self.name}
        for value in vars(self).values():
            if isinstance(value, Multiply):
                found |= {"multiply": type(value).__name__} | _numbers(value)
        return found | _numbers(self)

    @property
    def beats_decomposition(self) -> bool | None:
        """For a fused op, if that is known without comparing predictions."""
        return None

    @abstractmethod
    def seconds(self, target: Target) -> float:
        """The predicted time. It needs no device."""

    @abstractmethod
    def lower(self, builder: KernelBuilder) -> None:
        """Add the launches, with whatever scratch space and packed weights they need."""
