"""What an algorithm for a heavy op must offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import ClassVar, Self

from ...ir import Node, Precision
from ...ir.ops import Contraction, Convolution, MatMul
from ...targets import Target
from ..builder import KernelBuilder
from ..multiplies import Multiply
from ..samples import Resize, samples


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
        """The configurations that are legal for `node`, whose shapes are fixed, on `target`, within `precision`."""
        yield from ()

    def resized(self, resize: Resize, target: Target) -> Self | None:
        """The same configuration for nodes that differ only in their extents, if it is legal for those."""
        node = resize(self.node)
        return replace(self, node=node, **({"op": node.op} if hasattr(self, "op") else {}))

    def at_samples(self, target: Target, points: Sequence[Resize] = ()) -> list[Self]:
        """For fixed shapes that stand for its own, the typical one first."""
        return [found for resize in points or samples(self.node) if (found := self.resized(resize, target))] or [self]

    def expected_seconds(self, target: Target, points: Sequence[Resize] = ()) -> float:
        """For live extents, the geometric mean over the samples."""
        each = [found.seconds(target) for found in self.at_samples(target, points)]
        return geometric_mean(each) if len(each) > 1 else each[0]

    @property
    def settings(self) -> dict[str, int | str]:
        """What tells this candidate from the others for the same node."""
        found: dict[str, int | str] = {"algorithm": self.name}
        for value in vars(self).values():
            if isinstance(value, Multiply):
                found |= {"multiply": type(value).__name__} | _numbers(value)
                found |= {"sums": "half"} if value.gemm.sums_in_half else {}
        return found | _numbers(self)

    @property
    def beats_decomposition(self) -> bool | None:
        """For a fused op, if that is known without comparing predictions."""
        return None

    def is_needed(self, target: Target) -> bool:
        """For a fused op, whether its decomposition would not fit the target at the ends of its ranges."""
        return False

    @property
    def stages_left(self) -> bool:
        """Whether its first input is one row, which it can as well compute as load."""
        return False

    def with_prologue(self, target: Target) -> Self | None:
        """The same configuration, if it can apply pointwise ops to its first input as it loads that."""
        return None

    @abstractmethod
    def seconds(self, target: Target) -> float:
        """The predicted time, for fixed shapes. It needs no device."""

    @abstractmethod
    def lower(self, builder: KernelBuilder) -> None:
        """Add the launches, with whatever scratch space and packed weights they need."""
