"""What users stored with a release opens in every later one.

Each folder here holds what one format version wrote for the digit classifier, and for any model in a folder below.
Never regenerate one: add the next.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import nncompiler
from nncompiler.driver.options import Options
from nncompiler.driver.output import Output
from nncompiler.driver.stages import run
from nncompiler.runtime import devices
from nncompiler.tuning.problems import stored_settings
from nncompiler.tuning.winners import Winners
from tests.compiled import run_bundle
from tests.onnx_models import assert_outputs_close, run_onnxruntime

HERE = Path(__file__).parent
MODELS = HERE.parent / "models"
OPEN_AXES = HERE / "version-1/open-axes"


@pytest.mark.parametrize("stored", sorted(HERE.glob("version-*")), ids=lambda path: path.name)
def test_a_bundle_saved_ir_and_a_target_still_open(stored, tmp_path):
    feeds = {"x": np.float32(np.load(MODELS / "digits_heldout.npz")["images"][:6]).reshape(6, 1, 8, 8)}
    expected = run_onnxruntime(onnx.load(MODELS / "digits.onnx"), feeds)
    assert_outputs_close(run_bundle(stored / "bundle", feeds), expected)
    nncompiler.compile(stored / "ir", tmp_path, target=stored / "target.json")
    assert_outputs_close(run_bundle(tmp_path, feeds), expected)


@pytest.mark.parametrize(("target", "precision"), [("cpu-avx2", "fp32"), ("nvidia-hopper", "fp16")])
def test_tuning_results_are_still_found_and_followed(target, precision, tmp_path, monkeypatch, capsys):
    """They were made on another device, so they are put where this one's would be. With no time, nothing is retuned."""
    stored = [json.loads(path.read_bytes()) for path in sorted(HERE.glob(f"version-1/tuning/{precision}/*.json"))]
    monkeypatch.setenv("NNCOMPILER_CACHE", str(tmp_path))
    monkeypatch.setenv("NNCOMPILER_TUNE_SECONDS", "0")
    shutil.copytree(HERE / "version-1/tuning" / precision, Winners(devices.select_device())._folder)
    if target == "nvidia-hopper":  # A result is for a layer, and that release kept this pool out of its convolution.
        monkeypatch.setattr("nncompiler.schedule.algorithms.fusion_pays", lambda node, **settings: False)
    options = Options(target=target, precision=precision, batch=[16], tune=True)
    (schedule,) = run(MODELS / "digits.onnx", options, Output(), until="tune").plans
    assert "untuned" not in capsys.readouterr().err
    chosen = list(map(stored_settings, schedule.algorithms.values()))
    assert stored and all(entry["winner"] in chosen for entry in stored)


def test_a_pickled_model_still_loads(tmp_path):
    """An earlier release named its class by another module."""
    with nncompiler.load(HERE / "version-1/bundle") as model:
        stored = pickle.dumps(model, 0).replace(b"nncompiler.runtime.model", b"nncompiler.templates.python.model")
        assert b"templates" in stored
        x = np.ones((1, 1, 8, 8), np.float32)
        np.testing.assert_array_equal(pickle.loads(stored)(x), model(x))


def detections(floor):
    """Six boxes, of which two pairs overlap, with scores from `floor` up."""
    corners = np.float32([0, 0.2, 3, 3.1, 6, 9])[:, None] + np.float32([0, 0, 1, 1])
    return {"boxes": corners[None], "scores": np.float32([[[0.3, 0.1, 0.2, 0.4, 0, 0.35]]]) + np.float32(floor)}


@pytest.mark.parametrize("outputs", [None, ["picked"], ["negated"]])
def test_saved_ir_with_open_axes_still_gives_true_shapes(outputs, tmp_path):
    nncompiler.compile(OPEN_AXES / "ir", tmp_path, outputs=outputs)
    for feeds in map(detections, (0, 0.25, 0.6)):
        expected = run_onnxruntime(onnx.load(OPEN_AXES / "model.onnx"), feeds)
        assert_outputs_close(run_bundle(tmp_path, feeds), {name: expected[name] for name in outputs or expected})
