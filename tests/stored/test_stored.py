"""What users stored with a release opens in every later one.

Each folder here holds what one format version wrote for the digit classifier. Never regenerate one: add the next.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest

import nncompiler
from tests.compiled import run_bundle
from tests.onnx_models import assert_outputs_close, run_onnxruntime

HERE = Path(__file__).parent
MODELS = HERE.parent / "models"


@pytest.mark.parametrize("stored", sorted(HERE.glob("version-*")), ids=lambda path: path.name)
def test_a_bundle_saved_ir_and_a_target_still_open(stored, tmp_path):
    feeds = {"x": np.float32(np.load(MODELS / "digits_heldout.npz")["images"][:6]).reshape(6, 1, 8, 8)}
    expected = run_onnxruntime(onnx.load(MODELS / "digits.onnx"), feeds)
    assert_outputs_close(run_bundle(stored / "bundle", feeds), expected)
    nncompiler.compile(stored / "ir", tmp_path, target=stored / "target.json")
    assert_outputs_close(run_bundle(tmp_path, feeds), expected)
