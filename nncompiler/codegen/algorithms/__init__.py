"""Algorithms for contractions, and the choice among them."""

from ...ir import Node
from ...ir.ops import Convolution
from ...targets import Target
from .algorithm import Algorithm
from .depthwise import Depthwise
from .direct import Direct
from .implicit_gemm import ImplicitGemm
from .winograd import Winograd

__all__ = ["ALGORITHMS", "Algorithm", "candidates", "choose"]

ALGORITHMS: tuple[type[Algorithm], ...] = (ImplicitGemm, Winograd, Depthwise, Direct)


def candidates(node: Node, target: Target) -> list[Algorithm]:
    return [found for algorithm in ALGORITHMS for found in algorithm.candidates(node, target)]


def choose(node: Node, target: Target, conv: str = "auto") -> Algorithm:
    """The candidate predicted fastest, among those of the algorithm named by `conv` if that is legal here."""
    legal = candidates(node, target)
    forced = [found for found in legal if found.name == conv and isinstance(node.op, Convolution)]
    return min(forced or legal, key=lambda found: found.seconds(target))
