"""One row by encoded weights on a GPU, with whatever computes that row, against NumPy in float64."""

import numpy as np
import pytest

from nncompiler.frontends.decoders.blocks import matrix
from nncompiler.ir import build, nn
from nncompiler.runtime import building
from tests.compiled import launches, run_bundle
from tests.kernels.contractions import force, normal
from tests.kernels.encoded import Weights, compile_graph, random_rows, way, weights
from tests.onnx_models import assert_close

TOLERANCES = {"fp32": 5e-6, "fp16": 5e-5}  # Rounding the row to halves would give 2e-4.


def times(x, w):
    return build.matmul(x, build.move_axis(w.node, -1, -2))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """From a function of one input to its bundle's result, and the number of launches."""

    def compiled(function, x, precision="fp16", panels=None):
        def accepts(found):
            return way(found) == "Row" and panels in (None, found.multiply.panels)

        force(monkeypatch, np.random.default_rng(x.size), accepts)
        bundle = compile_graph(function, {"x": x}, tmp_path, target="nvidia-hopper", precision=precision)
        return run_bundle(bundle, {"x": x})["y"], len(launches(bundle))

    return compiled


@pytest.mark.parametrize(
    ("type", "precision", "panels"),
    [
        *(("Q4_0", "fp16", 1), ("Q8_0", "fp16", 7), ("Q5_1", "fp16", 3), ("Q4_K", "fp16", 8), ("Q6_K", "fp16", 5)),
        *(("F16", "fp16", 2), ("BF16", "fp16", 7), ("F32", "fp32", 4), ("Q5_K", "fp32", 6)),
    ],
)
def test_each_block_type(type, precision, panels, run):
    (raw, values), x = random_rows(type, 261, 1280), normal(np.random.default_rng(0), 1, 1280)
    actual, _ = run(lambda x: times(x, Weights(matrix(type, [raw]), values)), x, precision, panels)
    assert_close(actual, (x.astype(float) @ values.T).astype("f"), tolerance=TOLERANCES[precision])


@pytest.mark.parametrize(
    ("shape", "block", "code", "zeros"),
    [
        ((5, 8352), (1, 16), "uint8", "fractional"),
        ((40, 96), (3, 96), "int2", "whole"),
        ((33, 64), (1, 4), "uint4", "whole"),
    ],
)
def test_other_formats(shape, block, code, zeros, run):
    random = np.random.default_rng(0)
    x, w = normal(random, 1, shape[1]), weights(random, shape, block, code, zeros)
    assert_close(run(lambda x: times(x, w), x)[0], (x @ w.values.T).astype("f"), tolerance=TOLERANCES["fp16"])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_reaches_every_column(value, run):
    random = np.random.default_rng(0)
    x, w = normal(random, 1, 64), weights(random, (20, 64), (1, 32))
    x[0, 37] = value
    assert not np.isfinite(run(lambda x: times(x, w), x)[0]).any()


@pytest.mark.parametrize("size", [0, 1e-20, 1e20])
def test_a_row_of_any_size_keeps_its_digits(size, run):
    random = np.random.default_rng(0)
    x, w = normal(random, 1, 64) * np.float32(size), weights(random, (20, 64), (1, 32))
    expected = x @ w.values.T
    assert abs(run(lambda x: times(x, w), x)[0] - expected).max() <= 2 * TOLERANCES["fp16"] * abs(expected).max()


def test_a_rough_reciprocal_does_not_overflow_the_largest_short(run, monkeypatch):
    """A driver chooses the precision of native_recip. That of Intel's CPU runtime is 12 bits."""
    rough = "#undef native_recip\n#define native_recip(x) (1.0004f / (x))\n"
    monkeypatch.setattr(building, "_completed", lambda device, source: rough + source)
    random = np.random.default_rng(0)
    x, w = normal(random, 1, 64), weights(random, (20, 64), (1, 32))
    assert_close(run(lambda x: times(x, w), x)[0], (x @ w.values.T).astype("f"), tolerance=TOLERANCES["fp16"])


GAINS = np.linspace(0.5, 2, 96, dtype="f")
ROWS = {  # In the IR, and in NumPy.
    "rms norm": (
        lambda x: nn.rms_norm(x, build.constant(GAINS), [-1], 0.25),
        lambda x: x / np.sqrt(np.mean(x * x) + 0.25) * GAINS,
    ),
    "layer norm": (
        lambda x: nn.layer_norm(x, build.constant(GAINS), build.constant(-GAINS), [-1], 0.25),
        lambda x: (x - x.mean()) / np.sqrt(x.var() + 0.25) * GAINS - GAINS,
    ),
    "gate": (lambda x: nn.swish(x) * (x + 1), lambda x: x / (1 + np.exp(-x)) * (x + 1)),
}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_row_is_computed_on_the_way(row, precision, run):
    random, (in_ir, in_numpy) = np.random.default_rng(0), ROWS[row]
    x, w = normal(random, 1, 96) + 1, weights(random, (96, 96), (1, 32))
    actual, count = run(lambda x: times(in_ir(x), w) + x, x, precision)
    assert_close(actual, (in_numpy(x.astype(float)) @ w.values.T + x).astype("f"), tolerance=TOLERANCES[precision])
    assert count == 1


@pytest.mark.parametrize(("is_added", "count"), [(False, 2), (True, 3)])
def test_a_row_is_stored_only_if_more_than_products_read_it(is_added, count, run):
    random, (in_ir, in_numpy) = np.random.default_rng(0), ROWS["rms norm"]
    x, (u, v) = normal(random, 1, 96), (weights(random, (96, 96), (1, 32), code) for code in ("uint4", "int8"))

    def layer(x):
        row = in_ir(x)
        return times(row, u) * times(row, v) + (row if is_added else 0)

    row = in_numpy(x.astype(float))
    actual, launched = run(layer, x, "fp32")
    assert_close(actual, ((row @ u.values.T) * (row @ v.values.T) + row * is_added).astype("f"))
    assert launched == count
