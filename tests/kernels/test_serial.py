"""Scatters, scans and sorts in each of their forms, against NumPy."""

import numpy as np
import pytest

from tests.compiled import compile_model, launches, run_bundle, run_compiled
from tests.kernels.ranged import Ranged
from tests.onnx_models import assert_close, make_model, node
from tests.sweeps import seeds

TARGETS = ("cpu-avx2", "nvidia-hopper", "auto", "generic")
REDUCTIONS = {"add": np.add, "none": lambda _, update: update, "max": np.maximum, "mul": np.multiply, "min": np.minimum}


@pytest.mark.parametrize("seed", seeds(2, 100))
def test_a_scatter_has_the_bits_of_its_definition(seed, tmp_path):
    random, target = np.random.default_rng(seed), TARGETS[seed % len(TARGETS)]
    reduction, combine = list(REDUCTIONS.items())[seed % len(REDUCTIONS)]
    dtype, moves_rows = random.choice(["f4", "f4", "f4", "i4", "i8", "u1"]), seed % 3 == 0
    extent, count = random.choice([1, 7, 50]), random.choice([5, 30, 400])
    before = () if moves_rows else [(), (3,)][random.integers(2)]
    after = [(), (5,), (64,), (3, 12), (77,)][random.integers(5)]
    x, updates = (random.uniform(0.5, 1.5 if dtype == "f4" else 99, (*before, n, *after)) for n in (extent, count))
    indices = random.integers(-extent - 1, extent + 1, (count, 1) if moves_rows else updates.shape)
    feeds = {"x": x.astype(dtype), "i": indices, "u": updates.astype(dtype)}
    expected = feeds["x"].copy()
    for at in np.ndindex(updates.shape):
        if -extent <= (index := indices[at[0], 0] if moves_rows else indices[at]) < extent:
            place = (*at[: len(before)], index, *at[len(before) + 1 :])
            expected[place] = combine(expected[place], feeds["u"][at])

    op, axis = ("ScatterND", {}) if moves_rows else ("ScatterElements", {"axis": len(before)})
    last, expected = [
        (node("Identity", "s", "y"), expected),
        (node("Transpose", "s", "y"), expected.T),
        (node("Add", "s x", "y"), expected + feeds["x"]),
    ][random.integers(3)]
    model = make_model([node(op, "x i u", "s", reduction=reduction, **axis), last], feeds, opset=18)
    np.testing.assert_array_equal(run_compiled(model, feeds, tmp_path, target=target)["y"], expected, strict=True)


def test_a_cpu_sorts_nothing_for_a_histogram(tmp_path):
    feeds = {"x": np.zeros(256, np.float32), "i": np.zeros(1 << 16, np.int64), "u": np.zeros(1 << 16, np.float32)}
    model = make_model([node("ScatterElements", "x i u", "y", reduction="add")], feeds)
    found = launches(compile_model(model, tmp_path, target="cpu-avx2"))
    assert [launch["algorithm"] for launch in found].count("scatter") == 2


@pytest.mark.parametrize("seed", seeds(1, 32))
def test_running_sums(seed, tmp_path):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 3]), random.choice([9, 300, 1000]), random.choice([1, 3, 40, 101, 2056])
    feeds = {"x": random.uniform(0, 9, shape).astype(("f4", "i4", "f4", "i8", "f2")[seed % 5])}
    model = make_model([node("CumSum", "x axis", "y", reverse=seed % 3 // 2)], feeds, weights={"axis": np.int64(1)})
    step = -1 if seed % 3 == 2 else 1
    expected = feeds["x"][:, ::step].cumsum(1, float)[:, ::step].astype(feeds["x"].dtype)
    actual = run_compiled(model, feeds, tmp_path, target=TARGETS[seed % len(TARGETS)])["y"]
    assert_close(actual, expected, tolerance=1e-4 if expected.dtype == "f2" else 4e-7)


@pytest.mark.parametrize("seed", seeds(1, 22))
def test_sorting_by_bytes(seed, tmp_path):
    """Equal keys keep their order, the two zeros among them, and a NaN of either sign is the greatest."""
    random, largest = np.random.default_rng(seed), seed % 2
    dtype = np.dtype(("f4", "i8", "f8", "f2", "i1", "u1", "i2", "u2", "i4", "u4", "u8")[seed % 11])
    if dtype.kind == "f":
        pool = np.array([*random.standard_normal(90), 0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf], dtype)
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = np.array([*random.integers(least, most, 90, dtype), least, most, 0, 1], dtype)
    feeds = {"x": random.choice(pool, (2, 500, 3))}
    model = make_model([node("TopK", "x k", "y i", axis=1, largest=largest)], feeds, "i", {"k": np.int64([499])})
    bundle = compile_model(model, tmp_path, target="cpu-avx2")
    assert any("radix" in launch["kernel"] for launch in launches(bundle))
    ranks = np.unique(feeds["x"], return_inverse=True)[1]
    expected = np.argsort(-ranks if largest else ranks, 1, stable=True)[:, :499]
    assert_close(run_bundle(bundle, feeds)["i"], expected)


@pytest.mark.sweep
def test_a_large_sort_merges_few_runs_at_a_time(tmp_path):
    feeds = {"x": np.random.default_rng(0).integers(0, 999, 70_001).astype(np.float32)}
    model = make_model([node("TopK", "x k", "y i", largest=0)], feeds, "i", {"k": np.int64([300])})
    actual = run_compiled(model, feeds, tmp_path, target="generic")["i"]
    assert_close(actual, np.argsort(feeds["x"], stable=True)[:300])


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("columns", [64, "c"])
def test_live_extents(columns, target, tmp_path):
    nodes = [
        node("ArgMax", "scores", "i", axis=1),
        node("ScatterND", "x i u", "s", reduction="add"),
        node("CumSum", "s axis", "y"),
        node("Shape", "x", "k", end=1),
        node("TopK", "x k", "z order", axis=0),
    ]
    shapes = {"x": ("n", columns), "scores": ("m", "n"), "u": ("m", columns)}
    ranges = {"n": range(1, 400), "m": range(1, 90)} | ({"c": range(1, 100)} if columns == "c" else {})
    ranged = Ranged(nodes, shapes, ranges, {"axis": np.int64(0)}, ("y", "z"))
    ranged.check(tmp_path, np.random.default_rng(0), target=target)
