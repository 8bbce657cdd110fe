"""Kernels obey their target's description, and a model that cannot says why."""

import json
import re

import numpy as np
import pytest

import nncompiler
from benchmarks.networks import build
from nncompiler.frontends import open_model
from nncompiler.ir import Precision
from nncompiler.schedule import algorithms
from nncompiler.targets import find_target, shipped_targets
from tests.compiled import compile_model, launches, manifest, run_bundle
from tests.devices.networks import mnist, mobilenet
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime, save

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def code(bundle):
    """Of every kernel, without its comments."""
    return [re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", path.read_text()) for path in (bundle / "kernels").iterdir()]


@pytest.mark.parametrize("network", [mnist, mobilenet, lambda: (build("mobilenet_v2"), None)])
def test_videocore4_sources_use_nothing_that_it_lacks(network, tmp_path):
    bundle = compile_model(network()[0], tmp_path, target="videocore4", batch=1)
    forbidden = r"\b(u?long|half|double)\d*\b|_half|\b\d+U?L\b|\b\d+\.\d+(e[-+]?\d+)?(?![\w.])|\blocal\b|barrier"
    assert [found[0] for source in code(bundle) for found in re.finditer(forbidden, source)] == []
    assert {launch["local_size"] for launch in launches(bundle)} == {12}


def test_many_operands_stay_within_the_argument_bytes(tmp_path):
    feeds = {f"x{number}": floats(2, 3) for number in range(40)}
    model = make_model([node("Sum", list(feeds), "y"), node("Concat", list(feeds), "z", axis=1)], feeds, "yz")
    bundle = compile_model(model, tmp_path, target="videocore4")
    assert max(16 * len(launch["tensors"]) for launch in launches(bundle)) <= 256
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", ["generic,max_launch_groups=50", "amd-gcn,max_launch_groups=3"])
def test_launches_are_cut_into_slices(target, tmp_path):
    model, feeds = mnist()
    bundle = compile_model(model, tmp_path, target=target, check=True)
    groups = [launch["global_size"] // (launch["local_size"] or 1) for launch in launches(bundle)]
    assert max(groups) <= find_target(target, None).max_launch_groups
    assert len(groups) > len(manifest(bundle)["kernels"])
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_a_long_layer_is_spread_over_launches(tmp_path):
    feeds = {"x": floats(1024, 1024)}
    model = make_model([node("MatMul", "x w", "y")], feeds, weights={"w": floats(1024, 1024)})
    flops = [launch["flops"] for launch in launches(compile_model(model, tmp_path, target="videocore4"))]
    assert sum(flops) == 2 * 1024**3
    assert max(flops) <= 8e9 * 0.050


@pytest.mark.parametrize("name", [name for name, target in shipped_targets().items() if not target.has_fitted_costs])
def test_depthwise_layers_of_every_stride_stay_depthwise(name, tmp_path):
    feeds, strides = {"x": floats(1, 6, 17, 17)}, {f"y{stride}": stride for stride in (1, 2, 3, 4)}
    nodes = [node("Conv", "x w", y, group=6, strides=[stride] * 2, pads=[1] * 4) for y, stride in strides.items()]
    bundle = compile_model(make_model(nodes, feeds, strides, {"w": floats(6, 1, 3, 3)}), tmp_path, target=name)
    assert [launch["algorithm"] for launch in launches(bundle)] == ["depthwise"] * 4


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "reason"),
    [
        ((20 << 20,), "f4", {}, "needs a buffer of 83,886,080 bytes, and videocore4 allows 67,108,864"),
        ((12 << 20,), "f4", {}, r"needs 150,994,944 bytes \(0 for weights .* videocore4 has 134,217,728"),
        ((4,), "f8", {}, "computes in float64, which target 'videocore4' lacks"),
        ((4,), "f2", {}, "stores float16, which target 'videocore4' lacks"),
        ((4,), "f4", {"precision": "fp16"}, "cannot store float16: compile with --precision fp32"),
    ],
)
def test_what_cannot_fit_is_refused(shape, dtype, options, reason, tmp_path):
    model = make_model([node("Add", "a b", "y")], dict.fromkeys("ab", np.empty(shape, dtype)))
    with pytest.raises(nncompiler.CompileError, match=reason):
        compile_model(model, tmp_path, target="videocore4", **options)


def test_offsets_fit_in_32_bits_however_large_a_buffer_may_be(tmp_path):
    nodes = [node("Neg", "x", "a"), node("Neg", "a", "b"), node("Neg", "b", "c"), node("Sum", "a b c", "y")]
    model, target = make_model(nodes, {"x": np.empty(300 << 20, np.float32)}), f"generic,max_allocation={8 << 30}"
    (plan,) = manifest(compile_model(model, tmp_path, target=target, fuse=False))["plans"]
    assert sum(plan["arenas"]) > 1 << 31 >= max(plan["arenas"])


def test_fields_are_changed_on_the_command_line(tmp_path):
    (tmp_path / "a,b.json").write_text(json.dumps(find_target("mali", None).to_json()))
    target = find_target(f"{tmp_path}/a,b.json,max_work_group=24,has_long=false,name=board", None)
    assert (target.name, target.max_work_group, target.work_group, target.has_long) == ("board", 24, 24, False)
    for spec, reason in {
        "mali,lanes=4": "unknown fields",
        "mali,max_work_group=many": "wrong type",
        "nvidia-hopper,max_launch_ms=10": "set chain_groups to 0",
    }.items():
        with pytest.raises(nncompiler.CompileError, match=reason):
            find_target(spec, None)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_kernels_leave_the_driver_some_local_memory(precision, tmp_path):
    """As on Ampere and Ada, where a kernel that takes all 48 KiB does not build."""
    x, w = np.ones((2048, 1024), np.float32), np.ones((1024, 1024), np.float32)
    graph = open_model(save(make_model([node("MatMul", "x w", "y")], {"x": x}, weights={"w": w}), tmp_path))
    target = find_target("nvidia,tensor_cores=mma,tensor_local_memory=49152,tensor_gflops=20000", None)
    found = algorithms.candidates(graph.build({"x": x.shape}).outputs["y"], target, precision=Precision(precision))
    assert 0 < max(one.multiply.local_bytes for one in found if one.name == "gemm") < 49152
