"""Pools in passes, the serial ops and products of integers under Oclgrind, at extents that fill no vector or tile."""

import numpy as np
import pytest

from tests.compiled import needs_oclgrind
from tests.devices.test_simulated import apart, assert_clean_and_right  # noqa: F401
from tests.onnx_models import make_model, node

pytestmark = [needs_oclgrind, pytest.mark.sweep]


@pytest.mark.parametrize("name", ["cpu-avx2", "cpu-avx512", "videocore4", "powervr-bxm", "nvidia"])
@pytest.mark.usefixtures("apart")
def test_no_access_strays(name, tmp_path):
    random = np.random.default_rng(0)
    feeds = {
        "image": random.standard_normal((1, 1, 37, 45), np.float32),
        "table": random.standard_normal((70, 36), np.float32),
        "rows": random.integers(-70, 70, (20, 1)),
        "updates": random.standard_normal((20, 36), np.float32),
        "a": random.integers(-99, 99, (19, 19), np.int32),
    }
    nodes = [
        node("MaxPool", "image", "peaks", kernel_shape=[21, 23], pads=[10, 11] * 2),
        node("AveragePool", "image", "means", kernel_shape=[27, 19], pads=[13, 9] * 2, strides=[1, 2]),
        node("ScatterND", "table rows updates", "scattered", reduction="add"),
        node("CumSum", "scattered axis", "sums"),
        node("TopK", "table k", "sorted order", axis=0),
        node("MatMul", "a a", "square"),
    ]
    weights = {"axis": np.int64(0), "k": np.int64([70])}
    model = make_model(nodes, feeds, ["peaks", "means", "sums", "sorted", "square"], weights)
    assert_clean_and_right(model, feeds, tmp_path, f"{name},chain_groups=0,gflops=1")
