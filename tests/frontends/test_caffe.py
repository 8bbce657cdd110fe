"""Caffe's layers against onnxruntime and NumPy, and the forms that its files take."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.frontends.caffe import schema
from nncompiler.frontends.caffe.layers import LAYERS
from tests.frontends.formats import blob, layer, ort, positive, proto, rand, refusal, run, save_caffe, write
from tests.onnx_models import assert_close, assert_outputs_close

X, P, SMALL, ROWS = rand(2, 4, 7, 6), positive(2, 4, 7, 6), rand(2, 1, 3, 4), rand(2, 4)
FEEDS = {"x": X, "p": P, "small": SMALL, "rows": ROWS, "ids": np.float32([[2, 0, 5]])}
W, UP, PLANES, B, FC = rand(6, 2, 3, 2), rand(4, 3, 3, 2), rand(4, 1, 3, 3), rand(6), rand(6, 42)
C, V = rand(4), positive(4)
CHANNEL, SPREAD = C[:, None, None], V[:, None, None]
CONV = "num_output: 6 group: 2 kernel_h: 3 kernel_w: 2 stride: 2 pad: [1, 0]"
WINDOW = {"group": 2, "strides": [2, 2], "pads": [1, 0, 1, 0]}


def pooled(op_type, **attributes):
    return ort(op_type, X, kernel_shape=[3, 3], strides=[2, 2], **attributes)


def standardized(axes, inside=0.0, outside=0.0):
    return (X - X.mean(axes, keepdims=True)) / (np.sqrt(X.var(axes, keepdims=True) + inside) + outside)


def squares_nearby():
    return ort("AveragePool", X * X, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)


def case(type, settings, expected, *blobs, bottoms="x"):
    return pytest.param(type, settings, bottoms, blobs, expected, id=f"{type} {settings}")


CASES = [
    case(
        "Convolution",
        f"convolution_param {{ {CONV} dilation: 2 }}",
        lambda: ort("Conv", X, W, B, **WINDOW, dilations=[2, 2]),
        W,
        B,
    ),
    case(
        "Deconvolution",
        f"convolution_param {{ {CONV} bias_term: false }}",
        lambda: ort("ConvTranspose", X, UP, **WINDOW),
        UP,
    ),
    case(
        "ConvolutionDepthwise",
        "convolution_param { num_output: 4 kernel_size: 3 }",
        lambda: ort("Conv", X, PLANES, C, group=4),
        PLANES,
        C,
    ),
    case("DepthwiseConvolution", f"convolution_param {{ {CONV} }}", lambda: ort("Conv", X, W, B, **WINDOW), W, B),
    case("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", lambda: pooled("MaxPool", ceil_mode=1)),
    case("Pooling", "pooling_param { kernel_size: 3 stride: 2 round_mode: FLOOR }", lambda: pooled("MaxPool")),
    case("Pooling", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }", lambda: pooled("MaxPool")),
    case(
        "Pooling",
        "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 engine: CAFFE }",
        lambda: pooled("AveragePool", pads=[1] * 4, ceil_mode=1, count_include_pad=1),
    ),
    case("Pooling", "pooling_param { pool: AVE global_pooling: true }", lambda: X.mean((2, 3), keepdims=True)),
    case(
        "InnerProduct", "inner_product_param { num_output: 6 axis: 2 }", lambda: X.reshape(2, 4, 42) @ FC.T + B, FC, B
    ),
    case(
        "InnerProduct",
        "inner_product_param { num_output: 6 axis: -2 transpose: true bias_term: false }",
        lambda: X.reshape(2, 4, 42) @ FC.T,
        FC.T.copy(),
    ),
    case(
        "Embed",
        "embed_param { num_output: 42 input_dim: 6 bias_term: false }",
        lambda: FC[None, [2, 0, 5]],
        FC,
        bottoms="ids",
    ),
    case(
        "BatchNorm",
        "batch_norm_param { eps: 0.1 }",
        lambda: (X - CHANNEL / 8) / np.sqrt(SPREAD / 8 + 0.1),
        C,
        V,
        np.float32([8]),
    ),
    case("BatchNorm", "batch_norm_param { eps: 0.25 }", lambda: X * 2, C, V, np.float32([0])),
    case("BatchNorm", "batch_norm_param { use_global_stats: false }", lambda: standardized((0, 2, 3), inside=1e-5)),
    case("Scale", "scale_param { bias_term: true }", lambda: X * CHANNEL + SPREAD, C, V),
    case("Scale", "scale_param { axis: 2 num_axes: -1 }", lambda: X * P[0, 0], P[0, 0]),
    case(
        "Scale",
        "scale_param { axis: 0 bias_term: true }",
        lambda: (X + 1) * ROWS[..., None, None],
        ROWS,
        bottoms="x rows",
    ),
    case("Bias", "bias_param { num_axes: 0 }", lambda: X + 2, np.float32(2)),
    case("Bias", "bias_param { axis: 0 }", lambda: X + ROWS[..., None, None], bottoms="x rows"),
    case("LRN", "lrn_param { local_size: 3 k: 2 }", lambda: ort("LRN", X, size=3, alpha=1.0, beta=0.75, bias=2.0)),
    case(
        "LRN",
        "lrn_param { local_size: 3 k: 2 norm_region: WITHIN_CHANNEL }",
        lambda: X / (1 + squares_nearby()) ** 0.75,
    ),
    case("MVN", "mvn_param { across_channels: true eps: 0.5 }", lambda: standardized((1, 2, 3), outside=0.5)),
    case("Normalize", "", lambda: 3 * X / np.sqrt((X * X).sum((1, 2, 3), keepdims=True)), np.float32(3)),
    case(
        "Normalize",
        "norm_param { across_spatial: false channel_shared: false eps: 0.5 scale_filler { value: 20 } }",
        lambda: CHANNEL * X / np.sqrt((X * X).sum(1, keepdims=True) + 0.5),
        C,
    ),
    case("Eltwise", "eltwise_param { coeff: [1, -2, 0.5] }", lambda: 1.5 * X - 2 * P, bottoms="x p x"),
    case("Eltwise", "eltwise_param { operation: PROD }", lambda: X * P, bottoms="x p"),
    case("Eltwise", "eltwise_param { operation: MAX }", lambda: np.maximum(X, P), bottoms="x p"),
    case("Reduction", "reduction_param { operation: ASUM axis: 2 coeff: 2 }", lambda: 2 * abs(X).sum((2, 3))),
    case("Reduction", "reduction_param { operation: SUMSQ }", lambda: np.asarray((X * X).sum())),
    case("ArgMax", "argmax_param { axis: 1 }", lambda: np.float32(X.argmax(1, keepdims=True))),
    case(
        "ArgMax",
        "argmax_param { out_max_val: true }",
        lambda: np.float32([[row.argmax(), row.max()] for row in X]).reshape(2, 2, 1, 1),
    ),
    case("Softmax", "softmax_param { axis: 2 }", lambda: ort("Softmax", X, axis=2)),
    case("SoftmaxWithLoss", "loss_param { ignore_label: 255 }", lambda: ort("Softmax", X, axis=1), bottoms="x small"),
    case("ReLU", "relu_param { negative_slope: 0.1 }", lambda: ort("LeakyRelu", X, alpha=0.1)),
    case("ReLU6", "", lambda: X.clip(0, 6)),
    case("PReLU", "", lambda: np.where(X < 0, X * CHANNEL, X), C),
    case("PReLU", "prelu_param { channel_shared: true }", lambda: np.where(X < 0, X * 2, X), np.float32([2])),
    case("ELU", "elu_param { alpha: 0.5 }", lambda: ort("Elu", X, alpha=0.5)),
    case("Swish", "swish_param { beta: 2 }", lambda: X / (1 + np.exp(-2 * X))),
    case("Clip", "clip_param { min: -0.5 max: 1 }", lambda: X.clip(-0.5, 1)),
    case("Threshold", "threshold_param { threshold: 0.2 }", lambda: np.float32(X > 0.2)),
    case("Power", "power_param { power: 3 scale: 2 shift: -1 }", lambda: (2 * X - 1) ** 3),
    case("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }", lambda: 2 ** (0.5 * X + 1)),
    case("Log", "log_param { base: 10 scale: 2 shift: 1 }", lambda: np.log10(2 * P + 1), bottoms="p"),
    case("Sigmoid", "", lambda: ort("Sigmoid", X)),
    case("TanH", "", lambda: np.tanh(X)),
    case("AbsVal", "", lambda: abs(X)),
    case("BNLL", "", lambda: np.log1p(np.exp(X))),
    case("Dropout", "dropout_param { dropout_ratio: 0.5 }", lambda: X),
    case("Split", "", lambda: X),
    case("Slice", "", lambda: X),
    case("Concat", "concat_param { concat_dim: 0 }", lambda: np.concatenate([X, P]), bottoms="x p"),
    case("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 2 } axis: 1 }", lambda: X.reshape(2, 4, 21, 2)),
    case("Reshape", "reshape_param { shape { dim: 1 } axis: -1 num_axes: 0 }", lambda: X[..., None]),
    case("Flatten", "flatten_param { end_axis: 2 }", lambda: X.reshape(2, 28, 6)),
    case("Permute", "permute_param { order: [0, 3] }", lambda: X.transpose(0, 3, 1, 2)),
    case("Crop", "crop_param { offset: 2 }", lambda: X[:, :, 2:5, 2:6], bottoms="x small"),
    case("Crop", "crop_param { axis: 1 offset: [3, 0, 1] }", lambda: X[:, 3:, :3, 1:5], bottoms="x small"),
    case("Tile", "tile_param { tiles: 2 axis: -2 }", lambda: np.tile(X, (1, 1, 2, 1))),
    case("Parameter", "parameter_param { shape { dim: 4 } }", lambda: C, C, bottoms=""),
]


@pytest.mark.parametrize(("type", "settings", "bottoms", "blobs", "expected"), CASES)
def test_layer(type, settings, bottoms, blobs, expected, tmp_path):
    path = save_caffe(tmp_path, layer(type, settings, bottoms), FEEDS, {"y": blobs})
    assert_outputs_close(run(path, FEEDS), {"y": expected()})


def test_every_layer_has_a_case():
    in_test_caffe_ssd = {"DetectionOutput", "PriorBox"}
    assert {case.values[0] for case in CASES} | in_test_caffe_ssd == set(LAYERS)


def test_unpadded_pooling_keeps_a_window_beyond_the_input(tmp_path):
    path = save_caffe(tmp_path, layer("Pooling", "pooling_param { kernel_size: 1 stride: 2 }"), {"x": X})
    y = run(path, FEEDS)["y"]
    np.testing.assert_array_equal(y[..., :3], X[:, :, ::2, ::2])
    np.testing.assert_array_equal(y[..., 3:], np.full((2, 4, 4, 1), np.finfo(np.float32).min))


def test_outputs_are_the_tops_that_nothing_reads_at_inference(tmp_path):
    layers = [
        layer("Slice", "slice_param { slice_point: 1 slice_point: 3 }", "x", "a/1 b-2 3"),
        layer("ReLU", "", "a/1", "a/1", name="in place"),
        layer("AbsVal", "include { phase: TRAIN }", "b-2", "b-2"),
        layer("TanH", "exclude { phase: TEST }", "b-2", "b-2"),
        layer("Sigmoid", 'include { stage: "extra" }', "b-2", "b-2"),
        layer("Power", "power_param { scale: 2 } include { phase: TRAIN } include { max_level: 0 }", "b-2", "b-2"),
        layer("Accuracy", "accuracy_param { top_k: 5 }", "b-2 rows", "accuracy"),
        layer("Silence", "", "3", "", name="silence"),
    ]
    path = save_caffe(tmp_path, "".join(layers), FEEDS)
    assert [port.name for port in open_model(path).inputs] == ["x"]
    assert_outputs_close(run(path, FEEDS), {"a/1": np.maximum(X[:, :1], 0), "b-2": 2 * X[:, 1:3]})


def test_named_parameters_are_shared(tmp_path):
    tied = 'param { name: "tied" lr_mult: 1 } scale_param { filler { type: "constant" value: 1 } }'
    path = save_caffe(tmp_path, layer("Scale", tied, "x", "a") + layer("Scale", tied, "a"), {"x": X}, {"a": [C]})
    assert_close(run(path, FEEDS)["y"], X * CHANNEL * CHANNEL)


def test_v1_layers_with_legacy_blobs(tmp_path):
    def legacy(array):
        extents = (1,) * (4 - array.ndim) + array.shape
        return proto(*enumerate(extents, 1), *((5, float(value)) for value in array.flat))  # Not packed.

    w = rand(6, 4)
    text = """input: 'rows' input_dim: [2, 4, 1, 1]
        layers: { name: 'fc' type: INNER_PRODUCT bottom: 'rows' top: 'y' blobs_lr: 1
            inner_product_param { num_output: 6 } }
        layers { name: 'relu' type: RELU bottom: 'y' top: 'y' }"""
    fc = proto((4, "fc"), (5, 14), (2, "rows"), (3, "y"), (6, legacy(w)), (6, legacy(B)), (17, proto((1, 6))))
    relu = proto((4, "relu"), (5, 18), (2, "y"), (3, "y"))
    model = write(tmp_path / "net.caffemodel", proto((3, "rows"), (2, fc), (2, relu)))
    for path in (write(tmp_path / "net.prototxt", text), model):
        assert_close(run(path, {"rows": ROWS[..., None, None]})["y"], np.maximum(ROWS @ w.T + B, 0))


def snapshot(pool=1, *extra):
    """A training net as Caffe saves it."""

    def saved(name, type, bottoms, tops, *fields):
        wires = [(3, bottom) for bottom in bottoms.split()] + [(4, top) for top in tops.split()]
        return 100, proto((1, name), (2, type), *wires, (10, 0), *fields)

    window = proto((1, 6), (5, 2), (4, 3), (4, 2), (7, proto((1, "xavier"))))
    return proto(
        (1, "net"),
        saved("feed", "Data", "", "x label", (8, proto((1, 0))), (100, proto((1, 0.5))), (107, proto((1, "lmdb")))),
        saved("label_feed_1_split", "Split", "label", "label_feed_1_split_0 label_feed_1_split_1"),
        saved("conv", "Convolution", "x", "c", (106, window), (7, blob(W)), (7, blob(B)), (999, 7), *extra),
        saved("pool", "Pooling", "c", "p", (121, proto((1, pool), (12, 1)))),
        saved("p_pool_0_split", "Split", "p", "p_pool_0_split_0 p_pool_0_split_1"),
        saved("accuracy", "Accuracy", "p_pool_0_split_0 label_feed_1_split_0", "accuracy"),
        saved("loss", "SoftmaxWithLoss", "p_pool_0_split_1 label_feed_1_split_1", "loss", (125, proto((2, -3)))),
    )


@pytest.mark.parametrize("name", ["net.caffemodel", "snapshot_iter_100"])
def test_a_caffemodel_alone(name, tmp_path):
    path = write(tmp_path / name, snapshot())
    assert [(port.name, port.shape) for port in open_model(path).inputs] == [("x", None)]
    logits = ort("Conv", X, W, B, group=2).mean((2, 3), keepdims=True)
    assert_outputs_close(run(path, FEEDS), {"loss": ort("Softmax", logits, axis=1)})


def test_a_caffemodel_is_not_guessed_at(tmp_path):
    assert "attribute 'pool': it must be one of MAX, AVE" in refusal(write(tmp_path / "a.caffemodel", snapshot(7)))
    assert "only for training" in refusal(write(tmp_path / "b.caffemodel", snapshot(1, (8, proto((1, 0))))))


def test_hdf5_weights(tmp_path):
    h5py = pytest.importorskip("h5py")
    path = save_caffe(tmp_path, layer("Scale", "scale_param { bias_term: true }", name="block/scale"), {"x": X})
    with h5py.File(tmp_path / "net.caffemodel.h5", "w") as file:
        file.update({"data/block/scale/0": C, "data/block/scale/1": V})
    assert_close(run(path, FEEDS)["y"], X * CHANNEL + SPREAD)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Scale", name="lost"), "layer 'lost' (Scale): weight 'lost[0]': it is missing from"),
        (layer("Scale"), "it takes 1 blob(s), but 2 are stored"),
        (
            layer("Pooling", "pooling_param { kernel_size: 2 strid: 2 }"),
            'line 7: Message type "pooling_param" has no field named "strid"',
        ),
        (layer("ReLU", "rellu_param { negative_slope: 1 }"), "attribute 'rellu_param': it is not supported"),
        (layer("Pooling", "pooling_param { kernel_size: 2 pool: STOCHASTIC }"), "must be one of MAX, AVE"),
        (layer("Pooling", "pooling_param { kernel_size: 2 kernel_h: 2 }"), "kernel is given both ways"),
        (layer("Eltwise", bottoms="x x", tops="y z"), "it gives 1 output(s), not 2"),
        ("layers { name: 'old' }", "mixes 'layer' with the older 'layers'"),
    ],
)
def test_bad_layers_are_refused(text, message, tmp_path):
    assert message in refusal(save_caffe(tmp_path, text, {"x": X}, {"y": [C, V]}))


def test_v0_layers_are_refused(tmp_path):
    text = "input: 'x' layers { layer { name: 'conv' type: 'conv' } bottom: 'x' top: 'y' }"
    assert "V0" in refusal(write(tmp_path / "old.prototxt", text))


@pytest.mark.skipif(not shutil.which("protoc"), reason="protoc is not installed")
def test_the_compiled_schema_is_up_to_date(tmp_path):
    source, compiled = Path(__file__).parents[2] / "schemas", Path(schema.__file__).with_suffix(".binpb")
    subprocess.run(["protoc", f"-I{source}", f"-o{tmp_path / 'new'}", "caffe.proto"], check=True)
    assert (tmp_path / "new").read_bytes() == compiled.read_bytes(), "run `make schemas`"
