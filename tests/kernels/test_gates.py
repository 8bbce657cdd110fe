"""Gated activations in the epilogue of one product, against NumPy in float64."""

import numpy as np
import pytest

from nncompiler.ir import build, nn
from nncompiler.schedule.algorithms.gated import GatedGemm
from tests.compiled import compile_model, launches, run_bundle
from tests.kernels.contractions import force, normal
from tests.kernels.encoded import compile_graph, stored_bytes, way, weights
from tests.onnx_models import assert_close, assert_outputs_close, make_model, node, run_onnxruntime

RANDOM = np.random.default_rng(0)
DEPTH = 64
sweep = pytest.mark.sweep


@pytest.fixture
def gates_pay(monkeypatch):
    """Layers this small might otherwise be predicted to run faster apart."""
    monkeypatch.setattr(GatedGemm, "expected_seconds", lambda *_: 0.0)


def swiglu(gate, up):
    return gate * nn.sigmoid(gate) * up


def expected_swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


@pytest.mark.parametrize(
    ("form", "width", "precision"),
    [
        ("apart", 72, "fp16"),
        ("merged", 35, "fp16"),
        pytest.param("swapped", 64, "bf16", marks=sweep),
        pytest.param("apart", 34, "tf32", marks=sweep),
    ],
)
def test_plain_weights(form, width, precision, tmp_path, gates_pay):
    x, w, bias = normal(RANDOM, 2, 75, DEPTH), normal(RANDOM, DEPTH, 2 * width) / 8, normal(RANDOM, 2 * width)
    order = slice(None, None, -1 if form == "swapped" else 1)

    def dense(x, w, bias):
        rows = build.matmul(build.reshape(x, (150, DEPTH)), build.constant(w))
        return build.reshape(rows + build.constant(bias), (2, 75, -1))

    def layer(x):
        if form == "apart":
            return swiglu(*(dense(x, *half) for half in zip(np.split(w, 2, 1), np.split(bias, 2), strict=True)))
        return swiglu(*nn.cut(dense(x, w, bias), -1, [width, width])[order])

    bundle = compile_graph(layer, {"x": x}, tmp_path, target="nvidia-hopper", precision=precision)
    expected = expected_swiglu(*np.split(x.astype(float) @ w + bias, 2, -1)[order])
    assert len(launches(bundle)) == 1
    assert_close(
        run_bundle(bundle, {"x": x})["y"], expected.astype("f"), tolerance=1e-2 if precision == "bf16" else 2e-3
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=sweep) for seed in range(1, 4))])
def test_encoded_weights_in_any_tiles(seed, tmp_path, monkeypatch, gates_pay):
    force(monkeypatch, np.random.default_rng(seed), lambda found: way(found) == "decode first")
    x, w = normal(RANDOM, 200, DEPTH), weights(RANDOM, (176, DEPTH), (1, 32))
    gain = 1 / np.abs(x @ w.values.T).mean()

    def layer(x):
        return swiglu(*nn.cut(build.matmul(x, build.move_axis(w.node, 0, 1)) * gain, -1, [88, 88]))

    bundle = compile_graph(layer, {"x": x}, tmp_path, target="nvidia-hopper", precision="fp16")
    expected = expected_swiglu(*np.split(x.astype(float) @ w.values.T * gain, 2, -1))
    assert [launch["algorithm"] for launch in launches(bundle)] == ["gemm"] * 2  # The first decodes.
    assert_close(run_bundle(bundle, {"x": x})["y"], expected.astype("f"), tolerance=2e-3)


def block(outputs=("y",), between=(), width=DEPTH):
    nodes = [node("MatMul", "x g", "gate"), node("MatMul", "x u", "up"), *between, node("Sigmoid", "gate", "s")]
    nodes += [node("Mul", ["s", between[-1].output[0] if between else "up"], "h"), node("MatMul", "h d", "y")]
    matrices = {name: normal(RANDOM, width, width) / width**0.5 for name in "gud"}
    return make_model(nodes, {"x": normal(RANDOM, 1, width)}, outputs, matrices, batch="rows")


@sweep
def test_a_live_number_of_rows(tmp_path, gates_pay):
    model = block()
    bundle = compile_model(model, tmp_path, target="nvidia-hopper", precision="fp16", batch=range(100, 301))
    assert len(launches(bundle)) == 2
    for rows in (100, 129, 300):
        feeds = {"x": normal(RANDOM, rows, DEPTH)}
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=2e-3)


@pytest.mark.parametrize("changes", [{"outputs": ("y", "up")}, {"between": [node("Transpose", "up", "t")]}])
def test_what_is_no_gate_stays_apart(changes, tmp_path, gates_pay):
    bundle = compile_model(block(**changes), tmp_path, target="nvidia-hopper", precision="fp16", batch=DEPTH)
    assert len(launches(bundle)) == 3


def test_plans_still_share_their_weights(tmp_path):
    model, options = block(width=512), {"target": "nvidia-hopper", "precision": "fp16"}
    alone = compile_model(model, tmp_path, batch=2048, **options)
    assert len(launches(alone)) == 3  # The first converts the input.
    size = stored_bytes(alone)
    assert stored_bytes(compile_model(model, tmp_path, batch=[1, 2048], **options)) == size
