"""Random convolutions and matrix products through every algorithm, against onnxruntime."""

from dataclasses import astuple

import numpy as np
import pytest

from nncompiler.schedule.algorithms.sliding import Shallow
from nncompiler.schedule.multiplies import simt
from tests.compiled import TARGETS, compile_model, launches, run_bundle, run_compiled
from tests.kernels.contractions import force, normal, random_conv, random_matmul, random_winograd, sandwich
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.sweeps import seeds

KINDS = {
    "conv-gemm": ("gemm", random_conv, 32),
    "conv-direct": ("direct", random_conv, 12),
    "transposed-gemm": ("gemm", lambda random: random_conv(random, transposed=True), 16),
    "transposed-direct": ("direct", lambda random: random_conv(random, transposed=True), 8),
    "depthwise": ("depthwise", lambda random: random_conv(random, depthwise=True), 20),
    "depthwise-gemm": ("gemm", lambda random: random_conv(random, depthwise=True), 4),
    "winograd": ("winograd", random_winograd, 16),
    "matmul-gemm": ("gemm", random_matmul, 20),
    "matmul-direct": ("direct", random_matmul, 4),
}


@pytest.mark.parametrize(
    ("kind", "seed"),
    [case for kind, (*_, total) in KINDS.items() for case in seeds(max(total // 3, len(TARGETS)), total, kind)],
)
def test_random_geometry(kind, seed, tmp_path, monkeypatch):
    algorithm, generate, _ = KINDS[kind]
    random = np.random.default_rng([seed, list(KINDS).index(kind)])
    model, feeds = generate(random)
    taken = force(monkeypatch, random, lambda found: found.name == algorithm)
    actual = run_compiled(model, feeds, tmp_path, target=TARGETS[seed % len(TARGETS)])
    assert taken
    assert_outputs_close(actual, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("seed", seeds(12, 24))
def test_shallow_convs_on_a_cpu(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    kernel, stride, width = random.integers(2, 8), random.integers(1, 4), random.choice([5, 16, 24, 50, 64])
    x, w = normal(random, 2, 3, 9, random.integers(kernel, 60)), normal(random, width, 3, kernel, kernel)
    pads = random.integers(0, kernel, 4).tolist()
    model, feeds = sandwich(random, "Conv", x, w, strides=[1, int(stride)], pads=pads)
    force(monkeypatch, random, lambda found: isinstance(found, Shallow))
    actual = run_compiled(model, feeds, tmp_path, target=("cpu-avx2", "cpu-avx512")[seed % 2])
    assert_outputs_close(actual, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("number", range(len(simt.TILES)))
def test_every_gpu_tile(number, tmp_path, monkeypatch):
    def accepts(found):
        multiply = getattr(found, "multiply", None)
        is_simt = found.name == "gemm" and isinstance(multiply, simt.SimtMultiply)
        return is_simt and astuple(multiply)[2:] == simt.TILES[number] and (multiply.splits > 1) == number % 2

    random = np.random.default_rng(number)
    model, feeds = sandwich(random, "Conv", normal(random, 2, 28, 9, 10), normal(random, 132, 28, 3, 3), pads=[1] * 4)
    force(monkeypatch, random, accepts)
    assert_outputs_close(run_compiled(model, feeds, tmp_path, target="nvidia-hopper"), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("conv", ["direct", "gemm", "winograd"])
def test_nan_and_infinity_reach_only_the_outputs_that_see_them(conv, target, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 2, 8, 13, 13)}
    feeds["x"][0, 3, 4, 4], feeds["x"][1, 0, 7, 0], feeds["x"][1, 5, 12, 9] = np.nan, np.inf, -np.inf
    model = make_model([node("Conv", "x w", "y", pads=[1] * 4)], feeds, weights={"w": normal(random, 16, 8, 3, 3)})
    bundle = compile_model(model, tmp_path, conv=conv, target=target, fuse=False)
    assert {launch["algorithm"] for launch in launches(bundle)} == {conv}
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_a_first_layer_reads_the_image_where_it_lies_on_a_cpu(tmp_path):
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, 2, 3, 61, 50)}, {"w": normal(random, 32, 3, 7, 7)}
    model = make_model([node("Conv", "x w", "y", pads=[3, 2, 3, 1], strides=[2, 2])], feeds, weights=weights)
    bundle = compile_model(model, tmp_path, target="cpu-avx2")
    assert [launch["algorithm"] for launch in launches(bundle)] == ["direct"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(("columns", "activation"), [(48, "Sigmoid"), (72, "Relu")])
def test_a_product_whose_result_outgrows_a_cpus_cache(columns, activation, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 3001, 5), "r": normal(random, 3001, columns)}
    nodes = [node("MatMul", "x w", "p"), node("Add", "p r", "s"), node(activation, "s", "y")]
    model = make_model(nodes, feeds, weights={"w": normal(random, 5, columns)})
    bundle = compile_model(model, tmp_path, target="cpu-avx2")
    assert any("stream1" in path.read_text() for path in bundle.glob("kernels/*.cl"))
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("groups", [1, 4])
def test_the_order_of_tiles_on_a_cpu_with_small_caches(groups, tmp_path):
    """One group goes in bands of rows, the last of them short. Several take turns at each tile."""
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, 1, 160, 29, 27)}, {"w": normal(random, 64, 160 // groups, 1, 1)}
    model = make_model([node("Neg", "x", "a"), node("Conv", "a w", "y", group=groups)], feeds, weights=weights)
    actual = run_compiled(model, feeds, tmp_path, target="cpu-avx2,cache=16384,shared_cache=65536", conv="gemm")
    assert_outputs_close(actual, run_onnxruntime(model, feeds))


def test_winograd_in_uneven_chunks(tmp_path):
    random = np.random.default_rng(0)
    model, feeds = sandwich(random, "Conv", normal(random, 5, 32, 91, 86), normal(random, 16, 32, 3, 3), pads=[1] * 4)
    target = tmp_path / "small.json"
    target.write_text('{"format_version": 1, "name": "small", "shared_cache": 100000}')
    bundle = compile_model(model, tmp_path, conv="winograd", target=target)
    assert len({tuple(launch["scalars"]) for launch in launches(bundle)}) > 3
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize(("op", "groups"), [("Conv", 1), ("Conv", 6), ("ConvTranspose", 2)])
def test_weights_that_arrive_at_run_time(op, groups, target, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 2, 6, 9, 9), "w": normal(random, 6, 6 // groups, 3, 3)}
    model = make_model([node(op, "x w", "y", group=groups, strides=[2, 1])], feeds)
    assert_outputs_close(run_compiled(model, feeds, tmp_path, target=target), run_onnxruntime(model, feeds))
