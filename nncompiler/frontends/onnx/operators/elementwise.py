"""Arithmetic, comparisons, logic, casts and activations."""

from functools import reduce
from math import inf

import numpy as np

from ....ir import DType, Node, build, nn
from ....ir.build import cast, elementwise, where
from ....ir.codes import CODES
from ....ir.ops import Constant
from ....ir.types import FLOAT16, FLOAT32, FLOAT64
from ..tensors import element_type
from .arguments import Lowering, Table, choose

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Neg", "Ceil", "Floor", "Sqrt", "Erf", "Exp", "Expm1", "Log", "Log1p")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    "Not": "not",
    "Round": "rint",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or")},
    "BitwiseAnd": "bitand",
    "BitwiseOr": "bitor",
    "BitwiseXor": "bitxor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Xor": "ne",
}
_SHIFTS = {"LEFT": "shl", "RIGHT": "shr"}


def _unary(function: str) -> Lowering:
    return lambda x: elementwise(function, x)


def _binary(function: str) -> Lowering:
    return lambda a, b: elementwise(function, a, b)


def _combine(function: str, *operands: Node) -> Node:
    return reduce(lambda a, b: elementwise(function, a, b), operands)


def converted(x: Node, dtype: DType) -> Node:
    """Weights that a model stores in few bits and casts to float stay as they are stored."""
    if isinstance(x.op, Constant) and x.dtype.name in CODES and dtype != x.dtype and dtype in (FLOAT16, FLOAT32):
        x = nn.widened_weights(x.dtype.name, x.op.value)
    return cast(x, dtype)


def mean(*operands: Node) -> Node:
    return cast(_combine("add", *map(nn.widen, operands)) / len(operands), operands[0].dtype)


def power(base: Node, exponent: Node) -> Node:
    """The exponent may be of another type. The result has the type of the base."""
    is_truncated = base.dtype.kind != "f" and exponent.dtype.kind == "f"
    wide = cast(base, FLOAT64) if is_truncated else nn.widen(base)
    result = elementwise("pow", wide, cast(exponent, wide.dtype))
    if is_truncated:  # A device's pow may be 16 units in the last place short of a whole number, such as 9 ** 0.5.
        whole = elementwise("rint", result)
        is_whole = elementwise("le", elementwise("abs", result - whole), elementwise("abs", whole) * 2.0**-48)
        result = where(is_whole, whole, result)
    return cast(result, base.dtype)


def mod(a: Node, b: Node, *, fmod: int) -> Node:
    """The result takes the sign of the dividend with `fmod`, and else that of the divisor."""
    remainder = elementwise("rem", a, b)
    if fmod or a.dtype.kind == "u":
        return remainder
    is_negative = elementwise("lt", b, 0)
    signs_differ = elementwise("ne", elementwise("lt", remainder, 0), is_negative)
    zero = where(is_negative, build.constant(-0.0, a.dtype), 0) if a.dtype.kind == "f" else remainder
    return where(elementwise("eq", remainder, 0), zero, where(signs_differ, remainder + b, remainder))


def is_inf(x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    if detect_negative and detect_positive:
        return elementwise("eq", elementwise("abs", x), inf)
    if detect_negative or detect_positive:
        return elementwise("eq", x, inf if detect_positive else -inf)
    return build.broadcast(build.constant(False), x.shape)


def clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    """A bound that is left out is the type's largest finite value, so an infinity is always clipped."""
    low, high = (build.reshape(bound, ()) if isinstance(bound, Node) else bound for bound in (min, max))
    if x.dtype.kind != "f":
        return nn.clip(x, low, high)
    largest = float(np.finfo(x.dtype).max)
    return nn.clip(x, -largest if low is None else low, largest if high is None else high)


def gelu(x: Node, *, approximate: str) -> Node:
    return choose("approximate", approximate, {"none": nn.gelu, "tanh": nn.gelu_tanh})(x)


OPERATORS: Table = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    "BitShift": lambda x, y, direction: elementwise(choose("direction", direction, _SHIFTS), x, y),
    "BitwiseNot": lambda x: elementwise("bitxor", x, build.constant(~np.zeros((), x.dtype))),
    "Cast": lambda x, to: converted(x, element_type(to)),
    "CastLike": lambda x, like: converted(x, like.dtype),
    "Celu": nn.celu,
    "Clip": clip,
    "Elu": nn.elu,
    "Gelu": gelu,
    "Greater": lambda a, b: elementwise("lt", b, a),
    "GreaterOrEqual": lambda a, b: elementwise("le", b, a),
    "HardSigmoid": nn.hard_sigmoid,
    "HardSwish": nn.hard_swish,
    "Identity": lambda x: x,
    "IsInf": is_inf,
    "IsNaN": nn.is_nan,
    "LeakyRelu": nn.leaky_relu,
    "Max": lambda *operands: _combine("max", *operands),
    "Mean": mean,
    "Min": lambda *operands: _combine("min", *operands),
    "Mish": nn.mish,
    "Mod": mod,
    "Pow": power,
    "PRelu": nn.prelu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": nn.relu,
    "Selu": nn.selu,
    "Shrink": lambda x, lambd, bias: nn.shrink(x, lambd, bias),
    "Sigmoid": nn.sigmoid,
    "Sign": nn.sign,
    "Softplus": nn.softplus,
    "Softsign": nn.softsign,
    "Sum": lambda *operands: _combine("add", *operands),
    "Swish": nn.swish,
    "ThresholdedRelu": nn.thresholded_relu,
    "Where": where,
}
