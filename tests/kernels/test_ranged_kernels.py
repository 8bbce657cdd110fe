"""Every tuned kernel on live extents, against onnxruntime."""

from itertools import product

import numpy as np
import pytest

import nncompiler
from nncompiler.schedule import algorithms
from nncompiler.schedule.algorithms.pairs import BackToBack, Separable
from tests.compiled import TARGETS, hopper_target, launches, manifest
from tests.kernels.contractions import CHANNELS, force, normal
from tests.kernels.ranged import Ranged
from tests.kernels.test_attention import FORMS
from tests.kernels.test_pairs import force_pairs
from tests.onnx_models import node, run_onnx_reference
from tests.sweeps import combinations

FORMS_OF_PRODUCTS = [*((target, "fp32", 1e-4) for target in TARGETS), FORMS["fp16"], FORMS["tf32"]]


@pytest.fixture(autouse=True)
def every_candidate(monkeypatch):
    monkeypatch.setattr(algorithms, "_FINALISTS", 10_000)


def ranged_conv(random, algorithm, transposed=False, pooled=False):
    is_winograd = algorithm == "winograd"
    rank = 2 if is_winograd or pooled else random.choice([1, 2, 2])
    kernel = [random.choice([3, 5])] * 2 if is_winograd else random.integers(1, 5, rank).tolist()
    strides = [1] * rank if is_winograd or pooled else random.integers(1, 4, rank).tolist()
    groups, depth, width = (
        (random.choice(CHANNELS[1:]), 1, 1) if algorithm == "depthwise" else (1, *random.choice(CHANNELS, 2))
    )
    filters = (groups * depth, width) if transposed else (groups * width, depth)
    weights = {"w": normal(random, *filters, *kernel), "b": normal(random, groups * width)}
    step = int(random.choice([1, 1, 4]))
    ranges = {"n": range(random.integers(1, 3), 4)} | dict.fromkeys("hw"[:rank], range(int(max(kernel)) + 1, 26, step))
    attributes = {"strides": strides, "pads": [int(size) // 2 for size in kernel] * 2, "group": int(groups)}
    nodes = [node("Neg", "x", "a"), node("ConvTranspose" if transposed else "Conv", "a w b", "c", **attributes)]
    nodes += [node("MaxPool", "c", "d", kernel_shape=[2, 2], strides=[2, 2]) if pooled else node("Identity", "c", "d")]
    return Ranged(
        [*nodes, node("LeakyRelu", "d", "y")], {"x": ("n", int(groups * depth), *"hw"[:rank])}, ranges, weights
    )


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *product(["gemm", "depthwise", "winograd"], range(len(FORMS_OF_PRODUCTS))),
        *combinations(["gemm transposed", "gemm pooled", "direct"], range(len(FORMS_OF_PRODUCTS))),
    ],
)
def test_convolutions(kind, form, tmp_path, monkeypatch):
    random, (algorithm, *how) = np.random.default_rng([form, *kind.encode()]), kind.split()
    target, precision, tolerance = FORMS_OF_PRODUCTS[form]
    force(monkeypatch, random, lambda found: found.name == algorithm)
    model = ranged_conv(random, algorithm, **dict.fromkeys(how, True))
    conv = algorithm if algorithm == "winograd" else "auto"
    model.check(tmp_path, random, tolerance, target=target, precision=precision, conv=conv)


def test_a_forced_algorithm_gives_way_where_live_padding_rules_it_out(tmp_path):
    random = np.random.default_rng(0)
    weights = {"k": normal(random, 8, 8, 3, 3), "two": np.array([2]), "zeros": np.zeros(7, np.int64)}
    nodes = [node("Shape", "x", "last", start=3), node("Mod", "last two", "odd")]
    nodes += [node("Concat", "zeros odd", "pads", axis=0), node("Pad", "x pads", "even"), node("Conv", "even k", "y")]
    Ranged(nodes, {"x": (1, 8, 9, "w")}, {"w": range(5, 30)}, weights).check(tmp_path, random, conv="winograd")


def test_winograd_takes_as_many_chunks_as_its_tiles_need(tmp_path):
    random = np.random.default_rng(0)
    ranges = {"h": range(1, 150), "w": range(1, 150)}
    model = Ranged(
        [node("Conv", "x k", "y", pads=[1] * 4)], {"x": (2, 8, "h", "w")}, ranges, {"k": normal(random, 8, 8, 3, 3)}
    )
    bundle = model.check(tmp_path, random, conv="winograd", target="cpu-avx2,shared_cache=100000")
    assert sum("winograd_input" in launch.get("kernel", "") for launch in launches(bundle, -1)) > 3


@pytest.mark.parametrize(("live", "form"), combinations(["m", "n", "k", "bmnk"], range(len(FORMS_OF_PRODUCTS))))
def test_products_from_no_elements_up(live, form, tmp_path, monkeypatch):
    random = np.random.default_rng([form, *live.encode()])
    target, precision, tolerance = FORMS_OF_PRODUCTS[form]
    b, m, n, k = (name if name in live else extent for name, extent in zip("bmnk", (2, 37, 40, 72), strict=True))
    ranges = {name: range(3 if name == "b" else 200) for name in live}
    force(monkeypatch, random, lambda found: found.name == "gemm")
    model = Ranged([node("MatMul", "x w", "c"), node("Relu", "c", "y")], {"x": (b, m, k), "w": (b, k, n)}, ranges)
    model.check(tmp_path, random, tolerance, run_onnx_reference, target=target, precision=precision)


def ranged_attention(mask, least=1):
    shapes = {"q": ("b", 2, "m", 16), "k": ("b", 2, 16, "n"), "v": ("b", 2, "n", 24)}
    shapes["bias"] = {"keys": ("b", 1, 1, "n"), "shared": (1, 1, "m", "n"), "own": ("b", 2, "m", "n")}[mask]
    nodes = [node("MatMul", "q k", "s"), node("Add", "s bias", "t"), node("Softmax", "t", "p", axis=-1)]
    ranges = {"b": range(1, 3), "m": range(least, 140), "n": range(least, 140)}
    return Ranged([*nodes, node("MatMul", "p v", "y")], shapes, ranges)


@pytest.mark.parametrize(("mask", "form"), combinations(["keys", "shared", "own"], FORMS))
def test_attention(mask, form, tmp_path):
    target, precision, tolerance = FORMS[form]
    model = ranged_attention(mask, 70 if mask == "own" else 1)
    bundle = model.check(tmp_path, np.random.default_rng(0), 2 * tolerance, target=target, precision=precision)
    assert {launch["algorithm"] for launch in launches(bundle, -1) if "kernel" in launch} == {"attention"}


@pytest.mark.parametrize("form", ["avx2", "fp16"])
def test_attention_over_no_keys_gives_zeros(form, tmp_path):
    model, (target, precision, _) = ranged_attention("keys", 0), FORMS[form]
    feeds = model.feeds({"b": 2, "m": 9, "n": 0}, np.random.default_rng(0))
    result = nncompiler.load(model.compile(tmp_path, target=target, precision=precision)).run(feeds)["y"]
    np.testing.assert_array_equal(result, np.zeros((2, 2, 9, 24), np.float32), strict=True)


@pytest.mark.parametrize("kind", [Separable, BackToBack])
@pytest.mark.parametrize("step", [1, 4])
def test_pairs(kind, step, tmp_path, monkeypatch):
    random, groups = np.random.default_rng(step), 32 if kind is Separable else 1
    force_pairs(monkeypatch, random, kind)
    weights = {"w": normal(random, 32, 32 // groups, 3, 3) / 8, "v": normal(random, 40, 32, 1, 1)}
    nodes = [node("Neg", "x", "a"), node("Conv", "a w", "b", pads=[1] * 4, group=groups), node("Sigmoid", "b", "c")]
    ranges = {"n": range(1, 3), "h": range(1, 12), "w": range(step, 17, step)}
    model = Ranged([*nodes, node("Conv", "c v", "y")], {"x": ("n", 32, "h", "w")}, ranges, weights)
    bundle = model.check(tmp_path, random, 2e-3, target="nvidia-hopper", precision="fp16")
    assert kind.name in {launch.get("algorithm") for launch in launches(bundle)}


def test_a_chain_on_a_gpu(tmp_path):
    random = np.random.default_rng(0)
    weights = {name: normal(random, 32, 32) / 6 for name in "uvw"}
    nodes = [
        node("MatMul", "x u", "a"),
        node("MatMul", "a v", "b"),
        node("LpNormalization", "b", "c"),
        node("MatMul", "c w", "y"),
    ]
    model = Ranged(nodes, {"x": (1, "m", 32)}, {"m": range(200)}, weights)
    bundle = model.check(tmp_path, random, 2e-3, target=hopper_target(tmp_path, chain_groups=2), precision="tf32")
    assert any("links" in launch for launch in manifest(bundle)["plans"][0]["launches"])


@pytest.mark.parametrize("target", TARGETS)
def test_long_reductions_scans_and_sorts(target, tmp_path):
    weights = {"one": np.int64(1), "axes": np.array([1]), "five": np.array([5])}
    nodes = [node("Abs", "x", "a"), node("ReduceSum", "a axes", "sums"), node("CumSum", "a one", "running")]
    nodes += [node("Softmax", "x", "weights"), node("TopK", "x five", "best places")]
    outputs = ["sums", "running", "weights", "best", "places"]
    Ranged(nodes, {"x": (2, "n")}, {"n": range(5, 20_000)}, weights, outputs).check(
        tmp_path, np.random.default_rng(0), target=target
    )


def test_a_window_over_a_view_that_divides_by_a_live_extent(tmp_path):
    """The quotient is the same along a row, and is needed only where the window is inside the image."""
    nodes = [node("Div", "x scales", "a"), node("Reshape", "a rows", "b")]
    nodes.append(node("MaxPool", "b", "y", kernel_shape=[1, 3], pads=[0, 1, 0, 1]))
    shapes, ranges = {"x": (1, 16, "h", "w"), "scales": (1, 16, 1, "w")}, {"h": range(3, 20), "w": range(2, 40)}
    Ranged(nodes, shapes, ranges, {"rows": np.array([0, -1, 1, 0])}).check(tmp_path, np.random.default_rng(0))


def test_launches_that_are_sliced_for_a_watchdog(tmp_path):
    random = np.random.default_rng(0)
    model = Ranged([node("MatMul", "x w", "y")], {"x": (1, "m", 16)}, {"m": range(900)}, {"w": normal(random, 16, 64)})
    assert len(launches(model.check(tmp_path, random, target="nvidia,max_launch_groups=4"), -1)) > 2
