"""Runs of launches joined into one kernel."""

import re

import numpy as np
import pytest

import nncompiler
from nncompiler.ir.ops import Window
from nncompiler.targets import find_target
from tests.compiled import compile_model, hopper_target, launches, manifest, run_bundle
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime


def small_network():
    """A tiled product used twice, a depthwise layer, a window and a reduction."""
    random = np.random.default_rng(0)
    weights = {name: normal(random, 32, 32, 1, 1) / 6 for name in ("u", "v", "w")} | {"d": normal(random, 32, 1, 3, 3)}
    nodes = [
        node("Conv", "x u", "a"),
        node("Conv", "a v", "b"),
        node("Conv", "b w", "c"),
        node("Conv", "c d", "e", group=32, pads=[1] * 4),
        node("MaxPool", "e", "f", kernel_shape=[2, 2], name="pool"),
        node("GlobalAveragePool", "f", "y"),
    ]
    feeds = {"x": normal(random, 1, 32, 20, 20)}
    return make_model(nodes, feeds, ["y", "e"], weights), feeds


def enqueued(bundle):
    return manifest(bundle)["plans"][0]["launches"]


on_pocl = pytest.mark.skipif(
    not (find_target("auto", None).is_cpu and find_target("auto", None).chain_groups), reason="needs PoCL on a CPU"
)


@on_pocl
@pytest.mark.parametrize("cores", [1, 2, 7, 64])
def test_a_cpu_chain_is_right_however_many_cores_it_expects(cores, tmp_path):
    model, feeds = small_network()
    bundle = compile_model(model, tmp_path, target=f"auto,compute_units={cores}")
    assert [launch["kernel"].split("_", 1)[1] for launch in enqueued(bundle)] == ["chain_reset", "chain"]
    assert len(launches(bundle)) == 6
    loaded = nncompiler.load(bundle)
    for seed in range(20):
        feeds = {"x": normal(np.random.default_rng(seed), 1, 32, 20, 20)}
        assert_outputs_close(loaded.run(feeds), run_onnxruntime(model, feeds))


@on_pocl
def test_a_chain_ends_where_its_arguments_would_not_fit(tmp_path):
    feeds = {"x0": normal(np.random.default_rng(0), 4, 8)}
    names = [f"x{number}" for number in range(1, 41)]
    model = make_model([node("Sin", f"x{number}", name) for number, name in enumerate(names)], feeds, names)
    bundle = compile_model(model, tmp_path, target="auto,max_argument_bytes=256", shape={"x0": (4, 8)})
    assert [len(launch.get("links", [])) for launch in enqueued(bundle)] == [0, 14, 14, 12]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 5e-3)])
def test_a_chain_is_right_on_every_run(precision, tolerance, tmp_path):
    """On a CPU only two of its work-groups are ever resident, which is the case that must not deadlock."""
    model, feeds = small_network()
    bundle = compile_model(model, tmp_path, target=hopper_target(tmp_path, chain_groups=4), precision=precision)
    assert [launch["kernel"][5:] for launch in enqueued(bundle)] == ["chain"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=tolerance)
    loaded = nncompiler.load(bundle)
    for seed in range(20):
        feeds = {"x": normal(np.random.default_rng(seed), 1, 32, 20, 20)}
        assert_outputs_close(loaded.run(feeds), run_onnxruntime(model, feeds), tolerance=tolerance)


def test_no_fuse_means_no_chains(tmp_path):
    bundle = compile_model(small_network()[0], tmp_path, target=hopper_target(tmp_path, chain_groups=4), fuse=False)
    assert len(enqueued(bundle)) == 6


def test_check_names_a_wrong_layer_inside_a_chain(tmp_path, monkeypatch):
    monkeypatch.setattr(Window, "element", lambda self, index, x: x(index))
    with pytest.raises(nncompiler.CompileError, match="first layer that differs is 'pool'"):
        compile_model(small_network()[0], tmp_path, target=hopper_target(tmp_path, chain_groups=4), check=True)


def test_links_wait_only_for_those_whose_memory_they_share(tmp_path):
    feeds = {"x": normal(np.random.default_rng(0), 64, 64)}
    nodes = [node("Softmax", "x", "a", axis=0), node("Softmax", "x", "b", axis=1), node("Add", "a b", "y")]
    model = make_model(nodes, feeds, ["a", "b", "y"])
    bundle = compile_model(model, tmp_path, target=hopper_target(tmp_path, chain_groups=4), shape={"x": (64, 64)})
    source = (bundle / "kernels" / f"{enqueued(bundle)[0]['kernel']}.cl").read_text()
    assert re.findall(r"^ *\{\d+, (\d),", source, re.MULTILINE) == ["1", "0", "1"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_a_look_up_counts_only_the_rows_that_it_reads(tmp_path):
    """With the whole table's bytes, an embedding would seem too large for a chain."""
    random = np.random.default_rng(0)
    weights = {"table": normal(random, 4096, 256), "scale": normal(random, 256)}
    nodes = [node("Gather", "table ids", "x"), node("LayerNormalization", "x scale", "y")]
    model = make_model(nodes, {"ids": np.arange(8)}, weights=weights, opset=17)
    (launch,) = launches(compile_model(model, tmp_path, target="nvidia-hopper,compute_units=132"))
    assert launch["bytes"] == 2 * 8 * 256 * 4 + 256 * 4 + 8 * 8


def test_a_mask_that_an_epilogue_loads_ahead_counts_as_one_where_it_is_true(tmp_path):
    """In a vector, true is -1."""
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 16, 2), "mask": random.random((16, 768)) < 0.5}
    nodes = [node("MatMul", "x w", "a"), node("Cast", "mask", "kept", to=1), node("Mul", "a kept", "y")]
    model = make_model(nodes, feeds, ["y"], {"w": normal(random, 2, 768)})
    bundle = compile_model(model, tmp_path, target=hopper_target(tmp_path, chain_groups=1), precision="tf32")
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=5e-3)


@on_pocl
def test_long_chains_are_compiled_in_full_before_their_first_run(tmp_path, monkeypatch):
    from nncompiler.runtime import building, quirks

    feeds = {"x0": normal(np.random.default_rng(0), 4, 8)}
    names = [f"x{number}" for number in range(1, 21)]
    model = make_model([node("Cos", f"x{number}", name) for number, name in enumerate(names)], feeds, names)
    bundle = compile_model(model, tmp_path, target="auto,max_argument_bytes=256", shape={"x0": (4, 8)})
    launched, launch = [], building.Builder._launch_idle
    monkeypatch.setattr(building.Builder, "_launch_idle", lambda *given: launched.append(launch(*given)))
    monkeypatch.setattr(quirks.Pocl, "LONG_CHAIN", 0)
    assert_outputs_close(nncompiler.load(bundle).run(feeds), run_onnxruntime(model, feeds))
    assert len(launched) == 2
