"""--tune: winners are right, remembered, and found within the time allowed."""

import json

import numpy as np
import pytest

from nncompiler import tuning
from nncompiler.ir import build
from nncompiler.schedule.algorithms.loaders import MatMulLoader
from nncompiler.schedule.algorithms.winograd import Winograd
from nncompiler.tuning.problems import Problem
from tests.compiled import compile_model, launches, run_bundle
from tests.frontends.onnx_loop_cases import LOOP_CASES
from tests.kernels.contractions import normal
from tests.kernels.quantised import Product, layer
from tests.kernels.test_precision import chain
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNCOMPILER_CACHE", str(tmp_path / "cache"))

    def one_of_each(problem, count):
        return list({found.name: found for found in reversed(problem.candidates)}.values())

    monkeypatch.setattr(Problem, "shortlist", one_of_each)
    return tmp_path / "cache" / "tuning"


@pytest.fixture
def case():
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, 1, 16, 12, 12)}, {"w": normal(random, 16, 16, 3, 3)}
    return make_model([node("Conv", "x w", "c", pads=[1] * 4), node("Relu", "c", "y")], feeds, weights=weights), feeds


def only_entry(cache):
    (path,) = cache.glob("*/*.json")
    return path, json.loads(path.read_text())


def test_the_winner_is_used_and_remembered(cache, case, tmp_path, monkeypatch):
    model, feeds = case
    bundle = compile_model(model, tmp_path, tune=True, fuse=False)
    path, entry = only_entry(cache)
    assert {trial["settings"]["algorithm"] for trial in entry["trials"]} == {"direct", "gemm", "winograd"}
    assert entry["winner"] == min(entry["trials"], key=lambda trial: trial["score"])["settings"]
    assert launches(bundle)[0]["algorithm"] == entry["winner"]["algorithm"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))

    monkeypatch.setattr(tuning, "_race", None)
    path.write_text(json.dumps({**entry, "winner": {"algorithm": "direct"}}))
    assert launches(compile_model(model, tmp_path, tune=True, fuse=False))[0]["algorithm"] == "direct"


def test_candidates_are_compared_in_bfloat16(cache, tmp_path, monkeypatch):
    errors, measure = [], tuning.Bench.measure
    monkeypatch.setattr(tuning.Bench, "measure", lambda *given: errors.append(measure(*given)) or errors[-1])
    compile_model(chain(np.random.default_rng(0), 2)[0], tmp_path, tune=True, precision="bf16")
    assert len(errors) >= 4 and all(0 < error < 1e-2 for error, _ in errors)


def test_a_wrong_candidate_is_rejected(cache, case, tmp_path, monkeypatch):
    transform = Winograd._transform_weights
    monkeypatch.setattr(Winograd, "_transform_weights", lambda self, w: transform(self, w * 1.01))
    compile_model(case[0], tmp_path, tune=True)
    assert {trial["settings"]["algorithm"] for trial in only_entry(cache)[1]["trials"]} == {"direct", "gemm"}


@pytest.mark.parametrize(("is_wrong", "right"), [(False, {"direct", "gemm"}), (True, {"direct"})])
def test_quantised_candidates_are_compared_on_varied_levels(is_wrong, right, cache, tmp_path, monkeypatch):
    """Weights that have moved give the right sums for any input that is the same throughout."""
    case = layer(np.random.default_rng(1), Product("MatMul", (9, 32), (32, 16)), "operator")
    if is_wrong:
        swapped, matrices = build.constant(np.arange(32) ^ 1), MatMulLoader.right
        monkeypatch.setattr(MatMulLoader, "right", lambda self, w: build.gather(matrices(self, w), swapped, 1))
    bundle = compile_model(case.model, tmp_path, tune=True)
    assert {trial["settings"]["algorithm"] for trial in only_entry(cache)[1]["trials"]} == right
    case.check(run_bundle(bundle, case.feeds))


def test_no_time_leaves_the_choice_to_the_cost_model(cache, case, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NNCOMPILER_TUNE_SECONDS", "0")
    assert launches(compile_model(case[0], tmp_path, tune=True)) == launches(compile_model(case[0], tmp_path))
    assert "1 of 1 layers untuned" in capsys.readouterr().err
    assert not cache.exists()


def test_the_layers_of_a_loop_are_tuned(cache, tmp_path):
    case = LOOP_CASES["ragged_rnn"]
    bundle = compile_model(case.model, tmp_path, tune=True, **case.options)
    entries = [json.loads(path.read_text()) for path in cache.glob("*/*.json")]
    assert len(entries) > 1 and all(len(entry["trials"]) > 1 for entry in entries)
    assert_outputs_close(run_bundle(bundle, case.feeds[1]), run_onnxruntime(case.model, case.feeds[1]))
