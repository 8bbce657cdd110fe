"""The very kernels for Intel's matrix unit, in real sub-groups, with stand-ins for only what a CPU lacks."""

from pathlib import Path

import numpy as np
import pytest

from nncompiler.runtime import forms
from nncompiler.runtime.programs import Programs
from tests.compiled import compile_model, run_bundle
from tests.extensions import has_extension
from tests.kernels.contractions import force
from tests.kernels.quantised import Product
from tests.kernels.test_attention import attention
from tests.kernels.test_matrix_units import is_largest, kernels_of
from tests.kernels.test_precision import ONE_PRODUCT, is_tensor
from tests.kernels.test_words import plain_product
from tests.onnx_models import assert_outputs_close, make_model, run_onnxruntime

pytestmark = [pytest.mark.extensions, pytest.mark.sweep]


@pytest.fixture(params=["intel-arc", "intel-max"])
def target(request, monkeypatch):
    """The runner's own check of the unit runs too, and there is no form to fall back on."""
    if not has_extension("cl_intel_subgroups"):
        pytest.skip("the device lacks Intel's sub-groups")
    header, program = Path(__file__).with_name("dpas.h").read_text(), Programs.program
    monkeypatch.setattr(Programs, "program", lambda self, source: program(self, header + source))
    monkeypatch.setattr(forms, "check_requirements", lambda device, needs: None)
    return f"{request.param},only_forms=native"


def test_attention(target, tmp_path):
    nodes, feeds, weights = attention(np.random.default_rng(0), 70, 70, 24, 88, batch=(1, 2))
    model = make_model(nodes, feeds, weights=weights)
    bundle = compile_model(model, tmp_path, target=target, precision="fp16")
    assert kernels_of(bundle) == ["attention_tensor"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)


def test_bytes_in_the_largest_tiles(target, tmp_path, monkeypatch):
    case = plain_product(random := np.random.default_rng(0), Product("MatMul", (270, 272), (272, 136)))
    force(monkeypatch, random, lambda found: is_largest(found) if found.node.shape[0] == 270 else is_tensor(found))
    case.check(run_bundle(compile_model(case.model, tmp_path, target=target), case.feeds))
