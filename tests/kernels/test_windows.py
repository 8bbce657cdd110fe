"""Windows that reach outside their input, and large ones, against their definition in NumPy and against onnxruntime."""

from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from nncompiler.ir.ops import Sliding
from tests.compiled import compile_model, launches, run_bundle, run_compiled
from tests.kernels.contractions import normal
from tests.kernels.ranged import Ranged
from tests.onnx_models import assert_outputs_close, make_model, node, run_interpreter, run_onnxruntime, save
from tests.sweeps import seeds

TARGETS = ("cpu-avx2", "nvidia-hopper", "generic", "auto")


def landings(sliding, extent):
    """For each window, its taps that land and where."""
    starts = (output * sliding.stride - sliding.before for output in range(sliding.count(extent)))
    places = ([start + tap * sliding.dilation for tap in range(sliding.size)] for start in starts)
    return [[(tap, at) for tap, at in enumerate(window) if 0 <= at < extent] for window in places]


def test_clipping_keeps_every_tap_that_lands():
    for *geometry, extent in product((1, 2, 5), (1, 2, 7), (1, 3), range(9), range(9), (1, 2, 4)):
        sliding = Sliding(*geometry)
        if extent + sliding.before + sliding.after >= sliding.span:
            (clipped, first), expected = sliding.clipped(extent), landings(sliding, extent)
            assert [[(tap + first, at) for tap, at in taps] for taps in landings(clipped, extent)] == expected
            is_whole = all(len(taps) == extent for taps in expected)
            assert sliding.covers(extent) == (is_whole and sliding.dilation == 1)


def work(op, shape, folder, weights=None, **attributes):
    """The operations in a plan, and its algorithms."""
    feeds = {"x": np.zeros(shape, np.float32)}
    model = make_model([node(op, ["x", *(weights or ())], "y", **attributes)], feeds, weights=weights)
    found = launches(compile_model(model, folder, target="cpu-avx2"))
    return sum(launch["flops"] for launch in found), {launch["algorithm"] for launch in found}


def test_a_pool_that_covers_its_map_is_a_reduction(tmp_path):
    wide = {"kernel_shape": [1280, 1280], "strides": [1280, 1280], "ceil_mode": 1}
    feeds = {"x": normal(np.random.default_rng(0), 2, 24, 7, 7)}
    model = make_model([node("AveragePool", "x", "y", **wide)], feeds)
    bundle, expected = compile_model(model, tmp_path), {"y": feeds["x"].mean((2, 3), keepdims=True)}
    assert [launch["algorithm"] for launch in launches(bundle)] == ["reduce"]
    assert_outputs_close(run_bundle(bundle, feeds), expected)
    assert_outputs_close(run_interpreter(tmp_path / "model.onnx", feeds), expected)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_work_does_not_follow_the_area_of_a_window(op, tmp_path):
    small, large = (work(op, (1, 8, 256, 256), tmp_path, kernel_shape=[k, k], pads=[k // 2] * 4)[0] for k in (9, 63))
    assert large < 3 * small


def test_a_dilated_convolution_keeps_only_the_taps_that_land(tmp_path):
    random = np.random.default_rng(0)
    feeds, w = {"x": normal(random, 1, 16, 9, 40)}, normal(random, 16, 16, 3, 3)
    atrous = {"dilations": [36, 36], "pads": [36] * 4}
    row = work("Conv", feeds["x"].shape, tmp_path, {"w": w[:, :, :1]}, dilations=[1, 36], pads=[0, 36] * 2)
    assert work("Conv", feeds["x"].shape, tmp_path, {"w": w}, **atrous) == row
    model = make_model([node("Conv", "x w", "y", **atrous)], feeds, weights={"w": w})
    assert_outputs_close(run_compiled(model, feeds, tmp_path), run_onnxruntime(model, feeds))


def random_window(random):
    rank = random.choice([1, 2, 2, 3])
    kernel = random.integers(1, (150, 40, 9)[rank - 1], rank)
    strides, dilations = random.choice([1, 1, 1, 2, 5], rank), random.choice([1, 1, 1, 2], rank)
    pads = random.integers(kernel, size=(2, rank))
    least = np.maximum((kernel - 1) * dilations + 1 - pads.sum(0), dilations)
    pixels = least + random.integers(0, random.choice([3, (900, 90, 24)[rank - 1]]), rank)
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads.ravel()}
    return pixels, {name: values.tolist() for name, values in attributes.items()}


def patches(x, fill, kernel_shape, strides, dilations, pads):
    """With one more axis, for the taps of each window."""
    rank = len(kernel_shape)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]
    steps = (slice(None, None, step) for step in (*strides, *dilations))
    found = sliding_window_view(padded, spans, range(2, x.ndim))[(slice(None), slice(None), *steps)]
    return found.reshape(*found.shape[: x.ndim], -1)


@pytest.mark.parametrize("seed", seeds(2, 96))
def test_random_windows(seed, tmp_path):
    """An infinity or a NaN must reach the windows that hold it, and no others."""
    random, kind = np.random.default_rng(seed), seed % 3
    pixels, window = random_window(random)
    x = normal(random, 1, random.choice([1, 3, 8]), *pixels)
    x.flat[random.integers(x.size, size=3)] = (np.nan, np.inf, -np.inf) if seed % 2 else 9
    with np.errstate(invalid="ignore"):
        if kind == 0:
            op, extra, expected = "MaxPool", {}, patches(x, -np.inf, **window).max(-1)
        elif kind == 1:
            op, extra = "AveragePool", {"count_include_pad": int(random.integers(2))}
            counts = patches(np.ones_like(x), extra["count_include_pad"], **window).sum(-1)
            expected = patches(x, 0, **window).sum(-1) / counts
        else:
            op, extra, expected = "LpPool", {"p": 2}, np.sqrt(patches(x * x, 0, **window).sum(-1))
    is_last = random.random() < 0.4
    nodes = [node("Transpose", "x", "t", perm=[0, x.ndim - 1, *range(1, x.ndim - 1)])] * is_last
    nodes += [node(op, "t" if is_last else "x", "p", **window, **extra), node("Neg", "p", "y")]
    feeds = {"x": np.ascontiguousarray(np.moveaxis(x, 1, -1)) if is_last else x}
    model = make_model(nodes, feeds, opset=19)
    actual = run_compiled(model, feeds, tmp_path, target=TARGETS[seed % len(TARGETS)])
    assert_outputs_close(actual, {"y": -expected}, tolerance=1e-5)
    assert_outputs_close(run_interpreter(save(model, tmp_path), feeds), {"y": -expected}, tolerance=1e-5)


@pytest.mark.parametrize("seed", seeds(1, 24))
def test_the_first_of_equal_maxima_in_a_large_window(seed, tmp_path):
    random = np.random.default_rng(seed)
    pixels, window = random_window(random)
    feeds = {"x": random.integers(0, 60, (2, 2, *pixels)).astype(("f4", "i1", "f2", "u1", "f8")[seed % 5])}
    model = make_model([node("MaxPool", "x", "y i", **window)], feeds, "yi")
    values, places = patches(feeds["x"].astype(int), -1, **window), np.arange(feeds["x"].size)
    places = np.take_along_axis(patches(places.reshape(2, 2, *pixels), -1, **window), values.argmax(-1)[..., None], -1)
    expected = {"y": values.max(-1).astype(feeds["x"].dtype), "i": places[..., 0]}
    assert_outputs_close(run_compiled(model, feeds, tmp_path, target=TARGETS[seed % 2]), expected)


LIVE = [
    ("MaxPool", {"kernel_shape": [21, 21], "pads": [10] * 4}),
    ("AveragePool", {"kernel_shape": [200, 200], "strides": [200, 200], "ceil_mode": 1}),
    ("AveragePool", {"kernel_shape": [23, 19], "pads": [11, 9, 11, 9], "strides": [1, 2]}),
    ("AveragePool", {"kernel_shape": [301, 27], "pads": [150, 13, 150, 13], "count_include_pad": 1}),
    ("MaxPool", {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2], "ceil_mode": 1}),
]


@pytest.mark.parametrize("seed", seeds(0, 2 * len(LIVE)))
def test_live_extents(seed, tmp_path):
    op, attributes = LIVE[seed % len(LIVE)]
    ranges = {"h": range(1, 120), "w": range(1, 140)}
    ranged = Ranged([node(op, "x", "y", **attributes)], {"x": (1, 3, "h", "w")}, ranges)
    ranged.check(tmp_path, np.random.default_rng(seed), target=TARGETS[seed % 2])
