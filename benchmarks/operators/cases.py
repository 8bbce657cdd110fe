"""The cases: one for each operator, and more where a type, an axis or an attribute changes the algorithm."""

from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype
from onnx.parser import parse_graph

from .case import Case, Random, distinct, mask, real, weight, weights, whole

# The operators of the frontend's tables that have no case.
LEFT_OUT = {
    "onnxruntime does not run them": """ConstantFill Expm1 GeGLU GivenTensorFill GroupedMatMul Log1p LogCumSumExp Pack
        SwiGLU Unpack""",
    "they are worked out at compile time": """BlackmanWindow Constant ConstantOfShape EyeLike HammingWindow HannWindow
        MelWeightMatrix Range Shape Size""",
    "they take or give containers, which exist only at compile time": """ConcatFromSequence Optional OptionalGetElement
        OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
        SequenceMap SplitToSequence ZipMap""",
}

PLANE, CUBE, TOKENS, IMAGE = (2048, 1024), (128, 128, 128), (16, 128, 768), (2, 64, 112, 112)
X, POSITIVE, UNIT = real(*PLANE), real(*PLANE, between=(0.1, 10)), real(*PLANE, between=(-0.99, 0.99))
HALF, DOUBLE, MASK = real(*PLANE, dtype=np.float16), real(*PLANE, dtype=np.float64), mask(4096, 1024)
INT, LONG = (whole(*PLANE, between=(1, 100), dtype=dtype) for dtype in (np.int32, np.int64))
BYTE = whole(4096, 1024, between=(0, 8), dtype=np.uint8)
SCALE, ZERO, SIGNED_ZERO = 0.05, np.uint8(128), np.int8(0)
MS, ML = "com.microsoft.", "ai.onnx.ml."


def each(operators: str, *operands: Any, domain: str = "", **attributes: Any) -> list[Case]:
    return [Case(domain + operator, *operands, **attributes) for operator in operators.split()]


def levels(*shape: int) -> tuple[Random, float, np.uint8]:
    """A quantised tensor, with its scale and its zero point."""
    return whole(*shape, between=(0, 256), dtype=np.uint8), SCALE, ZERO


def codes(*shape: int) -> Random:
    """Weights of seven bits, whose products onnxruntime sums without saturating."""
    return weight(whole(*shape, between=(-63, 64), dtype=np.int8))


def window(size: int, stride: int = 1, rank: int = 2) -> dict[str, Any]:
    return {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [(size - 1) // 2] * 2 * rank}


POINTWISE = [
    *each("Abs Neg Ceil Floor Round Sign Erf Exp Sin Cos Tan Atan Sinh Cosh Tanh Asinh IsInf IsNaN Identity", X),
    *each("Relu LeakyRelu ThresholdedRelu Elu Celu Selu Gelu Mish Sigmoid HardSigmoid HardSwish", X),
    *each("Softplus Softsign Shrink Dropout", X),
    *each("Sqrt Log Reciprocal", POSITIVE),
    *each("Asin Acos Atanh", UNIT),
    *each("Exp Tanh Sin Abs Floor", DOUBLE),
    *each("Sigmoid Relu", HALF, tolerance=1e-3),
    Case("Acosh", real(*PLANE, between=(1, 10))),
    Case("Gelu", X, approximate="tanh"),
    Case("Swish", X, version=24),
    Case("Clip", X, -1.0, 1.0),
    Case("PRelu", real(*IMAGE), weights(64, 1, 1)),
    *each("Add Sub Mul Div Max Min Equal Less LessOrEqual Greater GreaterOrEqual", X, POSITIVE),
    *each("Sum Mean", X, X, X),
    *(Case("Add", x, x, tolerance=1e-3) for x in (HALF, DOUBLE, INT, LONG, BYTE)),
    *(Case("Add", real(*shape), real(*other)) for shape, other in [(PLANE, (2048, 1)), ((333, 1001, 3), (3,))]),
    Case("Mul", real(2048, 1), real(1, 1024)),
    *each("Div Mod Equal BitwiseAnd BitwiseOr BitwiseXor", INT, INT),
    *each("Mul Div Max Less", LONG, LONG),
    Case("Mod", X, POSITIVE, fmod=1),
    *(Case("Pow", POSITIVE, exponent) for exponent in (2.0, 3.0, 0.5, -1.0, 2.4, X)),
    Case("Pow", 10000.0, UNIT),
    Case("Pow", INT, 2),
    *each("And Or Xor", MASK, MASK),
    Case("Not", MASK),
    Case("BitwiseNot", INT),
    Case("BitShift", BYTE, BYTE, direction="LEFT"),
    *(Case("Where", mask(*PLANE), x, x) for x in (X, LONG)),
    *(Case("Cast", POSITIVE, to=np_dtype_to_tensor_dtype(x.dtype)) for x in (HALF, DOUBLE, INT, LONG, BYTE, MASK)),
    *(Case("Cast", x, to=TensorProto.FLOAT) for x in (HALF, DOUBLE, INT, LONG, BYTE, MASK)),
    Case("CastLike", LONG, np.int32(0)),
    *each("Gelu QuickGelu", X, domain=MS),
    *each("BiasGelu FastGelu", X, weights(1024), domain=MS),
    *each("Affine ParametricSoftplus ScaledTanh", X, alpha=0.5, beta=2.0, version=9),
    Case("Scale", X, scale=2.0, version=9),
    Case("ImageScaler", real(1, 3, 512, 512), scale=2.0, bias=[1.0, 2.0, 3.0], version=9),
]

REDUCTIONS = [
    *(case for axis in range(3) for case in each("ReduceSum ReduceMax", real(*CUBE), [axis])),
    *each("ReduceMean ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp", X, [1]),
    *each("ReduceSum ReduceMax", X),
    *(Case("ReduceSum", x, [1]) for x in (DOUBLE, INT, LONG, real(300000, 3), real(1001, 1001))),
    *(Case("ReduceMax", x, [1]) for x in (INT, BYTE, MASK)),
    Case("ReduceMean", real(300000, 3), [0]),
    Case("ReduceMean", real(2001, 1001), [0]),
    Case("ReduceMean", real(*CUBE), [0, 2]),
    Case("ReduceLogSum", POSITIVE, [1]),
    Case("ReduceProd", real(*PLANE, between=(0.99, 1.01)), [1]),
    *(case for axis in (0, 1) for case in each("ArgMax Softmax", X, axis=axis)),
    *each("ArgMin Hardmax LogSoftmax", X, axis=1),
    *each("ArgMax Softmax", real(1, 21, 224, 224), axis=1),
    *each("ArgMax Softmax", real(4, 151936), axis=1),
    Case("Softmax", real(100000, 10)),
    Case("Softmax", real(12, 197, 197)),
    Case("NegativeLogLikelihoodLoss", real(8, 21, 128, 128), whole(8, 128, 128, between=(0, 21)), tolerance=1e-3),
    Case("SoftmaxCrossEntropyLoss", X, whole(2048)),
]

NORMS = [
    Case("BatchNormalization", real(*IMAGE), *[weight(real(64, between=(0.5, 2)))] * 4),
    Case("InstanceNormalization", real(*IMAGE), weights(64), weights(64)),
    Case("GroupNormalization", real(*IMAGE), weights(64), weights(64), num_groups=8),
    Case("LayerNormalization", real(*TOKENS), weights(768), weights(768)),
    Case("LayerNormalization", real(30000, 24), weights(24), weights(24)),
    Case("RMSNormalization", real(*TOKENS), weights(768), version=23),
    Case("SimplifiedLayerNormalization", real(*TOKENS), weights(768)),
    *each("SkipLayerNormalization SkipSimplifiedLayerNormalization", *[real(*TOKENS)] * 2, weights(768), domain=MS),
    *(Case("LpNormalization", X, axis=axis, p=p) for axis, p in [(0, 1), (1, 2)]),
    Case("LRN", real(1, 96, 55, 55), size=5),
    Case("MeanVarianceNormalization", real(*IMAGE)),
]

VIEWS = [
    *(Case("Transpose", x) for x in (X, BYTE, HALF, LONG, real(1001, 1001))),
    *(Case("Transpose", real(*IMAGE), perm=order) for order in ([0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1, 3])),
    Case("Transpose", real(1, 512, 512, 3), perm=[0, 3, 1, 2]),
    Case("Transpose", real(1, 3, 512, 512), perm=[0, 2, 3, 1]),
    *(Case("Concat", x, x, axis=axis) for x, axis in [(X, 0), (X, 1), (real(200000, 2), 1), (real(2001, 501), 1)]),
    *(Case("Split", X, axis=axis, num_outputs=4, outputs=4) for axis in (0, 1)),
    *(Case("Slice", X, [a], [b], [1], [step]) for a, b, step in [(3, 1000, 1), (0, 1024, 2), (-1, -1025, -1)]),
    *(Case("Pad", real(*IMAGE), [0, 0, 3, 3] * 2, mode=mode) for mode in ("constant", "reflect", "edge", "wrap")),
    *(Case("Expand", real(*shape), list(PLANE)) for shape in [(1, 1024), (2048, 1)]),
    Case("Tile", real(250, 250), [8, 4]),
    Case("Reshape", X, [256, -1]),
    Case("Flatten", real(*CUBE)),
    *each("Squeeze Unsqueeze", real(1, *PLANE), [0]),
    *(Case("DepthToSpace", real(*IMAGE), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    Case("SpaceToDepth", real(*IMAGE), blocksize=2),
    Case("CenterCropPad", real(600, 600, 3), [512, 640], axes=[0, 1]),
    Case("Crop", real(*IMAGE), border=[2, 2, 2, 2], version=9),
    Case("Trilu", X),
]

INDEXING = [
    Case("Gather", weights(30000, 256), whole(8192, between=(0, 30000))),
    Case("Gather", X, whole(1024, between=(0, 1024)), axis=1),
    Case("Gather", real(65536), whole(*PLANE, between=(0, 65536))),
    *(Case("GatherElements", X, whole(*PLANE, between=(0, 1024)), axis=axis) for axis in (0, 1)),
    Case("GatherND", real(*CUBE), whole(8192, 2, between=(0, 64))),
    Case("GatherND", X, whole(200000, 2, between=(0, 1024))),
    Case("OneHot", whole(10000), 100, [0.0, 1.0]),
    Case("ReverseSequence", real(*CUBE), whole(128, between=(1, 65))),
    Case("Scatter", real(1 << 20), distinct(200000, below=1 << 20), real(200000), version=10),
    Case("ScatterElements", real(256), whole(1 << 20, between=(0, 256)), real(1 << 20), reduction="add"),
    Case("ScatterElements", X, whole(2048, 128, between=(0, 1024)), real(2048, 128), axis=1, reduction="max"),
    Case("ScatterND", real(20000, 64), distinct(5000, 1, below=20000), real(5000, 64)),
    Case("ScatterND", real(2000, 64), whole(10000, 1, between=(0, 2000)), real(10000, 64), reduction="add"),
    Case("TensorScatter", real(4, 8, 512, 64), real(4, 8, 16, 64), whole(4), version=24),
    *(Case("CumSum", x, axis) for x, axis in [(X, 0), (X, 1), (whole(1 << 20), 0)]),
    Case("CumProd", real(*PLANE, between=(0.99, 1.01)), 1, version=26),
    *(Case("TopK", x, [k], outputs=2) for x, k in [(X, 1), (X, 10), (real(1, 200000), 300), (real(64, 1024), 1024)]),
    Case("Compress", X, mask(2048), axis=0),
    Case("Compress", real(1 << 20), mask(1 << 20)),
    Case("NonZero", mask(512, 512)),
    Case("Unique", whole(50000, between=(0, 5000)), outputs=4),
    Case("NonMaxSuppression", real(1, 5000, 4, between=(0, 1)), real(1, 4, 5000, between=(0, 1)), [100], [0.5], [0.3]),
]

SMALL, GRID = real(1, 64, 56, 56), real(1, 128, 128, 2, between=(-1.1, 1.1))
REGIONS = SMALL, real(100, 4, between=((0, 0, 28, 28), (28, 28, 56, 56))), [0] * 100
SAMPLING = [
    *(Case("Resize", SMALL, None, [1.0, 1.0, 2.0, 2.0], mode=mode) for mode in ("nearest", "linear", "cubic")),
    *(Case("Resize", real(1, 3, 720, 1280), None, None, [1, 3, 300, 500], mode=mode) for mode in ("nearest", "linear")),
    Case("Resize", real(1, 3, 720, 1280), None, None, [1, 3, 224, 224], mode="linear", antialias=1),
    Case("Resize", real(1, 21, 33, 33), None, None, [1, 21, 257, 257], mode="linear"),
    Case("Resize", real(1, 256, 256, 3), None, [1.0, 2.0, 2.0, 1.0], mode="linear"),
    Case("Resize", real(1, 8, 24, 24, 24), None, [1.0, 1.0, 2.0, 2.0, 2.0], mode="linear"),
    Case("Resize", levels(1, 3, 256, 256)[0], None, [1.0, 1.0, 2.0, 2.0], mode="nearest"),
    Case("Upsample", real(4, 64, 56, 56), [1.0, 1.0, 2.0, 2.0], version=9),
    *(Case("GridSample", real(1, 32, 128, 128), GRID, mode=mode) for mode in ("nearest", "linear", "cubic")),
    Case("GridSample", real(1, 3, 256, 256), GRID, padding_mode="reflection"),
    Case("GridSample", real(1, 8, 32, 32, 32), real(1, 32, 32, 32, 3, between=(-1, 1)), padding_mode="border"),
    Case("AffineGrid", real(8, 2, 3), [8, 3, 256, 256]),
    *(Case("RoiAlign", *REGIONS, output_height=7, output_width=7, sampling_ratio=samples) for samples in (0, 2)),
    Case("RoiAlign", *REGIONS, output_height=7, output_width=7, sampling_ratio=2, mode="max"),
    Case("DeformConv", real(1, 32, 40, 40), weights(32, 32, 3, 3), real(1, 18, 40, 40), pads=[1] * 4),
    Case("Col2Im", real(1, 288, 3136), [56, 56], [3, 3], pads=[1] * 4),
    Case("MaxUnpool", SMALL, distinct(1, 64, 56, 56, below=64 * 112 * 112), kernel_shape=[2, 2], strides=[2, 2]),
    Case("DFT", real(256, 512, 1)),
    Case("DFT", real(8, 8192, 2)),
    Case("STFT", real(1, 48000, 1), 160, weights(400)),
]

WINDOWS = [
    *(Case("Conv", SMALL, weights(64, 64, size, size), **window(size)) for size in (1, 3)),
    Case("Conv", real(1, 3, 224, 224), weights(64, 3, 7, 7), **window(7, 2)),
    Case("Conv", real(*IMAGE), weights(64, 1, 3, 3), group=64, **window(3)),
    Case("Conv", SMALL, weights(64, 16, 3, 3), group=4, dilations=[2, 2]),
    Case("Conv", real(1, 80, 3000), weights(128, 80, 3), **window(3, rank=1)),
    Case("Conv", real(1, 16, 24, 24, 24), weights(16, 16, 3, 3, 3), **window(3, rank=3)),
    Case("ConvTranspose", SMALL, weights(64, 32, 4, 4), **window(4, 2)),
    Case("ConvTranspose", real(1, 128, 500), weights(128, 64, 16), **window(16, 8, rank=1)),
    Case("CausalConvWithState", real(1, 1024, 512), weights(1024, 1, 4), outputs=2, version=27),
    Case(MS + "FusedConv", SMALL, weights(64, 64, 3, 3), activation="Relu"),
    *each("MaxPool AveragePool LpPool", real(*IMAGE), **window(3, 2)),
    *each("MaxPool AveragePool", real(*IMAGE), **window(2, 2)),
    *each("MaxPool AveragePool", real(1, 256, 40, 40), **window(13)),
    Case("MaxPool", real(1, 1, 512, 512), **window(31)),
    Case("MaxPool", real(*IMAGE), outputs=2, **window(3)),
    Case("MaxPool", levels(*IMAGE)[0], **window(3, 2)),
    Case("MaxPool", real(1, 16, 32, 48, 48), **window(2, 2, rank=3)),
    Case("AveragePool", real(8, 1280, 7, 7), kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1),
    *each("GlobalAveragePool GlobalMaxPool", real(8, 2048, 7, 7)),
    Case("GlobalAveragePool", real(*IMAGE)),
    Case("GlobalLpPool", real(*IMAGE)),
]

SQUARE, HEADS, STEPS = real(512, 512), real(1, 12, 256, 64), real(64, 8, 128)
ROWS, ROTATIONS, IDS = real(1, 256, 512), [weights(256, 32)] * 2, whole(8, 128, dtype=np.int32)
PRODUCTS = [
    *(Case("MatMul", *[real(512, 512, dtype=dtype)] * 2, tolerance=1e-3) for dtype in ("f2", "f4", "f8")),
    *(Case("MatMul", *[whole(256, 256, dtype=dtype)] * 2) for dtype in (np.int32, np.int64)),
    Case("MatMul", real(1, 2048), weights(2048, 2048)),
    Case("MatMul", X, real(1024)),
    Case("MatMul", real(1, 2048), X),
    Case("MatMul", HEADS, real(1, 12, 64, 256)),
    Case("MatMul", real(20000, 4, 4), real(20000, 4, 4)),
    Case("Gemm", real(128, 1024), weights(1024, 1024), weights(1024), transB=1),
    Case("Gemm", SQUARE, SQUARE, transA=1),
    Case("Einsum", HEADS, HEADS, equation="bhqd,bhkd->bhqk"),
    Case("Einsum", X, X, equation="ij,ij->i"),
    Case(MS + "FusedGemm", SQUARE, weights(512, 512), activation="Relu"),
    *each("FusedMatMul TransposeMatMul", SQUARE, SQUARE, transB=1, domain=MS),
    *(
        Case(name, STEPS, weights(1, gates * 128, 128), weights(1, gates * 128, 128), hidden_size=128)
        for name, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]
    ),
    Case("LSTM", real(200, 1, 64), *[weights(2, 256, 64)] * 2, hidden_size=64, direction="bidirectional"),
    *(Case("Attention", HEADS, HEADS, HEADS, is_causal=is_causal, version=23) for is_causal in (0, 1)),
    Case(MS + "Attention", ROWS, weights(512, 1536), weights(1536), num_heads=8),
    Case(MS + "MultiHeadAttention", ROWS, ROWS, ROWS, num_heads=8),
    Case(
        MS + "GroupQueryAttention",
        *(ROWS, *[real(1, 256, 128)] * 2, None, None, np.array([255], np.int32), np.int32(256)),
        num_heads=8,
        kv_num_heads=2,
        outputs=3,
    ),
    Case("RotaryEmbedding", real(4, 12, 256, 64), *ROTATIONS, whole(4, 256), version=23),
    Case(
        "LinearAttention",
        *[real(1, 64, 256)] * 3,
        q_num_heads=4,
        kv_num_heads=4,
        update_rule="linear",
        outputs=2,
        version=27,
    ),
    Case(MS + "RotaryEmbedding", real(4, 12, 256, 64), whole(4, 256), *ROTATIONS, interleaved=1),
    Case(
        MS + "EmbedLayerNormalization",
        *(IDS, None, weights(1000, 768), weights(128, 768), None, weights(768), weights(768)),
        outputs=2,
    ),
]

LEVELS, MATRIX, PICTURE = levels(*PLANE), levels(256, 512), levels(1, 64, 56, 56)
NIBBLES = weight(whole(2048, 64, 16, between=(0, 256), dtype=np.uint8))
ROUNDED = 1e-2  # A level may round the other way.
QUANTISED = [
    Case("QuantizeLinear", X, SCALE, ZERO, tolerance=ROUNDED),
    Case("QuantizeLinear", real(*IMAGE), [SCALE] * 64, np.zeros(64, np.int8), tolerance=ROUNDED),
    Case("DequantizeLinear", *LEVELS),
    Case("DynamicQuantizeLinear", X, outputs=3, tolerance=ROUNDED),
    Case("MatMulInteger", MATRIX[0], codes(512, 512), ZERO),
    Case("ConvInteger", PICTURE[0], codes(64, 64, 3, 3), ZERO),
    Case("QLinearMatMul", *MATRIX, codes(512, 512), 0.001, SIGNED_ZERO, 0.1, ZERO, tolerance=ROUNDED),
    Case("QLinearConv", *PICTURE, codes(64, 64, 3, 3), 0.001, SIGNED_ZERO, 0.1, ZERO, tolerance=ROUNDED),
    Case(MS + "QGemm", *MATRIX, codes(512, 512), SCALE, SIGNED_ZERO),
    Case(MS + "MatMulIntegerToFloat", MATRIX[0], codes(512, 512), SCALE, SCALE, ZERO),
    Case(MS + "DynamicQuantizeMatMul", real(256, 512), codes(512, 512), SCALE, tolerance=ROUNDED),
    *(
        Case(MS + "MatMulNBits", real(rows, 2048), NIBBLES, weights(2048, 64), K=2048, N=2048, block_size=32, bits=4)
        for rows in (1, 32)
    ),
    Case(
        MS + "GatherBlockQuantized",
        *(weight(levels(4000, 512)[0]), whole(1024, between=(0, 4000)), weights(4000, 8)),
        block_size=128,
    ),
    *each("QLinearAdd QLinearMul", *LEVELS, *LEVELS, 0.1, ZERO, domain=MS, tolerance=ROUNDED),
    *each("QLinearSigmoid QLinearLeakyRelu", *LEVELS, 0.01, ZERO, domain=MS, tolerance=ROUNDED),
    Case(MS + "QLinearSoftmax", *levels(32768, 32), 1 / 256, np.uint8(0), opset=13, tolerance=ROUNDED),
    Case(MS + "QLinearConcat", 0.1, ZERO, *LEVELS, *LEVELS, axis=1, tolerance=ROUNDED),
    Case(MS + "QLinearAveragePool", *levels(*IMAGE), SCALE, ZERO, tolerance=ROUNDED, **window(3, 2)),
    Case(MS + "QLinearGlobalAveragePool", *levels(8, 2048, 7, 7), SCALE, ZERO, tolerance=ROUNDED),
    Case(
        MS + "QAttention",
        *(levels(1, 256, 512)[0], codes(512, 1536), weights(1536), 0.01, 0.001, None, ZERO, SIGNED_ZERO),
        num_heads=8,
    ),
    Case(
        MS + "DynamicQuantizeLSTM",
        *(STEPS, *[codes(1, 128, 512)] * 2, *[None] * 5, *[[0.001], np.zeros(1, np.int8)] * 2),
        hidden_size=128,
        tolerance=ROUNDED,
    ),
    Case(
        MS + "QEmbedLayerNormalization",
        *(IDS, None, codes(1000, 768), codes(128, 768), None, codes(768), codes(768), None),
        *(SCALE, SCALE, None, SCALE, SCALE, SIGNED_ZERO, SIGNED_ZERO, None, SIGNED_ZERO, SIGNED_ZERO),
        outputs=2,
    ),
]

RANDOM = [
    *each("RandomNormal RandomUniform", shape=PLANE, tolerance=None),
    *each("RandomNormalLike RandomUniformLike Bernoulli", real(*PLANE, between=(0, 1)), tolerance=None),
    Case("Multinomial", real(256, 1000), sample_size=16, tolerance=None),
]

BRANCH = parse_graph("rectify () => (float[2048,1024] y) { y = Relu(x1) }")
STEP = parse_graph("add (float[4096] a, float[4096] x) => (float[4096] b, float[4096] y) { b = Add(a, x) y = Neg(b) }")
TRIP = parse_graph(
    "squash (int64 i, bool go, float[16384] x) => (bool on, float[16384] y) { on = Identity(go) y = Tanh(x) }"
)
CONTROL = [
    Case("Loop", 200, True, real(16384), body=TRIP),  # Too many trips to be unrolled.
    Case("Scan", real(4096), real(256, 4096), body=STEP, num_scan_inputs=1, outputs=2),
    Case("If", mask(), then_branch=BRANCH, else_branch=BRANCH, captured=[X]),
]

SAMPLES, CLASSES = real(16384, 64), list(range(16))
COEFFICIENTS = np.linspace(-1, 1, 16 * 64).tolist()
CLASSICAL = [
    Case(ML + "Binarizer", SAMPLES),
    Case(ML + "Normalizer", SAMPLES, norm="L2"),
    Case(ML + "Scaler", SAMPLES, offset=[0.5] * 64, scale=[2.0] * 64),
    Case(ML + "Imputer", SAMPLES, imputed_value_floats=[1.0], replaced_value_float=np.nan),
    Case(ML + "ArrayFeatureExtractor", SAMPLES, whole(32, between=(0, 64))),
    Case(ML + "FeatureVectorizer", SAMPLES, SAMPLES, inputdimensions=[64, 64]),
    Case(ML + "LabelEncoder", whole(200000), keys_int64s=range(100), values_int64s=range(100, 0, -1)),
    Case(ML + "OneHotEncoder", whole(50000, between=(0, 16)), cats_int64s=CLASSES),
    Case(ML + "LinearRegressor", SAMPLES, coefficients=COEFFICIENTS, intercepts=[0.0] * 16, targets=16),
    Case(
        ML + "LinearClassifier",
        SAMPLES,
        coefficients=COEFFICIENTS,
        intercepts=[0.0] * 16,
        classlabels_ints=CLASSES,
        outputs=2,
    ),
]

CASES = [
    *(*POINTWISE, *REDUCTIONS, *NORMS, *VIEWS, *INDEXING, *SAMPLING),
    *(*WINDOWS, *PRODUCTS, *QUANTISED, *RANDOM, *CONTROL, *CLASSICAL),
]
