"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from ....ir import DType, Node, build, nn
from ....ir.build import elementwise, where
from ....ir.sizes import Size
from ....ir.types import BOOL, FLOAT32, INT64, arithmetic_dtype
from .call import Call, Lowering, Table, Value, as_bfloat16, tensor

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}


def _common_dtype(*values: Value) -> DType:
    """PyTorch's rule: within the highest kind, tensors with axes decide, then those with none, then numbers."""

    def standing(value: Value) -> tuple[tuple[int, int], DType]:
        if isinstance(value, Node):
            return (_KINDS[value.dtype.kind], 1 + bool(value.rank)), value.dtype
        dtype = {bool: BOOL, int: INT64, Size: INT64}.get(type(value), FLOAT32)
        return (_KINDS[dtype.kind], 0), dtype

    standings = list(map(standing, values))
    highest = max(rank for rank, _ in standings)
    return reduce(np.promote_types, [dtype for rank, dtype in standings if rank == highest])


def _promoted(function: Callable[..., Node], operands: int = 1) -> Lowering:
    """`function` with its first arguments in the type of the result."""

    def lower(*arguments: Value, call: Call, **options: object) -> Node:
        dtype = arithmetic_dtype(call.dtype)
        return function(*(tensor(value, dtype) for value in arguments[:operands]), *arguments[operands:], **options)

    return lower


def _comparison(function: str, *, swapped: bool = False) -> Lowering:
    def lower(a: Value, b: Value, *, call: Call) -> Node:
        if call.is_bfloat16:
            a, b = as_bfloat16(a), as_bfloat16(b)
        dtype = _common_dtype(a, b)
        x, y = (tensor(value, np.dtype(np.uint8) if dtype == BOOL else dtype) for value in (a, b))
        return elementwise(function, y, x) if swapped else elementwise(function, x, y)

    return lower


def _or_logical(function: str, logical: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: elementwise(logical if a.dtype == BOOL else function, a, b)


def _is_negative(x: Node) -> Node:
    return elementwise("lt", x, 0)


def _times(x: Node, alpha: Value) -> Node:
    return x if alpha == 1 else x * tensor(alpha, x.dtype)


def add(a: Node, b: Node, alpha: Value = 1) -> Node:
    return _or_logical("add", "or")(a, _times(b, alpha))


def _rounds_up(remainder: Node, divisor: Node) -> Node:
    """Whether the quotient that was cut towards zero lies above the true one."""
    differs = elementwise("ne", _is_negative(remainder), _is_negative(divisor))
    return elementwise("and", elementwise("ne", remainder, 0), differs)


def _operands_of_division(a: Value, b: Value, call: Call) -> tuple[Node, Node]:
    x, y = (tensor(value, arithmetic_dtype(call.dtype)) for value in (a, b))
    if y.dtype.kind != "f":
        call.check(elementwise("ne", y, 0), RuntimeError, "an integer is divided by zero")
    return x, y


def divide(a: Value, b: Value, *, call: Call, rounding_mode: str | None = None) -> Node:
    x, y = _operands_of_division(a, b, call)
    if rounding_mode != "floor":
        return truncate(x / y) if rounding_mode else x / y
    rest = elementwise("rem", x, y)
    quotient = (x - rest) / y - build.cast(_rounds_up(rest, y), x.dtype)
    return where(elementwise("eq", y, 0), x / y, elementwise("rint", quotient)) if x.dtype.kind == "f" else quotient


def fmod(a: Value, b: Value, *, call: Call) -> Node:
    return elementwise("rem", *_operands_of_division(a, b, call))


def remainder(a: Value, b: Value, *, call: Call) -> Node:
    x, y = _operands_of_division(a, b, call)
    rest = elementwise("rem", x, y)
    return where(_rounds_up(rest, y), rest + y, rest)


def power(base: Value, exponent: Value, *, call: Call) -> Node:
    """The usual exponents avoid `pow`, which is many times slower than a product or a root."""
    x = tensor(base, arithmetic_dtype(call.dtype))
    if isinstance(exponent, Node) or abs(exponent) not in (0.5, 1, 2, 3):
        return elementwise("pow", x, tensor(exponent, x.dtype))
    magnitude = elementwise("sqrt", x) if abs(exponent) == 0.5 else reduce(Node.__mul__, [x] * int(abs(exponent)))
    return magnitude if exponent > 0 else 1 / magnitude


def _rounding(function: str) -> Callable[[Node], Node]:
    return lambda x: elementwise(function, x) if x.dtype.kind == "f" else x


def truncate(x: Node) -> Node:
    return where(_is_negative(x), elementwise("ceil", x), elementwise("floor", x)) if x.dtype.kind == "f" else x


def round_to(x: Node, decimals: int = 0) -> Node:
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return _rounding("rint")(x)
    return elementwise("rint", x * scale) / scale if decimals > 0 else elementwise("rint", x / scale) * scale


def sign(x: Node) -> Node:
    """That of NaN is zero."""
    return x if x.dtype == BOOL else where(nn.is_nan(x), 0, nn.sign(x))


def _has_sign_bit(x: Node) -> Node:
    return elementwise("or", _is_negative(x), _is_negative(1 / x)) if x.dtype.kind == "f" else _is_negative(x)


def atan2(y: Node, x: Node) -> Node:
    is_diagonal = elementwise("eq", elementwise("abs", x), elementwise("abs", y))  # Zeros and infinities too.
    slope = where(is_diagonal, build.cast(elementwise("ne", y, 0), y.dtype), elementwise("abs", y / x))
    angle = where(_has_sign_bit(x), math.pi - elementwise("atan", slope), elementwise("atan", slope))
    return where(_has_sign_bit(y), elementwise("neg", angle), angle)


def is_infinite(x: Node) -> Node:
    return elementwise("eq", elementwise("abs", x), math.inf) if x.dtype.kind == "f" else nn.is_nan(x)


def clamp(x: Node, low: Value | None = None, high: Value | None = None) -> Node:
    return nn.clip(x, *(None if bound is None else tensor(bound, x.dtype) for bound in (low, high)))


def elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return where(
        _is_negative(x), elementwise("expm1", nn.scaled(x, input_scale)) * (alpha * scale), nn.scaled(x, scale)
    )


def select(condition: Node, chosen: Value, otherwise: Value, *, call: Call) -> Node:
    return where(build.cast(condition, BOOL), tensor(chosen, call.dtype), tensor(otherwise, call.dtype))


def _bitwise_not(x: Node) -> Node:
    return elementwise("not", x) if x.dtype == BOOL else elementwise("bitxor", x, tensor(-1, x.dtype))


_SAME_NAME = (
    *("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "neg", "abs"),
)
_UNARY: dict[str, Callable[..., Node]] = {
    **{name: partial(elementwise, name) for name in _SAME_NAME},
    "exp2": lambda x: elementwise("pow", 2, x),
    "log2": lambda x: elementwise("log", x) / math.log(2),
    "log10": lambda x: elementwise("log", x) / math.log(10),
    "erfc": lambda x: 1 - elementwise("erf", x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / elementwise("sqrt", x),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "round": round_to,
    "trunc": truncate,
    "sign": sign,
    "clamp": clamp,
    "bitwise_not": _bitwise_not,
    "logical_not": _bitwise_not,
    "relu": nn.relu,
    "sigmoid": nn.sigmoid,
    "silu": nn.swish,
    "elu": elu,
    "gelu": lambda x, approximate="none": nn.gelu_tanh(x) if approximate == "tanh" else nn.gelu(x),
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "leaky_relu": lambda x, slope=0.01: nn.leaky_relu(x, slope),
}
_BINARY: dict[str, Callable[..., Node]] = {
    "add": add,
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "mul": _or_logical("mul", "and"),
    "maximum": partial(elementwise, "max"),
    "minimum": partial(elementwise, "min"),
    "fmax": lambda a, b: where(elementwise("or", nn.is_nan(a), elementwise("lt", a, b)), b, a),
    "fmin": lambda a, b: where(elementwise("or", nn.is_nan(a), elementwise("lt", b, a)), b, a),
    "atan2": atan2,
    "hypot": lambda a, b: elementwise("sqrt", a * a + b * b),
    "copysign": lambda a, b: where(elementwise("ne", _has_sign_bit(a), _has_sign_bit(b)), elementwise("neg", a), a),
    **dict.fromkeys(("bitwise_and", "logical_and"), _or_logical("bitand", "and")),
    **dict.fromkeys(("bitwise_or", "logical_or"), _or_logical("bitor", "or")),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), _or_logical("bitxor", "ne")),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), partial(elementwise, "shl")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), partial(elementwise, "shr")),
}

OPERATORS: Table = {
    **{name: _promoted(function) for name, function in _UNARY.items()},
    **{name: _promoted(function, 2) for name, function in _BINARY.items()},
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le")},
    "gt": _comparison("lt", swapped=True),
    "ge": _comparison("le", swapped=True),
    "prims.fma": _promoted(lambda a, b, c: a * b + c, 3),
    **dict.fromkeys(("div", "true_divide"), divide),
    "fmod": fmod,
    "remainder": remainder,
    "pow": power,
    "isnan": nn.is_nan,
    "isinf": is_infinite,
    "signbit": _has_sign_bit,
    "where": select,
}
