"""How far a result is from the reference, beyond what rounding a near-tie the other way explains.

Two right programs may put a value on either side of the boundary between two levels. So wherever the reference rounds
such a value, the other level is right too, and so is whatever follows from it.
"""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from ...ir import Array, Graph, Node, Precision
from ...ir.graph import postorder
from ...ir.interpreter import evaluate
from ...ir.ops import Contraction, Elementwise, Pointwise, Quantise, View
from ...ir.types import FLOAT16, FLOAT32, FLOAT64
from .measures import MARGIN, interpret_roughly, local_error, relative_error


def rounds(node: Node) -> bool:
    return isinstance(node.op, Quantise) or node.op == Elementwise("rint")


def unexplained(actual: Array, expected: Array, working: Node, tolerance: float) -> float:
    """The error that remains, which is infinite for integers. `working` computes `expected` from constants."""
    if (error := local_error(actual, expected)) <= tolerance or actual.shape != expected.shape:
        return error
    nodes = postorder([working])
    if any(map(rounds, nodes)):
        return relative_error(actual, _nearest_allowed(actual, expected, nodes, tolerance))
    rough = interpret_roughly(Graph({}, {"": working}), {}, tolerance)[""]
    return 0.0 if error < MARGIN * local_error(rough, expected) and np.isfinite(error) else error


def _nearest_allowed(actual: Array, expected: Array, nodes: Sequence[Node], tolerance: float) -> Array:
    """`expected`, moved towards `actual` by no more than the near-ties of its `nodes` can move it."""
    is_rough = any(x.dtype == FLOAT16 or (isinstance(x.op, Contraction) and x.dtype.kind == "f") for x in nodes)
    nearness = tolerance if is_rough else Precision.FP32.bound
    values: dict[Node, Array] = {}
    for node in nodes:
        values[node] = evaluate(node, [values[x] for x in node.inputs])
    roundings = frozenset(filter(rounds, nodes))
    with np.errstate(all="ignore"):
        start = expected.astype(FLOAT64)
        slack = np.zeros(start.shape)
        for flipped in {roundings, *(frozenset([node]) for node in roundings)}:
            slack = np.fmax(slack, abs(_flipping(flipped, nodes, values, nearness) - start))
        if _mixes_levels(nodes) and np.linalg.norm(actual - start) <= np.linalg.norm(slack):
            slack = slack.max()  # Flips that cancel in one element need not all have been made.
        return np.where(abs(actual - start) <= slack, actual, expected)


def _mixes_levels(nodes: Sequence[Node]) -> bool:
    """Whether an element of the result may depend on several of one rounded tensor."""
    after: set[Node] = set()
    for node in nodes:
        if rounds(node) or not after.isdisjoint(node.inputs):
            after.add(node)
    return not all(isinstance(node.op, Pointwise | View) for node in after)


def _flipping(flipped: Container[Node], nodes: Sequence[Node], values: Mapping[Node, Array], nearness: float) -> Array:
    """The value of the last node, if the `flipped` ones round each of their near-ties the other way."""
    changed: dict[Node, Array] = {}
    for node in nodes:
        arrays = [changed.get(x, values[x]) for x in node.inputs]
        if node in flipped and isinstance(node.op, Quantise):
            x, scale, zero = arrays
            changed[node] = evaluate(node, [_other_way(x / scale, nearness), np.ones((), FLOAT32), zero])
        elif node in flipped:
            changed[node] = _other_way(arrays[0], nearness)
        elif any(x in changed for x in node.inputs):
            changed[node] = evaluate(node, arrays)
    return changed[nodes[-1]]


def _other_way(steps: Array, nearness: float) -> Array:
    """Whole numbers: the second nearest where a small error would make it the nearest, and elsewhere the nearest."""
    nearest, size = np.rint(steps), np.nan_to_num(abs(steps), posinf=0).astype(FLOAT64)
    doubt = nearness * (size + np.sqrt(np.square(size).mean()))
    return np.where(0.5 - abs(steps - nearest) <= doubt, nearest + np.sign(steps - nearest), nearest)
