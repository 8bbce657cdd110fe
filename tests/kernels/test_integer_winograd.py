"""Winograd on bytes is exact, against NumPy."""

import numpy as np
import pytest

from nncompiler.schedule.algorithms.integer_winograd import IntegerWinograd
from tests.compiled import compile_model, launches, run_bundle, run_compiled
from tests.kernels.contractions import force
from tests.kernels.quantised import FORMS, Product, layer, levels
from tests.onnx_models import make_model, node


def tiles_of(outputs):
    return lambda found: isinstance(found, IntegerWinograd) and found.outputs == outputs


def plain_sums(random, x, w, **attributes):
    product = Product("Conv", x.shape, w.shape, attributes)
    return layer(random, product, "integer", x=x, w=w, xz=x.dtype.type(0), wz=np.int8(0))


@pytest.mark.parametrize(
    ("outputs", "filters", "target"),
    [(2, 3, "cpu-avx2"), (4, 24, "cpu-avx2"), (4, 70, "cpu-avx512"), (2, 20, "cpu-neon")],
)
def test_random_geometry(outputs, filters, target, tmp_path, monkeypatch):
    random = np.random.default_rng(filters)
    shape, pads = (2, random.choice([16, 48]), *random.integers(3, 15, 2)), random.integers(0, 4, 4).tolist()
    product = Product("Conv", shape, (filters, shape[1], 3, 3), {"pads": pads})
    case = layer(random, product, FORMS[filters % len(FORMS)])
    force(monkeypatch, random, tiles_of(outputs))
    case.check(run_compiled(case.model, case.feeds, tmp_path, target=target))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_extreme_levels_fit_the_transforms(dtype, tmp_path, monkeypatch):
    """Each point is largest for some pattern of the two extremes, and its sums then wrap around many times."""
    random = np.random.default_rng(0)
    signs = np.array([[1, 1, -1, -1, 1, 1], [1, -1, -1, 1, 1, -1], [1] * 6, [-1] * 6])
    patterns = np.einsum("ai,bj->abij", signs, signs).reshape(-1, 1, 6, 6).repeat(112, 1)
    x = np.where(patterns > 0, np.iinfo(dtype).max, np.iinfo(dtype).min).astype(dtype)
    w = np.where(patterns[..., :3, :3] > 0, 127, -128).astype(np.int8)
    case = plain_sums(random, x, w)
    assert abs(case.expected).max() > 0.49 * 2**25
    force(monkeypatch, random, tiles_of(4))
    case.check(run_compiled(case.model, case.feeds, tmp_path, target="cpu-avx2"))


def test_sums_that_the_large_tile_would_lose_take_the_small_one(tmp_path, monkeypatch):
    random, offered = np.random.default_rng(0), set()
    case = plain_sums(random, np.full((1, 128, 9, 9), 255, np.uint8), np.full((8, 128, 3, 3), 127, np.int8))
    assert case.expected.max() > 2**25
    force(monkeypatch, random, lambda found: tiles_of(2)(found) or offered.add(getattr(found, "outputs", 0)))
    case.check(run_compiled(case.model, case.feeds, tmp_path, target="cpu-avx2"))
    assert 4 not in offered


def test_live_extents_and_small_weights(tmp_path):
    random = np.random.default_rng(0)
    w = levels(random, np.int8, 32, 32, 3, 3)
    model = make_model([node("ConvInteger", "x w", "y", pads=[1] * 4)], {"x": w[:1].view(np.uint8)}, weights={"w": w})
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.Clear()
    shape = {"x": [1, 32, range(1, 41), range(1, 41)]}
    bundle = compile_model(model, tmp_path, target="cpu-avx2", conv="winograd", shape=shape)
    assert {launch["algorithm"] for launch in launches(bundle)} == {"winograd"}
    assert (bundle / "weights.bin").stat().st_size <= 1.25 * w.nbytes
    for size in (1, 2), (37, 22):
        x = levels(random, np.uint8, 1, 32, *size)
        expected = Product("Conv", x.shape, w.shape, {"pads": [1] * 4}).sums(x, w, 0, np.int8(0))
        np.testing.assert_array_equal(run_bundle(bundle, {"x": x})["y"], expected)
