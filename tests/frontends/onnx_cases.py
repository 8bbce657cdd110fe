"""Small ONNX models by name, each with its inputs: one for every form of an operator, and for known kinds of fault."""

from itertools import product

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.onnx_models import Case, make_model, node, run_onnx_reference, run_onnxruntime

CASES: dict[str, Case] = {}

INT64_MAX, INT64_MIN = np.iinfo(np.int64).max, np.iinfo(np.int64).min
BY_REFERENCE = {"reference": run_onnx_reference}  # For what onnxruntime does not implement.
_random = np.random.default_rng(2024)


def normal(*shape, dtype=np.float32):
    return _random.standard_normal(shape).astype(dtype)


def positive(*shape):
    return _random.uniform(0.5, 2, shape).astype(np.float32)


def integers(*shape, low=-9, high=10, dtype=np.int32):
    return _random.integers(low, high, shape).astype(dtype)


def booleans(*shape):
    return _random.random(shape) < 0.5


def i64(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


def batch_norm_weights(*shape, prefix=""):
    values = (normal(*shape), normal(*shape), normal(*shape), positive(*shape))
    return {prefix + name: value for name, value in zip(("scale", "shift", "mean", "var"), values, strict=True)}


def graph_case(nodes, feeds, outputs="y", weights=None, *, reference=run_onnxruntime, **options):
    return Case(make_model(nodes, feeds, outputs.split(), weights, **options), feeds, reference)


def node_case(op_type, *operands, fed=1, outputs="y", opset=17, reference=run_onnxruntime, **attributes):
    """A model of one node. The first `fed` operands are inputs, the rest are weights, and None is left out."""
    names = ["" if operand is None else f"x{position}" for position, operand in enumerate(operands)]
    pairs = list(zip(names, operands, strict=True))
    feeds, weights = (
        {name: value for name, value in pairs[:fed] if name},
        {name: value for name, value in pairs[fed:] if name},
    )
    nodes = [node(op_type, names, outputs, **attributes)]
    return graph_case(nodes, feeds, outputs, weights, opset=opset, reference=reference)


def adder(table, make_case):
    def add_case(name, *args, **kwargs):
        assert name not in table, name
        table[name] = make_case(*args, **kwargs)

    return add_case


add, add_graph = adder(CASES, node_case), adder(CASES, graph_case)


def _convolutions():
    x = normal(2, 4, 7, 8)
    add("conv", "Conv", x, normal(5, 4, 3, 3), normal(5), pads=[1, 1, 1, 1], opset=7)
    add("conv_1d", "Conv", normal(2, 3, 11), normal(4, 3, 3), strides=[2], dilations=[2], pads=[3, 0])
    add("conv_3d", "Conv", normal(1, 2, 4, 5, 6), normal(3, 2, 2, 3, 1), normal(3), strides=[1, 2, 3], opset=22)
    add("conv_grouped", "Conv", x, normal(6, 2, 3, 2), group=2, dilations=[2, 1], pads=[0, 1, 2, 3])
    add("conv_channel_multiplier", "Conv", x, normal(12, 1, 3, 3), normal(12), group=4, kernel_shape=[3, 3])
    add("conv_fed_weights", "Conv", x, normal(3, 4, 2, 2), normal(3), fed=3)
    add("conv_same_dilated", "Conv", x, normal(2, 4, 2, 3), auto_pad="SAME_UPPER", dilations=[3, 2], **BY_REFERENCE)
    for auto_pad, stride in product(("SAME_UPPER", "SAME_LOWER", "VALID"), (1, 2)):
        name, window = f"{auto_pad.lower()}_stride{stride}", {"auto_pad": auto_pad, "strides": [stride] * 2}
        add(f"conv_{name}", "Conv", x, normal(3, 4, 4, 3), **window)
        add(f"conv_transpose_{name}", "ConvTranspose", x, normal(4, 3, 4, 3), **window)
        add(f"max_pool_{name}", "MaxPool", x, kernel_shape=[2, 3], **window)
        add(f"average_pool_{name}", "AveragePool", x, kernel_shape=[2, 3], count_include_pad=stride - 1, **window)

    x, w = normal(2, 4, 3, 4), normal(4, 3, 3, 3)
    add("conv_transpose", "ConvTranspose", x, w, normal(3), strides=[2, 2], pads=[1, 0, 1, 2], opset=7)
    add("conv_transpose_1d", "ConvTranspose", normal(1, 2, 5), normal(2, 3, 4), strides=[3], dilations=[2])
    add("conv_transpose_3d", "ConvTranspose", normal(1, 2, 2, 3, 2), normal(2, 2, 2, 2, 3), strides=[2, 1, 2])
    add("conv_transpose_grouped", "ConvTranspose", x, w, normal(6), group=2, strides=[1, 2])
    add("conv_transpose_extra", "ConvTranspose", x, w, normal(3), strides=[3, 2], output_padding=[2, 1])
    add("conv_transpose_smaller_shape", "ConvTranspose", x, w, strides=[2, 2], output_shape=[6, 6])
    add("conv_transpose_larger_shape", "ConvTranspose", x, w, normal(3), strides=[3, 2], output_shape=[11, 10])
    add("conv_transpose_shape_upper", "ConvTranspose", x, w, strides=[2, 2], output_shape=[6, 8], auto_pad="SAME_UPPER")


def _pools():
    x = normal(2, 3, 7, 6)
    partial = {"kernel_shape": [3, 3], "strides": [3, 2], "pads": [0, 1, 0, 1], "ceil_mode": 1}
    starts_in_padding = {"kernel_shape": [2, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1, "opset": 22}
    dilated = {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 2, 0, 1], "opset": 19}
    for name, window in {"partial": partial, "starts_in_padding": starts_in_padding, "dilated": dilated}.items():
        add(f"max_pool_{name}", "MaxPool", x - 3, **window)
        add(f"max_pool_{name}_indices", "MaxPool", x.round(), outputs="y i", **window)
        add(f"average_pool_{name}", "AveragePool", x, **window)
        add(f"average_pool_{name}_counting_padding", "AveragePool", x, count_include_pad=1, **window)
        add(f"lp_pool_{name}", "LpPool", x, p=3, **(window | {"opset": 22}))
    add("max_pool_1d", "MaxPool", normal(2, 3, 9), kernel_shape=[3], strides=[2], opset=7)
    add("max_pool_int8", "MaxPool", integers(1, 2, 4, 4, high=0, dtype=np.int8), kernel_shape=[2, 2], pads=[1] * 4)
    volume = normal(2, 2, 3, 4, 5)
    add("max_pool_column_major", "MaxPool", volume, outputs="y i", kernel_shape=[2, 2, 3], storage_order=1, opset=8)
    add("average_pool_3d", "AveragePool", volume, kernel_shape=[2, 3, 2], pads=[1, 0, 0, 0, 2, 1], opset=7)
    add("average_pool_whole_image", "AveragePool", x, kernel_shape=[7, 6])
    add("average_pool_window_exceeds_input", "AveragePool", x, kernel_shape=[8, 7], strides=[2, 2], ceil_mode=1)
    add("global_average_pool", "GlobalAveragePool", volume, opset=7)
    add("global_max_pool", "GlobalMaxPool", x)
    add("global_lp_pool", "GlobalLpPool", x, p=1)


def _products():
    add("gemm", "Gemm", normal(3, 5), normal(4, 5), normal(4), transB=1, opset=7)
    add("gemm_scaled", "Gemm", normal(5, 3), normal(5, 4), normal(3, 1), fed=3, transA=1, alpha=0.5, beta=-2.0)
    add("gemm_without_bias", "Gemm", normal(3, 5), normal(5, 4), opset=11)
    add("gemm_zero_beta", "Gemm", normal(3, 5), normal(5, 2), f32(np.nan, np.inf), beta=0.0)
    add("gemm_batched", "Gemm", normal(2, 5, 3), normal(5, 4), normal(4), transA=1, opset=29, **BY_REFERENCE)
    add("matmul_broadcast", "MatMul", normal(2, 1, 3, 4), normal(3, 4, 5), fed=2)
    add("matmul_vector_left", "MatMul", normal(4), normal(2, 4, 3), fed=2)
    add("matmul_vector_right", "MatMul", normal(2, 3, 4), normal(4))
    add("matmul_int32", "MatMul", integers(3, 4), integers(4, 2))


def _normalizations():
    x = normal(2, 6, 3, 4)
    add("batch_norm", "BatchNormalization", x, *batch_norm_weights(6).values(), epsilon=0.01, momentum=0.5, opset=9)
    add("batch_norm_rows", "BatchNormalization", normal(3, 5), *batch_norm_weights(5).values())
    add("batch_norm_fed", "BatchNormalization", x, *batch_norm_weights(6).values(), fed=5)
    for name, values in ("images", x), ("rows", x[:, :, 0, 0]):
        weights = batch_norm_weights(6).values()
        add(f"batch_norm_training_{name}", "BatchNormalization", values, *weights, outputs="y m v", training_mode=1)
    add("batch_norm_per_element", "BatchNormalization", x, *batch_norm_weights(6, 3, 4).values(), spatial=0, opset=7)
    add("instance_norm", "InstanceNormalization", x, normal(6), normal(6), epsilon=0.1, opset=7)
    add("layer_norm", "LayerNormalization", x, normal(4))
    add("layer_norm_statistics", "LayerNormalization", x, normal(3, 4), normal(3, 4), axis=2, outputs="y mean inverse")
    add("group_norm_by_group", "GroupNormalization", x, normal(3), normal(3), num_groups=3, opset=18)
    add("group_norm", "GroupNormalization", x, normal(6), normal(6), num_groups=2, opset=21)
    add("rms_norm", "RMSNormalization", x, normal(3, 4), axis=-2, opset=23)
    add("mean_variance_norm", "MeanVarianceNormalization", x)
    add("l1_normalize", "LpNormalization", x, p=1, axis=1)
    add("l2_normalize_zero_row", "LpNormalization", normal(2, 4) * f32(0, 1)[:, None])
    add("lrn", "LRN", x * 10, size=5, alpha=0.01, beta=0.6, bias=2.0, opset=7)
    for op_type, opset in product(("Softmax", "LogSoftmax", "Hardmax"), (7, 11, 13)):
        add(f"{op_type.lower()}_opset{opset}", op_type, x, opset=opset)
        add(f"{op_type.lower()}_axis_opset{opset}", op_type, (x * 2).round() + 500, axis=2, opset=opset)


def _elementwise():
    x, unit = normal(3, 17) * 3, positive(3, 17) - 1.25
    for op_type in (
        *("Abs", "Neg", "Ceil", "Floor", "Sign", "Exp", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh"),
        *("Reciprocal", "Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus"),
        *("Softsign", "Mish", "Gelu", "ThresholdedRelu", "Shrink", "Identity"),
    ):
        add(op_type.lower(), op_type, x, opset=20)
    for op_type in ("Tan", "Asin", "Acos", "Atanh"):
        add(op_type.lower(), op_type, unit)
    for op_type in ("Sqrt", "Log", "Acosh"):
        add(op_type.lower(), op_type, unit + 2)
    for op_type in ("Expm1", "Log1p"):
        add(op_type.lower(), op_type, unit * 1e-6, opset=29, **BY_REFERENCE)
    for op_type in ("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "ThresholdedRelu", "Swish"):
        add(f"{op_type.lower()}_alpha", op_type, x, alpha=1.7, opset=24)
    for op_type in ("Sigmoid", "Softplus", "Elu", "Mish"):
        add(f"{op_type.lower()}_saturated", op_type, f32(-1000, -90, 0, 90, 1000), opset=18)
    add("gelu_tanh", "Gelu", x, approximate="tanh", opset=20)
    add("shrink_bias", "Shrink", x, lambd=1.5, bias=0.7)
    add("round_halves", "Round", f32(-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.6))
    add("prelu", "PRelu", normal(2, 3, 4, 4), normal(3, 1, 1), opset=7)
    add("sign_int32", "Sign", integers(20))
    add("sign_uint8", "Sign", integers(20, low=0, dtype=np.uint8))

    special = f32(-np.inf, -2, 0, 3, np.inf, np.nan)
    add("is_nan", "IsNaN", special)
    for negative, positive_ in product((0, 1), (0, 1)):
        add(f"is_inf_{negative}{positive_}", "IsInf", special, detect_negative=negative, detect_positive=positive_)
    add("clip_attributes", "Clip", x, min=-1.0, max=2.0, opset=7)
    add("clip_attribute_max", "Clip", x, max=0.5, opset=10)
    add("clip_without_min", "Clip", x, None, np.float32(0.5))
    add("clip_without_max", "Clip", special, np.float32(-1))
    add("clip_fed_crossed_bounds", "Clip", x, np.array(2, np.float32), np.array(1, np.float32), fed=3)
    add("clip_int32", "Clip", integers(20), np.int32(-3))
    add("dropout_opset7", "Dropout", x, ratio=0.3, opset=7)
    add("dropout_mask", "Dropout", x, np.float32(0.3), np.False_, outputs="y mask", seed=1)

    a, b = normal(2, 1, 4), normal(3, 1)
    for op_type in ("Add", "Sub", "Mul", "Div"):
        add(op_type.lower(), op_type, a, b, fed=2, opset=7)
        add(f"{op_type.lower()}_int64", op_type, integers(4, 3, dtype=np.int64), i64(-4, 2, 3))
    for op_type in ("Max", "Min", "Sum", "Mean"):
        add(f"{op_type.lower()}_of_three", op_type, a, b, normal(4), fed=3)
    for op_type in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        add(op_type.lower(), op_type, special[:, None], special, fed=2)
    for op_type in ("And", "Or", "Xor"):
        add(op_type.lower(), op_type, booleans(4, 5), booleans(5), fed=2)
        add(f"bitwise_{op_type.lower()}", f"Bitwise{op_type}", integers(4, 5), integers(5), fed=2, opset=18)
    add("not", "Not", booleans(7))
    add("bitwise_not", "BitwiseNot", integers(7, low=0, dtype=np.uint8), opset=18)
    add("where", "Where", booleans(3, 4), a, b, fed=3)
    add("pow", "Pow", positive(3, 4), normal(4), fed=2, opset=7)
    add("pow_integer_exponent", "Pow", normal(5, 3), i64(2, 3, -1))
    add("pow_integer_base", "Pow", integers(5, 2, low=1), f32(2, 0.5))
    add("mod_floored", "Mod", integers(9, 2), np.int32([4, -3]))
    add("mod_truncated", "Mod", normal(9, 2) * 5, f32(1.5, -2), fmod=1)
    add("mod_floored_float", "Mod", normal(9, 2) * 5, f32(1.5, -2), opset=28, **BY_REFERENCE)
    for to in ("INT32", "INT64", "INT8", "BOOL", "FLOAT16"):
        add(f"cast_to_{to.lower()}", "Cast", f32(-7.9, -0.5, 0, 0.1, 100.7), to=getattr(TensorProto, to), opset=21)
    add("cast_from_uint8", "Cast", integers(9, low=0, high=256, dtype=np.uint8), to=TensorProto.FLOAT, opset=7)
    add("cast_like", "CastLike", integers(5), normal(1))


def _reductions():
    x = positive(2, 3, 4, 5)
    for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"):
        name, op_type, data = f"reduce_{kind.lower()}", f"Reduce{kind}", x if kind == "LogSum" else x - 1
        add(f"{name}_attribute", op_type, data, axes=[3, 1], keepdims=0, opset=7)
        add(f"{name}_input", op_type, data, i64(-2), opset=18)
        add(f"{name}_all", op_type, data[0, 0], keepdims=0, opset=18)
        add(f"{name}_none", op_type, data, i64(), noop_with_empty_axes=1, opset=18)
    add("reduce_mean_int32", "ReduceMean", integers(6, 4), axes=[1])
    add("reduce_max_bool", "ReduceMax", booleans(6, 2), i64(1), opset=20)
    add("reduce_sum_of_nothing", "ReduceSum", normal(2, 0, 3), i64(1))

    def by_logaddexp(model, feeds):
        return {"y": np.logaddexp.reduce(extreme, 1, keepdims=True)}

    extreme = f32([1000, 999], [-np.inf, 0], [-np.inf, -np.inf])
    add("reduce_logsumexp_extreme", "ReduceLogSumExp", extreme, i64(1), opset=18, reference=by_logaddexp)
    tied = integers(3, 6, 4, low=0, high=3)
    for op_type in ("ArgMax", "ArgMin"):
        add(op_type.lower(), op_type, tied.astype(np.float32), opset=7)
        add(f"{op_type.lower()}_last", op_type, tied, axis=-2, keepdims=0, select_last_index=1)
        add(f"{op_type.lower()}_nan", op_type, f32([1, np.nan, 2, np.nan], [3, 0, 4, 1]), axis=1, **BY_REFERENCE)


def _resizes():
    x, scales, sizes = normal(2, 2, 7, 10), f32(1, 1, 2.2, 0.7), i64(2, 2, 4, 23)
    for transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"):
        form = {"coordinate_transformation_mode": transform, "opset": 19}
        for mode in ("linear", "cubic"):
            add(f"resize_{mode}_{transform}", "Resize", x, None, scales, mode=mode, **form)
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
            add(f"resize_{rounding}_{transform}", "Resize", x, None, None, sizes, nearest_mode=rounding, **form)
        add(f"resize_to_one_{transform}", "Resize", x, None, None, i64(2, 2, 1, 5), mode="linear", **form)
    for mode in ("nearest", "linear"):
        add(f"upsample_{mode}_opset7", "Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
        add(f"upsample_{mode}_opset9", "Upsample", x, f32(1, 1, 3, 2), mode=mode, opset=9)
        add(f"resize_{mode}_opset10", "Resize", x, scales, mode=mode, opset=10)
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
        add(f"resize_{mode}_crop", "Resize", x, f32(0, 0, 0.1, -0.2, 1, 1, 0.8, 1.3), None, sizes, mode=mode, **crop)
    for mode, exclude in product(("linear", "cubic"), (0, 1)):
        form = {"mode": mode, "antialias": 1, "exclude_outside": exclude, "opset": 18}
        add(f"resize_{mode}_antialias_exclude{exclude}", "Resize", x, None, f32(1, 1, 1.5, 0.4), **form)
    for policy in ("stretch", "not_larger", "not_smaller"):
        form = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "opset": 18}
        add(f"resize_{policy}", "Resize", x, None, None, i64(15, 5), mode="linear", **form)
    tensorflow = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    add("resize_opset11_empty_inputs", "Resize", x, f32(), f32(), sizes, opset=11, **tensorflow)
    add("resize_cubic_exclude_outside", "Resize", x, None, scales, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
    add("resize_clamps_first_pixel", "Resize", x, None, f32(1, 1, 2, 2), nearest_mode="floor")
    ties_up = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    add("resize_inexact_tie", "Resize", normal(1, 1, 5, 25), None, None, i64(1, 1, 6, 36), **ties_up)
    add("resize_trilinear", "Resize", normal(1, 2, 3, 2, 4), None, f32(1, 1, 2, 3, 0.5), mode="linear")
    add("resize_channels_last", "Resize", normal(1, 3, 4, 2), None, f32(1, 2, 2, 1), mode="linear")
    add("resize_uint8", "Resize", integers(1, 1, 3, 3, low=0, dtype=np.uint8), None, f32(1, 1, 2, 3))


def _views():
    x = normal(2, 3, 4, 6)
    add("reshape", "Reshape", x, i64(0, -1, 0, 2), opset=7)
    add("reshape_allowzero", "Reshape", normal(2, 0, 3), i64(0, 5), allowzero=1)
    add("reshape_to_scalar", "Reshape", normal(1, 1), i64())
    for axis in (0, 1, -1, 4):
        add(f"flatten_axis{axis}", "Flatten", x, axis=axis)
    add("transpose", "Transpose", x, perm=[0, 2, 3, 1])
    add("transpose_reversed", "Transpose", x)
    add("squeeze_attribute", "Squeeze", normal(1, 3, 1, 1), axes=[2], opset=7)
    add("squeeze_input", "Squeeze", normal(1, 3, 1, 1), i64(-1, 0))
    add("squeeze_all", "Squeeze", normal(1, 3, 1, 2))
    add("unsqueeze_attribute", "Unsqueeze", normal(2, 3), axes=[0, 3], opset=7)
    add("unsqueeze_input", "Unsqueeze", normal(2, 3), i64(-1, 1))
    add("slice_attributes", "Slice", x, starts=[1, -3], ends=[99, -1], axes=[1, 3], opset=7)
    add("slice_leading_axes", "Slice", x, i64(0, 1), i64(1, 3))
    add("slice_to_int64_max", "Slice", x, i64(1, 1), i64(INT64_MAX, INT64_MAX), i64(2, 3), i64(2, 2))
    add("slice_backwards", "Slice", x, i64(-1, 99), i64(INT64_MIN, 1), i64(1, -1), i64(-1, -2))
    add("slice_backwards_from_before_start", "Slice", x, i64(-99), i64(INT64_MIN), i64(2), i64(-1))
    add("gather", "Gather", x, i64([0, -1], [2, 1]), axis=2)
    add("gather_scalar", "Gather", x, np.int32(1), axis=-3, opset=11)
    add("gather_fed_indices", "Gather", normal(9, 4), integers(2, 3, low=-9, high=9, dtype=np.int64), fed=2)
    add("concat", "Concat", x, normal(2, 3, 1, 6), normal(2, 3, 2, 6), fed=2, axis=-2)
    add("split_attribute", "Split", x, outputs="a b", split=[1, 5], axis=3, opset=7)
    add("split_input", "Split", x, i64(1, 2, 1), outputs="a b c", axis=-2)
    add("split_evenly", "Split", x, outputs="a b c", axis=3)
    add("split_unevenly", "Split", normal(7, 2), outputs="a b c", num_outputs=3, opset=18)
    add("expand", "Expand", normal(3, 1), i64(2, 1, 4), opset=8)
    add("expand_to_lower_rank", "Expand", normal(2, 3, 1), i64(4))
    add("tile", "Tile", normal(2, 1, 3), i64(2, 3, 1), opset=7)
    add("pad_attributes", "Pad", x, pads=[0, 0, 1, 2, 0, 1, 0, 3], value=1.5, opset=7)
    add("pad_and_crop", "Pad", x, i64(0, 0, -1, 2, 0, 0, 1, -3), np.float32(-2))
    for mode in ("constant", "edge", "reflect", "wrap"):
        add(f"pad_{mode}", "Pad", x, i64(2, 1, 3, 0), None, i64(-1, 2), mode=mode, opset=19)
    deep = normal(2, 12, 2, 4)
    add("depth_to_space", "DepthToSpace", deep, blocksize=2, opset=7)
    add("depth_to_space_crd", "DepthToSpace", deep, blocksize=2, mode="CRD")
    add("space_to_depth", "SpaceToDepth", deep, blocksize=2)
    add("space_to_depth_crd", "SpaceToDepth", deep, blocksize=2, mode="CRD", opset=28, **BY_REFERENCE)
    add("shape", "Shape", x, opset=7)
    add("shape_part", "Shape", x, start=-3, end=9)
    add("size", "Size", x)


def _constants():
    def add_to_input(name, constant, x, weights=None):
        add_graph(name, [constant, node("Add", "x c", "y")], {"x": x}, weights=weights)

    add_to_input("constant_tensor", node("Constant", "", "c", value=numpy_helper.from_array(normal(3))), normal(3))
    add_to_input("constant_float", node("Constant", "", "c", value_float=1.5), normal(3))
    add_to_input("constant_floats", node("Constant", "", "c", value_floats=[1.5, 2, 3]), normal(3))
    add_to_input("constant_int", node("Constant", "", "c", value_int=0), i64(1, 2))
    add_to_input("constant_ints", node("Constant", "", "c", value_ints=[2**40, -1]), i64(1, 2))
    add_to_input("zeros", node("ConstantOfShape", "s", "c"), normal(3), {"s": i64(2, 3)})
    sevens = node("ConstantOfShape", "s", "c", value=numpy_helper.from_array(i64(7)))
    add_to_input("sevens", sevens, i64(1), {"s": i64(2, 3)})
    steps = node("Range", "start limit delta", "c")
    for name, bounds in {"range_int64": i64(10, -3, -4), "range_float": f32(0.5, 2.1, 0.25)}.items():
        add_to_input(name, steps, bounds[:1], dict(zip(steps.input, bounds, strict=True)))


def _exported_idioms():
    """Shape arithmetic as exporters write it around a symbolic batch."""
    x = {"x": normal(3, 4, 2, 5)}
    batch = [node("Shape", "x", "shape"), node("Gather", "shape zero", "n"), node("Unsqueeze", "n first", "rows")]
    basics = {"zero": np.int64(0), "first": i64(0)}

    def add_batched(name, nodes, **weights):
        add_graph(f"batched_{name}", batch + nodes, x, weights=basics | weights, batch="batch")

    join = node("Concat", "rows rest", "target", axis=0)
    add_batched("flatten", [join, node("Reshape", "x target", "y")], rest=i64(-1))
    resize = node("Resize", ["x", "", "", "target"], "y", mode="linear")
    add_batched("resize", [join, resize], rest=i64(4, 5, 7))
    append = node("Concat", "x extra", "y", axis=1)
    add_batched("zeros", [join, node("ConstantOfShape", "target", "extra"), append], rest=i64(1, 2, 5))
    add_batched(
        "tile", [join, node("Tile", "grid target", "extra"), append], rest=i64(2, 1, 1), grid=normal(1, 2, 2, 5)
    )
    expand = [
        node("Shape", "target", "rank"),
        node("ConstantOfShape", "rank", "ones", value=numpy_helper.from_array(i64(1))),
        node("Mul", "ones minus", "wild"),
        node("Equal", "target wild", "is_wild"),
        node("Where", "is_wild ones target", "full"),
        node("Expand", "token full", "extra"),
    ]
    add_batched("expand", [join, *expand, append], rest=i64(-1, -1, -1), minus=np.int64(-1), token=normal(1, 1, 2, 5))
    head = [
        node("AveragePool", "x", "smooth", kernel_shape=[2, 2], pads=[1, 1, 1, 1]),
        node("GlobalAveragePool", "smooth", "pooled"),
        node("Softmax", "pooled", "scores", axis=1),
        node("ArgMax", "scores", "y", axis=1),
    ]
    add_batched("classifier", head)


def _known_faults():
    """Graphs that tempt a compiler into a rewrite that changes their meaning."""
    x = {"x": normal(2, 4, 6, 5)}
    weights = {"w": normal(4, 4, 3, 3), "b": normal(4), **batch_norm_weights(4)}
    conv, norm = node("Conv", "x w b", "c"), node("BatchNormalization", "c scale shift mean var", "n")
    relu, pool = node("Relu", "n", "y"), node("MaxPool", "c", "p", kernel_shape=[2, 2])
    add_graph("norm_is_an_output", [conv, norm, relu], x, "n y", weights)
    add_graph("conv_has_two_readers", [conv, norm, pool], x, "n p", weights)
    add_graph("transposed_conv_then_norm", [node("ConvTranspose", "x w b", "c"), norm], x, "n", weights)
    twin = [node("Conv", "x w b", "c2"), node("BatchNormalization", "c2 _scale _shift _mean _var", "n2")]
    add_graph("weights_are_shared", [conv, norm, *twin], x, "n n2", weights | batch_norm_weights(4, prefix="_"))
    add_graph("nodes_out_of_order", [relu, norm, conv], x, "y", weights)
    add_graph("output_is_an_input", [node("Identity", "x", "same"), node("Neg", "x", "y")], x, "x same y")

    empty = [node("Slice", "x at at axis", "none"), node("Relu", "none", "r"), node("Concat", "r x", "y", axis=1)]
    add_graph("empty_branch", empty, x, weights={"at": i64(2), "axis": i64(1)})
    padded = [node("Pad", "x pads", "c"), pool]
    add_graph("zeros_before_max_pool", padded, {"x": x["x"] - 4}, "p", {"pads": i64(0, 0, 1, 1, 0, 0, 1, 1)})

    holed = x["x"].copy()
    holed[0, 1, 2, 3] = holed[1, 0, 0, 0] = np.nan
    nodes = [node("Relu", "x", "r"), node("Max", "floor x", "m"), node("Conv", "x w", "n"), relu]
    add_graph("nan_survives", nodes, {"x": holed}, "r m y", {"floor": f32(0.5), "w": normal(3, 4, 1, 1)})

    nodes = [
        node("ReduceMean", "x", "mean", axes=[-1]),
        node("Sub", "x mean", "centered"),
        node("Pow", "centered two", "squares"),
        node("ReduceMean", "squares", "variance", axes=[-1]),
        node("Sqrt", "variance", "deviation"),
        node("Div", "centered deviation", "y"),
    ]
    add_graph("squares_exceed_half", nodes, {"x": normal(3, 32) * 400}, weights={"two": np.float32(2)})

    names = ["0/in put:0", "__kernel", "a.b */ c", "lambda", 'é"\\']
    nodes = [node("Add", names[:2], [names[2]], name="*/ #if"), node("Split", [names[2]], names[3:], name="int")]
    feeds = {names[0]: normal(2, 3)}
    CASES["names_are_not_identifiers"] = Case(make_model(nodes, feeds, names[3:], {names[1]: normal(3)}), feeds)


for _add_cases in (
    *(_convolutions, _pools, _products, _normalizations, _elementwise, _reductions, _resizes, _views, _constants),
    *(_exported_idioms, _known_faults),
):
    _add_cases()
