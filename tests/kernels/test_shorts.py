"""Products by integer codes on a CPU, with the left matrix in blocks of shorts."""

import numpy as np
import pytest

from nncompiler.frontends.decoders.blocks import matrix
from nncompiler.ir import Precision, TensorType, build, nn
from nncompiler.ir.sizes import dimension
from nncompiler.ir.types import FLOAT32
from nncompiler.schedule import algorithms
from nncompiler.targets import find_target
from tests.compiled import run_bundle
from tests.kernels.contractions import force, normal
from tests.kernels.encoded import Weights, compile_graph, random_rows, way, weights
from tests.onnx_models import assert_close

WAYS = ("FewShorts", "ManyShorts")
TOLERANCE = 5e-5  # Rounding the rows to halves would give 2e-4.
CASES = [  # The target, the shape [n, k], the block, the code, the zero points and the scales' type.
    ("cpu-avx2", (48, 1120), (1, 32), "int4", "uniform", np.float16),
    ("cpu-avx2", (37, 80), (1, 16), "uint8", "fractional", np.float32),
    ("cpu-avx512", (70, 512), (1, 256), "uint2", "whole", np.float32),
    ("cpu-neon", (21, 96), (3, 96), "int8", "whole", np.float16),
]


def by(w):
    return lambda x: build.matmul(x, build.move_axis(w.node, -1, -2))


def product(x, w, name, folder, monkeypatch, target="cpu-avx2"):
    force(monkeypatch, np.random.default_rng(x.size), lambda found: way(found) == name)
    return run_bundle(compile_graph(by(w), {"x": x}, folder, target=target, precision="fp16"), {"x": x})["y"]


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("case", range(len(CASES)))
def test_each_format(name, case, tmp_path, monkeypatch):
    random, (target, shape, *rest) = np.random.default_rng(case), CASES[case]
    x, w = normal(random, 3 + 14 * case, shape[1]), weights(random, shape, *rest)
    actual = product(x, w, name, tmp_path, monkeypatch, target)
    assert_close(actual, (x @ w.values.T).astype(np.float32), tolerance=TOLERANCE)


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("type", ["Q5_1", "Q4_K", "Q6_K"])
def test_split_codes_offsets_and_two_levels_of_scales(name, type, tmp_path, monkeypatch):
    (raw, values), x = random_rows(type, 24, 768), normal(np.random.default_rng(0), 7, 768)
    actual = product(x, Weights(matrix(type, [raw]), values), name, tmp_path, monkeypatch)
    assert_close(actual, x @ values.T, tolerance=TOLERANCE)


@pytest.mark.parametrize("name", WAYS)
def test_each_row_keeps_its_digits_or_its_nan(name, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    x, w = normal(random, 2, 5, 64), weights(random, (2, 20, 64), (1, 1, 32))
    x[0, 0, 3], x[0, 1, 63], x[0, 2, 17] = np.nan, np.inf, -np.inf
    x[1] *= np.float32([[0], [1e-30], [1e-6], [1e6], [1e30]])
    actual = product(x, w, name, tmp_path, monkeypatch)
    assert not np.isfinite(actual[0, :3]).any() and np.isfinite(actual[0, 3:]).all()
    for row, expected in zip(actual[1], x[1] @ w.values[1].T, strict=True):
        assert abs(row - expected).max() <= 2 * TOLERANCE * abs(expected).max()


@pytest.mark.parametrize("name", WAYS)
def test_the_largest_levels_and_codes_do_not_overflow(name, tmp_path, monkeypatch):
    codes, x = np.full((16, 512), 255, np.uint8), np.float32([[1], [-1]]).repeat(512, 1)
    w = Weights(nn.decode("uint8", codes, np.ones((16, 1), np.float32), np.zeros((1, 1), np.uint8), (1, 512)), codes)
    assert_close(product(x, w, name, tmp_path, monkeypatch), x @ codes.T, tolerance=1e-6)


def test_a_live_number_of_rows(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr("nncompiler.driver.regimes._NARROW", 1000)
    taken = force(monkeypatch, random, lambda found: way(found) == "ManyShorts")
    w, rows = weights(random, (130, 1056), (1, 32)), dimension("rows", range(1, 421), "--dim rows")
    types = {"x": TensorType(FLOAT32, (rows.extent, 1056))}
    bundle = compile_graph(by(w), types, tmp_path, target="cpu-avx2", precision="fp16")
    assert taken
    for count in (1, 7, 420):
        x = normal(random, count, 1056)
        assert_close(run_bundle(bundle, {"x": x})["y"], (x @ w.values.T).astype(np.float32), tolerance=TOLERANCE)


@pytest.mark.parametrize(("rows", "name"), [(1, "FewShorts"), (512, "ManyShorts")])
def test_they_are_chosen_only_where_rounding_is_allowed(rows, name):
    w, target = weights(np.random.default_rng(0), (576, 576), (1, 32)), find_target("cpu-avx2", None)
    node = by(w)(build.GraphBuilder().input("x", TensorType(FLOAT32, (rows, 576))))
    assert way(algorithms.choose(node, target, "auto", Precision.FP16)) == name
    assert set(map(way, algorithms.candidates(node, target, "auto", Precision.FP32))).isdisjoint(WAYS)
