"""Sizes that a model computes from data. They become live extents before an operator's lowering sees them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ....ir import Node, build, nn, require
from ....ir.build import cast, elementwise, where
from ....ir.folding import from_elements
from ....ir.interpreter import static_value
from ....ir.measuring import ANY_SIGN, Measurer
from ....ir.ops import Extents
from ....ir.sizes import high, maximum
from ....ir.types import INT64
from ..values import Value, widened


@dataclass(frozen=True)
class _Size:
    """An argument of `Measurer`. Its limits follow from the longest axis of the operator's first input."""

    noun: str
    limits: Callable[[int], tuple[int, int | None]] = lambda _: (0, None)
    clamps: bool = False


def _position(noun: str) -> _Size:
    return _Size(noun, lambda longest: (-longest - 1, longest), clamps=True)


_SLICE = {1: _position("start"), 2: _position("end")}
_SIZES: dict[str, Mapping[int, _Size]] = {  # By operator and input.
    "AffineGrid": {1: _Size("size")},
    "ConstantOfShape": {0: _Size("shape")},
    "DynamicSlice": _SLICE,
    "Expand": {1: _Size("shape")},
    "OneHot": {1: _Size("depth", lambda _: (1, None))},
    "Pad": {1: _Size("padding", lambda longest: (-longest, None))},
    "Reshape": {1: _Size("shape", lambda _: (-1, None))},
    "Resize": {3: _Size("size", lambda _: (1, None))},
    "Slice": _SLICE,
    "Split": {1: _Size("split", lambda longest: (0, longest))},
    "Tile": {1: _Size("repeat count")},
    "TopK": {1: _Size("k", lambda longest: (0, longest))},
}


def is_data(x: Node) -> bool:
    return not isinstance(x.op, Extents) and static_value(x) is None


def with_measured_sizes(op_type: str, inputs: Sequence[Value], measure: Measurer) -> list[Value]:
    measured = list(inputs)
    for at, size in _SIZES.get(op_type, {}).items():
        first, x = widened(inputs[0]), inputs[at] if at < len(inputs) else None
        if isinstance(first, Node) and isinstance(x, Node) and is_data(x):
            limits = size.limits(max(map(high, first.shape), default=0))
            extents = measure(x, size.noun, *limits, clamps=size.clamps)
            measured[at] = from_elements(np.array(extents, object).reshape(x.shape), INT64)
    return measured


def _count_steps(distance: Node, step: Node) -> Node:
    """How many steps start short of `distance`, or else a number that is not positive."""
    if distance.dtype.kind != "f":
        return (distance + (step - 1)) / step
    if static_value(step) == 1:
        return elementwise("ceil", distance)
    rest = elementwise("rem", distance, step)  # It is exact, where a quotient may round to a whole number.
    return elementwise("rint", (distance - rest) / step) + cast(elementwise("lt", 0, rest), distance.dtype)


def measured_range(start: Node, limit: Node, delta: Node, measure: Measurer) -> Node:
    """Only its length is read, so a range of fixed length may start anywhere."""
    require(start.size == limit.size == delta.size == 1, "its inputs must be single values")
    scalars = [build.reshape(x, ()) for x in (start, limit, delta)]
    first, end, step = (nn.widen(x) if x.dtype.kind == "f" else cast(x, INT64) for x in scalars)
    require(static_value(step) != 0, "a range in steps of 0 is too long")
    count = _count_steps((end - first) * nn.sign(step), elementwise("abs", step))
    count = count if static_value(step) is not None else where(elementwise("eq", step, 0), 2 * ANY_SIGN, count)
    (length,) = measure(count, "length", ANY_SIGN)
    return cast(first + cast(build.positions(maximum(length, 0)), first.dtype) * step, start.dtype)
