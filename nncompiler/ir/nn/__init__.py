"""Neural-network layers in terms of the builder. They belong to no file format, so every frontend shares them."""

from .activations import (
    celu,
    clip,
    elu,
    gelu,
    gelu_tanh,
    hard_sigmoid,
    hard_swish,
    is_nan,
    leaky_relu,
    mish,
    prelu,
    relu,
    scaled,
    selu,
    shrink,
    sigmoid,
    sign,
    softplus,
    softsign,
    step,
    swish,
    thresholded_relu,
)
from .blocks import depth_to_space, space_to_depth, tile
from .convolution import conv, conv_transpose, linear, same_padding, split_padding
from .normalization import (
    Moments,
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    lp_normalize,
    moments,
    rms_norm,
    within_channel_norm,
)
from .operands import affine, per_channel, real_valued, spatial_axes, stretched, widen
from .pooling import average_pool, lp_pool, max_pool, max_pool_positions, pool, with_empty_windows
from .quantisation import decode, dequantise, quantise, widened_weights
from .resizing import LINEAR, cubic, interpolate, repeat, sample
from .shapes import align_left, crop, cut, flatten, reshape_axes, split, with_rank, without_ones
from .statistics import (
    along,
    arg_extreme,
    attains,
    hardmax,
    log_softmax,
    log_sum_exp,
    lp_norm,
    mean,
    positions,
    softmax,
    total,
)
