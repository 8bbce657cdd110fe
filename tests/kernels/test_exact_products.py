"""Products of doubles and of plain integers go through the tiled multiplies, and lose no bits on the way."""

import numpy as np
import pytest

from nncompiler.schedule.multiplies.simt import SimtMultiply
from tests.compiled import compile_model, launches, run_bundle
from tests.kernels.contractions import force
from tests.onnx_models import assert_close, make_model, node, run_onnx_reference
from tests.sweeps import seeds

DTYPES = ("f8", "i4", "i8", "u1", "u8", "i2", "u4", "i1", "u2")
TARGETS = ("cpu-avx2", "nvidia-hopper", "cpu-avx512", "auto")


def numbers(random, dtype, *shape):
    """Integers take their whole range, so that products and sums wrap around."""
    if dtype == "f8":
        return random.standard_normal(shape)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("seed", seeds(2, 72))
def test_matrix_products(seed, tmp_path, monkeypatch):
    random, dtype = np.random.default_rng(seed), DTYPES[seed % len(DTYPES)]
    m, k, n = random.choice([1, 7, 33, 70]), random.choice([3, 64, 301]), random.choice([1, 5, 24, 71])
    a, b, c = numbers(random, dtype, 2, m, k), numbers(random, dtype, k, n), numbers(random, dtype, n)
    feeds, weights = ({"a": a, "b": b}, {"c": c}) if seed % 3 else ({"a": a}, {"b": b, "c": c})
    nodes = [node("Einsum", "a b", "p", equation="gmk,kn->gmn"), node("Add", "p c", "y")]
    taken = force(monkeypatch, random, lambda found: found.name == "gemm")
    bundle = compile_model(make_model(nodes, feeds, weights=weights), tmp_path, target=TARGETS[seed % len(TARGETS)])
    assert taken
    assert_close(run_bundle(bundle, feeds)["y"], a @ b + c, tolerance=1e-14)


@pytest.mark.parametrize("seed", seeds(0, 12))
def test_convolutions_of_doubles(seed, tmp_path, monkeypatch):
    random, op = np.random.default_rng(seed), "ConvTranspose" if seed % 3 == 2 else "Conv"
    feeds, weights = {"x": numbers(random, "f8", 2, 6, 9, 8)}, {"w": numbers(random, "f8", 6, 6, 3, 3)}
    nodes = [node("Neg", "x", "a"), node(op, "a w", "y", pads=[1, 0, 2, 1], strides=[1, 2])]
    model = make_model(nodes, feeds, weights=weights)
    force(monkeypatch, random, lambda found: found.name == "gemm")
    bundle = compile_model(model, tmp_path, target=TARGETS[seed % len(TARGETS)], precision="fp16")
    assert_close(run_bundle(bundle, feeds)["y"], run_onnx_reference(model, feeds)["y"], tolerance=1e-14)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["f8", "i8", "u4"])
def test_k_in_slices_and_splits(dtype, tmp_path, monkeypatch):
    def accepts(found):
        multiply = getattr(found, "multiply", None)
        return isinstance(multiply, SimtMultiply) and multiply.slices > 1 and multiply.splits > 1

    random = np.random.default_rng(0)
    feeds = {"a": numbers(random, dtype, 20, 700), "b": numbers(random, dtype, 700, 18)}
    force(monkeypatch, random, accepts)
    bundle = compile_model(make_model([node("MatMul", "a b", "y")], feeds), tmp_path, target="nvidia-hopper")
    assert_close(run_bundle(bundle, feeds)["y"], feeds["a"] @ feeds["b"], tolerance=1e-14)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_a_large_product_is_tiled(dtype, target, tmp_path):
    feeds = dict.fromkeys("ab", np.zeros((512, 512), dtype))
    bundle = compile_model(make_model([node("MatMul", "a b", "y")], feeds), tmp_path, target=target)
    assert {launch["algorithm"] for launch in launches(bundle)} == {"gemm"}
