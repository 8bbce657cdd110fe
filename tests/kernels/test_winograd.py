"""Winograd on the data that users have: an output must not feel a pixel that lies outside its window."""

import numpy as np
import pytest

from tests.compiled import TARGETS, compile_model, launches, run_bundle
from tests.kernels.contractions import force, normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime


def uses_winograd(bundle):
    return any(launch["algorithm"] == "winograd" for launch in launches(bundle))


def assert_each_pixel_close(actual, expected):
    """Beside its own size, so that a pixel whose window is all zeros must be zero."""
    errors, sizes = (np.linalg.norm(np.float64(x), axis=1) for x in (actual - expected, expected))
    assert np.all(errors <= 1e-4 * sizes), f"{np.count_nonzero(errors > 1e-4 * sizes)} pixels are off"


def rasters(random, channels):
    """One sample for each kind of trouble."""
    x = normal(random, 6, channels, 19, 22)
    spots = random.random(x.shape[2:]) < 0.02
    x[0][:, spots] = 1e30
    x[1, channels - 1][spots] = -9999
    x[2, :, 3:12, 6:15] = 0
    x[3, :, :, 9:] *= 1e-6
    x[4] = np.where(spots, x[4], 0)
    x[5, 0, 18, 21], x[5, 1, 0, 0] = 1e12, 1e12
    return x


@pytest.mark.parametrize(
    ("op", "kernel", "outputs", "channels", "target"),
    [
        ("Conv", 3, 4, 24, TARGETS[0]),
        ("Conv", 3, 4, 24, TARGETS[1]),
        ("Conv", 3, 2, 5, TARGETS[2]),
        ("Conv", 5, 2, 12, TARGETS[3]),
        ("ConvTranspose", 3, 4, 16, TARGETS[0]),
    ],
)
def test_fill_values_holes_and_faint_regions(op, kernel, outputs, channels, target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    feeds, w = {"x": rasters(random, channels)}, normal(random, 16, channels, kernel, kernel)
    weights = {"w": w if op == "Conv" else w.swapaxes(0, 1)}
    model = make_model([node(op, "x w", "y", pads=[1, 2, 0, 1])], feeds, weights=weights)
    force(monkeypatch, random, lambda found: found.name == "winograd" and found.outputs == outputs)
    actual = run_bundle(compile_model(model, tmp_path, target=target), feeds)
    assert_each_pixel_close(actual["y"], run_onnxruntime(model, feeds)["y"])


@pytest.mark.parametrize(
    ("dilations", "pads", "outputs"),
    [
        ([2, 3], [2, 3, 2, 3], 4),
        pytest.param([4, 1], [8, 0, 0, 1], 2, marks=pytest.mark.sweep),
        pytest.param([12, 11], [12, 11, 12, 22], 2, marks=pytest.mark.sweep),
        pytest.param([18, 5], [18, 0, 18, 0], 4, marks=pytest.mark.sweep),
    ],
)
def test_each_phase_of_a_dilated_convolution_is_an_image(dilations, pads, outputs, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    feeds, weights = {"x": rasters(random, 8)}, {"w": normal(random, 16, 8, 3, 3)}
    model = make_model([node("Conv", "x w", "y", pads=pads, dilations=dilations)], feeds, weights=weights)
    force(monkeypatch, random, lambda found: found.name == "winograd" and found.outputs == outputs)
    bundle = compile_model(model, tmp_path, target="cpu-avx2")
    assert uses_winograd(bundle)
    assert_each_pixel_close(run_bundle(bundle, feeds)["y"], run_onnxruntime(model, feeds)["y"])


def test_a_pool_in_the_convolution_sees_the_tiles_that_were_computed_again(tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": rasters(random, 16)}
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("MaxPool", "c", "y", kernel_shape=[2, 2], strides=[2, 2])]
    model = make_model(nodes, feeds, weights={"w": normal(random, 32, 16, 3, 3)})
    bundle = compile_model(model, tmp_path, conv="winograd")
    assert {launch["algorithm"] for launch in launches(bundle)} == {"winograd"}
    assert_each_pixel_close(run_bundle(bundle, feeds)["y"], run_onnxruntime(model, feeds)["y"])


def test_a_channel_in_large_units_does_not_hide_a_fill_value_in_another(tmp_path):
    random = np.random.default_rng(0)
    feeds, w = {"x": rasters(random, 8)[1:2]}, normal(random, 16, 8, 3, 3)
    feeds["x"][:, 0] *= 1e6
    w[:, 0] /= 1e6
    model = make_model([node("Conv", "x w", "y")], feeds, weights={"w": w})
    bundle = compile_model(model, tmp_path, conv="winograd")
    assert uses_winograd(bundle)
    assert_each_pixel_close(run_bundle(bundle, feeds)["y"], run_onnxruntime(model, feeds)["y"])


MASKS = {
    "causal": (np.arange(9).reshape(3, 3) < 4, False),
    "diagonal": (np.eye(16)[..., None, None], False),
    "pruned channels": (np.arange(16)[:, None, None] % 4 == 0, True),
    "pruned weights": (np.random.default_rng(0).random((16, 16, 3, 3)) < 0.5, True),
}


@pytest.mark.parametrize("name", MASKS)
def test_filters_that_ignore_part_of_their_window(name, tmp_path):
    random, (mask, is_safe) = np.random.default_rng(0), MASKS[name]
    feeds, weights = {"x": rasters(random, 16)[:2]}, {"w": np.float32(normal(random, 16, 16, 3, 3) * mask)}
    model = make_model([node("Conv", "x w", "y")], feeds, weights=weights)
    bundle = compile_model(model, tmp_path, conv="winograd")
    assert uses_winograd(bundle) == is_safe
    assert_each_pixel_close(run_bundle(bundle, feeds)["y"], run_onnxruntime(model, feeds)["y"])


@pytest.mark.parametrize(
    "steps",
    [
        ["Sqrt c y"],
        ["Add c tiny d", "Log d y"],
        ["Add c tiny d", "Div c d y"],
        ["Mul c quarter d", "Relu d e", "Floor e y"],
        ["Neg c d", "Abs d e", "Greater e many y"],
    ],
    ids=lambda steps: steps[-1].split()[0],
)
def test_what_would_magnify_an_error_gets_a_plain_sum(steps, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": np.float32(random.random((1, 16, 20, 20)) < 0.01)}
    weights = {"w": np.ones((16, 16, 3, 3), "f"), "tiny": np.float32(1e-8)}
    weights |= {"quarter": np.float32(0.25), "many": np.float32(2)}
    nodes = [node(op, names[:-1], names[-1:]) for op, *names in map(str.split, ["Conv x w c", *steps])]
    model = make_model(nodes, feeds, weights=weights)
    bundle = compile_model(model, tmp_path, conv="winograd")
    assert not uses_winograd(bundle)
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=1e-6)
