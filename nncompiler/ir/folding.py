"""Fold arithmetic on live extents, so that a shape which a model computes is a shape again."""

import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from math import ceil, floor
from typing import Any

import numpy as np

from .graph import Node
from .interpreter import static_value
from .live import symbols_in
from .ops import Broadcast, Cast, Constant, Elementwise, Extents, Gather, Pointwise, Rearrangement, Reduce, Select, View
from .sizes import Extent, at_least, content, high, is_live, low, maximum, minimum
from .types import BOOL, Array, DType, TensorType

MOST_EXTENTS = 64  # In a tensor that might serve as a shape.
_LONGEST_FORMULA, _LONGEST_TABLE, _LARGEST_DIVISOR = 32, 1 << 22, 4096
_ROUNDINGS = tuple(map(Elementwise, ("floor", "ceil", "rint")))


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


def is_small(node: Node) -> bool:
    return not is_live(*node.shape) and node.size <= MOST_EXTENTS


def elements_of(node: Node) -> Array | None:
    """As an array of extents, if it is a small tensor of whole numbers that are fixed or live."""
    if isinstance(node.op, Extents):
        return node.op.array
    if is_small(node) and (array := static_value(node)) is not None:
        values = array.ravel().tolist()
        if all(isinstance(value, int) or value.is_integer() for value in values):
            return np.array(list(map(int, values)), object).reshape(node.shape)
    return None


def fill_of(node: Node) -> Array | None:
    """The one constant that it repeats, if it is such a tensor."""
    match node:
        case Node(Constant(value)) if value.size == 1:
            return value.reshape(())
        case Node(Broadcast() | Rearrangement() | Cast(), (x,)) if (fill := fill_of(x)) is not None:
            with np.errstate(all="ignore"):
                return fill.astype(node.dtype)
    return None


def from_elements(elements: Array, dtype: DType) -> Node:
    if is_live(*elements.flat):
        return Extents(tuple(elements.flat), TensorType(dtype, elements.shape))()
    return Constant(elements.astype(dtype))()


def fold_extents(node: Node) -> Node | None:
    """The same as a leaf, if it works on live extents alone and its type holds the result exactly."""
    if not is_small(node):
        return None
    found = _rounded(node)
    if found is None and any(isinstance(x.op, Extents) for x in node.inputs):
        arrays = [array for x in node.inputs if (array := elements_of(x)) is not None]
        found = evaluate_extents(node, arrays) if len(arrays) == len(node.inputs) else None
    if found is None or not all(a is not None and holds(node.dtype, a) for a in np.ravel(found)):
        return None
    return from_elements(np.asarray(found, object), node.dtype)


def _each(function: Callable[..., Extent | None], *arrays: Array) -> Array:
    stretched = np.broadcast(*arrays)
    return np.array([function(*elements) for elements in stretched], object).reshape(stretched.shape)


def evaluate_extents(node: Node, arrays: list[Array]) -> Any:
    """In exact arithmetic, on arrays of extents. The result, or an element of it, is None if it is not an extent."""
    match node.op:
        case Gather() if is_live(*arrays[1].flat):
            return None
        case View() if not symbols_in(node.op):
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


def _rounded(node: Node) -> Array | None:
    """floor(height * 0.7) and the like. It is tried at every height, so it rounds exactly as the model's floats do."""
    is_cast = isinstance(node.op, Cast) and node.dtype.kind == "i"
    if not (is_cast or node.op in _ROUNDINGS) or node.inputs[0].dtype.kind != "f":
        return None
    formula = [node]
    for step in formula:
        formula += step.inputs if isinstance(step.op, Pointwise) else ()
        if len(formula) > _LONGEST_FORMULA or not isinstance(step.op, Pointwise | Constant | Extents):
            return None
    leaves = {step.op for step in formula if isinstance(step.op, Extents)}
    if len(leaves) != 1:
        return None
    (leaf,) = leaves

    def element(at: tuple[int, ...]) -> Extent | None:
        def own(array: Array) -> Any:
            return np.broadcast_to(array, node.shape)[at]

        def value(step: Node, extents: Array) -> Array:
            if not step.inputs:
                return np.asarray(extents if step.op == leaf else own(step.op.evaluate()), step.dtype)
            with np.errstate(all="ignore"):
                return np.asarray(step.op.evaluate(*(value(x, extents) for x in step.inputs)), step.dtype)

        return _tabulated(partial(value, node), own(leaf.array))

    return np.array(list(map(element, np.ndindex(node.shape))), object).reshape(node.shape)


def _tabulated(function: Callable[[Array], Array], a: Extent) -> Extent | None:
    """`function(a)` in the form (p * a + c) // q, if it has that form over the whole range of `a`."""
    step = content(a - low(a)) or 1
    if (high(a) - low(a)) // step > _LONGEST_TABLE:
        return None
    table = function(np.arange(low(a), high(a) + 1, step))
    if not (abs(table.astype(float)) < 2**31).all():
        return None
    table, at = table.astype(np.int64), np.arange(len(table))
    slope = Fraction(int(table[-1] - table[0]), max(len(table) - 1, 1))
    for q in range(1, min(len(table), _LARGEST_DIVISOR) + 1):
        for p in dict.fromkeys((floor(slope * q), ceil(slope * q))):
            if all(np.ptp(q * table[:end] - p * at[:end]) < q for end in (2 * q + 64, None)):
                return (p * ((a - low(a)) // step) + int((q * table - p * at).max())) // q
    return None


def holds(dtype: DType, a: Extent) -> bool:
    """Kernels get a live extent as an int32."""
    if dtype.kind == "f":
        most = 2 ** (np.finfo(dtype).nmant + 1)
        least = -most
    else:
        least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least <= low(a) and high(a) <= most and (not is_live(a) or max(-low(a), high(a)) < 2**31)
