"""Activations and other functions of one element. A NaN stays a NaN unless a definition says otherwise."""

import math

from ..build import cast, elementwise, where
from ..errors import require
from ..graph import Node
from .operands import real_valued, stretched


def is_nan(x: Node) -> Node:
    return elementwise("ne", x, x)


def _is_negative(x: Node) -> Node:
    return elementwise("lt", x, 0)


def scaled(x: Node, factor: float, shift: float = 0) -> Node:
    """x * factor + shift, without the steps that change nothing."""
    require(x.dtype.kind == "f" or (factor, shift) == (1, 0), f"the input must be floating point, not {x.dtype}")
    x = x if factor == 1 else x * factor
    return x if shift == 0 else x + shift


@real_valued
def step(x: Node, threshold: float) -> Node:
    """One where `x` is above the threshold, and zero elsewhere, NaN included."""
    return cast(elementwise("lt", threshold, x), x.dtype)


def relu(x: Node) -> Node:
    return elementwise("max", x, 0)


def clip(x: Node, low: Node | float | None, high: Node | float | None) -> Node:
    """Where the bounds cross, `high` wins."""
    x = x if low is None else elementwise("max", x, low)
    return x if high is None else elementwise("min", x, high)


def prelu(x: Node, slope: Node) -> Node:
    return where(_is_negative(x), x * stretched(slope, x), x)


@real_valued
def leaky_relu(x: Node, alpha: float) -> Node:
    return where(_is_negative(x), x * alpha, x)


@real_valued
def thresholded_relu(x: Node, alpha: float) -> Node:
    """Whatever is not above `alpha`, NaN included, becomes zero."""
    return where(elementwise("lt", alpha, x), x, 0)


@real_valued
def shrink(x: Node, threshold: float, bias: float) -> Node:
    """Move what lies beyond the threshold towards zero by `bias`. The rest, NaN included, becomes zero."""
    return where(elementwise("lt", x, -threshold), x + bias, where(elementwise("lt", threshold, x), x - bias, 0))


@real_valued
def elu(x: Node, alpha: float) -> Node:
    return where(_is_negative(x), elementwise("expm1", x) * alpha, x)


@real_valued
def selu(x: Node, alpha: float, gamma: float) -> Node:
    return elu(x, alpha) * gamma


@real_valued
def celu(x: Node, alpha: float) -> Node:
    return where(_is_negative(x), elementwise("expm1", x / alpha) * alpha, x)


@real_valued
def sigmoid(x: Node) -> Node:
    return 1 / (elementwise("exp", elementwise("neg", x)) + 1)


@real_valued
def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return clip(x * alpha + beta, 0, 1)


@real_valued
def swish(x: Node, alpha: float = 1) -> Node:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@real_valued
def hard_swish(x: Node) -> Node:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


@real_valued
def softplus(x: Node) -> Node:
    """log(1 + exp(x)), arranged so that the exponential cannot overflow."""
    return relu(x) + elementwise("log1p", elementwise("exp", elementwise("neg", elementwise("abs", x))))


@real_valued
def softsign(x: Node) -> Node:
    return x / (elementwise("abs", x) + 1)


@real_valued
def mish(x: Node) -> Node:
    return x * elementwise("tanh", softplus(x))


@real_valued
def gelu(x: Node) -> Node:
    return x * 0.5 * (elementwise("erf", x * math.sqrt(0.5)) + 1)


@real_valued
def gelu_tanh(x: Node) -> Node:
    return x * 0.5 * (elementwise("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def sign(x: Node) -> Node:
    if x.dtype.kind == "f":
        return where(_is_negative(x), -1, where(elementwise("lt", 0, x), 1, x))
    return clip(x, -1 if x.dtype.kind == "i" else None, 1)
