"""Concatenations that extend each other share one buffer."""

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
