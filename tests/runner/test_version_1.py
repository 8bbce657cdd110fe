"""No compile writes `open_axes` any more, so a stored bundle keeps both runners' reading of them tested."""

import shutil

import onnx
import pyopencl.array as cl_array
import pytest

import nncompiler
from tests.onnx_models import assert_outputs_close, run_onnxruntime
from tests.runner.harness import CModel, Refused, edit_manifest
from tests.stored.test_stored import OPEN_AXES, detections

BUNDLE = OPEN_AXES / "bundle"


def assert_right(outputs, feeds):
    expected = run_onnxruntime(onnx.load(OPEN_AXES / "model.onnx"), feeds)
    assert_outputs_close(dict(zip(expected, outputs, strict=True)), expected)


@pytest.mark.parametrize("floor", [0, 0.25, 0.6])
def test_both_runners_trim(run, floor):
    assert_right(run(BUNDLE, detections(floor)), detections(floor))


def test_device_arrays_come_back_trimmed():
    feeds = detections(0.25)
    with nncompiler.load(BUNDLE) as model:
        assert [spec.shape for spec in model.outputs] == [(3, None), (1, 1, 6), (None, 3)]
        outputs = model(*(cl_array.to_device(model.queue, value) for value in feeds.values()))
        assert_right([array.get() for array in outputs], feeds)


def test_c_refuses_an_axis_that_the_output_lacks(library, tmp_path):
    copy = shutil.copytree(BUNDLE, tmp_path / "copy")
    edit_manifest(copy, lambda manifest: manifest["plans"][0]["outputs"][0].update(open_axes=[99]))
    with pytest.raises(Refused, match="damaged"):
        CModel(library, copy)
