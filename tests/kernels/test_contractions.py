"""Random convolutions and matrix products through every algorithm, against onnxruntime."""

import numpy as np
import pytest

from nncompiler.codegen import algorithms
from nncompiler.codegen.multiplies import simt
from tests.compiled import TARGETS, compile_model, launches, run_bundle, run_compiled
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

CHANNELS = (1, 2, 3, 4, 5, 8, 12, 16, 20, 24, 32, 48, 70)


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def force(monkeypatch, random, accepts):
    """Make the compiler take a random candidate that `accepts` likes, however slow. Returns those taken."""
    taken = []

    def choose(contraction, target, conv):
        choices = [found for found in algorithms.candidates(contraction, target) if accepts(found)]
        taken.append(choices[random.integers(len(choices))])
        return taken[-1]

    monkeypatch.setattr(algorithms, "choose", choose)
    return taken


def sandwich(random, op, x, w, **attributes):
    """The op with a bias, a residual and an activation, sometimes between layers so that it works channels-last."""
    weights, feeds = {"w": w}, {"x": x}
    before = [node("Neg", "x", "a")] if random.random() < 0.7 else []
    nodes = [*before, node(op, "a w" if before else "x w", "c", **attributes)]
    shape = run_onnxruntime(make_model(nodes, feeds, ["c"], weights), feeds)["c"].shape
    weights["b"] = normal(random, *(shape[-1:] if op == "MatMul" else (shape[1], *[1] * (len(shape) - 2))))
    feeds["r"] = normal(random, *shape)
    nodes += [node("Add", "c b", "d"), node("Add", "d r", "e"), node("LeakyRelu", "e", "f")]
    is_last = op != "MatMul" and random.random() < 0.7
    nodes.append(
        node("Transpose", "f", "y", perm=[0, *range(2, len(shape)), 1] if is_last else list(range(len(shape))))
    )
    return make_model(nodes, feeds, weights=weights), feeds


def random_conv(random, *, transposed=False, depthwise=False):
    rank = random.choice([1, 2, 2, 2, 3])
    kernel, strides = random.integers(1, 6 - rank // 3 * 2, rank), random.integers(1, 4, rank)
    dilations = random.choice([1, 1, 1, 2, 3], rank)
    spans = (kernel - 1) * dilations + 1
    pads = np.concatenate([random.integers((spans + 1) // 2), random.integers((spans + 1) // 2)])
    pixels = spans + random.integers(0, (40, 14, 4)[rank - 1], rank)
    if depthwise:
        groups, depth, width = random.choice(CHANNELS[1:]), 1, random.choice([1, 1, 1, 2, 3])
    else:
        groups, depth, width = random.choice([1, 1, 1, 2, 3]), *random.choice(CHANNELS, 2)
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    if transposed:
        attributes["output_padding"], pixels = random.integers(strides), pixels - spans + 1
    x = normal(random, random.integers(1, 4), groups * depth, *pixels)
    w = normal(random, *((groups * depth, width) if transposed else (groups * width, depth)), *kernel)
    attributes = {name: values.tolist() for name, values in attributes.items()}
    return sandwich(random, "ConvTranspose" if transposed else "Conv", x, w, group=int(groups), **attributes)


def random_winograd(random):
    kernel, (depth, width) = random.choice([3, 3, 5]), random.choice(CHANNELS, 2)
    x = normal(random, random.integers(1, 4), depth, *random.integers(kernel, 24, 2))
    pads = random.integers(0, kernel // 2 + 2, 4).tolist()
    return sandwich(random, "Conv", x, normal(random, width, depth, kernel, kernel), pads=pads)


def random_matmul(random):
    m, k, n = random.choice([1, 1, 2, 7, 33, 130]), random.choice([1, 3, 16, 50, 300]), random.choice([*CHANNELS, 200])
    left, right = [((), ()), ((3,), ()), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2,))][random.integers(5)]
    return sandwich(random, "MatMul", normal(random, *left, m, k), normal(random, *right, k, n))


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


@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind in KINDS for seed in range(KINDS[kind][2])])
def test_random_geometry(kind, seed, tmp_path, monkeypatch):
    algorithm, generate, _ = KINDS[kind]
    random = np.random.default_rng([seed, list(KINDS).index(kind)])
    model, feeds = generate(random)
    taken = force(monkeypatch, random, lambda found: found.name == algorithm)
    actual = run_compiled(model, feeds, tmp_path, target=TARGETS[seed % len(TARGETS)])
    assert taken
    assert_outputs_close(actual, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("number", range(len(simt.TILES)))
def test_every_gpu_tile(number, tmp_path, monkeypatch):
    def accepts(found):
        multiply = getattr(found, "multiply", None)
        is_simt = found.name == "gemm" and isinstance(multiply, simt.SimtMultiply)
        return is_simt and multiply.tile == simt.TILES[number] and (multiply.splits > 1) == number % 2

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
    bundle = compile_model(model, tmp_path, conv=conv, target=target)
    assert {launch["algorithm"] for launch in launches(bundle)} == {conv}
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_winograd_in_uneven_chunks(tmp_path):
    random = np.random.default_rng(0)
    model, feeds = sandwich(random, "Conv", normal(random, 5, 32, 91, 86), normal(random, 16, 32, 3, 3), pads=[1] * 4)
    target = tmp_path / "small.json"
    target.write_text('{"format_version": 1, "name": "small", "max_allocation": 3000000}')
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
