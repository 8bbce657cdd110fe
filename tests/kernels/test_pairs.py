"""Two convolutions in one kernel, against onnxruntime."""

import json

import numpy as np
import pytest

from nncompiler.schedule import algorithms
from nncompiler.schedule.algorithms.pairs import BackToBack, Separable
from tests.compiled import compile_model, hopper_target, launches, run_bundle
from tests.kernels.contractions import normal
from tests.kernels.tuned import fake_tuning
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.sweeps import combinations


def force_pairs(monkeypatch, random, kind):
    """Make the compiler take a random pair of one kind wherever there is one, however slow."""

    def pairs(*problem):
        choices = [found for found in legal(*problem) if isinstance(found, kind)]
        return [choices[random.integers(len(choices))]] if choices else []

    legal = algorithms.pairs
    monkeypatch.setattr(algorithms, "pairs", pairs)
    monkeypatch.setattr(algorithms, "pair_saving", lambda *problem: len(pairs(*problem)))


def block(random, shape, filters, width, between="Sigmoid", outputs=("y",), second=None, **attributes):
    """The sigmoid is not zero at zero, so a padded channel or pixel that leaked into the second product would show."""
    feeds = {"x": normal(random, *shape)}
    weights = {
        "w": normal(random, *filters) / np.float32(np.prod(filters[1:]) ** 0.5),
        "b": normal(random, filters[0]),
        "v": normal(random, width, filters[0], *[1] * (len(shape) - 2)),
        "d": normal(random, width),
    }
    nodes = [
        node("Neg", "x", "a"),
        node("Conv", "a w b", "c", name="first", **attributes),
        node(between, "c", "m"),
        node("Conv", "m v d", "e", name="second", **(second or {})),
    ]
    feeds["r"] = normal(random, *run_onnxruntime(make_model(nodes, feeds, ["e"], weights), feeds)["e"].shape)
    nodes += [node("Add", "e r", "f"), node("LeakyRelu", "f", "y")]
    return make_model(nodes, feeds, list(outputs), weights), feeds


def check(model, feeds, folder, precision="fp16", tensor_cores="wgmma", **options):
    """The launches that compute the second convolution."""
    target = hopper_target(folder, tensor_cores)
    bundle = compile_model(model, folder, target=target, precision=precision, **options)
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=2e-3)
    return [launch for launch in launches(bundle) if "second" in launch["layers"]]


@pytest.mark.parametrize(
    ("kind", "precision", "seed"), combinations([Separable, BackToBack], ["fp16", "tf32"], range(8))
)
def test_random_geometry(kind, precision, seed, tmp_path, monkeypatch):
    random = np.random.default_rng([seed, precision == "fp16", kind is Separable])
    middle, rank = (8, 24, 32, 40, 64, 96, 144, 256)[seed], 1 if seed == 2 else 2
    channels, depth = (middle, 1) if kind is Separable else [random.choice([3, 8, 24, 72])] * 2
    kernel, stride = int(random.choice([1, 3, 3, 5])), int(random.choice([1, 1, 2]))
    pixels = [random.integers(5, 12)] * (rank - 1) + [stride * random.choice([7, 10, 12, 16])]
    attributes = {"pads": [kernel // 2] * 2 * rank, "strides": [stride] * rank, "group": int(channels // depth)}
    filters, width = (middle, depth, *[kernel] * rank), random.choice([5, 16, 24, 70, 200])
    force_pairs(monkeypatch, random, kind)
    model, feeds = block(random, (2, channels, *pixels), filters, width, **attributes)
    first, *_ = check(model, feeds, tmp_path, precision, ("wgmma", "mma")[seed % 3 == 1])
    assert first["algorithm"] == kind.name and "first" in first["layers"]


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"outputs": ["y", "m"]}, {}),
        ({"second": {"strides": [2, 2]}}, {}),
        ({"second": {"pads": [1, 1, 1, 1]}}, {}),
        ({"between": "Softmax"}, {}),
        ({}, {"fuse": False}),
        ({}, {"conv": "gemm"}),
        ({}, {"precision": "fp32"}),
    ],
)
def test_layers_stay_apart(changes, options, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    force_pairs(monkeypatch, random, BackToBack)
    found = check(*block(random, (2, 8, 9, 9), (16, 8, 3, 3), 8, **changes), tmp_path, **options)
    assert found and not any("first" in launch["layers"] for launch in found)


@pytest.mark.parametrize(
    ("shape", "filters", "width", "algorithm"),
    [
        ((16, 64, 56, 56), (64, 64, 3, 3), 256, BackToBack.name),
        ((16, 32, 112, 112), (32, 1, 3, 3), 16, Separable.name),
        ((1, 960, 7, 7), (960, 1, 3, 3), 160, "gemm"),
    ],
)
def test_layers_pair_where_the_image_is_large(shape, filters, width, algorithm, tmp_path):
    model, _ = block(np.random.default_rng(0), shape, filters, width, pads=[1] * 4, group=shape[1] // filters[1])
    bundle = compile_model(model, tmp_path, target=hopper_target(tmp_path, chain_groups=4), precision="fp16")
    assert {launch["algorithm"] for launch in launches(bundle) if "second" in launch["layers"]} == {algorithm}


def test_a_pair_is_tuned_and_checked_as_one_layer(tmp_path, monkeypatch):
    watch = fake_tuning(monkeypatch, tmp_path, lambda candidates: candidates[-2:])
    monkeypatch.setattr(algorithms, "pair_saving", lambda *problem: 0.0)  # So it is the tuner that forms it.
    watch.in_plan[BackToBack.name] = 0.5
    model, feeds = block(np.random.default_rng(0), (2, 8, 9, 9), (16, 8, 3, 3), 40)
    (launch,) = check(model, feeds, tmp_path, tune=True, check=True)
    (entry,) = (json.loads(path.read_text()) for path in tmp_path.glob("cache/tuning/*/*.json"))
    assert [trial["settings"]["algorithm"] for trial in entry["trials"]] == [BackToBack.name] * 2
    assert launch["algorithm"] == BackToBack.name
