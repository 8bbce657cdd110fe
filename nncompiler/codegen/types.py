"""How OpenCL C spells types, lanes and literals."""

import math
from typing import Any

import numpy as np

from ..ir import DType
from ..ir.types import BOOL, BYTES, arithmetic_dtype

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}


def memory_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


def value_type(dtype: DType, width: int = 1) -> str:
    """Halves are computed as float, and a vector of bytes as ints. A condition is an int: 1, or -1 in a vector."""
    is_int = dtype == BOOL or (dtype in BYTES and width > 1)
    scalar = "int" if is_int else memory_type(arithmetic_dtype(dtype))
    return f"{scalar}{width}" if width > 1 else scalar


def stored_type(dtype: DType, width: int) -> str:
    return f"{memory_type(dtype)}{width if width > 1 else ''}"


def swizzle(start: int, count: int, width: int) -> str:
    """The suffix that takes `count` lanes from `start` out of a vector of `width`."""
    return "" if count == width else ".s" + "".join(f"{lane:x}" for lane in range(start, start + count))


def format_literal(value: Any, dtype: DType) -> str:
    if arithmetic_dtype(dtype).kind == "f":
        if not math.isfinite(value):
            special = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
            return special if dtype.itemsize < 8 else f"((double){special})"
        text = repr(value) if dtype.itemsize == 8 else f"{np.float32(value)!s}f"
    elif dtype.kind == "i" and value == np.iinfo(dtype).min and dtype.itemsize >= 4:
        text = f"{format_literal(value + 1, dtype)} - 1"
        return f"({text})"
    elif dtype != BOOL and dtype.itemsize < 4:
        return f"(({memory_type(dtype)}){value})"
    else:
        text = f"{int(value)}{'U' if dtype.kind == 'u' else ''}{'L' if dtype.itemsize == 8 else ''}"
    return f"({text})" if text.startswith("-") else text
