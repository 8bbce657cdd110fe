"""Pooling that moves into the convolution before it, against onnxruntime."""

import numpy as np
import pytest

from nncompiler.ir import Monoid
from nncompiler.ir.fused import PooledConv
from nncompiler.schedule import algorithms
from nncompiler.schedule.multiplies import simt, tensor, vector
from tests.compiled import TARGETS, compile_model, launches, run_bundle, run_compiled
from tests.kernels.contractions import CHANNELS, force, normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.sweeps import combinations

HALVE = {"kernel_shape": [2, 2], "strides": [2, 2]}


def multiplies_by(kind):
    return lambda found: found.name == "gemm" and isinstance(found.multiply, kind)


FORMS = {
    "vector": ("cpu-avx2", "fp32", multiplies_by(vector.VectorMultiply)),
    "simt": ("nvidia-hopper", "fp32", multiplies_by(simt.SimtMultiply)),
    "tensor-fp16": ("nvidia-hopper", "fp16", multiplies_by(tensor.TensorMultiply)),
    "tensor-tf32": ("nvidia-hopper", "tf32", multiplies_by(tensor.TensorMultiply)),
    "winograd-cpu": ("cpu-avx2", "fp32", lambda found: found.name == "winograd"),
    "winograd-gpu": ("nvidia-hopper", "fp32", lambda found: found.name == "winograd"),
    "direct": ("auto", "fp32", lambda found: found.name == "direct"),
}


@pytest.fixture
def always_pools(monkeypatch):
    monkeypatch.setattr(algorithms, "fusion_pays", lambda *nodes, **options: True)


def block(feeds, weights, steps, outputs=("y",), **attributes):
    """`steps` lead from the convolution's result "c" to "r", which is pooled."""
    nodes = [
        node("Neg", "x", "a"),
        node("Conv", "a w b", "c", **attributes),
        *steps,
        node("MaxPool", "r", "y", **HALVE),
    ]
    return make_model(nodes, feeds, list(outputs), weights)


@pytest.mark.parametrize(("form", "seed"), combinations(FORMS, range(5)))
def test_random_geometry(form, seed, tmp_path, monkeypatch, always_pools):
    target, precision, accepts = FORMS[form]
    random = np.random.default_rng([seed, list(FORMS).index(form)])
    is_free = "winograd" not in form
    kernel, groups = random.choice([1, 2, 3] if is_free else [3, 3, 5]), random.choice([1, 1, 2]) if is_free else 1
    depth, width = (3, 16, 72, 5, 8)[seed], random.choice(CHANNELS)
    feeds = {"x": normal(random, 3, groups * depth, *random.integers(14, 26, 2))}
    weights = {"w": normal(random, groups * width, depth, kernel, kernel), "b": normal(random, groups * width)}
    attributes = {
        "pads": random.integers(0, 2, 4).tolist(),
        "strides": [1, 1 + is_free * seed % 2],
        "group": int(groups),
    }
    model = block(feeds, weights, [node(("Relu", "LeakyRelu")[seed % 2], "c", "r")], **attributes)
    taken = force(monkeypatch, random, accepts)
    actual = run_compiled(model, feeds, tmp_path, target=target, precision=precision)
    assert [type(found.node.op) for found in taken] == [PooledConv]
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=1e-4 if precision == "fp32" else 2e-3)


@pytest.mark.parametrize(("pool", "size"), [("AveragePool", 2), ("MaxPool", 3)])
@pytest.mark.parametrize("form", ["vector", "simt", "tensor-fp16", "winograd-cpu", "direct"])
def test_every_kernel_takes_its_pooling_from_the_op(form, pool, size, tmp_path, monkeypatch, always_pools):
    """A new way to pool needs no change to a kernel. One that cannot hold its blocks offers no candidate."""
    monkeypatch.setattr(PooledConv, "monoid", Monoid.MAX if pool == "MaxPool" else Monoid.SUM)
    monkeypatch.setattr(PooledConv, "pool_size", size)
    (target, precision, accepts), random = FORMS[form], np.random.default_rng(size)
    feeds, weights = {"x": normal(random, 2, 8, 14, 17)}, {"w": normal(random, 24, 8, 3, 3)}
    nodes = [node("Conv", "x w", "c"), node(pool, "c", "y", kernel_shape=[size] * 2, strides=[size] * 2)]
    model = make_model(nodes, feeds, weights=weights)
    taken = force(monkeypatch, random, accepts) if size == 2 else []
    bundle = compile_model(model, tmp_path, target=target, precision=precision, conv="gemm" if size == 3 else "auto")
    assert "window" not in {launch["algorithm"] for launch in launches(bundle)} and len(taken) == (size == 2)
    tolerance = 1e-4 if precision == "fp32" else 2e-3
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=tolerance)


@pytest.mark.parametrize("conv", ["gemm", "winograd"])
def test_nan_and_infinity_reach_only_the_blocks_that_see_them(conv, tmp_path, always_pools):
    """onnxruntime's pooling drops a NaN, so NumPy pools its convolution."""
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, 2, 8, 13, 13)}, {"w": normal(random, 16, 8, 3, 3), "b": normal(random, 16)}
    feeds["x"][0, 3, 4, 4], feeds["x"][1, 0, 7, 0], feeds["x"][1, 5, 12, 9] = np.nan, np.inf, -np.inf
    steps = [node("Identity", "c", "r")]
    image = run_onnxruntime(block(feeds, weights, steps, ["r"], pads=[1] * 4), feeds)["r"]
    actual = run_compiled(block(feeds, weights, steps, pads=[1] * 4), feeds, tmp_path, conv=conv, target="cpu-avx2")
    assert_outputs_close(actual, {"y": image[..., :12, :12].reshape(2, 16, 6, 2, 6, 2).max((3, 5))})


@pytest.mark.parametrize(
    ("step", "constant", "outputs"),
    [
        (node("LeakyRelu", "c", "r", alpha=-0.5), 0, ["y"]),
        (node("Mul", "c k", "r"), [[[1]], [[-1]]], ["y"]),
        (node("Add", "c k", "r"), [0, 9, 0, 9, 0, 9], ["y"]),
        (node("Sub", "k c", "r"), 1, ["y"]),
        (node("Relu", "c", "r"), 0, ["y", "r"]),
    ],
)
def test_a_pool_stays_behind_what_it_does_not_commute_with(step, constant, outputs, tmp_path, always_pools):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 2, 4, 8, 8)}
    weights = {"w": normal(random, 2, 4, 3, 3), "b": normal(random, 2), "k": np.float32(constant)}
    model = block(feeds, weights, [step], outputs)
    assert_outputs_close(run_compiled(model, feeds, tmp_path), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(("target", "precision"), [("cpu-avx512", "fp32"), ("nvidia-hopper", "fp16")])
def test_a_large_layer_pools_for_itself(target, precision, tmp_path):
    random = np.random.default_rng(0)
    weights = {"w": normal(random, 64, 64, 3, 3), "b": normal(random, 64)}
    model = block({"x": normal(random, 4, 64, 112, 112)}, weights, [node("Relu", "c", "r")], pads=[1] * 4)
    bundle = compile_model(model, tmp_path, target=target, precision=precision)
    assert "window" not in {launch["algorithm"] for launch in launches(bundle)}


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("window", [HALVE, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}])
def test_an_average_moves_ahead_of_a_pointwise_convolution(window, target, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 2, 16, 9, 10)}
    nodes = [node("Relu", "x", "a"), node("Conv", "a w", "c"), node("AveragePool", "c", "y", **window)]
    model = make_model(nodes, feeds, weights={"w": normal(random, 8, 16, 1, 1)})
    bundle = compile_model(model, tmp_path, target=target, conv="gemm")
    assert [launch["algorithm"] for launch in launches(bundle)] == ["window", "gemm"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))
