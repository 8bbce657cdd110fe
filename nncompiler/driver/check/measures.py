"""How far a result is from the reference, and how far honest rounding could have taken it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...ir import Array, Graph, Monoid, Node, Op, TensorType
from ...ir.interpreter import interpret
from ...ir.ops import Contraction, MatMul, Reduce, View, Window
from ...passes.rewrite import transform, with_inputs
from ...passes.sensitivity import find_demands

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2}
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


@dataclass(frozen=True)
class _Jitter(Op):
    """Adds noise, relative to each element, or to the features at each position if they lie along `axis`."""

    share: float
    axis: int | None
    random: np.random.Generator

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        size = x if self.axis is None else np.sqrt(np.square(x, dtype=float).mean(self.axis, keepdims=True))
        return np.asarray(x + self.share * np.nan_to_num(size, posinf=0, neginf=0) * self.random.normal(size=x.shape))


def interpret_roughly(graph: Graph, feeds: Mapping[str, Array], tolerance: float) -> dict[str, Array]:
    """The outputs, if each op erred as much as a kernel may. Where they are far off, the inputs are to blame."""
    random, demanded = np.random.default_rng(0), find_demands(graph)

    def jitter(old: Node, inputs: list[Node]) -> Node:
        node, op = with_inputs(old, inputs), old.op
        only_picks = isinstance(op, View) or (isinstance(op, Reduce | Window) and op.monoid in (Monoid.MAX, Monoid.MIN))
        if not inputs or only_picks or node.dtype.kind != "f":
            return node
        is_float = old in demanded and node.dtype.itemsize > 2
        features = -1 if isinstance(op, MatMul) else 1 if isinstance(op, Contraction) else None
        return _Jitter(_ROUNDING * (TOLERANCES["fp32"] if is_float else tolerance), features, random)(node)

    return interpret(transform(graph, jitter), feeds)
