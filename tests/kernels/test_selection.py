"""The kernels that sort and suppress, in each of their forms, against onnxruntime."""

import numpy as np
import pytest

from tests.compiled import compile_model, run_bundle, run_compiled
from tests.onnx_models import assert_outputs_close, make_model, node, run_interpreter, run_onnxruntime, save

TARGETS = ("auto", "nvidia", "generic")  # One vector, a team with local memory, and neither.


def suppression(count, classes, *, centred=0, most=2**63 - 1, batch=2):
    """Boxes and scores lie on coarse grids, so that scores tie and overlaps meet the threshold exactly."""
    random = np.random.default_rng(count)
    starts, sizes = random.integers(0, 24, (batch, count, 2)), random.integers(-1, 9, (batch, count, 2))
    feeds = {
        "boxes": np.concatenate([starts, sizes if centred else starts + sizes], -1).astype(np.float32),
        "scores": random.integers(-20, 20, (batch, classes, count)).astype(np.float32),
        "overlap": np.float32([1 / 3]),
        "bar": np.float32([-12]),
    }
    nodes = [node("NonMaxSuppression", "boxes scores most overlap bar", "y", center_point_box=centred)]
    return make_model(nodes, feeds, weights={"most": np.int64([most])}), feeds


@pytest.mark.parametrize("target", TARGETS)
def test_suppression(target, tmp_path):
    model, feeds = suppression(333, 3, centred=target == "generic")
    bundle = compile_model(model, tmp_path, target=target)
    for overlap, bar in ((1 / 3, -12), (0.2, 15), (0, -np.inf), (0.6, -99), (1, 0), (0.5, 99)):
        feeds |= {"overlap": np.float32([overlap]), "bar": np.float32([bar])}
        expected = run_onnxruntime(model, feeds)
        assert_outputs_close(run_bundle(bundle, feeds), expected)
        assert_outputs_close(run_interpreter(tmp_path / "model.onnx", feeds), expected)


@pytest.mark.parametrize(("count", "most"), [(1, 5), (40, 3), (40, 0), (40, -1), (0, 5)])
def test_the_limit_on_each_class(count, most, tmp_path):
    model, feeds = suppression(count, 2, most=most)
    expected = run_onnxruntime(model, feeds)
    assert_outputs_close(run_interpreter(save(model, tmp_path), feeds), expected)
    if most in (3, 0):
        assert_outputs_close(run_compiled(model, feeds, tmp_path), expected)


def test_suppression_picks_minus_infinity_and_never_nan(tmp_path):
    feeds = {
        "boxes": np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [2, 2, 3, 3], [2, np.nan, 3, 3], [4, 4, 5, 5]]]),
        "scores": np.float32([[[-np.inf, np.nan, 2, 1, np.inf]]]),
        "most": np.int64([9]),
    }
    model = make_model([node("NonMaxSuppression", "boxes scores most", "y")], feeds)
    bundle = compile_model(model, tmp_path)
    assert run_bundle(bundle, feeds)["y"][:, 2].tolist() == [4, 2, 3, 0]
    assert run_bundle(bundle, feeds | {"most": np.int64([2])})["y"][:, 2].tolist() == [4, 2]


@pytest.mark.parametrize(
    ("shape", "axis", "k", "largest"), [((40_000,), 0, 1000, 1), ((20_001,), 0, 20_001, 0), ((300, 3), 0, 7, 1)]
)
def test_top_k_with_a_heap_for_each_thread(shape, axis, k, largest, tmp_path):
    feeds = {"x": np.random.default_rng(0).integers(-500, 500, shape).astype(np.float32)}
    model = make_model([node("TopK", "x k", "y z", axis=axis, largest=largest)], feeds, "yz", {"k": np.int64([k])})
    assert_outputs_close(run_compiled(model, feeds, tmp_path, target="cpu-avx2"), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", ["auto", "nvidia"])
def test_non_zero_of_a_long_tensor(target, tmp_path):
    feeds = {"x": np.random.default_rng(0).random((7, 3, 1001)) < 0.3}
    model = make_model([node("NonZero", "x", "y")], feeds)
    assert_outputs_close(run_compiled(model, feeds, tmp_path, target=target), run_onnxruntime(model, feeds))
