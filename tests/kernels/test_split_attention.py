"""Attention for one query on a GPU, which is split over the keys."""

import numpy as np
import pytest

from tests.compiled import compile_model, launches, run_bundle
from tests.kernels.test_attention import attention
from tests.kernels.test_caches import Layer
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnx_reference, run_onnxruntime


def stems(bundle):
    return [launch["kernel"].split("_", 1)[1] for launch in launches(bundle)]


def split(nodes, feeds, weights, folder, target):
    model = make_model(nodes, feeds, weights=weights)
    bundle = compile_model(model, folder, target=target, shape={name: x.shape for name, x in feeds.items()})
    assert stems(bundle) == ["attention_split", "attention_merge"]
    return model, run_bundle(bundle, feeds)


@pytest.mark.parametrize(
    ("target", "keys", "depth", "mask"),
    [("nvidia-hopper", 700, 24, "keys"), ("amd-rdna,compute_units=1", 333, 256, "capped"), ("intel-gpu", 3, 8, "bias")],
)
def test_masks_and_depths(target, keys, depth, mask, tmp_path):
    nodes, feeds, weights = attention(np.random.default_rng(0), 1, keys, depth, depth, mask)
    model, actual = split(nodes, feeds, weights, tmp_path, target)
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=1e-5)


@pytest.mark.parametrize("drops_nan", [False, True])
def test_masked_rows_nan_and_infinity(drops_nan, tmp_path):
    after = [node("IsNaN", "p", "bad"), node("Where", "bad zero p", "w")] * drops_nan
    nodes, feeds, weights = attention(np.random.default_rng(0), 1, 75, 16, 16, "bias", (1, 7), after)
    feeds["m"][0, 0] = feeds["m"][0, 1, :, :70] = -np.inf
    feeds["m"][0, 2, 0, 9], feeds["m"][0, 3, 0, 74], feeds["m"][0, 4, 0, 70] = np.nan, np.inf, 200
    feeds["v"][0, 5, 40, 3] = np.nan
    model, actual = split(nodes, feeds, weights, tmp_path, "nvidia-hopper")
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(actual["y"], run_onnx_reference(model, feeds)["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "heads"), [(Layer(heads=1, group=8, depth=128), 4), (Layer(heads=2, group=3, depth=96, window=77), 3)]
)
def test_heads_that_share_a_long_cache_read_it_together(layer, heads, tmp_path, monkeypatch):
    monkeypatch.setattr("nncompiler.schedule.algorithms.team_attention._MOST_SPLITS", 2)
    bundle = layer.compile(tmp_path, "nvidia-hopper", "fp16", tokens=(1,), past=range(140))
    assert f"{heads} head(s) at a time" in next(bundle.glob("kernels/*attention_split.cl")).read_text()
    layer.check(bundle, "fp16", [1] * 140)
