"""What an algorithm for a heavy op must offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from ...ir import Node
from ...targets import Target
from ..site import Site


@dataclass(frozen=True)
class Algorithm(ABC):
    """One configured way to compute the contraction `node`, with its epilogue."""

    name: ClassVar[str]
    node: Node

    @classmethod
    @abstractmethod
    def candidates(cls, node: Node, target: Target) -> Iterator[Self]:
        """The configurations that are legal for `node` on `target`. None means "not mine"."""

    @abstractmethod
    def seconds(self, target: Target) -> float:
        """The predicted time. It needs no device."""

    @abstractmethod
    def emit(self, site: Site) -> None:
        """Add the launches, with whatever scratch space and packed weights they need."""
