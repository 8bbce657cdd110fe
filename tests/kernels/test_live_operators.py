"""A sample of the frontend's operator cases with a live dimension, through generated kernels."""

import zlib
from functools import partial

import pytest

from tests.compiled import TARGETS
from tests.frontends.live_extents import Variation, check, compiled
from tests.frontends.test_onnx_live import ALL_CASES

SAMPLE = {  # The input and the axis that are live.
    "conv_same_upper_stride2": ("x0", 3),
    "conv_transpose_shape_upper": ("x0", 2),
    "average_pool_partial_counting_padding": ("x0", 2),
    "average_pool_whole_image": ("x0", 2),  # No shape in the lower part of its range fits.
    "max_pool_dilated_indices": ("x0", 3),
    "group_norm": ("x0", 3),
    "argmax_last": ("x0", 1),
    "pad_attributes": ("x0", 1),
    "gather": ("x0", 2),
    "scatter_nd_rows": ("x0", 0),
    "cum_sum_11": ("x0", 1),
    "stft": ("x0", 1),
    "resize_inexact_tie": ("x0", 3),
    "resize_nearest_crop": ("x0", 3),
    "resize_not_larger": ("x0", 2),  # Its sizes are read back.
    "resize_whole_half_pixel": ("x0", 3),
    "resize_like_pytorch_half_pixel_cubic": ("like", 2),
    "resize_like_antialiased": ("x", 3),
    "causal_mask": ("x", 0),
    "pad_to_a_multiple_reflect": ("x", 0),
    "reshape_by_zero_or_minus_one": ("x", 0),
    "contrib heads_none_1": ("x0", 1),  # Its typical shape does not meet its conditions.
}


@pytest.mark.parametrize("name", SAMPLE)
def test_operator(name, tmp_path):
    target = TARGETS[zlib.crc32(name.encode()) % len(TARGETS)]
    check(Variation(ALL_CASES[name], (SAMPLE[name],)), tmp_path, partial(compiled, target=target))


@pytest.mark.parametrize("name", ["attention_with_a_past", "grouped_attention_window", "heads_with_a_past"])
def test_attention_with_a_live_past(name, tmp_path):
    check(Variation(ALL_CASES[name], (("past_k", 2), ("past_v", 2))), tmp_path, compiled)


def test_a_slice_that_is_empty_in_the_lower_part_of_a_range(tmp_path):
    variation = Variation(ALL_CASES["integer_matmul"], (("x0", 2), ("x1", 0)))
    check(variation, tmp_path, partial(compiled, target="generic"), least=2)
