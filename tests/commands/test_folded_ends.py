"""--image, --mean, --scale and --argmax, against NumPy around onnxruntime."""

import numpy as np
import pytest

import nncompiler
from tests.commands.samples import classifier, floats, one_layer
from tests.compiled import compile_model, run_bundle
from tests.onnx_models import assert_close, make_model, node, run_onnxruntime

MEAN, SCALE = np.float32([124, 116, 104]), np.float32([1 / 58, 1 / 40, 1 / 70])


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"target": "nvidia-hopper"}], ids=str)
def test_bytes_are_normalised_before_they_are_padded(options, tmp_path):
    model, images = classifier(batch="n"), pixels(3, 6, 8, 3)
    bundle = compile_model(model, tmp_path, batch=2, image="x", mean=MEAN, scale=SCALE, **options)
    assert nncompiler.load(bundle).inputs == (("x", ("n", 6, 8, 3), np.uint8),)
    expected = run_onnxruntime(model, {"x": ((images - MEAN) * SCALE).transpose(0, 3, 1, 2)})["y"]
    assert_close(run_bundle(bundle, {"x": images})["y"], expected)


def test_a_channels_last_model_keeps_its_axes_and_its_other_inputs(tmp_path):
    feeds = {"bias": floats(1, 5, 6, 3), "x": pixels(1, 5, 6, 3)}
    model = make_model([node("Add", "x bias", "y")], dict.fromkeys(feeds, feeds["bias"]))
    bundle = compile_model(model, tmp_path, image="x", mean=MEAN)
    assert_close(nncompiler.load(bundle)(*feeds.values()), feeds["x"] - MEAN + feeds["bias"])


def test_argmax_takes_the_first_maximum_or_nan(tmp_path):
    x = np.float32([[1, 7, 7, 2], [-3, -2, -np.inf, -1], [5, 9, np.nan, np.nan]])
    loaded = nncompiler.load(compile_model(one_layer("Identity", x, batch="n"), tmp_path, batch=3, argmax="y"))
    assert loaded.outputs == (("y", (None,), np.int64),)
    assert_close(loaded(x), x.argmax(axis=1))


@pytest.mark.parametrize("axis", [1, -1])
def test_argmax_along_a_named_axis(axis, tmp_path):
    x = floats(2, 3, 4, 5)
    bundle = compile_model(one_layer("Neg", x), tmp_path, argmax={"y": axis})
    assert_close(nncompiler.load(bundle)(x), x.argmin(axis=axis))


@pytest.mark.parametrize(
    ("x", "options", "cause"),
    [
        (floats(1, 3, 6, 8), {"image": "z"}, "the model's inputs are ['x']"),
        (floats(1, 3, 6), {"image": "x"}, "four dimensions"),
        (np.ones((1, 3, 6, 8), np.int32), {"image": "x"}, "floating point"),
        (floats(1, 1, 6, 8), {"image": "x", "mean": MEAN}, "--mean has 3 values, and the input has 1 channel"),
        (floats(1, 5), {"argmax": "z"}, "the model's outputs are ['y']"),
        (floats(1, 3, 6, 8), {"argmax": "y"}, "--argmax y=AXIS"),
        (floats(1, 5), {"argmax": {"y": 2}}, "out of range"),
        (floats(2, 5), {"argmax": {"y": 0}, "batch": 4}, "across the rows"),
    ],
)
def test_refusals(x, options, cause, tmp_path):
    with pytest.raises(nncompiler.CompileError) as caught:
        compile_model(one_layer("Neg", x), tmp_path, **options)
    assert cause in str(caught.value)
