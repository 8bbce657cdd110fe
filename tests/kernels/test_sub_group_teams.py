"""Reductions that share their totals within sub-groups, or do without where the device has none."""

import numpy as np
import pytest

from tests.compiled import compile_model, run_bundle
from tests.extensions import has_extension
from tests.kernels.contractions import normal
from tests.kernels.ranged import Ranged
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.runner.harness import cmake_build, run_program

INTEL = "intel-gpu,only_forms=native"
TARGETS = [
    "amd-rdna",
    "mali",
    pytest.param("adreno", marks=pytest.mark.extensions),
    pytest.param("mali,sub_group=8", marks=pytest.mark.extensions),
    pytest.param(INTEL, marks=pytest.mark.extensions),
]


@pytest.fixture(params=TARGETS)
def target(request):
    if request.param == INTEL and not has_extension("cl_intel_subgroups"):
        pytest.skip("the device lacks Intel's sub-groups")
    return request.param


def test_short_and_long_rows_and_columns(target, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"a": normal(random, 37, 24), "b": normal(random, 5, 333), "c": normal(random, 3, 9000)}
    feeds["d"] = normal(random, 700, 12)
    nodes = [
        node("Softmax", "a", "p"),
        node("LayerNormalization", "b scale", "q"),
        node("ReduceMax", "c", "r", axes=[1]),
        node("ReduceSum", "d first", "s"),
    ]
    weights = {"scale": normal(random, 333), "first": np.array([0])}
    model = make_model(nodes, feeds, list("pqrs"), weights)
    bundle, expected = compile_model(model, tmp_path, target=target), run_onnxruntime(model, feeds)
    assert sum("nn_shuffle_xor" in path.read_text() for path in bundle.glob("kernels/**/*.cl")) >= 3
    feeds["c"][1, 4567] = expected["r"][1] = np.nan
    assert_outputs_close(run_bundle(bundle, feeds), expected)


@pytest.mark.extensions
def test_both_runners_find_the_sub_groups_of_a_device_that_has_them(tmp_path):
    """Summed in turn, 2^24 swallows the ones after it. A team's other members keep theirs."""
    if not has_extension("cl_khr_subgroup_shuffle"):
        pytest.skip("the device lacks Khronos's sub-groups")
    feeds = {"x": np.ones((1, 4096), np.float32)}
    feeds["x"][0, :4] = 2**24
    model = make_model([node("ReduceSum", "x axis", "y")], feeds, weights={"axis": np.array([1])})
    bundle = compile_model(model, tmp_path, target="mali")
    program = cmake_build(bundle, tmp_path / "c", "", "-DCMAKE_BUILD_TYPE=Debug") / "run"
    for y in run_bundle(bundle, feeds)["y"], *run_program(program, bundle, feeds):
        assert 2000 < y.item() - 2**26 <= 4096


def test_live_rows_of_a_live_length(target, tmp_path):
    ranged = Ranged([node("Softmax", "x", "y")], {"x": ("m", "n")}, {"m": range(1, 40), "n": range(1, 600)})
    ranged.check(tmp_path, np.random.default_rng(0), target=target)
