"""--tune: what it keeps is right, is faster as a whole, is remembered, and is found within the time allowed."""

import json

import numpy as np
import pytest

import nncompiler
from nncompiler.driver import tuning as driver
from nncompiler.ir import build
from nncompiler.schedule.algorithms.loaders import MatMulLoader
from nncompiler.schedule.algorithms.winograd import Winograd
from nncompiler.tuning import decisions
from nncompiler.tuning.bench import Bench, Tools
from nncompiler.tuning.entrants import Entrant
from tests.compiled import compile_model, launches, manifest, run_bundle
from tests.frontends.onnx_loop_cases import LOOP_CASES
from tests.kernels.contractions import normal
from tests.kernels.quantised import Product, layer
from tests.kernels.test_attention import attention
from tests.kernels.test_precision import chain
from tests.kernels.tuned import fake_tuning
from tests.language.models import write_llama
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

REAL_TIMES = {Bench: Bench.time, Entrant: Entrant.time}


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.setattr(Winograd, "seconds", lambda self, target: 1.0)
    return fake_tuning(monkeypatch, tmp_path)


@pytest.fixture
def cache(watch, tmp_path):
    return tmp_path / "cache" / "tuning"


@pytest.fixture
def case():
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, 1, 16, 12, 12)}, {"w": normal(random, 16, 16, 3, 3)}
    return make_model([node("Conv", "x w", "c", pads=[1] * 4), node("Relu", "c", "y")], feeds, weights=weights), feeds


def only_entry(cache, pattern="*/*.json"):
    (path,) = cache.glob(pattern)
    return path, json.loads(path.read_text())


def algorithms(bundle):
    return {launch["algorithm"] for launch in launches(bundle)}


def favour_winograd(watch, in_plan=0.125):
    """Which the cost model never picks here."""
    watch.alone["winograd"], watch.in_plan["winograd"] = 0.125, in_plan


def test_the_winner_is_used_and_remembered(watch, cache, case, tmp_path, capsys):
    model, feeds = case
    untuned = len(launches(compile_model(model, tmp_path)))
    favour_winograd(watch)
    bundle = compile_model(model, tmp_path, tune=True)
    _, entry = only_entry(cache)
    assert {trial["settings"]["algorithm"] for trial in entry["trials"]} == {"direct", "gemm", "winograd"}
    assert entry["winner"]["algorithm"] == "winograd" and algorithms(bundle) == {"winograd"}
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))
    message = capsys.readouterr().err
    assert (
        message.startswith(f"Tuning gained {untuned / (0.125 * len(launches(bundle))):.2f}x")
        and message.count("\n") == 1
    )

    watch.count = 0
    assert algorithms(compile_model(model, tmp_path, tune=True)) == {"winograd"}
    assert watch.count == 0 and capsys.readouterr().err == message


def test_a_winner_that_slows_the_whole_plan_is_dropped(watch, cache, case, tmp_path, monkeypatch, capsys):
    untuned = launches(compile_model(case[0], tmp_path))
    favour_winograd(watch, in_plan=9.0)
    assert launches(compile_model(case[0], tmp_path, tune=True)) == untuned
    assert only_entry(cache)[1]["winner"]["algorithm"] == "winograd"
    assert "nothing faster" in capsys.readouterr().err

    only_entry(cache, "*/plans/*.json")[0].unlink()  # Nor is one followed that has never raced.
    monkeypatch.setenv("NNCOMPILER_TUNE_SECONDS", "0")
    assert launches(compile_model(case[0], tmp_path, tune=True)) == untuned


def test_a_plan_with_other_outputs_is_dropped(watch, case, tmp_path, monkeypatch, capsys):
    """Its layer passes the check on the bench, as one that fails only in a chain would."""
    transform = Winograd._transform_weights
    monkeypatch.setattr(Winograd, "_transform_weights", lambda self, w: transform(self, w * 1.01))
    monkeypatch.setattr(Bench, "error", lambda bench, bound: 0.0)
    favour_winograd(watch)
    assert "winograd" not in algorithms(compile_model(case[0], tmp_path, tune=True))
    assert "rejected 1 plan" in capsys.readouterr().err


def test_a_wrong_candidate_is_rejected(cache, case, tmp_path, monkeypatch):
    transform = Winograd._transform_weights
    monkeypatch.setattr(Winograd, "_transform_weights", lambda self, w: transform(self, w * 1.01))
    compile_model(case[0], tmp_path, tune=True)
    _, entry = only_entry(cache)
    assert {trial["settings"]["algorithm"] for trial in entry["trials"]} == {"direct", "gemm"}
    assert [settings["algorithm"] for settings in entry["search"]["failed"]] == ["winograd"]


def test_a_choice_of_the_target_is_tried_in_worker_processes(watch, case, tmp_path, monkeypatch):
    monkeypatch.setenv("NNCOMPILER_BUILD_PROCESSES", "2")
    monkeypatch.setattr(decisions, "target_choices", lambda target, own: [("vector_registers", [4])])
    untuned = compile_model(case[0], tmp_path, target="generic")
    kernels = {path.read_text() for path in untuned.glob("kernels/*")}
    watch.plan = lambda manifest: manifest["target"]["vector_registers"]
    bundle = compile_model(case[0], tmp_path, tune=True, target="generic")
    assert manifest(bundle)["target"]["vector_registers"] == 4
    assert {path.read_text() for path in bundle.glob("kernels/*")} != kernels
    assert_outputs_close(run_bundle(bundle, case[1]), run_onnxruntime(*case))


@pytest.mark.sweep
def test_attention_is_taken_apart_if_that_is_faster(tmp_path, monkeypatch):
    watch = fake_tuning(monkeypatch, tmp_path, lambda candidates: candidates[:1])
    nodes, feeds, weights = attention(np.random.default_rng(0), 20, 24, 8, 8)
    model = make_model(nodes, feeds, weights=weights)
    monkeypatch.setattr(driver.algorithms, "fusion_pays", lambda *given, **named: True)
    (fused,) = algorithms(compile_model(model, tmp_path)) - {"copy", "elementwise"}
    watch.in_plan[fused] = 100.0
    bundle = compile_model(model, tmp_path, tune=True)
    assert fused not in algorithms(bundle)
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_no_time_leaves_the_choice_to_the_cost_model(cache, case, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NNCOMPILER_TUNE_SECONDS", "0")
    assert launches(compile_model(case[0], tmp_path, tune=True)) == launches(compile_model(case[0], tmp_path))
    assert "1 of 1 layers untuned" in capsys.readouterr().err
    assert not cache.exists()


def test_the_deadline_is_kept_and_the_next_run_goes_on(watch, cache, case, tmp_path, monkeypatch, capsys):
    favour_winograd(watch)
    monkeypatch.setattr(Bench, "error", lambda bench, bound: setattr(watch, "clock", watch.clock + 3) or 0.0)
    monkeypatch.setenv("NNCOMPILER_TUNE_SECONDS", "3")
    compile_model(case[0], tmp_path, tune=True)
    assert len(only_entry(cache)[1]["trials"]) == 1 and "Out of time" in capsys.readouterr().err

    monkeypatch.setenv("NNCOMPILER_TUNE_SECONDS", "100")
    assert algorithms(compile_model(case[0], tmp_path, tune=True)) == {"winograd"}
    assert len(only_entry(cache)[1]["trials"]) == 3 and "Out of time" not in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["{", {"winners": [1], "trials": [{}]}])
def test_a_file_that_cannot_be_used_means_tuning_again(damage, watch, cache, case, tmp_path):
    favour_winograd(watch)
    compile_model(case[0], tmp_path, tune=True)
    for path in cache.rglob("*.json"):
        path.write_text(damage if isinstance(damage, str) else json.dumps(json.loads(path.read_text()) | damage))
    watch.count = 0
    assert algorithms(compile_model(case[0], tmp_path, tune=True)) == {"winograd"} and watch.count


def test_the_real_stopwatches_run(cache, case, tmp_path, monkeypatch):
    """Whatever they measure, the bundle is right, and the caches are stirred before each run of a candidate."""
    stirred, stir = [], Tools.stir_caches
    monkeypatch.setattr(Tools, "stir_caches", lambda tools, inputs: stirred.append(stir(tools, inputs)))
    for kind, time in REAL_TIMES.items():
        monkeypatch.setattr(kind, "time", time)
    assert_outputs_close(run_bundle(compile_model(case[0], tmp_path, tune=True), case[1]), run_onnxruntime(*case))
    assert len(stirred) >= len(only_entry(cache)[1]["trials"]) == 3


def test_candidates_are_compared_in_bfloat16(cache, tmp_path, monkeypatch):
    errors, error = [], Bench.error
    monkeypatch.setattr(Bench, "error", lambda *given: errors.append(error(*given)) or errors[-1])
    compile_model(chain(np.random.default_rng(0), 2)[0], tmp_path, tune=True, precision="bf16")
    assert len(errors) >= 4 and all(0 < error < 1e-2 for error in errors)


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


def test_the_layers_of_a_loop_are_tuned(watch, cache, tmp_path):
    case = LOOP_CASES["ragged_rnn"]
    bundle = compile_model(case.model, tmp_path, tune=True, **case.options)
    entries = [json.loads(path.read_text()) for path in cache.glob("*/*.json")]
    assert len(entries) > 1 and all(len(entry["trials"]) > 1 for entry in entries)
    assert_outputs_close(run_bundle(bundle, case.feeds[1]), run_onnxruntime(case.model, case.feeds[1]))
    watch.count = 0
    compile_model(case.model, tmp_path, tune=True, **case.options)
    assert watch.count == 0


@pytest.mark.sweep
def test_a_language_model_is_timed_with_a_typical_cache(tmp_path, monkeypatch):
    fake_tuning(monkeypatch, tmp_path, lambda candidates: candidates[:1])
    monkeypatch.setattr(Entrant, "time", REAL_TIMES[Entrant])
    timed, ready = [], Entrant.get_ready
    monkeypatch.setattr(Entrant, "get_ready", lambda entrant, cases: timed.append(cases) or ready(entrant, cases))
    nncompiler.compile(write_llama(tmp_path / "model"), tmp_path / "bundle", tune=True, check=True, context=64)
    step, block = (case.extents for case in timed[0])
    assert max(step.values()) == 63 and max(block.values()) == 64
