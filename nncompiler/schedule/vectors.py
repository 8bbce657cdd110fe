"""An expression that depends on the variable "lane" is a vector, with one element for each value of that variable."""

from ..ir.expr import Expr, substitute
from ..ir.index import ZERO, Affine, Variable, variable
from ..ir.types import BYTES, FLOAT32, FLOAT64, HALVES, INT32, NARROWED, UINT32
from .storage import Load

VECTOR_FLOATS = (FLOAT32, *HALVES)
VECTOR_DTYPES = (*VECTOR_FLOATS, *BYTES, INT32)
_LOADED_DTYPES = (*VECTOR_DTYPES, UINT32, FLOAT64, *NARROWED)  # Only a multiply computes on vectors of the others.
WORD_PRODUCTS = ("dot_char", "dot_uchar", "dp4a_char", "dp4a_uchar")  # Calls that multiply four bytes in each lane.


def lanes(width: int) -> Affine:
    return variable("lane", width)


def lane_of(expr: Expr) -> Variable | None:
    return next((v for v in expr.variables if isinstance(v, Variable) and v.name == "lane"), None)


def aligned_load(run: Expr, width: int) -> Load | None:
    """The load of the first lane, if `run` loads `width` adjacent elements from a multiple of `width`."""
    lane = lane_of(run)
    if isinstance(run, Load) and lane and lane.extent == width and is_vector_load(run, lane):
        first = substitute(run, {lane: ZERO})
        return first if first.offset.alignment % width == 0 else None
    return None


def is_vector_load(load: Load, lane: Variable) -> bool:
    is_adjacent = load.offset.stride(lane) == 1 and lane not in load.guard.variables
    return is_adjacent and load.dtype in _LOADED_DTYPES and load.buffer.nbytes >= lane.extent * load.dtype.itemsize


def pieces(count: int) -> list[tuple[int, int]]:
    """Fewer than 16 lanes as vectors, the widest first: the start and the width of each."""
    return [(count - count % (2 * width), width) for width in (8, 4, 2, 1) if count & width]
