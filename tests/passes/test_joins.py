"""Concatenations whose parts are stored straight into their places."""

import numpy as np
import pytest

from tests.compiled import compile_model, launches, run_bundle
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

RANDOM = np.random.default_rng(0)
GROWTH = 8


def dense_block(depth, *, prepends=False, outputs=("y",)):
    """Each layer reads the join of all before it, as torchvision spells that."""
    nodes, weights, features = [node("Tanh", "x", "f0")], {}, ["f0"]
    for layer in range(1, depth + 1):
        weights[f"w{layer}"] = normal(RANDOM, GROWTH, GROWTH * layer, 1, 1) / 4
        nodes.append(node("Concat", features, f"j{layer}", axis=1))
        nodes.append(node("Conv", f"j{layer} w{layer}", f"f{layer}"))
        features.insert(0 if prepends else layer, f"f{layer}")
    nodes.append(node("Concat", features, "y", axis=1))
    return make_model(nodes, {"x": normal(RANDOM, 2, GROWTH, 3, 3)}, outputs, weights, batch="n")


@pytest.mark.parametrize(
    ("depth", "prepends", "batch"),
    [(10, False, 2), (3, True, 2), pytest.param(3, False, range(1, 6), marks=pytest.mark.sweep)],
)
def test_a_dense_block_copies_nothing(depth, prepends, batch, tmp_path):
    model, feeds = dense_block(depth, prepends=prepends), {"x": normal(RANDOM, 2, GROWTH, 3, 3)}
    bundle = compile_model(model, tmp_path, target="cpu-avx2", shape={"x": (batch, GROWTH, 3, 3)})
    assert len(launches(bundle)) == 1 + depth
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_an_inner_join_may_be_an_output_too(tmp_path):
    model, feeds = dense_block(4, outputs=("y", "j3", "f3")), {"x": normal(RANDOM, 2, GROWTH, 3, 3)}
    bundle = compile_model(model, tmp_path, target="cpu-avx2", shape={"x": feeds["x"].shape})
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("batch", [2, pytest.param(range(1, 6), marks=pytest.mark.sweep)])
def test_a_class_token_leaves_the_positions_to_the_epilogue(batch, tmp_path):
    weights = {"w": normal(RANDOM, 8, 16), "token": normal(RANDOM, 1, 1, 16), "places": normal(RANDOM, 1, 6, 16)}
    nodes = [
        *(node("Shape", "x", "n", end=1), node("Concat", "n ones", "shape", axis=0)),
        *(node("Expand", "token shape", "first"), node("MatMul", "x w", "patches")),
        *(node("Concat", "first patches", "all", axis=1), node("Add", "all places", "a"), node("Relu", "a", "y")),
    ]
    feeds = {"x": normal(RANDOM, 2, 5, 8)}
    model = make_model(nodes, feeds, weights=weights | {"ones": np.int64([1, 1])}, batch="n")
    bundle = compile_model(model, tmp_path, target="cpu-avx2", shape={"x": (batch, 5, 8)})
    assert sorted(launch["algorithm"] for launch in launches(bundle)) == ["copy", "gemm"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))
