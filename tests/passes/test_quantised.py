"""Each rule of the quantised pass, and where it must not apply: against the graph before it, and onnxruntime."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper

import nncompiler
from nncompiler.driver.stages import simplify
from nncompiler.frontends import open_model
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.ops import Constant, Elementwise, Quantise
from nncompiler.ir.verifier import verify
from tests.compiled import compile_model, launches, run_bundle, run_compiled
from tests.kernels.contractions import normal
from tests.kernels.quantised import assert_within_a_step, levels, run_quantised
from tests.onnx_models import assert_close, node, save
from tests.passes.quantised_models import Net

U8, S8, I64 = np.uint8, np.int8, np.int64
IMAGE = 2, 8, 7, 6
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
CASES = {}


def case(name, *wanted):
    """`wanted` are words of the `census`: "Conv" for some, "!Conv" for none, and "2 Conv" for that many."""
    return lambda build: CASES.setdefault(name, (build, wanted)) and build


def census(graph):
    """Counts each op by itself and with its type, as "Pad" and "Pad:uint8". A Quantise may also be a "Division"."""
    words = Counter()
    for each in graph.nodes:
        name = each.op.function if isinstance(each.op, Elementwise) else type(each.op).__name__
        words.update([name, f"{name}:{each.dtype}"])
        if isinstance(each.op, Quantise):
            scale = each.inputs[1].op
            words["Division"] += not (isinstance(scale, Constant) and np.all(scale.value == 1))
    return words


def assert_agree(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        is_level = value.dtype.kind in "iu" and value.dtype.itemsize < 4
        tolerance = {"tolerance": 2e-3} if value.dtype == np.float16 else {}
        (assert_within_a_step if is_level else assert_close)(actual[name], value, name=name, **tolerance)


def built(name, **options):
    net = Net()
    return net.model(CASES[name][0](net), **options), net.feeds


def expected_of(model, feeds):
    return run_quantised(model, feeds, signed=any(value.dtype == S8 for value in feeds.values()))


# Products

INTEGER_CONV, INTEGER_MATMUL = ("1 IntegerConv", "!Conv", "!Decode"), ("1 IntegerMatMul", "!MatMul", "!Decode")
case("conv", *INTEGER_CONV, "!Division", "1 Pad:uint8")(lambda n: n.q(n.conv(n.real(*IMAGE))))
case("conv from zero", *INTEGER_CONV, "!Pad")(lambda n: n.conv(n.dq(n.bytes(*IMAGE), 0.03, U8(0))))
case("negative scales", *INTEGER_CONV)(lambda n: n.q(n.conv(n.dq(n.bytes(*IMAGE), -0.03)), -0.04))
case("a scale of zero", *INTEGER_CONV)(lambda n: n.q(n("Add", n.conv(n.dq(n.bytes(*IMAGE), 0.0)), 0.5)))
case("gemm", *INTEGER_MATMUL, "!Transpose")(lambda n: n.q(n("Gemm", n.real(5, 9), n.filters(7, 9), transB=1)))
case("gemm scaled", *INTEGER_MATMUL, "!Division")(
    lambda n: n.q(n("Gemm", n.real(9, 5), n.filters(9, 7, axis=1), normal(n.random, 7), transA=1, alpha=0.7, beta=0.4))
)
case("two activations", *INTEGER_MATMUL)(lambda n: n("MatMul", n.real(2, 5, 9), n.real(2, 9, 4)))
case("weights on the left", *INTEGER_MATMUL)(lambda n: n("MatMul", n.filters(5, 9), n.real(2, 9, 4)))
case("vectors", *INTEGER_MATMUL)(lambda n: n("MatMul", n.real(9), n.real(9)))
case("a scale for each row", *INTEGER_MATMUL)(
    lambda n: n("MatMul", n.dq(n.bytes(5, 9), n.scales(5), levels(n.random, U8, 5), axis=0), n.filters(9, 4, axis=1))
)
case("left scales along the sum", "!IntegerMatMul")(
    lambda n: n("MatMul", n.dq(n.bytes(9, 9), n.scales(9), np.zeros(9, U8), axis=1), n.filters(9, 9, axis=1))
)
case("right scales along the sum", "!IntegerMatMul")(lambda n: n("MatMul", n.real(9, 9), n.filters(9, 9)))
case("transposed into the sum", "!IntegerMatMul")(lambda n: n("Gemm", n.real(9, 9), n.filters(9, 9, axis=1), transB=1))
case("zero points along the sum", "!IntegerMatMul")(
    lambda n: n("MatMul", n.real(9, 9), n.dq(levels(n.random, S8, 9, 9), np.float32([0.1] * 9), S8(range(9)), axis=0))
)
case("a scale for each input channel", "!IntegerConv")(
    lambda n: n("Conv", n.real(*IMAGE), n.filters(8, 8, 1, 1, axis=1))
)
case("a scale for each channel of the image", "!IntegerConv")(
    lambda n: n.conv(n.dq(n.bytes(*IMAGE), n.scales(8), np.zeros(8, U8)))
)
case("float weights, quantised in the graph", *INTEGER_CONV)(
    lambda n: n("Conv", n.real(*IMAGE), n.qdq(normal(n.random, 4, 8, 1, 1), n.scales(4) * 9, np.zeros(4, S8), axis=0))
)
case("float input", "!IntegerConv", "Decode")(lambda n: n.conv(n.floats(*IMAGE)))
case("transposed conv", "ConvTranspose")(lambda n: n("ConvTranspose", n.real(*IMAGE), n.filters(8, 4, 2, 2, axis=1)))
case("16 bits", "!IntegerConv")(lambda n: n.conv(n.qdq(n.floats(*IMAGE), 1e-3, np.int16(7))))
case("to 16 bits", *INTEGER_CONV)(lambda n: n.q(n.conv(n.real(*IMAGE)), 0.01, np.uint16(30001)))
case("no rows", "!IntegerMatMul")(lambda n: n.q(n("MatMul", n.real(0, 9), n.filters(9, 4, axis=1))))
case("no terms", "!IntegerMatMul")(lambda n: n.q(n("MatMul", n.real(3, 0), n.real(0, 4))))
case("a long sum that fits", *INTEGER_MATMUL)(lambda n: n("MatMul", n.real(1, 70_000), n.filters(70_000, 2, axis=1)))


@case("a sum that would pass int32", "!IntegerMatMul")
def _(n):
    x, w = n.feed(np.full((1, 70_000), 128, U8)), np.full((70_000, 2), -128, S8)
    return n("MatMul", n.dq(x, 1.0, U8(0)), n.dq(w, 1.0, S8(127)))


@case("a bias that would pass int32", *INTEGER_MATMUL, "add")
def _(n):
    x, w = n.feed(np.full((1, 50_000), 255, U8)), np.full((50_000, 2), 127, S8)
    return n("Add", n("MatMul", n.dq(x, 1.0, U8(0)), n.dq(w, 1.0, S8(0))), float(2**29 + 2**28))


@case("half scales", "!IntegerMatMul")
def _(n):
    scale = np.float16(0.03)
    return n("MatMul", n.dq(n.bytes(5, 9), scale), n.dq(levels(n.random, S8, 9, 4), scale, S8(0)))


@case("everything at run time", "2 IntegerConv", "!Conv", "Division")
def _(n):
    x = n.dq(n.bytes(*IMAGE), n.feed(np.float32(0.03)), n.feed(U8(77)))
    w = n.dq(n.bytes(6, 4, 3, 3), n.feed(n.scales(6)), n.bytes(6), axis=0)
    return n.q(n("Conv", x, w, pads=[1] * 4, group=2), n.feed(np.float32(0.1)), n.feed(U8(99)))


@case("a run-time zero point for a vector of weights", *INTEGER_MATMUL)
def _(n):
    return n("MatMulInteger", n.bytes(5, 9), levels(n.random, U8, 9), n.feed(U8(3)), n.feed(U8(200)))


@case("integers that fit no byte", "!IntegerMatMul")
def _(n):
    return n("MatMul", n("Cast", n.bytes(5, 2), to=onnx.TensorProto.INT32), np.int32([[-128, 0], [128, 1]]))


# From sums to levels


def with_bias(n, bias_scale):
    w = n.dq(levels(n.random, S8, 4, 8, 1, 1), 0.002, S8(0))
    return n("Conv", n.real(*IMAGE), w, n.dq(np.int32([901, -77, 0, 4001]), bias_scale, np.int32(0)))


def clipped(n, least, most, zero):
    return n.q(n("Clip", n.conv(n.real(*IMAGE)), least, most), 0.02, zero)


case("a bias in whole steps", "!add")(lambda n: n.q(with_bias(n, np.float32(0.0317) * np.float32(0.002))))
case("a bias in other steps", "add", "!Division")(lambda n: n.q(with_bias(n, 0.000123)))
case("a residual", "!Division")(lambda n: n.q(n("Add", n.conv(n.real(*IMAGE)), n.real(*IMAGE)), 0.0713))
case("a float residual", "Division")(lambda n: n.q(n("Add", n.conv(n.real(*IMAGE)), n.floats(*IMAGE))))
case("a gate", "!Division")(lambda n: n.q(n("Mul", n.real(*IMAGE), n("Sigmoid", n.real(2, 8, 1, 1)))))
case("a scale for each result", "!Division")(lambda n: n.q(n.conv(n.real(*IMAGE)), n.scales(8) * 20, U8([9] * 8)))
case("a ratio of scales past float", "Division")(lambda n: n.q(n.dq(n.feed(U8([100, 101, 102])), 1e30), 1e-30))
case("a round trip", "!Quantise", "!Dequantise")(lambda n: n.q(n.real(*IMAGE)))
case("a trip to another zero point", "Quantise")(lambda n: n.q(n.real(*IMAGE), 0.0317, U8(100)))
case("a trip to another type", "Quantise")(lambda n: n.q(n.real(*IMAGE), 0.0317, S8(101)))
case("both bounds needless", "!max", "!min")(lambda n: clipped(n, 0.0, 6.0, U8(0)))
case("both bounds needless, signed", "!max", "!min")(lambda n: clipped(n, 0.0, 6.0, S8(-128)))
case("the lower bound needless", "!max", "min")(lambda n: clipped(n, 0.0, 5.08, U8(0)))
case("the upper bound needless", "max", "!min")(lambda n: clipped(n, 0.0, 6.0, U8(1)))
case("bounds before a negative scale", "max")(lambda n: n.q(n("Relu", n.floats(99)), -0.02, U8(0)))
case("a shared ReLU", "max", "Division")(lambda n: [n.q(y := n("Relu", n.conv(n.real(*IMAGE))), 0.02, U8(0)), y])
case("shared sums", *INTEGER_CONV)(lambda n: [y := with_bias(n, 0.000123), n.q(y), n.q(n("Relu", y), 0.05)])


@case("a Quantise for each reader", "1 Quantise", "!Division", "!max")
def _(n):
    y = n("Relu", n.conv(n.real(*IMAGE)))
    return [n.conv(n.qdq(y, 0.02, U8(0))) for _ in range(2)]


@case("batch norm", *INTEGER_CONV, "!Division")
def _(n):
    statistics = *normal(n.random, 3, 8), n.scales(8) * 400
    return n.q(n("Relu", n("BatchNormalization", n.conv(n.real(*IMAGE)), *statistics)), 0.04, S8(0))


# Moving bytes

MOVES = {
    "Window": lambda n, x: n("MaxPool", x, **POOL),
    "Reshape": lambda n, x: n("Flatten", x),
    "Transpose": lambda n, x: n("Transpose", x, perm=[0, 2, 3, 1]),
    "Slice": lambda n, x: n("Slice", x, I64([1]), I64([5]), I64([2])),
    "Pad": lambda n, x: n("Pad", x, I64([0, 0, 1, 2, 0, 0, 3, 0])),
    "Broadcast": lambda n, x: n("Expand", x, I64([3, 1, 1, 1, 1])),
    "Gather": lambda n, x: n("Resize", x, "", np.float32([1, 1, 1.5, 1.7])),
}
for op, move in MOVES.items():
    moved = f"{op}:uint8", f"!{op}:float32"
    case(f"{op} of levels", *moved)(lambda n, move=move: move(n, n.real(*IMAGE)))
    case(f"{op} of sums", *moved, "!Division")(lambda n, move=move: n.q(move(n, n.conv(n.real(*IMAGE)))))
    case(f"{op} of signed levels", *moved, f"!{op}:int8")(
        lambda n, move=move: n.dq(move(n, n.q(n.floats(*IMAGE), 0.03, S8(-5))), 0.03, S8(-5))
    )
    case(f"{op} with a scale for each channel", f"{op}:float32")(
        lambda n, move=move: move(n, n.dq(n.bytes(*IMAGE), n.scales(8), levels(n.random, U8, 8)))
    )

case("the greatest at a negative scale", "Window:float32")(lambda n: n("MaxPool", n.dq(n.bytes(*IMAGE), -0.1), **POOL))
case("the greatest to a negative scale", "Window:float32")(lambda n: n.q(n("MaxPool", n.floats(*IMAGE), **POOL), -0.1))
case("the greatest at a run-time scale", "Window:float32")(
    lambda n: n("MaxPool", n.dq(n.bytes(*IMAGE), n.feed(np.float32(-0.1))), **POOL)
)
case("a shared pool", "1 Window")(lambda n: [y := n("MaxPool", n.floats(*IMAGE), **POOL), n.q(y)])
case("a ReLU of a pool", "!Window:float32", "!Division")(
    lambda n: n.q(n("Relu", n("MaxPool", n.conv(n.real(*IMAGE)), **POOL)), 0.03, S8(0))
)
case("padding with a number", "Pad:float32")(lambda n: n("Pad", n.real(3, 4), I64([1, 1, 1, 1]), 0.7))
case("padding with a number, quantised", "!Pad:float32")(lambda n: n.q(n("Pad", n.real(3, 4), I64([1, 1, 1, 1]), 0.7)))
case("padding twice", "1 Pad", *INTEGER_CONV)(lambda n: n.conv(MOVES["Pad"](n, n.real(*IMAGE))))
case("a join of like parts", "Concat:uint8")(lambda n: n("Concat", n.real(2, 3), n.real(2, 5), axis=1))
case("a join of unlike parts", "Concat:float32")(lambda n: n("Concat", n.real(2, 3), n.dq(n.bytes(2, 5), 0.1), axis=1))
case("a join of other zero points", "Concat:float32")(
    lambda n: n("Concat", n.real(2, 3), n.dq(n.bytes(2, 5), 0.0317, U8(100)), axis=1)
)
case("a join, quantised", "!Concat:float32", "1 Division")(
    lambda n: n.q(n("Concat", n.conv(n.real(*IMAGE)), n.real(*IMAGE), n.floats(*IMAGE), axis=1))
)
case("symmetric levels", "!Quantise:uint8")(lambda n: n.conv(n.qdq(n.floats(*IMAGE), 0.03, S8(0))))
case("signed levels as an output", "!Pad", *INTEGER_CONV)(
    lambda n: [x := n.q(n.floats(*IMAGE), 0.03, S8(-128)), n.conv(n.dq(x, 0.03, S8(-128)))]
)


@case("a join of signed levels", "Concat:uint8")
def _(n):
    return n.dq(n("Concat", n.q(n.floats(2, 3), 0.03, S8(-5)), n.q(n.floats(2, 4), 0.05, S8(9)), axis=1), 0.1, S8(3))


# Dynamic quantisation, and siblings


def dynamic_layers(n, x, widths, *, zero=0, bias=(True,) * 3):
    steps, scale, origin = n("DynamicQuantizeLinear", x, outputs=3)
    for width, has_bias in zip(widths, bias, strict=False):
        w = levels(n.random, S8, 16, width)
        w[0], w[1] = -128, 127
        sums = n("MatMulInteger", steps, w, origin, S8(zero))
        y = n("Mul", n("Cast", sums, to=onnx.TensorProto.FLOAT), n("Mul", scale, n.scales(())))
        yield n("Add", normal(n.random, width), y) if has_bias else y


def heads(n, layers):
    return [n("Transpose", y, perm=[0, 2, 1]) for y in layers]


case("dynamic", *INTEGER_MATMUL)(lambda n: list(dynamic_layers(n, n.floats(2, 5, 16), [12])))
case("siblings", *INTEGER_MATMUL)(lambda n: heads(n, dynamic_layers(n, n.floats(2, 5, 16), [8, 8, 4])))
case("siblings with zero points", *INTEGER_MATMUL)(
    lambda n: heads(n, dynamic_layers(n, n.floats(2, 5, 16), [8, 1, 4], zero=7))
)
case("siblings with other steps", "2 IntegerMatMul")(
    lambda n: heads(n, dynamic_layers(n, n.floats(2, 5, 16), [8, 8], bias=[True, False]))
)
case("siblings that are outputs", "2 IntegerMatMul")(lambda n: list(dynamic_layers(n, n.floats(2, 5, 16), [8, 8])))


@case("static siblings", *INTEGER_MATMUL, "1 Quantise")
def _(n):
    x = n.real(2, 5, 16)
    return heads(
        n, [n.qdq(n("MatMul", x, n.filters(16, 8, axis=1)), *each) for each in [(0.03, U8(99)), (0.05, U8(7))]]
    )


@pytest.mark.parametrize("name", CASES)
def test_rules(name, tmp_path):
    model, feeds = built(name)
    before = open_model(save(model, tmp_path)).build({port: value.shape for port, value in feeds.items()})
    after = simplify(before, fuse=True)
    verify(after)
    actual, words = interpret(after, feeds), census(after)
    assert_agree(actual, interpret(before, feeds))
    assert_agree(actual, expected_of(model, feeds))
    for wish in CASES[name][1]:
        count, _, word = wish.replace("!", "0 ").rpartition(" ")
        assert words[word] == int(count) if count else words[word], f"{wish}, but there is {words}"


@pytest.mark.parametrize("name", ["everything at run time", "a join, quantised"])
def test_unfused_and_through_saved_ir(name, tmp_path):
    model, feeds = built(name)
    nncompiler.compile(save(model, tmp_path), tmp_path / "ir", emit="ir", fuse=False)
    nncompiler.compile(tmp_path / "ir", tmp_path / "bundle", fuse=False)
    assert_agree(run_bundle(tmp_path / "bundle", feeds), expected_of(model, feeds))


def test_one_bundle_serves_any_batch(tmp_path):
    model, _ = built("a residual", batch="n")
    bundle, random = compile_model(model, tmp_path, batch=[2]), np.random.default_rng(1)
    feeds = {name: levels(random, U8, 5, *IMAGE[1:]) for name in ("x0", "x1")}
    assert_agree(run_bundle(bundle, feeds), expected_of(model, feeds))


def test_dynamic_quantisation_is_of_the_whole_batch(tmp_path):
    model, feeds = built("dynamic", batch="n")
    with pytest.raises(nncompiler.InputError):
        run_bundle(compile_model(model, tmp_path, batch=[1]), feeds)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("Window of sums", {"x0": "n.hw"}),
        ("two activations", {"x0": "nhw", "x1": "nw."}),
        ("siblings with zero points", {"x0": "nh."}),
    ],
)
def test_live_extents(name, axes, tmp_path):
    model, example = built(name)
    for port in model.graph.input:
        for dimension, letter in zip(port.type.tensor_type.shape.dim, axes[port.name], strict=True):
            if letter != ".":
                dimension.dim_param = letter
    ranges = {"n": range(1, 4), "h": range(1, 20), "w": range(1, 10)}
    bundle = compile_model(model, tmp_path, dim={key: ranges[key] for key in set("".join(axes.values())) - {"."}})
    random = np.random.default_rng(1)
    for point in {"n": 1, "h": 1, "w": 1}, {"n": 3, "h": 19, "w": 9}, {"n": 2, "h": 4, "w": 7}:
        shapes = {port: map(point.get, axes[port], x.shape) for port, x in example.items()}
        feeds = {
            port: levels(random, U8, *shapes[port]) if x.dtype == U8 else normal(random, *shapes[port])
            for port, x in example.items()
        }
        assert_agree(run_bundle(bundle, feeds), expected_of(model, feeds))


def test_a_loop_over_slices_of_weights(tmp_path):
    n, inner = Net(), Net()
    x, stack = n.floats(3, 8), n.dq(levels(n.random, S8, 40, 8, 8), 0.004, S8(0))
    inner.nodes = [node("Identity", "go", "on"), node("Gather", [stack, "trip"], "slice")]
    inner.weights = n.weights
    product = inner("MatMul", inner.qdq("state"), "slice")
    y = inner("Add", product, inner("MatMul", inner.qdq(x), inner.filters(8, 8, axis=1)))
    types = {"trip": onnx.TensorProto.INT64, "go": onnx.TensorProto.BOOL, "state": onnx.TensorProto.FLOAT}
    ports = [
        helper.make_tensor_value_info(name, type, [3, 8] if name == "state" else []) for name, type in types.items()
    ]
    body = helper.make_graph(inner.nodes, "body", ports, list(map(helper.make_empty_tensor_value_info, ["on", y])))
    model = n.model(n("Loop", I64(40), np.bool_(True), x, body=body))
    assert_agree(run_compiled(model, n.feeds, tmp_path), expected_of(model, n.feeds))


def test_dynamic_layers_take_four_launches(tmp_path):
    """Two find the range, one quantises, and one computes the rest."""
    n = Net()
    model = n.model([n("Gelu", y) for y in dynamic_layers(n, n.floats(2, 200, 16), [24])])
    bundle = compile_model(model, tmp_path)
    assert len(launches(bundle)) == 4
    assert_agree(run_bundle(bundle, n.feeds), expected_of(model, n.feeds))
