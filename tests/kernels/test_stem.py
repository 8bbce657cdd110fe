"""A strided convolution of few channels on tensor cores, against onnxruntime."""

import numpy as np
import pytest

from tests.compiled import hopper_target, run_compiled
from tests.kernels.contractions import force, normal, sandwich
from tests.kernels.test_precision import ONE_PRODUCT
from tests.onnx_models import assert_outputs_close, run_onnxruntime
from tests.sweeps import seeds


@pytest.mark.parametrize("seed", seeds(4, 32))
def test_random_geometry(seed, tmp_path, monkeypatch):
    """A NaN reaches exactly the windows that hold it."""
    random = np.random.default_rng([seed, 130])
    kernel = [int(random.integers(1, 8)), (7, 3, 11, 4, 1, 2, 15, 5)[seed % 8]]
    strides = [int(random.integers(1, 4)), int(random.choice([2, 2, 4]))]
    x = normal(random, 2, random.integers(1, 5), random.integers(36, 44), random.integers(60, 90))
    w = normal(random, random.choice([5, 16, 40, 64]), x.shape[1], *kernel)
    attributes = {"pads": random.integers(0, 4, 4).tolist(), "strides": strides, "dilations": [1 + seed % 3 // 2, 1]}
    model, feeds = sandwich(random, "Conv", x, w, **attributes)
    feeds["x"][1, 0, 10:13, 20] = feeds["x"][0, -1, 20:23, 33] = np.nan
    force(monkeypatch, random, lambda found: found.name == "stem")
    target = hopper_target(tmp_path, ("wgmma", "mma")[seed // 4 % 2])
    actual = run_compiled(model, feeds, tmp_path, target=target, precision="fp16")
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)
