"""Live extents: integers that are known only at run time, each within a range that is known now.

An extent is an `int` or a `Size`, and a size stands wherever an int would. Arithmetic works as usual, and `==` means
"equal for every input". An ordering that the ranges do not decide raises UndecidedError, as does anything that needs a
real int. So code that was written for fixed shapes is either right for the whole range or refuses, and code that
wants less asks for `low`, `high` or `typical`.
"""

from .arithmetic import (
    Extent,
    Factor,
    Size,
    Symbol,
    UndecidedError,
    abridged,
    at_least,
    common,
    content,
    factored,
    forget,
    gcd,
    high,
    is_live,
    low,
    maximum,
    minimum,
    opaque,
    stretched_from,
    substitute,
    symbols_of,
    typical,
)
from .conditions import Condition, assume, assume_equal, assume_same, collecting
from .symbols import Counter, Dimension, Measured, counter, dimension
