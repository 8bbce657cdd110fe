"""Ranged bundles under Oclgrind, which sees any access beyond a buffer.

Inputs and outputs are the caller's own arrays, so those end with their live elements. The other tensors end with
theirs at the top of the ranges.
"""

import pickle
import sys

import numpy as np
import pytest

from tests.compiled import compile_model, needs_oclgrind
from tests.devices.test_simulated import apart  # noqa: F401
from tests.frontends.onnx_loop_cases import LOOP_CASES
from tests.kernels.contractions import normal
from tests.kernels.ranged import Ranged
from tests.kernels.test_random_graphs import RangedGraph
from tests.onnx_models import assert_outputs_close, node, run_onnx_reference, run_onnxruntime
from tests.runner.harness import execute

pytestmark = [
    needs_oclgrind,
    pytest.mark.usefixtures("apart"),
]

RUN = """
import pickle, pathlib, pyopencl.array
from bundle import Model
model, path = Model("oclgrind"), pathlib.Path("calls")
given = pickle.loads(path.read_bytes())
calls = [{name: pyopencl.array.to_device(model.queue, x) for name, x in feeds.items()} for feeds in given]
path.write_bytes(pickle.dumps([{name: y.get() for name, y in model.run(feeds).items()} for feeds in calls]))
"""
TARGETS = ["cpu-avx2", "nvidia", "mali", "nvidia-hopper,tensor_cores=emulated"]


def simulate(folder, calls):
    """The outputs of each call."""
    (folder / "calls").write_bytes(pickle.dumps(calls))
    flags = "--data-races", "--uniform-writes", "--local-mem-size", 1 << 18
    result = execute("oclgrind", *flags, sys.executable, "-c", RUN, cwd=folder, NNCOMPILER_CACHE=folder / "cache")
    assert (result.returncode, result.stderr) == (0, "")
    return pickle.loads((folder / "calls").read_bytes())


def assert_clean_and_right(ranged, folder, target, reference=run_onnxruntime, **options):
    random, is_rough = np.random.default_rng(0), "hopper" in target
    calls = [ranged.feeds(point, random) for point in ranged.points(random, 2)]
    ranged.compile(folder, target=f"{target},chain_groups=0", precision="tf32" if is_rough else "fp32", **options)
    for feeds, actual in zip(calls, simulate(folder, calls), strict=True):
        assert_outputs_close(actual, reference(ranged.model, feeds), tolerance=5e-3 if is_rough else 1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_attention_and_products_from_no_elements_up(target, tmp_path):
    nodes = [node("MatMul", "q k", "s"), node("Add", "s mask", "t"), node("Softmax", "t", "p", axis=-1)]
    nodes += [
        node("MatMul", "p v", "y"),
        node("MatMul", "q k", "u"),
        node("Relu", "u", "r"),
        node("MatMul", "r v", "z"),
    ]
    shapes = {"q": (2, "m", 8), "k": (2, 8, "n"), "v": (2, "n", 8), "mask": (1, "m", "n")}
    ranged = Ranged(nodes, shapes, {"m": range(20), "n": range(1, 38)}, outputs=["y", "z"])
    assert_clean_and_right(ranged, tmp_path, f"{target},shared_cache=1", run_onnx_reference)


@pytest.mark.parametrize("target", TARGETS)
def test_convolutions(target, tmp_path):
    random = np.random.default_rng(0)
    weights = {"a": normal(random, 8, 3, 3, 3), "b": normal(random, 8, 1, 3, 3), "c": normal(random, 8, 8, 3, 3)}
    nodes = [node("Conv", "x a", "p", pads=[1] * 4, strides=[2, 1]), node("Conv", "p b", "q", pads=[1] * 4, group=8)]
    nodes += [node("Conv", "q c", "r", pads=[1] * 4), node("ConvTranspose", "r c", "y", strides=[2, 1])]
    ranged = Ranged(nodes, {"x": (1, 3, "h", "w")}, {"h": range(1, 8), "w": range(1, 12)}, weights)
    assert_clean_and_right(ranged, tmp_path, target, conv="auto" if "hopper" in target else "winograd")


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed, tmp_path):
    ranged = RangedGraph(100 + seed).ranged
    ranged.ranges = {name: extents[:5] for name, extents in ranged.ranges.items()}
    assert_clean_and_right(ranged, tmp_path, TARGETS[seed % 3])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *zip(
            ["scan", "decoder_that_appends", "grows_by_data", "branch_on_a_length"],
            ["cpu-avx2", "nvidia"] * 2,
            strict=True,
        )
    ],
)
def test_loops_and_branches(name, target, tmp_path):
    case = LOOP_CASES[name]
    compile_model(case.model, tmp_path, target=f"{target},chain_groups=0", **case.options)
    for feeds, actual in zip(case.feeds, simulate(tmp_path, case.feeds), strict=True):
        assert_outputs_close(actual, run_onnxruntime(case.model, feeds))
