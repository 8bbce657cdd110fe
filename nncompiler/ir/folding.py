"""Fold arithmetic on live extents, so that a shape which a model computes is a shape again."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from .graph import Node
from .ops import Cast, Constant, Elementwise, Extents, Gather, Reduce, Select, View
from .sizes import Extent, at_least, high, is_live, low, maximum, minimum
from .types import BOOL, Array, DType, TensorType

MOST_EXTENTS = 64  # In a tensor that might serve as a shape.


def _differ(a: Extent, b: Extent) -> Extent:
    return minimum(abs(a - b), 1)


def _towards_zero(a: Extent, b: Extent) -> Extent | None:
    if low(b) < 0 or b == 0:
        return None
    return a // b if low(a) >= 0 else maximum(a, 0) // b - maximum(-a, 0) // b


_FUNCTIONS: dict[str, Callable[..., Extent | None]] = {  # A truth value is 0 or 1.
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("floor", "ceil", "rint"), lambda a: a),
    **dict.fromkeys(("min", "and"), minimum),
    **dict.fromkeys(("max", "or"), maximum),
    "div": _towards_zero,
    "rem": lambda a, b: None if (whole := _towards_zero(a, b)) is None else a - whole * b,
    "not": lambda a: 1 - a,
    "le": lambda a, b: at_least(b, a),
    "lt": lambda a, b: at_least(b, a + 1),
    "ne": _differ,
    "eq": lambda a, b: 1 - _differ(a, b),
}


def elements_of(node: Node) -> Array | None:
    """As an array of extents, if it is a small tensor of whole numbers that are fixed or live."""
    if isinstance(node.op, Extents):
        return node.op.array
    if isinstance(node.op, Constant) and node.size <= MOST_EXTENTS:
        values = node.op.value.ravel().tolist()
        if all(isinstance(value, int) or value.is_integer() for value in values):
            return np.array(list(map(int, values)), object).reshape(node.shape)
    return None


def from_elements(elements: Array, dtype: DType) -> Node:
    if is_live(*elements.flat):
        return Extents(tuple(elements.flat), TensorType(dtype, elements.shape))()
    return Constant(elements.astype(dtype))()


def fold_extents(node: Node) -> Node | None:
    """The same as a leaf, if it works on live extents alone and its type holds the result exactly."""
    if is_live(*node.shape) or node.size > MOST_EXTENTS:
        return None
    found = _rounded_ratio(node)
    if found is None and any(isinstance(x.op, Extents) for x in node.inputs):
        arrays = [array for x in node.inputs if (array := elements_of(x)) is not None]
        found = _evaluate(node, arrays) if len(arrays) == len(node.inputs) else None
    if found is None or not all(a is not None and _holds(node.dtype, a) for a in np.ravel(found)):
        return None
    return from_elements(np.asarray(found, object), node.dtype)


def _each(function: Callable[..., Extent | None], *arrays: Array) -> Array:
    stretched = np.broadcast(*arrays)
    return np.array([function(*elements) for elements in stretched], object).reshape(stretched.shape)


def _evaluate(node: Node, arrays: list[Array]) -> Any:
    match node.op:
        case Gather() if is_live(*arrays[1].flat):
            return None
        case View() if not is_live(*(value for value in vars(node.op).values())):
            return np.asarray(node.op.evaluate(*arrays), object)
        case Cast():
            return _each(lambda a: _differ(a, 0), *arrays) if node.dtype == BOOL else arrays[0]
        case Select():
            return _each(lambda condition, a, b: b + condition * (a - b), *arrays)
        case Elementwise(function) if function in _FUNCTIONS and (function, node.dtype.kind) != ("div", "f"):
            return _each(_FUNCTIONS[function], *arrays)
        case Reduce(monoid, axes):
            result = arrays[0]
            for axis in axes:
                first, *others = np.split(result, result.shape[axis], axis)
                for other in others:
                    first = _each(_FUNCTIONS[monoid], first, other)
                result = first
            return result
    return None


def _rounded_ratio(node: Node) -> Array | None:
    """floor(height * 0.5) and the like. Floats this small give the same whole number as exact arithmetic."""
    is_cast = isinstance(node.op, Cast) and node.dtype.kind == "i"
    if not (is_cast or node.op in (Elementwise("floor"), Elementwise("ceil"))) or node.inputs[0].dtype.kind != "f":
        return None
    inner, sign = node.inputs[0], -1 if node.op == Elementwise("ceil") else 1

    def rounded(a: Extent, by: float) -> Extent | None:
        if not 0 < by < np.inf or low(a) < 0:
            return None
        is_product = inner.op == Elementwise("mul")
        ratio = Fraction(by) if is_product else 1 / Fraction(by)
        is_exact = _holds(inner.dtype, 2 * a * ratio.numerator) and _holds(inner.dtype, ratio.denominator)
        return sign * (sign * a * ratio.numerator // ratio.denominator) if is_exact else None

    match inner:
        case Node(Elementwise("mul" | "div"), (Node(Extents() as sizes), Node(Constant(factor)))):
            return _each(rounded, sizes.array, factor.astype(object))
        case Node(Elementwise("mul"), (Node(Constant(factor)), Node(Extents() as sizes))):
            return _each(rounded, sizes.array, factor.astype(object))
    return None


def _holds(dtype: DType, a: Extent) -> bool:
    """Kernels get a live extent as an int32."""
    if dtype.kind == "f":
        most = 2 ** (np.finfo(dtype).nmant + 1)
        least = -most
    else:
        least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least <= low(a) and high(a) <= most and (not is_live(a) or max(-low(a), high(a)) < 2**31)
