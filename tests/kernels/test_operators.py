"""The frontend's operator cases, through generated kernels."""

import zlib

import onnx
import pytest

from tests.compiled import TARGETS, run_compiled
from tests.frontends.onnx_cases import CASES
from tests.onnx_models import assert_outputs_close


@pytest.mark.parametrize("name", CASES)
def test_operator(name, tmp_path):
    """Each case gets one target, by its name, so that all kernel forms see all kinds of op in a bounded time."""
    case, target = CASES[name], TARGETS[zlib.crc32(name.encode()) % len(TARGETS)]
    if case.model.opset_import[0].version > onnx.defs.onnx_opset_version():
        pytest.skip("the installed onnx does not know this opset")
    assert_outputs_close(run_compiled(case.model, case.feeds, tmp_path, target=target), case.expected())
