"""Shorter forms of the parts of sigmoids and GELUs, for a CPU.

A function that is added to 1 needs neither its subnormals nor its relative accuracy near zero. Each form keeps NaN and
the infinities, and the accuracy of the sum.
"""

from ..ir.expr import Call, Expr, Literal, call, literal, walk
from ..ir.types import FLOAT32

ONE_PLUS = ("one_plus_erf", "one_plus_exp")  # Functions of math.cl.j2.
_SERIES = ("erf", "exp", "expm1", "log", "log1p", "pow", "tanh")


def is_long(value: Expr) -> bool:
    """Whether it has a series, whose coefficients stay in registers only in a loop that holds little else."""
    return any(isinstance(part, Call) and part.function in _SERIES for part in walk(value))


def shorten(value: Call) -> Call:
    """The call itself, if it has no shorter form."""
    if value.dtype != FLOAT32:
        return value
    match value.function, value.arguments:
        case "add", (Call(name, (x,)), Literal(value=1)) | (Literal(value=1), Call(name, (x,))):
            return _one_plus(name, x) or value
        case "mul", (x, Call("div", (Literal(value=1), y))) | (Call("div", (Literal(value=1), y)), x):
            is_sigmoid = isinstance(y, Call) and shorten(y).function == "one_plus_exp"
            return Call("div", (x, y), FLOAT32) if is_sigmoid and x.variables <= y.variables else value
    return value


def _one_plus(function: str, x: Expr) -> Call | None:
    match function, x:
        case "erf", Call("div", (y, Literal(value=divisor))) if 0.5 <= divisor <= 2:
            return _one_plus(function, call("mul", y, literal(1 / divisor, FLOAT32)))
        case "erf" | "exp", _:
            return Call(f"one_plus_{function}", (x,), FLOAT32)
        case "tanh", _:
            divisor = Call("one_plus_exp", (call("mul", x, literal(-2, FLOAT32)),), FLOAT32)
            return Call("div", (literal(2, FLOAT32), divisor), FLOAT32)
    return None
