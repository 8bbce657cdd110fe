"""Algorithms for contractions, and the choice among them."""

from ...ir import Node
from ...ir.ops import Convolution
from ...passes.attention import Attention
from ...targets import Target
from .. import cost
from ..rounding import EXACT, operand_precision
from ..storage import operand_dtype
from .algorithm import Algorithm
from .attention import TensorAttention, VectorAttention
from .direct import Direct
from .implicit_gemm import ImplicitGemm
from .pairs import BackToBack, Pair, Separable
from .sliding import Depthwise, Shallow
from .winograd import Winograd

__all__ = ["ALGORITHMS", "Algorithm", "attention_pays", "candidates", "choose", "pair_saving", "pairs", "pooling_pays"]

ALGORITHMS: tuple[type[Algorithm], ...] = (ImplicitGemm, Winograd, Depthwise, Direct, Shallow)


def candidates(node: Node, target: Target, conv: str = "auto", precision: str = "fp32") -> list[Algorithm]:
    """The legal candidates, the one predicted fastest first. `conv` narrows them to one algorithm if that is legal."""
    family = (TensorAttention, VectorAttention) if isinstance(node.op, Attention) else ALGORITHMS
    family = tuple(algorithm for algorithm in family if precision != EXACT or algorithm is not Winograd)
    precision = operand_precision(node, precision)
    legal = [found for algorithm in family for found in algorithm.candidates(node, target, precision)]
    forced = [found for found in legal if found.name == conv and isinstance(node.op, Convolution)]
    unforced = [found for found in legal if found.name != Winograd.name or precision != "fp16"]  # Its data is float.
    return sorted(forced or unforced, key=lambda found: (not _is_safe_bet(found, target), found.seconds(target)))


def _is_safe_bet(found: Algorithm, target: Target) -> bool:
    """Only costs that were fitted to the device may take a depthwise layer off its own path."""
    return not target.has_fitted_costs and isinstance(found, Depthwise) and found.node.inputs[1].shape[1] == 1


def choose(node: Node, target: Target, conv: str = "auto", precision: str = "fp32") -> Algorithm:
    return candidates(node, target, conv, precision)[0]


def pairs(first: Node, node: Node, target: Target, precision: str) -> list[Pair]:
    """The legal ways to compute a convolution and the pointwise one after it together, the fastest first."""
    own = operand_precision(node, precision)
    if not target.tensor_cores or own == "fp32" or own != operand_precision(first, precision):
        return []
    legal: list[Pair] = [*Separable.after(first, node, target, own), *BackToBack.after(first, node, target, own)]
    return sorted(legal, key=lambda found: found.seconds(target))


def pair_saving(first: Node, node: Node, target: Target, precision: str) -> float:
    """The predicted seconds by which the best pair beats the two layers apart.

    Inside a chain there is little to save, and the pair's registers would slow every other link.
    """
    best = next(iter(pairs(first, node, target, precision)), None)
    if best is None or best.multiply.joins_chain(target):
        return 0.0
    apart = (candidates(layer, target, precision=precision)[0] for layer in (first, node))
    return sum(found.seconds(target) for found in apart) - best.seconds(target)


def attention_pays(node: Node, target: Target, precision: str) -> bool:
    """Whether a kernel for the fused attention is expected to beat its three launches."""
    fused = candidates(node, target, precision=precision)
    return any(not isinstance(found, VectorAttention) or found.beats_three_launches for found in fused)


def pooling_pays(pooled: Node, plain: Node, target: Target, conv: str, precision: str) -> bool:
    """Whether the algorithm of a convolution can pool its result for less than a launch that follows it would cost."""
    together, apart = (choose(node, target, conv, precision) for node in (pooled, plain))
    traffic = (plain.size + pooled.size) * operand_dtype(precision).itemsize
    pooling = cost.launch_seconds(target, bool(target.chain_groups)) + cost.activation_seconds(traffic, target)
    return type(together) is type(apart) and together.seconds(target) < apart.seconds(target) + pooling
