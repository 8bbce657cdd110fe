"""NNEF's standard operators. `common.lowering` says how a function here is bound to an operation.

The parser has checked the types of arguments and filled in the defaults, but it has not looked at shapes. A parameter
called `dtype` gets the type that a generic operator was given.
"""

from ...common.lowering import Table
from . import arithmetic, shapes, windows

OPERATORS: Table = {**arithmetic.OPERATORS, **shapes.OPERATORS, **windows.OPERATORS}

# The parser replaces these with their definitions in the standard.
EXPANDED = (
    *("area_downsample", "nearest_downsample", "rms_pool", "separable_conv", "separable_deconv", "softabs"),
    *("l1_normalization", "l2_normalization", "local_contrast_normalization", "local_mean_normalization"),
    *("local_variance_normalization", "linear_quantize", "logarithmic_quantize", "min_max_linear_quantize"),
    "zero_point_linear_quantize",
)
