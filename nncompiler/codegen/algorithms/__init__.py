"""Algorithms for contractions, and the choice among them."""

from ...ir import Node
from ...ir.ops import Convolution
from ...passes.attention import Attention
from ...passes.precision import product_precision
from ...targets import Target
from .. import cost
from ..storage import operand_dtype
from .algorithm import Algorithm
from .attention import TensorAttention, VectorAttention
from .direct import Direct
from .implicit_gemm import ImplicitGemm
from .lines import Depthwise, Shallow
from .winograd import Winograd

__all__ = ["ALGORITHMS", "Algorithm", "candidates", "choose", "pooling_pays"]

ALGORITHMS: tuple[type[Algorithm], ...] = (ImplicitGemm, Winograd, Depthwise, Direct, Shallow)


def candidates(node: Node, target: Target, conv: str = "auto", precision: str = "fp32") -> list[Algorithm]:
    """The legal candidates, the one predicted fastest first. `conv` narrows them to one algorithm if that is legal."""
    precision = product_precision(node, precision)
    family = (TensorAttention, VectorAttention) if isinstance(node.op, Attention) else ALGORITHMS
    legal = [found for algorithm in family for found in algorithm.candidates(node, target, precision)]
    forced = [found for found in legal if found.name == conv and isinstance(node.op, Convolution)]
    unforced = [found for found in legal if found.name != Winograd.name or precision != "fp16"]  # Its data is float.
    return sorted(forced or unforced, key=lambda found: (not _is_safe_bet(found, target), found.seconds(target)))


def _is_safe_bet(found: Algorithm, target: Target) -> bool:
    """Only costs that were fitted to the device may take a depthwise layer off its own path."""
    return not target.has_fitted_costs and isinstance(found, Depthwise) and found.node.inputs[1].shape[1] == 1


def choose(node: Node, target: Target, conv: str = "auto", precision: str = "fp32") -> Algorithm:
    return candidates(node, target, conv, precision)[0]


def pooling_pays(pooled: Node, plain: Node, target: Target, conv: str, precision: str) -> bool:
    """Whether the algorithm of a convolution can pool its result for less than a launch that follows it would cost."""
    together, apart = (choose(node, target, conv, precision) for node in (pooled, plain))
    traffic = (plain.size + pooled.size) * operand_dtype(precision).itemsize
    pooling = cost.launch_seconds(target, bool(target.chain_groups)) + cost.activation_seconds(traffic, target)
    return type(together) is type(apart) and together.seconds(target) < apart.seconds(target) + pooling
