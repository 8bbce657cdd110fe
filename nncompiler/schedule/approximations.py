"""Cheaper forms of the costly activations, for values that are about to be rounded to 16 bits.

Beside tensor cores an exact GELU takes longer than the product before it. Each form here has a small relative error
over its whole range, and keeps NaN and the infinities. None is used on the way to a comparison or an integer.
"""

from functools import cache, reduce
from math import e, log2

from ..ir.expr import Call, Expr, Literal, call, literal, select
from ..ir.types import FLOAT32, HALVES
from .storage import Store

_SMOOTH = ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "exp", "erf", "tanh", "cast")
_ONE, _TWO = literal(1, FLOAT32), literal(2, FLOAT32)

# -log2(erfc(a)) / a, from the highest power down. A minimax fit: erfc is within 3e-5 of itself, or within 6e-8.
_ERFC = (0.0023461736, -0.026684785, 0.14387104, 0.92158496, 1.6272833)


def _times(x: Expr, factor: float) -> Expr:
    return call("mul", literal(factor, FLOAT32), x)


def _exp2(x: Expr) -> Expr:
    return Call("exp2", (x,), FLOAT32)


def _reciprocal(x: Expr) -> Expr:
    return Call("reciprocal", (x,), FLOAT32)


def _one_plus_erf(x: Expr) -> Expr:
    size = call("abs", x)
    terms: list[Expr] = [literal(-term, FLOAT32) for term in _ERFC]
    slope = reduce(lambda total, term: call("add", call("mul", total, size), term), terms)
    tail = _exp2(call("mul", slope, size))
    return select(call("lt", x, literal(0, FLOAT32)), tail, call("sub", _TWO, tail))


def _one_plus_tanh(x: Expr) -> Expr:
    return _times(_reciprocal(call("add", _ONE, _exp2(_times(x, -2 * log2(e))))), 2)


def _cheapen(value: Call) -> Expr:
    match value.function, value.arguments:
        case "add", (Call("erf", (x,)), Literal(value=1)) | (Literal(value=1), Call("erf", (x,))):
            return _one_plus_erf(x)
        case "add", (Call("tanh", (x,)), Literal(value=1)) | (Literal(value=1), Call("tanh", (x,))):
            return _one_plus_tanh(x)
        case "exp", (x,):
            return _exp2(_times(x, log2(e)))
        case "div", (Literal(value=1), x):
            return _reciprocal(x)
        case "div", (x, Literal(value=divisor)) if 2**-126 <= abs(divisor) <= 2**126:
            return _times(x, 1 / divisor)
    return value


def approximate(value: Expr) -> Expr:
    @cache
    def visit(node: Expr) -> Expr:
        match node:
            case Call("select", (condition, chosen, otherwise)):
                return select(condition, visit(chosen), visit(otherwise))
            case Call(function, arguments) if function in _SMOOTH and arguments[0].dtype in (*HALVES, FLOAT32):
                return _cheapen(Call(function, tuple(map(visit, arguments)), node.dtype))
        return node

    return visit(value)


def approximate_halves(store: Store) -> Store:
    """With its value computed only as well as its buffer would keep it."""
    is_half = store.buffer.type.dtype in HALVES
    return Store(store.buffer, store.offset, approximate(store.value), store.guard) if is_half else store
