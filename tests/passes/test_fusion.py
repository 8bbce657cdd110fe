"""What is fused, counted in launches."""

import numpy as np
import pytest

from tests.compiled import compile_model, launches, run_bundle
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": RANDOM.standard_normal((8, 8, 3, 3), np.float32),
    "positive": RANDOM.random(8, np.float32) + 0.5,
    "border": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "flat": np.int64([2, -1]),
    "gain": RANDOM.standard_normal(6, np.float32),
}


def conv(x, y):
    return node("Conv", [x, "w"], y, pads=[1] * 4)


PATTERNS = {
    "conv, norm, residual and activation": (
        1,
        [
            *(conv("x", "c"), node("BatchNormalization", ["c", *["positive"] * 4], "n")),
            *(node("Add", "n x", "s"), node("Relu", "s", "y")),
        ],
    ),
    "an activation that reads twice": (1, [conv("x", "c"), node("Sigmoid", "c", "s"), node("Mul", "c s", "y")]),
    "views around a conv": (
        1,
        [
            *(node("Transpose", "x", "t", perm=[0, 1, 3, 2]), node("Pad", "t border", "p"), conv("p", "c")),
            *(node("Transpose", "c", "u", perm=[0, 2, 3, 1]), node("Reshape", "u flat", "y")),
        ],
    ),
    "a chain of views and arithmetic": (
        1,
        [node("Exp", "x", "e"), node("Transpose", "e", "t"), node("Neg", "t", "n"), node("Reshape", "n flat", "y")],
    ),
    "softmax": (1, [node("Softmax", "x", "y", axis=1)]),
    "layer norm and what follows": (1, [node("LayerNormalization", "x gain gain", "n"), node("Relu", "n", "y")]),
    "a join written in place": (2, [conv("x", "a"), conv("a", "b"), node("Concat", "a b", "y", axis=1)]),
}
HALVES = node("Split", "a", "first second", axis=1)
SPLITS = {
    "halves that are joined again": (
        2,
        [conv("x", "a"), HALVES, conv("a", "b"), node("Concat", "first second b", "y", axis=1)],
    ),
    "halves that change places": (1, [conv("x", "a"), HALVES, node("Concat", "second first", "y", axis=1)]),
    "a rotary embedding": (
        2,
        [
            conv("x", "a"),
            HALVES,
            node("Neg", "second", "n"),
            node("Concat", "n first", "r", axis=1),
            node("Add", "a r", "y"),
        ],
    ),
}


@pytest.mark.parametrize("name", SPLITS)
def test_splits_and_joins(name, tmp_path):
    count, nodes = SPLITS[name]
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 8, 6, 6), np.float32)}
    model = make_model(nodes, feeds, weights={"w": WEIGHTS["w"]})
    bundle = compile_model(model, tmp_path, conv="gemm", target="cpu-avx2")
    assert len(launches(bundle)) == count
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", PATTERNS)
def test_fused_and_not(name, tmp_path):
    fused, nodes = PATTERNS[name]
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 8, 6, 6), np.float32)}
    used = {key: value for key, value in WEIGHTS.items() if any(key in made.input for made in nodes)}
    model = make_model(nodes, feeds, weights=used)
    for fuse, count in ((True, fused), (False, len(nodes))):
        bundle = compile_model(model, tmp_path, fuse=fuse, conv="gemm", target="cpu-avx2")
        assert len(launches(bundle)) == count
        assert len({layer for launch in launches(bundle) for layer in launch["layers"]}) >= len(nodes) - 1
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_a_wide_sum_keeps_within_the_bytes_of_arguments(tmp_path):
    feeds = {f"x{n}": np.random.default_rng(n).standard_normal(9, np.float32) for n in range(40)}
    model, target = make_model([node("Sum", list(feeds), "y")], feeds), tmp_path / "narrow.json"
    target.write_text('{"format_version": 1, "name": "narrow", "max_argument_bytes": 256}')
    bundle = compile_model(model, tmp_path, target=target)
    assert max(len(launch["tensors"]) for launch in launches(bundle)) * 16 <= 256
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_one_pixel_is_a_copy(mode, tmp_path):
    feeds = {"x": np.float32([1.5, -2, 0.1]).reshape(1, 3, 1, 1)}
    resize = node("Resize", ["x", "", "", "sizes"], "y", mode=mode)
    bundle = compile_model(make_model([resize], feeds, weights={"sizes": np.array([1, 3, 5, 7])}), tmp_path)
    assert [launch["algorithm"] for launch in launches(bundle)] == ["copy"]
    np.testing.assert_array_equal(run_bundle(bundle, feeds)["y"], np.broadcast_to(feeds["x"], (1, 3, 5, 7)))
