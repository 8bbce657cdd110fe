"""A matrix unit is a description: the one tiling gives right answers for other vendors' layouts of sums too."""

from dataclasses import replace

import numpy as np
import pytest

from nncompiler.targets.matrix_units import MATRIX_UNITS
from tests.compiled import compile_model, launches, manifest, run_bundle
from tests.kernels import test_pairs, test_pooling
from tests.kernels.contractions import force, normal, random_conv, random_matmul
from tests.kernels.test_precision import ONE_PRODUCT, is_tensor
from tests.onnx_models import assert_outputs_close, node, run_onnxruntime

LAYOUTS = {"intel-8": (1, 8), "intel-16": (1, 16), "amd-wmma": (2, 16), "amd-mfma": (4, 16)}  # Row and column lanes.


@pytest.fixture(params=LAYOUTS)
def target(request, monkeypatch):
    rows, columns = LAYOUTS[request.param]
    unit = replace(MATRIX_UNITS["emulated"], row_lanes=rows, column_lanes=columns, run=1, holds_operands=False)
    monkeypatch.setitem(MATRIX_UNITS, request.param, unit)
    return f"nvidia-hopper,tensor_cores={request.param},chain_groups=0,tensor_local_memory=49152"


def check(model, feeds, folder, target, precision="fp16"):
    bundle = compile_model(model, folder, target=target, precision=precision)
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)
    assert manifest(bundle)["requires"]["ptx"] is None
    return [launch["kernel"].partition("_")[2] for launch in launches(bundle)]


@pytest.mark.parametrize(("generate", "precision"), [(random_conv, "fp16"), (random_matmul, "tf32")])
def test_products(generate, precision, target, tmp_path, monkeypatch):
    random = np.random.default_rng(list(target.encode()))
    force(monkeypatch, random, is_tensor)
    assert any(kernel.endswith("_tensor") for kernel in check(*generate(random), tmp_path, target, precision))


def test_a_pooled_convolution(target, tmp_path, monkeypatch):
    monkeypatch.setattr(test_pooling.algorithms, "fusion_pays", lambda *nodes, **options: True)
    random = np.random.default_rng(list(target.encode()))
    force(monkeypatch, random, is_tensor)
    feeds, weights = {"x": normal(random, 2, 16, 13, 18)}, {"w": normal(random, 72, 16, 3, 3), "b": normal(random, 72)}
    kernels = check(test_pooling.block(feeds, weights, [node("Relu", "c", "r")]), feeds, tmp_path, target)
    assert "conv_gemm_tensor" in kernels and "window" not in kernels


def test_sums_feed_the_next_product_only_where_the_layout_allows(target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    test_pairs.force_pairs(monkeypatch, random, test_pairs.BackToBack)
    kernels = check(*test_pairs.block(random, (2, 8, 9, 9), (16, 8, 3, 3), 8), tmp_path, target)
    assert "conv_gemm_gemm_tensor" not in kernels
