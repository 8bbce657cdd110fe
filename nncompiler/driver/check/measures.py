"""How far a result is from the reference, and how far honest rounding could have taken it."""

from collections.abc import Mapping

import numpy as np

from ...ir import Array, Graph, Monoid, Node, Precision
from ...ir.interpreter import interpret
from ...ir.ops import Contraction, MatMul, Reduce, View, Window
from ...passes.sensitivity import find_demands

MARGIN = 4  # Over the error of one rough run, which is only a sample.
_ROUNDING = 1 / 16  # What one op may err by, as a share of the tolerance.
_WORST_SHARE = 0.05


def relative_error(actual: Array, expected: Array) -> float:
    """‖actual - expected‖ / ‖expected‖, or infinity if shapes, integers, NaNs or infinities differ at all."""
    if actual.shape != expected.shape:
        return float("inf")
    finite = np.isfinite(expected) if expected.dtype.kind == "f" else np.zeros(expected.shape, bool)
    if not (np.array_equal(actual[~finite], expected[~finite], equal_nan=True) and np.isfinite(actual[finite]).all()):
        return float("inf")
    wanted = expected[finite].astype(np.float64)
    distance = float(np.linalg.norm(actual[finite] - wanted))
    return distance and distance / max(float(np.linalg.norm(wanted)), 1e-300)


def local_error(actual: Array, expected: Array) -> float:
    """Like `relative_error`, but a few large elements cannot hide the errors of the small ones.

    A share of the elements is off by more than some fraction of their own size. This is that fraction times the
    share, which for normal values with normal errors is about the relative error.
    """
    overall = relative_error(actual, expected)
    if overall in (0, np.inf) or expected.size * _WORST_SHARE**2 < 1:
        return overall
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    own = abs(actual[finite] - wanted) / np.maximum(abs(wanted), np.finfo(expected.dtype).smallest_normal)
    return max(overall, _WORST_SHARE * float(np.quantile(own, 1 - _WORST_SHARE)))


def interpret_roughly(graph: Graph, feeds: Mapping[str, Array], tolerance: float) -> dict[str, Array]:
    """The outputs, if each op erred as much as a kernel may. Where they are far off, the inputs are to blame."""
    random, demanded = np.random.default_rng(0), find_demands(graph)

    def jitter(node: Node, x: Array) -> Array:
        """Noise, relative to each element, or for a product to the features at each position."""
        op = node.op
        only_picks = isinstance(op, View) or (isinstance(op, Reduce | Window) and op.monoid in (Monoid.MAX, Monoid.MIN))
        if not node.inputs or only_picks or node.dtype.kind != "f" or not x.size:
            return x
        share = _ROUNDING * (Precision.FP32.bound if node in demanded and node.dtype.itemsize > 2 else tolerance)
        features = -1 if isinstance(op, MatMul) else 1
        size = np.sqrt(np.square(x, dtype=float).mean(features, keepdims=True)) if isinstance(op, Contraction) else x
        return np.asarray(x + share * np.nan_to_num(size, posinf=0, neginf=0) * random.normal(size=x.shape), x.dtype)

    with np.errstate(all="ignore"):
        return interpret(graph, feeds, jitter)
