"""Algorithms for contractions, and the choice among them."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TypeVar

from ...ir import Node, Precision
from ...ir.fused import Fused
from ...ir.graph import postorder
from ...ir.ops import Contraction, Convolution, IntegerProduct, Reduce, Window
from ...ir.sizes import typical
from ...ir.types import FLOAT32
from ...targets import Target
from .. import cost
from ..multiplies.unit import unit_for
from ..samples import samples, typical_node
from .algorithm import Algorithm
from .attention import VectorAttention
from .decoding import DecodingGemm
from .direct import Direct
from .fragment_attention import FragmentAttention
from .implicit_gemm import ImplicitGemm
from .integer_winograd import IntegerWinograd
from .pairs import BackToBack, Pair, Separable
from .sliding import Depthwise, Shallow
from .stem import Stem
from .step_attention import StepAttention
from .team_attention import TeamAttention
from .tensor_attention import TensorAttention
from .winograd import Winograd

__all__ = ["ALGORITHMS", "Algorithm", "candidates", "choose", "fusion_pays", "pair_saving", "pairs", "product_seconds"]

ALGORITHMS: tuple[type[Algorithm], ...] = (
    *(ImplicitGemm, DecodingGemm, Winograd, IntegerWinograd, Depthwise, Direct, Shallow, Stem),
    *(TensorAttention, FragmentAttention, VectorAttention, StepAttention, TeamAttention),
)
_FINALISTS = 12

A = TypeVar("A", bound=Algorithm)


def candidates(
    node: Node, target: Target, conv: str = "auto", precision: Precision = Precision.FP32
) -> list[Algorithm]:
    """The legal candidates, the one predicted fastest first. `conv` narrows them to one algorithm if that is legal."""
    kinds = [kind for kind in ALGORITHMS if isinstance(node.op, kind.ops)]
    kinds = [kind for kind in kinds if precision is not Precision.EXACT or kind is not Winograd]
    precision = Precision.INT8 if isinstance(node.op, IntegerProduct) else precision.for_operands(node.dtype)
    fixed = typical_node(node)
    legal = [found for kind in kinds for found in kind.candidates(fixed, target, precision)]
    forced = [found for found in legal if found.name == conv and isinstance(node.op, Convolution)]
    # Winograd's data are floats, so it gives up what halves gain: a matrix unit's speed, or on a CPU their small size.
    keeps_halves = precision.storage != FLOAT32 and (target.is_cpu or unit_for(precision, target))
    unforced = [found for found in legal if type(found) is not Winograd or not keeps_halves]
    return _ranked(forced, {fixed: node}, target) or _ranked(unforced, {fixed: node}, target)


def _ranked(found: Sequence[A], live: Mapping[Node, Node], target: Target) -> list[A]:
    """The fastest first. If they were found for fixed stand-ins, the best few go over to the `live` nodes."""
    ranked = sorted(found, key=lambda one: (not _is_safe_bet(one, target), one.seconds(target)))
    if all(fixed is node for fixed, node in live.items()):
        return ranked
    finalists = islice(filter(None, (one.resized(live.__getitem__, target) for one in ranked)), _FINALISTS)
    points = samples(*live.values())
    return sorted(finalists, key=lambda one: (not _is_safe_bet(one, target), one.expected_seconds(target, points)))


def _is_safe_bet(found: Algorithm, target: Target) -> bool:
    """Only costs that were fitted to the device may take a depthwise layer off its own path."""
    return not target.has_fitted_costs and isinstance(found, Depthwise) and found.node.inputs[1].shape[1] == 1


def choose(node: Node, target: Target, conv: str = "auto", precision: Precision = Precision.FP32) -> Algorithm:
    return candidates(node, target, conv, precision)[0]


def product_seconds(node: Node, *, target: Target, precision: Precision) -> float:
    """The predicted time to compute a product, and for a kernel on part of the device to read it."""
    best = candidates(node, target, precision=precision)[0]
    return best.expected_seconds(target) + cost.weight_seconds(typical(node.type.nbytes), target)


def pairs(first: Node, node: Node, target: Target, precision: Precision) -> list[Pair]:
    """The legal ways to compute a convolution and the pointwise one after it together, the fastest first."""
    own = precision.for_operands(node.dtype)
    unit = unit_for(own, target)
    if not (unit and unit.holds_operands) or own is not precision.for_operands(first.dtype):
        return []
    a, b = typical_node(first), typical_node(node)
    legal: list[Pair] = [*Separable.after(a, b, target, own), *BackToBack.after(a, b, target, own)]
    return _ranked(legal, {a: first, b: node}, target)


def pair_saving(first: Node, node: Node, target: Target, precision: Precision) -> float:
    """The predicted seconds by which the best pair beats the two layers apart.

    Inside a chain there is little to save, and the pair's registers would slow every other link.
    """
    best = next(iter(pairs(first, node, target, precision)), None)
    if best is None or best.at_samples(target)[0].multiply.joins_chain(target):
        return 0.0
    apart = (candidates(layer, target, precision=precision)[0] for layer in (first, node))
    return sum(found.expected_seconds(target) for found in apart) - best.expected_seconds(target)


def fusion_pays(node: Node, *, target: Target, conv: str, precision: Precision) -> bool:
    """Whether a fused op has a kernel that is expected to beat the launches of its decomposition."""
    legal = candidates(node, target, conv, precision)
    if any(found.is_needed(target) for found in legal):
        return True
    verdicts = [found.at_samples(target)[0].beats_decomposition for found in legal]
    if None not in verdicts:  # Or there is no kernel at all.
        return any(verdicts)
    assert isinstance(node.op, Fused)
    best, apart = legal[0], 0.0
    for part in postorder([node.op.decompose(*node.inputs)], known=node.inputs):
        if isinstance(part.op, Contraction):
            alone = candidates(part, target, conv, precision)[0]
            if isinstance(node.op, type(part.op)) and type(alone) is not type(best):
                return False  # A variant of a primitive must not cost it its algorithm.
            apart += alone.expected_seconds(target)
        elif isinstance(part.op, Reduce | Window):  # The rest would join an epilogue.
            traffic = typical(part.inputs[0].size + part.size) * precision.storage.itemsize
            apart += cost.launch_seconds(target, bool(target.chain_groups)) + cost.activation_seconds(traffic, target)
    return best.expected_seconds(target) < apart
