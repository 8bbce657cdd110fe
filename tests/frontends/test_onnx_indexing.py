"""Sorts, scans, scatters and run-time indices on the device, at sizes that take several launches, against NumPy."""

import numpy as np
import pytest

import nncompiler
from tests.compiled import TARGETS, compile_model, launches, run_bundle, run_compiled
from tests.frontends.onnx_cases import i64, node_case
from tests.onnx_models import (
    assert_close,
    assert_outputs_close,
    make_model,
    node,
    run_interpreter,
    run_onnxruntime,
    save,
)

INT64 = np.iinfo(np.int64)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run_node(folder, op_type, *operands, target="auto", **options):
    """The outputs on the device, once the interpreter is seen to agree."""
    case = node_case(op_type, *operands, **options)
    outputs = run_compiled(case.model, case.feeds, folder, target=target)
    assert_outputs_close(outputs, run_interpreter(save(case.model, folder), case.feeds), tolerance=1e-3)
    return list(outputs.values())


@pytest.mark.parametrize(
    ("shape", "axis", "k", "largest", "dtype", "target"),
    [
        ((2, 5000), 1, 300, 1, np.float32, "auto"),
        ((257, 3), 0, 257, 0, np.float16, "generic"),
        ((2, 40, 3), 1, 1, 1, np.int64, "nvidia-hopper"),
        ((3, 1), 1, 1, 0, np.uint8, "cpu-avx2"),
    ],
)
def test_top_k_keeps_ties_in_order_and_ranks_nan_highest(shape, axis, k, largest, dtype, target, random, tmp_path):
    x = random.integers(0, 50, shape).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[random.integers(x.size, size=9)] = [np.nan, np.inf, -np.inf] * 3
    keys = np.nan_to_num(x.astype(np.float64), nan=200, posinf=100, neginf=-100)
    expected = np.argsort(-keys if largest else keys, axis, kind="stable").take(range(k), axis)
    values, positions = run_node(tmp_path, "TopK", x, i64(k), outputs="y i", axis=axis, largest=largest, target=target)
    assert_close(positions, expected)
    assert_close(values, np.take_along_axis(x, expected, axis))


@pytest.mark.parametrize(
    ("shape", "axis", "target"), [((70_001,), 0, "auto"), ((3, 300, 2), 1, "nvidia-hopper"), ((5, 8), 0, "generic")]
)
def test_a_running_sum_of_integers_is_exact(shape, axis, target, random, tmp_path):
    x = random.integers(-(2**40), 2**40, shape)
    assert_close(run_node(tmp_path, "CumSum", x, np.int64(axis), target=target)[0], x.cumsum(axis))


def test_a_running_sum_of_halves_is_rounded_once(tmp_path):
    x = np.ones(5000, np.float16)
    (y,) = run_node(tmp_path, "CumSum", x, np.int64(0), reverse=1)
    assert_close(y, np.arange(5000, 0, -1).astype(np.float16), tolerance=0)


def test_a_long_running_product_does_not_overflow_on_the_way(tmp_path):
    x = np.float32([0, *[1e30] * 999])
    assert_close(run_node(tmp_path, "CumProd", x, np.int64(0), opset=26)[0], np.zeros_like(x))


@pytest.mark.parametrize("target", TARGETS[:2])
def test_colliding_updates_are_added_in_order(target, random, tmp_path):
    x, updates = (random.standard_normal(shape, np.float32) for shape in [(50, 4), (3000, 4)])
    rows, expected = random.integers(-40, 40, 3000), x.copy()
    for row, update in zip(rows, updates, strict=True):
        expected[row] += update
    (y,) = run_node(tmp_path, "ScatterND", x, rows[:, None], updates, fed=3, reduction="add", target=target)
    assert_close(y, expected, tolerance=0)


@pytest.mark.parametrize(("reduction", "expected"), [("none", [3, 9, 4]), ("max", [9, 9, 9]), ("mul", [27, 9, 72])])
def test_a_scatter_with_constant_indices_sorts_nothing(reduction, expected, tmp_path):
    feeds = {"x": np.full(3, 9, np.float32), "new": np.float32([1, 2, 3, 4])}
    nodes = [node("ScatterElements", "x at new", "y", reduction=reduction)]
    bundle = compile_model(make_model(nodes, feeds, weights={"at": i64(0, 2, 0, -1)}, opset=18), tmp_path)
    assert_close(run_bundle(bundle, feeds)["y"], np.float32(expected))
    assert len(launches(bundle)) == (1 if reduction == "none" else 2)


def test_an_index_out_of_range_reads_the_nearest_end_and_writes_nothing(tmp_path):
    x, at = np.float32([[1, 2, 3], [4, 5, 6]]), i64(INT64.max, INT64.min, 2**32, 3, -4, -2)
    feeds = {"x": x, "at": at.reshape(2, 3), "pairs": np.stack([at, at[::-1]], 1), "new": -x.ravel(), "rows": -x}
    feeds["pairs"][0] = 1, -1
    nodes = [
        node("Gather", "x at", "gathered", axis=1),
        node("GatherElements", "x at", "elements", axis=1),
        node("GatherND", "x pairs", "slices"),
        node("ScatterElements", "x at rows", "scattered", axis=1),
        node("ScatterND", "x pairs new", "placed"),
    ]
    expected = {
        "gathered": x[:, [[2, 0, 2], [2, 0, 1]]],
        "elements": np.float32([[3, 1, 3], [6, 4, 5]]),
        "slices": np.float32([6, 1, 6, 6, 1, 3]),
        "scattered": np.float32([[1, 2, 3], [4, -6, 6]]),
        "placed": np.float32([[1, 2, 3], [4, 5, -1]]),
    }
    model = make_model(nodes, feeds, list(expected))
    assert_outputs_close(run_compiled(model, feeds, tmp_path), expected)
    assert_outputs_close(run_interpreter(save(model, tmp_path), feeds), expected)


def test_a_grid_that_is_not_finite_samples_nothing(tmp_path):
    grid = np.float32([[np.inf, 0], [0, -np.inf], [np.nan, 0], [3e38, -3e38], [0, 0]]).reshape(1, 1, 5, 2)
    (y,) = run_node(tmp_path, "GridSample", np.ones((1, 1, 3, 3), np.float32), grid, fed=2)
    assert_close(y.ravel(), np.float32([0, 0, 0, 0, 1]))


def test_integer_products_stay_exact_beyond_the_reach_of_a_float(random, tmp_path):
    a, b = random.integers(200, 256, (5, 1001), np.uint8), random.integers(-128, -100, (1001, 24), np.int8)
    (y,) = run_node(tmp_path, "MatMulInteger", a, b)
    assert_close(y, a.astype(np.int32) @ b.astype(np.int32))


def test_rows_stay_independent_through_every_new_primitive(random, tmp_path):
    """So one plan serves any batch, also when it is compiled from saved IR."""
    nodes = [
        node("CumSum", "x one", "sums"),
        node("TopK", "sums k", "best at"),
        node("GatherElements", "x at", "picked", axis=1),
        node("ScatterElements", "x at best", "y", axis=1),
    ]
    feeds = {"x": random.standard_normal((5, 20), np.float32)}
    model = make_model(nodes, feeds, ["picked", "y"], {"one": np.int64(1), "k": i64(3)}, batch="n")
    nncompiler.compile(save(model, tmp_path), tmp_path / "ir", batch=1, emit="ir")
    nncompiler.compile(tmp_path / "ir", tmp_path / "bundle", batch=2)
    assert_outputs_close(run_bundle(tmp_path / "bundle", feeds), run_onnxruntime(model, feeds))


def test_a_confident_class_keeps_its_log_probability(tmp_path):
    x = np.float32([[0, -20, -25], [3, 3, -30]])
    wide = x.astype(np.float64)
    y = run_compiled(make_model([node("LogSoftmax", "x", "y")], {"x": x}), {"x": x}, tmp_path)["y"]
    np.testing.assert_allclose(y, wide - np.log(np.exp(wide).sum(1, keepdims=True)), rtol=1e-5)
