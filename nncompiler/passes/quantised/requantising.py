"""Shorten the way from one integer to the next: from a product's sums, or from the operands of a residual sum."""

import numpy as np

from ...ir import Node, build, nn
from ...ir.ops import Constant, Dequantise, Elementwise, IntegerProduct, Quantise
from ...ir.ranges import count_terms
from ...ir.types import FLOAT32, INT32
from ..rewrite import Uses
from .moving import are_equal, is_positive


def absorb_offset(node: Node, uses: Uses) -> Node | None:
    """A constant that is added to int32 sums joins their zero point."""
    match node:
        case Node(Dequantise(), (Node(Elementwise("add" | "sub" as sign), (sums, offset)), scale, zero)):
            if sums.dtype == INT32 and isinstance(offset.op, Constant) and isinstance(zero.op, Constant):
                return nn.dequantise(sums, scale, zero - offset if sign == "add" else zero + offset)
    return None


def absorb_bias(node: Node, uses: Uses) -> Node | None:
    """So does a bias that is a whole number of their steps, as those of QLinearConv are, if nothing can overflow."""
    match node:
        case Node(Elementwise("add"), (Node(Dequantise()) as y, Node(Constant(bias)))) if uses.is_private(y):
            sums, scale, zero = y.inputs
            match sums.op, scale.op, zero.op:
                case IntegerProduct(), Constant(step), Constant(excess) if y.shape == node.shape:
                    with np.errstate(all="ignore"):
                        steps = np.rint(bias / step)
                        is_whole = np.all(steps * step == bias)
                    if is_whole and np.all(abs(excess - steps) < 2**31 - 255 * 128 * count_terms(sums)):
                        return nn.dequantise(sums, scale, zero - build.constant(steps, INT32))
    return None


def cancel_round_trip(node: Node, uses: Uses) -> Node | None:
    """Quantising gives back the levels that were dequantised in the same way."""
    match node:
        case Node(Quantise(), (Node(Dequantise(), (levels, step, own)), scale, zero)) if levels.type == node.type:
            if is_positive(scale) and are_equal(step, scale) and are_equal(own, zero):
                return levels
    return None


def drop_clamp(node: Node, uses: Uses) -> Node | None:
    """A bound that saturation enforces is needless, such as a ReLU's where the zero point is the lowest level."""
    if not (isinstance(node.op, Quantise) and is_positive(node.inputs[1])):
        return None
    x, scale, zero = node.inputs
    limits = {"max": np.iinfo(node.dtype).min, "min": np.iinfo(node.dtype).max}

    def unclamped(x: Node) -> Node:
        match x:
            case Node(Elementwise("max" | "min" as side), (y, Node(Constant(value)) as bound)):
                if uses.is_private(x) and y.shape == x.shape and not np.isnan(value).any():
                    level, inner = nn.quantise(bound, scale, zero), unclamped(y)
                    if isinstance(level.op, Constant) and np.all(level.op.value == limits[side]):
                        return inner
                    return x if inner is y else x.op(inner, bound)
        return x

    return None if (free := unclamped(x)) is x else node.op(free, scale, zero)


def drop_division(node: Node, uses: Uses) -> Node | None:
    """What a Quantise takes from dequantised tensors comes in its own steps, if they multiply by a ratio of scales."""
    match node:
        case Node(Quantise(), (x, Node(Constant(value)) as scale, zero)) if is_positive(scale) and np.any(value != 1):
            if x.shape == node.shape and (steps := _divided(x, scale, uses)):
                return nn.quantise(steps, build.constant(1, FLOAT32), zero)
    return None


def _divided(x: Node, scale: Node, uses: Uses, depth: int = 8) -> Node | None:
    """x / scale, if the division can be left to the constants that `x` is made with."""
    match x:
        case Node(Constant(value)):
            ratio = x / scale
            assert isinstance(ratio.op, Constant)
            return ratio if np.all(np.isfinite(ratio.op.value) == np.isfinite(value)) else None
        case Node(Dequantise(), (levels, Node(Constant()) as step, zero)) if found := _divided(step, scale, uses):
            return nn.dequantise(levels, found, zero)
        case Node(Elementwise(function), (a, b)) if depth and uses.is_private(x):
            left = _divided(a, scale, uses, depth - 1)
            if left and function == "mul":
                return left * b
            if left and function in ("add", "sub", "max", "min") and (right := _divided(b, scale, uses, depth - 1)):
                return x.op(left, right)
    return None
