"""The primitive operations. Each is defined once: type rule, NumPy meaning and plain lowering together."""

from ..graph import Op
from .contractions import Contraction, Conv, Convolution, ConvTranspose, FilterGradient, GradientMatMul, MatMul
from .control import Carried, Control, Either, Entry, Exit, Handover, Last, Loop, Stacked, Yield
from .encoded import Decode
from .leaves import Band, Constant, Extents, Input, Positions
from .pointwise import BoundedCast, Cast, Elementwise, Pointwise, Select
from .quantised import Dequantise, IntegerConv, IntegerMatMul, IntegerProduct, Quantise
from .reductions import Reduce, Window
from .sampling import Sample
from .serial import Scan, Scatter, Serial, Sort, Suppress
from .sliding import Sliding
from .views import (
    Broadcast,
    Concat,
    Expect,
    Gather,
    InPlaceConcat,
    Pad,
    Rearrangement,
    Reshape,
    Roll,
    Slice,
    Transpose,
    View,
)

PRIMITIVES: tuple[type[Op], ...] = (  # Those that saved IR may hold. Only passes make the others.
    *(Input, Constant, Elementwise, Cast, Select, Reduce, Window, Conv, ConvTranspose, FilterGradient, MatMul),
    *(Reshape, Transpose, Slice, Broadcast, Pad, Concat, Gather, Scan, Sort, Scatter, Suppress),
    *(Extents, Positions, Band, Expect),
    *(Entry, Carried, Yield, Loop, Last, Stacked, Either),
    *(Quantise, Dequantise, IntegerConv, IntegerMatMul, Decode),
)
