"""The steps of an unrolled loop share their kernels, so that a long sequence is quick to build."""

import numpy as np
import pytest

from tests.compiled import compile_model, hopper_target, manifest
from tests.frontends.onnx_composite_cases import loop_body, subgraph
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.runner.harness import run_python

BATCH, FEATURES, HIDDEN = 3, 5, 6


@pytest.fixture(autouse=True)
def unroll_everything(monkeypatch):
    """As a loop that carries a sequence is, however long."""
    monkeypatch.setattr("nncompiler.ir.control._MOST_UNROLLED", 1000)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


def recurrent(op_type, gates, steps):
    feeds = {"x": normal(steps, BATCH, FEATURES), "lengths": np.int32([steps, 2, steps // 2])}
    weights = {"w": normal(2, gates * HIDDEN, FEATURES), "r": normal(2, gates * HIDDEN, HIDDEN)}
    layer = node(op_type, ["x", "w", "r", "", "lengths"], "y", hidden_size=HIDDEN, direction="bidirectional")
    return make_model([layer], feeds, weights=weights), feeds


_CELL = [node("MatMul", "row w", "a"), node("MatMul", "h r", "b"), node("Add", "a b", "c"), node("Tanh", "c", "next")]
_CELL.append(node("Identity", "next", "out"))
_WEIGHTS = {"w": normal(FEATURES, HIDDEN), "r": normal(HIDDEN, HIDDEN), "start": normal(BATCH, HIDDEN)}


def loop(steps):
    """It reads its input with the batch first, a step at a time."""
    feeds = {"x": normal(BATCH, steps, FEATURES)}
    body = [node("Gather", "x i", "row", axis=1), node("Identity", "go", "on"), *_CELL]
    layer = node("Loop", ["steps", "", "start"], "last y", body=loop_body(body, "h", "on next out"))
    return make_model([layer], feeds, weights=_WEIGHTS | {"steps": np.int64(steps)}), feeds


def scan(steps):
    feeds = {"x": normal(steps, BATCH, FEATURES)}
    layer = node("Scan", "start x", "last y", body=subgraph(_CELL, "h row", "next out"), num_scan_inputs=1)
    return make_model([layer], feeds, weights=_WEIGHTS), feeds


MODELS = {
    "lstm": lambda steps: recurrent("LSTM", 4, steps),
    "gru": lambda steps: recurrent("GRU", 3, steps),
    "loop": loop,
    "scan": scan,
}


@pytest.mark.parametrize(("name", "target"), [*zip(MODELS, ["cpu-avx512,chain_groups=0", "nvidia"] * 2, strict=True)])
def test_more_steps_add_no_kernels(name, target, tmp_path):
    """Chains are left out: each has its table of links in its text."""
    short, long = (manifest(compile_model(MODELS[name](n)[0], tmp_path, target=target))["kernels"] for n in (32, 64))
    assert len(long) == len(short) < 32


@pytest.mark.parametrize(("name", "target"), [("lstm", "auto"), ("loop", "cpu-avx2"), ("scan", "nvidia")])
def test_steps_find_their_own_slices(name, target, tmp_path):
    model, feeds = MODELS[name](20)
    (y,) = run_python(compile_model(model, tmp_path, target=target), feeds)
    assert_outputs_close({"y": y}, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_long_loop_takes_no_constant_memory_and_its_chains_share_kernels(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("nncompiler.schedule.chains._MOST_CPU_LINKS", 64)
    monkeypatch.setattr("nncompiler.schedule.cost.CHAIN_TABLE_BYTES", 7 << 10)
    model, feeds = scan(250)
    bundle = compile_model(model, tmp_path, target=hopper_target(tmp_path, chain_groups=4) if kind == "gpu" else "auto")
    chains = [launch["kernel"] for launch in manifest(bundle)["plans"][0]["launches"] if "links" in launch]
    if not chains:
        pytest.skip("the device runs no chains")
    assert len(set(chains)) < len(chains)
    assert not any("constant " in path.read_text() for path in bundle.glob("kernels/*.cl"))
    (y,) = run_python(bundle, feeds)
    assert_outputs_close({"y": y}, run_onnxruntime(model, feeds))
