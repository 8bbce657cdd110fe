"""The operators outside the standard mean what onnxruntime computes."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from nncompiler import CompileError
from nncompiler.frontends.onnx.operators.contrib import CONTRIB_OPERATORS, STANDARDIZED
from tests.compiled import compile_model, run_bundle
from tests.frontends.onnx_cases import adder, i64, node_case
from tests.onnx_models import assert_outputs_close, run_interpreter, save

CASES = {}
_random = np.random.default_rng(7)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def octets(*shape, dtype=np.uint8):
    return _random.integers(0, 256, shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32)


def contrib_case(op_type, *operands, domain="com.microsoft", **options):
    case = node_case(op_type, *operands, opset=14, **options)
    case.model.graph.node[0].domain = domain
    case.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return case


add = adder(CASES, contrib_case)


def _fused():
    x, image, w = normal(2, 5, 8), normal(2, 4, 6, 6), normal(3, 4, 3, 3)
    for activation, parameters in [("Relu", ()), ("Clip", (0.0, 6.0)), ("HardSigmoid", (0.2, 0.5)), ("Tanh", ())]:
        extra = {"activation_params": parameters} if parameters else {}
        add(f"conv_{activation}", "FusedConv", image, w, normal(3), activation=activation, strides=[2, 1], **extra)
    add("conv_residual", "FusedConv", image, w, normal(3), normal(2, 3, 4, 4), activation="Relu", fed=4)
    add("gemm", "FusedGemm", x[0], normal(3, 8), normal(3), transB=1, activation="LeakyRelu", activation_alpha=0.1)
    for activation, parameters in [
        ("Selu", ("alpha", "gamma")),
        ("ScaledTanh", ("alpha", "beta")),
        ("Celu", ["alpha"]),
    ]:
        named = {f"activation_{name}": value for name, value in zip(parameters, (0.3, 1.6), strict=False)}
        add(f"gemm_{activation}", "FusedGemm", x[0], x[1].T, x[0, :, 0], activation=activation, **named)
    add("matmul_by_its_old_name", "TransposeMatMul", x, x, transB=1)
    for flags in product((0, 1), repeat=4):
        named = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
        add(f"matmul_{flags}", "FusedMatMul", normal(3, 3, 3, 3), normal(3, 3, 3, 3), alpha=0.5, **named)
    add("gelu", "Gelu", x)
    add("bias_gelu", "BiasGelu", x, normal(8))
    add("fast_gelu", "FastGelu", x, normal(8))
    add("quick_gelu", "QuickGelu", x)
    add("swish", "QuickGelu", x, alpha=1.0)
    add("layer_norm", "LayerNormalization", x, normal(8), normal(8), domain="", outputs="y mean inverse")
    add("rms_norm", "SimplifiedLayerNormalization", x, normal(5, 8), domain="", axis=1, epsilon=0.1, stash_type=1)
    results = "y mean inverse total"
    add("skip", "SkipLayerNormalization", x, normal(2, 5, 8), *normal(3, 8), fed=2, outputs=results)
    add("skip_shared", "SkipLayerNormalization", x, normal(5, 8), normal(8), epsilon=0.1)
    add("skip_rms", "SkipSimplifiedLayerNormalization", x, normal(2, 5, 8), *normal(2, 8), fed=2, outputs=results)
    ids, mask, tables = i32([3, 1, 4], [1, 5, 0]), i32([1, 1, 1], [1, 1, 0]), normal(3, 6, 8)
    add("embed", "EmbedLayerNormalization", ids, mask, *tables, *normal(2, 8), mask, fed=2, outputs="y count total")
    plain = ids, None, *tables[:2], None, *normal(2, 8)
    add("embed_positions", "EmbedLayerNormalization", *plain, None, i32([2, 0, 5]), outputs="y count")


def _attention():
    x, w, bias, past = normal(2, 3, 16), normal(16, 48) / 4, normal(48), normal(2, 2, 2, 4, 8)
    masks = {
        "none": None,
        "lengths": i32(3, 2),
        "keys": i32([1, 0, 1], [0, 1, 1]),
        "blind": i32([1, 1, 0], [0, 0, 0]),
        "pairs": _random.integers(0, 2, (2, 3, 3), np.int32) | np.eye(3, dtype=np.int32),
    }
    for (name, mask), causal in product(masks.items(), (0, 1)):
        how = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -100.0}
        add(f"attention_{name}_{causal}", "Attention", x, w, bias, mask, **how)
        add(f"heads_{name}_{causal}", "MultiHeadAttention", *normal(3, 2, 3, 16), bias, mask, fed=3, **how)
    add(
        "attention_sizes",
        "Attention",
        x,
        w,
        bias,
        None,
        None,
        normal(1, 2, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[12, 12, 24],
    )
    add("attention_past", "Attention", x, w, bias, None, past, num_heads=2, unidirectional=1, scale=0.5, outputs="y kv")
    cached = None, None, normal(2, 1, 3, 7), *past
    add("heads_past", "MultiHeadAttention", x, x, -x, *cached, num_heads=2, unidirectional=1, outputs="y k v")
    add("heads_across", "MultiHeadAttention", x, normal(2, 5, 16), normal(2, 5, 6), normal(38), num_heads=2, scale=0.1)
    add("heads_cached", "MultiHeadAttention", x, *past, bias, num_heads=2)

    places = np.array([[4, 0, 2], [1, 2, 3]])
    for interleaved in (0, 1):
        add(f"rotary_{interleaved}", "RotaryEmbedding", x, places, *normal(2, 9, 4), fed=2, interleaved=interleaved)
        part = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved}
        add(
            f"rotary_part_{interleaved}", "RotaryEmbedding", normal(2, 2, 3, 8), np.array([5]), *normal(2, 9, 2), **part
        )


def _grouped(name, steps, past, lasts, total, *more, packed=False, **attributes):
    batch = len(lasts)
    new = [normal(batch, steps, 128), None, None] if packed else [normal(batch, steps, n) for n in (64, 32, 32)]
    operands = *new, *normal(2, batch, 2, past, 16), i32(*lasts), np.array(total, np.int32), *more
    add(name, "GroupQueryAttention", *operands, fed=6, outputs="y k v", num_heads=4, kv_num_heads=2, **attributes)


def _grouped_attention():
    angles = normal(2, 12, 8)
    _grouped("prompt", 9, 0, [8, 8], 9)
    _grouped("prompt_rotated", 5, 0, [4, 4], 5, *angles, do_rotary=1, packed=True)
    _grouped("prompt_in_buffer", 3, 8, [2, 2], 3, softcap=2.0, scale=0.5)
    _grouped("prompt_window", 7, 0, [6], 7, local_window_size=3)
    _grouped("second_prompt", 3, 4, [6], 7, *angles, do_rotary=1, rotary_interleaved=1)
    _grouped("token", 1, 6, [6, 3], 7, *angles, do_rotary=1)
    _grouped("token_in_buffer", 1, 9, [2, 5], 6, local_window_size=4, smooth_softmax=0)
    _grouped("token_placed", 1, 6, [6, 6], 7, *angles, np.array([[9], [2]]), normal(2, 1, 1, 7), do_rotary=1)
    _grouped("prompt_placed", 3, 0, [2, 2], 3, *angles, i64([4, 1, 2], [7, 7, 0]), do_rotary=1)
    _grouped("prompt_of_one_placed", 1, 0, [0, 0], 1, *angles, i64([4], [7]), do_rotary=1)
    _grouped("second_prompt_placed", 3, 4, [6], 7, *angles, i64([4, 1, 2]), do_rotary=1)
    _grouped("padded_prompt", 5, 0, [4, 1], 5)
    _grouped("padded_prompt_window", 5, 0, [4, 1], 5, local_window_size=2)
    _grouped("smooth", 3, 0, [2], 3, smooth_softmax=1)
    _grouped("sinks", 1, 6, [6, 3], 7, None, None, None, None, normal(4))


def _quantized():
    def steps(scale, zero, dtype):
        return np.array(scale, np.float32), np.array(zero - 128 * (dtype == np.int8), dtype)

    for dtype in (np.uint8, np.int8):
        a, b, result = steps(0.0213, 120, dtype), steps(0.0171, 131, dtype), steps(0.0337, 99, dtype)
        x, y, kind = octets(2, 3, 4, 5, dtype=dtype), octets(3, 1, 5, dtype=dtype), dtype.__name__
        add(f"add_{kind}", "QLinearAdd", x, *a, y, *b, *result)
        add(f"mul_{kind}", "QLinearMul", x, *a, y, *b, *result)
        add(f"sigmoid_{kind}", "QLinearSigmoid", x, *a, *steps(1 / 256, 0, dtype))
        add(f"leaky_{kind}", "QLinearLeakyRelu", x, *a, *result, alpha=0.1)
        add(f"concat_{kind}", "QLinearConcat", *result, x, *a, x[:, :1], *b, fed=3, axis=1)
        add(f"softmax_{kind}", "QLinearSoftmax", x, *a, *steps(1 / 256, 0, dtype), axis=2)
        CASES[f"softmax_{kind}"].model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
        for last in (0, 1):
            add(f"mean_{kind}_{last}", "QLinearGlobalAveragePool", x, *a, *result, channels_last=last)
            add(
                f"pool_{kind}_{last}",
                "QLinearAveragePool",
                x,
                *a,
                *result,
                channels_last=last,
                kernel_shape=[2, 3],
                pads=[1] * 4,
            )
        weights, scales = octets(4, 5, dtype=np.int8) // 2, np.abs(normal(4)) / 300
        operands = x[0, 0], *a, weights, scales, np.zeros(4, np.int8), i32(900, -700, 0, 50)
        add(f"gemm_{kind}", "QGemm", *operands, *result, transB=1)
        add(f"gemm_to_float_{kind}", "QGemm", *operands, transB=1, alpha=0.5)
        add(f"to_float_{kind}", "MatMulIntegerToFloat", x, weights.T, a[0], scales, a[1], None, normal(4))
    for counts, pads in product((0, 1), ([0] * 4, [1, 0, 1, 1])):
        window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": pads, "ceil_mode": 1, "count_include_pad": counts}
        add(
            f"pool_overhang_{counts}_{pads[0]}",
            "QLinearAveragePool",
            octets(1, 2, 6, 6, dtype=np.int8),
            *a,
            *result,
            **window,
        )
    add("dynamic", "DynamicQuantizeMatMul", normal(2, 3, 5), octets(5, 4), scales, octets(4), normal(4))
    add("dynamic_zeros", "DynamicQuantizeMatMul", np.zeros((2, 5), np.float32), weights.T, a[0], None, normal(4))
    projection = octets(2, 3, 8), octets(8, 24, dtype=np.int8) // 2, normal(24), a[0], np.abs(normal(24)) / 300
    add("attention_8_bits", "QAttention", *projection, i32(3, 2), np.uint8(120), np.zeros(24, np.int8), num_heads=2)
    ids, tables = i32([3, 1, 4], [1, 5, 0]), [*octets(3, 6, 8), *octets(2, 8)]
    parameters = [*np.abs(normal(5)), *octets(5)]
    add("embed_8_bits", "QEmbedLayerNormalization", ids, ids % 2, *tables, ids % 2, *parameters, outputs="y count")
    unsegmented = [None if at in (2, 8, 13) else x for at, x in enumerate([*tables, None, *parameters])]
    add("embed_8_bits_plain", "QEmbedLayerNormalization", ids, None, *unsegmented, outputs="y count")
    for name, shape in (("tensor", (2,)), ("column", (2, 12))):
        operands = normal(4, 2, 5), *(octets(2, n, 12, dtype=np.int8) // 2 for n in (5, 3)), normal(2, 24), *[None] * 4
        parameters = [np.abs(normal(*shape)) / 99, np.zeros(shape, np.int8)] * 2
        how = {"hidden_size": 3, "direction": "bidirectional", "outputs": "y h c"}
        add(f"lstm_by_{name}", "DynamicQuantizeLSTM", *operands, *parameters, **how)
    add("quantize", "QuantizeLinear", normal(2, 4), scales, np.int16([5, -9, 0, 7]))
    add("dequantize", "DequantizeLinear", octets(4, 2, dtype=np.uint16), scales, np.uint16([5, 9, 0, 7]), axis=0)


def _packed():
    for bits in (2, 4, 8):
        operands = normal(2, 3, 40), octets(5, 3, 2 * bits), normal(15)
        shape = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
        add(f"bits_{bits}", "MatMulNBits", *operands, **shape)
        add(f"bits_{bits}_zeros", "MatMulNBits", *operands, octets(5, -(-3 * bits // 8)), None, normal(5), **shape)
        table = octets(6, 4 * bits), np.array([[5, -1], [0, 2]]), normal(6, 2)
        add(f"gather_{bits}", "GatherBlockQuantized", *table, bits=bits, block_size=16, fed=2)
        add(f"gather_{bits}_zeros", "GatherBlockQuantized", *table, octets(6, -(-bits // 4)), bits=bits, block_size=16)
    for kind in (ml_dtypes.int4, ml_dtypes.uint4):
        table, zeros, scales = octets(5, 33).astype(kind), octets(5, 3).astype(kind), normal(5, 3)
        add(f"gather_{kind.__name__}", "GatherBlockQuantized", table, i32(4, 0), scales, block_size=16, fed=0)
        add(f"gather_{kind.__name__}_zeros", "GatherBlockQuantized", table, i32(4), scales, zeros, block_size=16, fed=0)
        blocks = node_case("DequantizeLinear", table, scales, zeros, block_size=16, fed=0, opset=21)
        CASES[f"dequantize_{kind.__name__}"] = blocks
    add("bits_float_zeros", "MatMulNBits", normal(3, 32), octets(5, 2, 8), *normal(2, 5, 2), K=32, N=5, block_size=16)


def _experimental():
    def add_old(name, *operands, **options):
        CASES[name] = node_case(*operands, opset=8, **options)

    def giving(value):
        """onnxruntime no longer runs the fills."""
        return lambda model, feeds: {"y": value}

    x = normal(2, 3, 6, 7)
    for op_type in ("Affine", "ParametricSoftplus", "ScaledTanh"):
        add_old(op_type, op_type, x * 30, alpha=0.7, beta=1.3)
    add_old("scale", "Scale", x, scale=2.5)
    add_old("thresholded_relu", "ThresholdedRelu", x)
    add_old("image_scaler", "ImageScaler", x, scale=0.5, bias=[1.0, -2.0, 3.0])
    add_old("crop", "Crop", x, border=[1, 2, 3, 0])
    add_old("crop_to_size", "Crop", x, border=[1, 2, 0, 0], scale=[3, 5])
    add_old("dynamic_slice", "DynamicSlice", x, i64(1, -3), i64(99, -1), i64(3, 2))
    for across, scaled in product((0, 1), repeat=2):
        how = {"across_channels": across, "normalize_variance": scaled}
        add_old(f"standardize_{across}_{scaled}", "MeanVarianceNormalization", x + 1, **how)
    add_old("fill", "ConstantFill", shape=[2, 3], value=1.5, reference=giving(np.full((2, 3), 1.5, np.float32)))
    add_old("fill_like", "ConstantFill", x[0, 0], dtype=6, value=4.0, reference=giving(np.full((6, 7), 4, np.int32)))
    held = {"input_as_shape": 1, "extra_shape": [4], "fed": 0}
    add_old("fill_shape", "ConstantFill", i64(1, 2), **held, reference=giving(np.zeros((1, 2, 4), np.float32)))
    add_old("fill_given", "GivenTensorFill", shape=[2, 1], values=[3.0, 4.0], reference=giving(np.float32([[3], [4]])))

    for mode, outside in (("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")):
        add(f"grid_sample_{mode}", "GridSample", x, normal(2, 4, 5, 2), mode=mode, padding_mode=outside, fed=2)
    add("gather_nd", "GatherND", x, i64([1, 2], [0, 0]))
    add("trilu", "Trilu", x, np.array(1), upper=0)


for _add_cases in (_fused, _attention, _grouped_attention, _quantized, _packed, _experimental):
    _add_cases()


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    case = CASES[name]
    assert_outputs_close(run_interpreter(save(case.model, tmp_path), case.feeds), case.expected())


def test_every_operator_has_a_case():
    nodes = [case.model.graph.node[0] for case in CASES.values()]
    assert {(x.domain, x.op_type) for x in nodes} >= {*CONTRIB_OPERATORS, *STANDARDIZED}


@pytest.mark.parametrize(("name", "target"), [("prompt", "auto"), ("token", "generic")])
def test_kernels_serve_a_batch_that_they_were_not_compiled_for(name, target, tmp_path):
    case = CASES[name]
    model = type(case.model).FromString(case.model.SerializeToString())
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    bundle = compile_model(model, tmp_path, batch=3, target=target)
    assert_outputs_close(run_bundle(bundle, case.feeds), case.expected())


def test_attributes_that_turn_a_feature_off_are_accepted(tmp_path):
    case = CASES["prompt"]
    model = type(case.model).FromString(case.model.SerializeToString())
    off = {"causal": 1, "qk_output": 0, "k_quant_type": "NONE"}
    model.graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in off.items())
    assert_outputs_close(run_interpreter(save(model, tmp_path), case.feeds), case.expected())


ROTATED = normal(1, 3, 16), i64([4, 0, 2]), *normal(2, 9, 4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib_case("QuickGelu", normal(3), beta=1.0), "attribute 'beta'"),
        (contrib_case("QuickGelu", normal(3), alpha=1), "its type must be FLOAT"),
        (contrib_case("QuickGelu", normal(3), normal(3)), "cannot take 2 input"),
        (contrib_case("QuickGelu", normal(3), outputs="y z"), "its output 'z' is not supported"),
        (contrib_case("Attention", normal(1, 2, 4), normal(4, 12)), "attribute 'num_heads' is missing"),
        (contrib_case("SkipLayerNormalization", normal(1, 2, 4), None, normal(4)), "its input 'skip' is missing"),
        (contrib_case("FusedConv", normal(1, 1, 2), normal(1, 1, 1), activation="Mish"), "activation 'Mish'"),
        (node_case("QuantizeLinear", normal(3), np.float32(1), np.zeros((), ml_dtypes.int4), opset=21), "type int4"),
        (node_case("Identity", np.zeros(3, ml_dtypes.uint4), fed=0, opset=21), "type uint4"),
        (contrib_case("RotaryEmbedding", *ROTATED, num_heads=2, rotary_embedding_dim=4), "each pair of 4 channels"),
        (contrib_case("RotaryEmbedding", ROTATED[0], i64([4]), *ROTATED[2:]), "do not fit 3 steps"),
        (contrib_case("RotaryEmbedding", *ROTATED, interleaved=2), "'interleaved': it must be 0 or 1"),
        (contrib_case("RotaryEmbedding", *ROTATED, scale=2.0), "'scale': only 1 is supported"),
        (
            contrib_case("MultiHeadAttention", normal(1, 2, 4), *normal(2, 1, 3, 4), num_heads=1, unidirectional=1),
            "more new keys than queries",
        ),
        (contrib_case("FusedGemm", *normal(2, 3, 3), activation="LeakyRelu"), "needs its alpha"),
        (contrib_case("QGemm", *(octets(2, 2), np.float32(1), np.uint8(0)) * 2, None, np.float32(1)), "or neither"),
        (node_case("Crop", normal(1, 1, 4, 4), border=[3, 0, 3, 0], opset=7), "does not fit 1x1x4x4"),
        (node_case("ImageScaler", normal(1, 3, 2, 2), bias=[1.0], opset=7), "does not fit 3 channels"),
        (contrib_case("MoE", normal(3)), "com.microsoft.MoE"),
    ],
)
def test_refusal(case, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        run_interpreter(save(case.model, tmp_path), case.feeds)
