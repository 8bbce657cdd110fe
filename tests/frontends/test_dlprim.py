"""DLPrimitives' operators against onnxruntime and NumPy, and its rules for names and storage."""

import numpy as np
import pytest

from nncompiler.frontends.dlprim.operators import OPERATORS
from nncompiler.frontends.dlprim.syntax import parse
from nncompiler.ir import CompileError
from tests.frontends.formats import dlpw, operator, ort, positive, rand, refusal, run, save_dlprim, write
from tests.onnx_models import assert_close

X, ROW, LOGITS = rand(2, 4, 7, 6), rand(6), rand(3, 5)
FEEDS = {"x": X, "row": ROW, "logits": LOGITS, "label": np.int32([4, 0, 2]), "target": rand(3, 5, seed=1)}
W, B, FC = rand(6, 2, 3, 2), rand(6), rand(6, 168)
UP = rand(4, 3, 3, 2)
NORM = [rand(4), positive(4, seed=1), rand(4, seed=2), rand(4, seed=3)]
PICKED = LOGITS[[0, 1, 2], [4, 0, 2]]


def resized(mode, transform, **size):
    scales, sizes = (
        np.array(size[key], dtype) if key in size else None for key, dtype in (("scales", "f"), ("sizes", "q"))
    )
    return ort(
        "Resize", X, None, scales, sizes, mode=mode, coordinate_transformation_mode=transform, nearest_mode="floor"
    )


def pooled(op_type, **attributes):
    return ort(op_type, X, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], **attributes)


WINDOW = {"kernel": [3, 2], "stride": 2, "pad": 1}
CONV = {"channels_out": 6, "groups": 2, **WINDOW}

# Each case is an operator, its parameters, and its result.
CASES = [
    (
        operator("Convolution2D", **CONV, dilate=[2, 1], activation="relu6", channels_in=4.0, fwd_algo="gemm"),
        [W * 3, B],
        lambda: ort("Conv", X, W * 3, B, group=2, strides=[2, 2], pads=[1] * 4, dilations=[2, 1]).clip(0, 6),
    ),
    (
        operator("TransposedConvolution2D", **CONV, output_pad=[1, 0], bias=False),
        [UP],
        lambda: ort("ConvTranspose", X, UP, group=2, strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]),
    ),
    (operator("InnerProduct", outputs=6, activation="tanh"), [FC, B], lambda: np.tanh(X.reshape(2, -1) @ FC.T + B)),
    (operator("BatchNorm", eps=0.1), NORM, lambda: ort("BatchNormalization", X, *NORM[2:], *NORM[:2], epsilon=0.1)),
    (
        operator("BatchNorm", affine=False),
        NORM[:2],
        lambda: (X - NORM[0][:, None, None]) / np.sqrt(NORM[1][:, None, None] + 1e-5),
    ),
    (operator("Pooling2D", kernel=2), [], lambda: ort("MaxPool", X, kernel_shape=[2, 2])),
    (operator("Pooling2D", **WINDOW, ceil_mode=True), [], lambda: pooled("MaxPool", ceil_mode=1)),
    (operator("Pooling2D", **WINDOW, mode="avg", count_include_pad=0), [], lambda: pooled("AveragePool")),
    (
        operator("Pooling2D", kernel=3, stride=2, pad=1, mode="avg", count_include_pad=True, ceil_mode=True),
        [],
        lambda: ort(
            "AveragePool", X, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, count_include_pad=1, ceil_mode=1
        ),
    ),
    (operator("GlobalPooling"), [], lambda: X.max((2, 3), keepdims=True)),
    (operator("GlobalPooling", mode="avg"), [], lambda: X.mean((2, 3), keepdims=True)),
    (operator("Elementwise", "x row", coef1=2, coef2=-0.5), [], lambda: 2 * X - 0.5 * ROW),
    (operator("Elementwise", "x row", operation="prod", activation="relu"), [], lambda: np.maximum(X * ROW, 0)),
    (operator("Elementwise", "x row", operation="max", coef1=-1), [], lambda: np.maximum(-X, ROW)),
    (operator("Activation", activation="sigmoid"), [], lambda: ort("Sigmoid", X)),
    (operator("Abs"), [], lambda: abs(X)),
    (operator("Flatten"), [], lambda: X.reshape(2, -1)),
    (operator("Softmax", "logits"), [], lambda: ort("Softmax", LOGITS)),
    (operator("Softmax", "logits", log=True), [], lambda: ort("LogSoftmax", LOGITS)),
    (operator("Hardtanh", max_val=0.5), [], lambda: X.clip(-1, 0.5)),
    (operator("Threshold", threshold=0.3), [], lambda: np.float32(X > 0.3)),
    (operator("Concat", "x x", dim=2), [], lambda: np.concatenate([X, X], 2)),
    (operator("Slice", begin=1), [], lambda: X[:, 1:]),
    (operator("Slice", dim=3, end=2), [], lambda: X[..., :2]),
    (operator("Reshape", dims=[0, -1, 3]), [], lambda: X.reshape(2, -1, 3)),
    (operator("Squeeze"), [], lambda: X),
    (operator("Reduction", keep_dim=False), [], lambda: X.sum().reshape(1)),
    (
        operator("Reduction", method="mean", start_axis=-2, output_scale=3),
        [],
        lambda: 3 * X.mean((2, 3), keepdims=True),
    ),
    (operator("Reduction", method="sumsq", dims=[1], keep_dim=False), [], lambda: (X * X).sum(1)),
    (operator("Reduction", method="abssum", dims=[0, -1]), [], lambda: abs(X).sum((0, 3), keepdims=True)),
    (
        operator("Interpolation", method="nearest", scale_y=1.5, scale_x=2),
        [],
        lambda: resized("nearest", "asymmetric", scales=[1, 1, 1.5, 2]),
    ),
    (
        operator("Interpolation", method="nearest-exact", out_h=2, out_w=4),
        [],
        lambda: X[:, :, [1, 5]][..., [0, 2, 3, 5]],
    ),
    (
        operator("Interpolation", method="bilinear", scale_y=1.5, scale_x=0.5),
        [],
        lambda: resized("linear", "half_pixel", scales=[1, 1, 1.5, 0.5]),
    ),
    (
        operator("Interpolation", method="bilinear", out_h=9, out_w=4, align_corners=True),
        [],
        lambda: resized("linear", "align_corners", sizes=[2, 4, 9, 4]),
    ),
    (operator("Parameter", "", shape=[6], dtype="float"), [B], lambda: B),
    (operator("NLLLoss", "logits label", reduce="none"), [], lambda: -PICKED),
    (operator("NLLLoss", "logits label", reduce="sum"), [], lambda: -PICKED.sum(keepdims=True)),
    (
        operator("SoftmaxWithLoss", "logits label"),
        [],
        lambda: ort("SoftmaxCrossEntropyLoss", LOGITS, FEEDS["label"]).reshape(1),
    ),
    (operator("MSELoss", "logits target"), [], lambda: np.square(LOGITS - FEEDS["target"]).mean().reshape(1)),
]


@pytest.mark.parametrize(("entry", "parameters", "expected"), CASES, ids=[case[0]["type"] for case in CASES])
def test_operator(entry, parameters, expected, tmp_path, caplog):
    weights = {f"y.{position}": array for position, array in enumerate(parameters)}
    assert_close(run(save_dlprim(tmp_path, [entry], FEEDS, weights=weights), FEEDS)["y"], expected())
    assert not caplog.records


def test_every_operator_has_a_case():
    assert {entry["type"] for entry, _, _ in CASES} == set(OPERATORS)


def test_a_write_in_place_reaches_every_view_but_no_earlier_reader(tmp_path):
    operators = [
        operator("Hardtanh", "x", "a"),
        operator("Flatten", "a", "flat"),
        operator("Reshape", "flat", "rows", dims=[-1, 6]),
        operator("Abs", "a", "early"),
        operator("Activation", "rows", "rows", name="relu", activation="relu"),
    ]
    outputs = run(save_dlprim(tmp_path, operators, {"x": X}, ["a", "flat", {"name": "early", "loss_weight": 1}]), FEEDS)
    assert_close(outputs["a"], X.clip(0, 1))
    assert_close(outputs["flat"], X.clip(0, 1).reshape(2, -1))
    assert_close(outputs["early"], abs(X.clip(-1, 1)))


def shared_network(folder):
    operators = [
        operator("InnerProduct", "logits", "a", outputs=5, params=["tied/w", "auto"]),
        operator("InnerProduct", "a", "y", outputs=5, params=["tied/w"], bias=False),
    ]
    w, b = rand(5, 5), rand(5)
    return save_dlprim(folder, operators, {"logits": LOGITS}), {"tied/w": w, "a.1": b}, (LOGITS @ w.T + b) @ w.T


def test_parameters_are_named_and_shared(tmp_path):
    path, weights, expected = shared_network(tmp_path)
    write(tmp_path / "net.dlp", dlpw({"unused": B, **weights}))
    assert_close(run(path, FEEDS)["y"], expected)
    write(tmp_path / "net.dlp", dlpw({"tied/w": weights["tied/w"]}))
    assert "layer 'a' (InnerProduct): weight 'a.1': it is missing from" in refusal(path)


def test_hdf5_weights(tmp_path):
    h5py = pytest.importorskip("h5py")
    path, weights, expected = shared_network(tmp_path)
    with h5py.File(tmp_path / "net.h5", "w") as file:
        file.update(weights)
    assert_close(run(path, FEEDS)["y"], expected)


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_hdf5_weights_cannot_lead_to_another_file(kind, tmp_path):
    h5py = pytest.importorskip("h5py")
    path, weights, _ = shared_network(tmp_path / "model")
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.update(weights)
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        if kind == "link":
            file["tied"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "tied")
        else:
            file.create_dataset("tied/w", (5, 5), "f", external=str(tmp_path / "other.h5"))
    assert "not followed" in refusal(path)


def test_options_that_dlprimitives_ignores_get_a_warning(tmp_path, caplog):
    entry = operator("Pooling2D", **WINDOW, mode="avg", count_include_pad=1, strides=3)
    assert_close(run(save_dlprim(tmp_path, [entry], {"x": X}), FEEDS)["y"], pooled("AveragePool"))
    assert "'count_include_pad'" in caplog.text and "unknown option 'strides'" in caplog.text


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (operator("Pooling2D"), "attribute 'kernel' is missing"),
        (operator("Pooling2D", kernel=2.5), "2.5 is not a 32-bit whole number"),
        (operator("Pooling2D", kernel=2, mode="min"), "must be one of max, avg"),
        (operator("Pooling2D", kernel=1 << 30), "the limit is 16,777,216"),
        (operator("BatchNorm", name="NaN", eps=float("nan")), "line 28: NaN is not allowed"),
        (operator("Abs", "x x"), "cannot take 2 input(s)"),
        (operator("Abs", "y"), "reads tensor 'y', which nothing before it defines"),
        (operator("Convolution2D", **CONV, channels_in=3), "channels_in is 3, but the input has 4"),
        (operator("Slice", end=-2), "not within an axis of 4"),
    ],
)
def test_bad_operators_are_refused(entry, message, tmp_path):
    assert message in refusal(save_dlprim(tmp_path, [entry], {"x": X}))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('[1, // "two" [\n 3, // Last.\n]', [1, 3]),
        (r'["a//b", "c,]", "\\", "\"//",]', ["a//b", "c,]", "\\", '"//']),
        (r'[2.0, 1e999, "\ud800"]', [2.0, np.inf, "\ud800"]),
        ('[/* "[ */ 1]', [1]),
    ],
)
def test_json_as_people_write_it(text, value):
    assert parse(f'// First.\n{{"key": {text},}} // No newline follows.') == {"key": value}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('// One.\n{"a": [1,\n], // Three.\n"b" 2}', "line 4: .* at column"),
        ('{"a": [1,,]}', "line 1: Expecting value"),
        ('{"a": 1, "a": 1}', "has the key 'a' twice"),
        ('{"a": ' + "1" * 5000 + "}", "too many digits"),
        ("[]", "must hold one JSON object"),
    ],
    ids=["line", "commas", "key", "digits", "array"],
)
def test_bad_json_is_refused(text, message):
    with pytest.raises(CompileError, match=message):
        parse(text)
