"""Attention as exporters spell it, through each fused kernel, against onnxruntime."""

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.ir.fused import Attention
from nncompiler.ir.interpreter import interpret
from nncompiler.passes.fusions import fuse, fuse_attention
from tests.compiled import compile_model, launches, manifest, run_bundle
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnx_reference, run_onnxruntime, save
from tests.sweeps import combinations

# A target, a precision and its tolerance. The GPU with one unit is filled by few queries.
FORMS = {
    "avx512": ("cpu-avx512", "fp32", 1e-5),
    "avx2": ("cpu-avx2", "fp32", 1e-5),
    "gpu": ("nvidia,compute_units=1,shared_cache=1", "fp32", 1e-5),
    "fp16": ("nvidia-hopper", "fp16", 2e-3),
    "tf32": ("nvidia-hopper", "tf32", 2e-3),
}
MASKS = ("none", "keys", "causal", "bias", "capped")


def attention(random, queries, keys, depth, channels, mask="none", batch=(2, 3), after=()):
    """`after` may turn the weights "p" into "w"."""
    feeds = {
        "q": normal(random, *batch, queries, depth),
        "k": normal(random, *batch, keys, depth),
        "v": normal(random, *batch, keys, channels),
    }
    weights = {"scale": np.float32(depth**-0.5), "zero": np.float32(0), "never": np.float32(-np.inf)}
    nodes = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2]), node("Mul", "q scale", "a"), node("MatMul", "a kt", "s")]
    if mask == "keys":
        feeds["m"] = np.where(random.random((batch[0], 1, 1, keys)) < 0.3, np.finfo("f").min, 0).astype("f")
    elif mask == "causal":
        weights["m"] = np.tri(queries, keys, dtype=bool)
    elif mask == "bias":
        feeds["m"] = normal(random, 1, batch[1], queries, keys)
    nodes += {
        "none": [node("Identity", "s", "t")],
        "causal": [node("Where", "m s never", "t")],
        "capped": [node("Tanh", "s", "c"), node("Add", "c s", "t")],
    }.get(mask, [node("Add", "s m", "t")])
    nodes += [node("Softmax", "t", "p", axis=-1), *(after or [node("Identity", "p", "w")])]
    nodes += [node("MatMul", "w v", "o"), node("Transpose", "o", "y", perm=[0, 2, 1, 3])]
    return nodes, feeds, weights


def check(nodes, feeds, weights, form, folder, outputs=("y",)):
    target, precision, tolerance = FORMS[form]
    model = make_model(nodes, feeds, list(outputs), weights)
    shapes = {name: value.shape for name, value in feeds.items()}
    bundle = compile_model(model, folder, target=target, precision=precision, shape=shapes)
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=tolerance)
    return [launch["algorithm"] for launch in launches(bundle)]


@pytest.mark.parametrize(("form", "seed"), combinations(FORMS, range(len(MASKS))))
def test_random_shapes(form, seed, tmp_path):
    random = np.random.default_rng([seed, list(FORMS).index(form)])
    queries, keys = random.choice([8, 13, 32, 70, 131], 2).tolist()
    depth, channels = random.choice([4, 9, 26, 32, 64, 80], 2).tolist()
    algorithms = check(*attention(random, queries, keys, depth, channels, MASKS[seed]), form, tmp_path)
    assert set(algorithms) == {"attention"}


@pytest.mark.parametrize(("depth", "channels", "mask"), [(70, 72, "keys"), (128, 128, "causal")])
def test_a_gpu_with_few_registers_takes_long_heads_in_parts(depth, channels, mask, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMS, "narrow", ("nvidia,compute_units=1,shared_cache=1,sub_group=16", "fp32", 1e-5))
    problem = attention(np.random.default_rng(0), 19, 19, depth, channels, mask, batch=(2, 1))
    assert check(*problem, "narrow", tmp_path) == ["attention"]
    (source,) = tmp_path.glob("bundle/kernels/*.cl")
    assert "const int part" in source.read_text() and "queries[" not in source.read_text()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("drops_nan", [False, True])
def test_masked_rows_nan_and_infinity(form, drops_nan, tmp_path):
    after = [node("IsNaN", "p", "bad"), node("Where", "bad zero p", "w")] * drops_nan
    nodes, feeds, weights = attention(np.random.default_rng(0), 20, 75, 16, 16, "bias", after=after)
    feeds["m"][0, 0, 3] = feeds["m"][0, 1, 5, :70] = -np.inf
    feeds["m"][0, 2, 7, 9], feeds["m"][0, 2, 8, 74], feeds["m"][0, 2, 9, 70] = np.nan, np.inf, 200
    feeds["v"][1, :, 74, 5] = np.nan  # Even a weight of zero passes it on.
    model = make_model(nodes, feeds, weights=weights)
    target, precision, tolerance = FORMS[form]
    bundle = compile_model(model, tmp_path, target=target, precision=precision)
    assert {launch["algorithm"] for launch in launches(bundle)} == {"attention"}
    assert_outputs_close(run_bundle(bundle, feeds), run_onnx_reference(model, feeds), tolerance=tolerance)


@pytest.mark.parametrize("form", ["avx2", "gpu", "fp16"])
def test_rows_that_are_zeroed_after_the_softmax_still_meet_the_values(form, tmp_path):
    nodes, feeds, weights = attention(np.random.default_rng(0), 20, 24, 8, 8, after=[node("Where", "r zero p", "w")])
    feeds["r"] = np.random.default_rng(0).random((2, 1, 20, 1)) < 0.5
    feeds["r"][0, 0, 2], feeds["q"][0, 0, 2] = True, np.nan
    feeds["v"][1, 0, 5, 3], feeds["v"][1, 2, 23, 0] = np.nan, np.inf
    assert check(nodes, feeds, weights, form, tmp_path) == ["attention"]


def test_heads_that_are_folded_into_the_batch_around_a_mask(tmp_path):
    random = np.random.default_rng(0)
    feeds = {"q": normal(random, 6, 17, 8), "k": normal(random, 6, 8, 19), "v": normal(random, 1, 19, 8)}
    feeds["m"] = normal(random, 2, 1, 1, 19)
    nodes = [
        node("MatMul", "q k", "s"),
        node("Reshape", "s apart", "a"),
        node("Add", "a m", "b"),
        node("Reshape", "b together", "c"),
        node("Softmax", "c", "p", axis=-1),
        node("MatMul", "p v", "y"),
    ]
    weights = {"apart": np.array([2, 3, 17, 19]), "together": np.array([6, 17, 19])}
    assert check(nodes, feeds, weights, "avx2", tmp_path) == ["attention"]


@pytest.mark.parametrize("kept", ["s", "t", "p"])
def test_scores_that_are_wanted_elsewhere_are_stored(kept, tmp_path):
    problem = attention(np.random.default_rng(0), 16, 16, 8, 8, "keys")
    assert "attention" not in check(*problem, "avx2", tmp_path, outputs=("y", kept))


def test_a_softmax_along_another_axis_is_not_attention(tmp_path):
    nodes, feeds, weights = attention(np.random.default_rng(0), 16, 16, 8, 8)
    nodes = [node("Softmax", "t", "p", axis=-2) if step.op_type == "Softmax" else step for step in nodes]
    assert "attention" not in check(nodes, feeds, weights, "avx2", tmp_path)


@pytest.mark.parametrize("form", ["avx2", "gpu", "fp16"])
def test_self_attention_is_one_product_and_one_kernel(form, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 2, 24, 32)}
    weights = {f"w{name}": normal(random, 32, 32) / 6 for name in "qkv"} | {"heads": np.array([0, 0, 2, 16])}
    weights |= {"bq": normal(random, 32), "bv": normal(random, 32), "whole": np.array([0, 0, 32])}
    nodes = []
    for name, order in ("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]):
        nodes += [
            node("MatMul", f"x w{name}", f"{name}0", name=name),
            node("Identity", "k0", "k1") if name == "k" else node("Add", f"{name}0 b{name}", f"{name}1"),
            node("Reshape", f"{name}1 heads", f"{name}2"),
            node("Transpose", f"{name}2", f"{name}3", perm=order),
        ]
    nodes += [node("MatMul", "q3 k3", "s"), node("Softmax", "s", "p", axis=-1), node("MatMul", "p v3", "o")]
    nodes += [node("Transpose", "o", "t", perm=[0, 2, 1, 3]), node("Reshape", "t whole", "y")]
    assert check(nodes, feeds, weights, form, tmp_path)[1:] == ["attention"]
    assert {"q", "k", "v"} <= set(launches(tmp_path / "bundle")[0]["layers"])


def test_a_cpu_copies_the_keys_of_interleaved_heads_for_many_queries(tmp_path):
    random = np.random.default_rng(0)
    feeds = {name: random.standard_normal((1, 197, 3, 16), np.float32) for name in "qkv"}
    orders = {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}
    nodes = [node("Transpose", name, f"{name}1", perm=order) for name, order in orders.items()]
    nodes += [node("MatMul", "q1 k1", "s"), node("Softmax", "s", "p", axis=-1), node("MatMul", "p v1", "y")]
    model = make_model(nodes, feeds)
    bundle = compile_model(model, tmp_path, target="cpu-avx2")
    assert ["pack" in launch["kernel"] for launch in launches(bundle)] == [True, True, False]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", ["cpu-avx2", "generic", "nvidia"])
def test_a_long_sequence_takes_no_memory_for_scores(target, tmp_path):
    nodes, feeds, weights = attention(np.random.default_rng(0), 8192, 8192, 64, 64, batch=(1, 4))
    bundle = compile_model(make_model(nodes, feeds, weights=weights), tmp_path, target=target)
    assert sum(manifest(bundle)["plans"][0]["arenas"]) == 0


def test_the_interpreter_knows_a_fused_attention(tmp_path):
    nodes, feeds, weights = attention(np.random.default_rng(0), 16, 16, 8, 8, "bias")
    model = make_model(nodes, feeds, weights=weights)
    graph = open_model(save(model, tmp_path)).build({name: value.shape for name, value in feeds.items()})
    graph = fuse(graph, rule=fuse_attention, accepts=lambda node: True)
    assert isinstance(graph.outputs["y"].inputs[0].op, Attention)
    assert_outputs_close(interpret(graph, feeds), run_onnxruntime(model, feeds))


def test_a_mask_that_each_layer_rebuilds_is_computed_once(tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x0": normal(random, 2, 16, 8), "keep": random.random((2, 1, 16)) < 0.8}
    nodes, weights = [], {}
    for n in range(3):
        weights |= {f"yes{n}": np.float32(0), f"no{n}": np.float32(-1e4)}
        nodes += [
            node("Where", f"keep yes{n} no{n}", f"m{n}"),
            node("Transpose", f"x{n}", f"k{n}", perm=[0, 2, 1]),
            node("MatMul", f"x{n} k{n}", f"s{n}"),
            node("Add", f"s{n} m{n}", f"t{n}"),
            node("Softmax", f"t{n}", f"p{n}", axis=-1),
            node("MatMul", f"p{n} x{n}", f"x{n + 1}"),
        ]
    assert check(nodes, feeds, weights, "avx2", tmp_path, outputs=["x3"]) == ["elementwise", *["attention"] * 3]
