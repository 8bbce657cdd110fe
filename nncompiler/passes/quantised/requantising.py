"""Shorten the way from one integer to the next: from a product's sums, or from the operands of a residual sum."""

import numpy as np

from ...ir import Node, build, nn
from ...ir.ops import Constant, Dequantise, Elementwise, Quantise
from ...ir.types import FLOAT32, INT32
from ..rewrite import Uses


def absorb_offset(node: Node, uses: Uses) -> Node | None:
    """A constant that is added to int32 sums, or a bias that is a whole number of their steps, joins the zero point."""
    match node:
        case Node(
            Dequantise(), (Node(Elementwise("add" | "sub" as sign), (sums, offset)), scale, Node(Constant()) as zero)
        ):
            if sums.dtype == INT32 and isinstance(offset.op, Constant):
                return nn.dequantise(sums, scale, zero - offset if sign == "add" else zero + offset)
        case Node(
            Elementwise("add"),
            (Node(Dequantise(), (sums, Node(Constant(step)) as scale, zero)) as y, Node(Constant(bias))),
        ):
            if sums.dtype == INT32 and uses.is_private(y) and y.shape == node.shape:
                with np.errstate(all="ignore"):
                    steps = np.rint(bias / step)
                    if np.all((steps * step == bias) & (abs(steps) < 2**30)):
                        return nn.dequantise(sums, scale, zero - build.constant(steps, INT32))
    return None


def _divided(x: Node, scale: Node, uses: Uses) -> Node | None:
    """x / scale, if the division can be left to the constants that `x` is made with."""
    match x:
        case Node(Constant()):
            return x / scale
        case Node(Dequantise(), (levels, Node(Constant()) as step, zero)):
            ratio = step / scale
            assert isinstance(ratio.op, Constant)
            return nn.dequantise(levels, ratio, zero) if np.isfinite(ratio.op.value).all() else None
        case Node(Elementwise("add" | "sub" | "max" | "min"), (a, b)) if uses.is_private(x):
            left, right = _divided(a, scale, uses), _divided(b, scale, uses)
            return x.op(left, right) if left and right else None
    return None


def requantised(node: Node, uses: Uses) -> Node | None:
    """The Quantise `node` with a multiply by the ratio of two scales in place of its division, or with neither."""
    x, scale, zero = node.inputs
    if not (isinstance(scale.op, Constant) and np.all(scale.op.value > 0) and x.shape == node.shape):
        return None
    steps = x if np.all(scale.op.value == 1) else _divided(x, scale, uses)
    match steps:
        case Node(Dequantise(), (levels, Node(Constant(ratio)), own)) if (
            np.all(ratio == 1) and levels.type == node.type
        ):
            if own is zero or (isinstance(own.op, Constant) and own.op == zero.op):
                return levels
    return nn.quantise(steps, build.constant(1, FLOAT32), zero) if steps and steps is not x else None


def requantise(node: Node, uses: Uses) -> Node | None:
    return requantised(node, uses) if isinstance(node.op, Quantise) else None
