"""Which calls are printed on whole vectors. The others are spelled out lane by lane."""

from ..ir.expr import TRUE, Call, Literal
from ..ir.index import Affine
from ..ir.types import BFLOAT16, BOOL, BYTES, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32
from ..schedule.vectors import VECTOR_DTYPES, WORD_PRODUCTS

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}  # On vectors of int32, which wrap by way of uint.
ON_WORDS = ("word", "pair", "bfloat_pair", "half_bits", "excess", *WORD_PRODUCTS)
_ANY_INTEGERS = ("max", "min", "bitand", "bitor", "bitxor", "eq", "ne", "lt", "le", "steps")  # None can overflow.


def has_vector_form(call: Call, is_cpu: bool) -> bool:
    source = call.arguments[0].dtype
    if is_cpu and source == FLOAT64:
        return call.function in ("add", "sub", "mul", "div")
    if not all(x.dtype in (*VECTOR_DTYPES, BOOL) for x in (call, *call.arguments)):
        return False
    match call:
        case Call("cast"):
            widens = call.dtype in (FLOAT32, INT32) and source in (*BYTES, INT32)
            is_free = (source in HALVES and call.dtype == FLOAT32) or call.dtype == BFLOAT16
            rounds = is_cpu and (source, call.dtype) == (FLOAT32, FLOAT16)
            return widens or is_free or rounds or (source, call.dtype) == (FLOAT32, INT32)
        case Call("field"):
            return True
        case Call("shr", (_, Affine() as places)):
            return source == INT32 and places.within(32) is TRUE
        case Call("shl" | "shr", (_, count)):
            return source == INT32 and isinstance(count, Literal) and 0 <= count.value < 32
        case Call(function) if source.kind in "iu" and function != "as_float":
            return function in (*_ANY_INTEGERS, *ON_WORDS) or (function in OPERATORS and source == INT32)
    return True
