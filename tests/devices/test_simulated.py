"""Each shipped target under Oclgrind, which enforces its limits and watches every access."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from nncompiler.driver import forms
from nncompiler.ir import Precision
from nncompiler.schedule import placement
from nncompiler.schedule.memory import Arenas
from nncompiler.schedule.weights import WeightFile
from nncompiler.targets import find_target, forms_of, shipped_targets
from tests.compiled import compile_model, launches, manifest, needs_oclgrind
from tests.devices.networks import mnist, mobilenet
from tests.kernels.test_attention import attention
from tests.kernels.test_selection import suppression
from tests.onnx_models import assert_close, assert_outputs_close, make_model, run_onnxruntime
from tests.runner.harness import cmake_build, edit_manifest, execute

pytestmark = needs_oclgrind

RUN = """
import numpy
from bundle import Model
model = Model("oclgrind")
numpy.savez("outputs.npz", **model.run(dict(numpy.load("inputs.npz"))))
"""


@pytest.fixture
def apart(monkeypatch):
    """A buffer for each tensor: Oclgrind cannot see an access that strays to a neighbour within one."""

    def plan_apart(lifetimes, largest):
        return Arenas([life.size for life in lifetimes], [(number, 0) for number in range(len(lifetimes))])

    monkeypatch.setattr(placement, "plan_memory", plan_apart)
    monkeypatch.setattr(forms, "WeightFile", lambda stream, largest, offsets: WeightFile(stream, 0, offsets))


def simulate(bundle, feeds, target):
    """The finished process. Oclgrind reports to its standard error."""
    limits = {
        "--max-wgsize": target.max_work_group,
        "--local-mem-size": max(target.local_memory, target.tensor_local_memory, 1),
        "--global-mem-size": min(target.memory or target.max_allocation, 1 << 30),
    }
    flags = [part for limit in limits.items() for part in limit]
    np.savez(bundle.parent / "inputs.npz", **feeds)
    command = ("oclgrind", "--data-races", "--uniform-writes", *flags, sys.executable, "-c", RUN)
    return execute(*command, cwd=bundle.parent, NNCOMPILER_CACHE=bundle.parent / "cache")


def assert_clean_and_right(model, feeds, folder, spec, precision=Precision.FP32):
    bundle = compile_model(model, folder, target=spec, precision=precision)
    result = simulate(bundle, feeds, find_target(spec, None))
    assert (result.returncode, result.stderr) == (0, "")
    assert_outputs_close(
        dict(np.load(folder / "outputs.npz")), run_onnxruntime(model, feeds), tolerance=precision.bound
    )
    return bundle


@pytest.mark.parametrize("network", [mnist, mobilenet])
@pytest.mark.parametrize("name", shipped_targets())
def test_a_network_on_each_target(name, network, tmp_path, apart):
    """Oclgrind would take a chain's ordering for a race, and has no block reads. Both are tested on their own."""
    assert_clean_and_right(*network(), tmp_path, f"{name},chain_groups=0,block_reads=false")


@pytest.mark.parametrize("form", forms_of(find_target("generic", None))[:-1], ids=lambda form: form.name)
def test_the_faster_forms_of_generic(form, tmp_path, apart):
    model, feeds = mnist()
    bundle = compile_model(model, tmp_path, target=f"generic,only_forms={form.name}")
    result = simulate(bundle, feeds, form.target)
    assert (result.returncode, result.stderr) == (0, "")
    assert_outputs_close(dict(np.load(tmp_path / "outputs.npz")), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["videocore4", "mali"])
def test_bfloat16_needs_nothing_of_a_device(name, tmp_path, apart):
    assert_clean_and_right(*mobilenet(), tmp_path, f"{name},has_half=false", Precision.BF16)


@pytest.mark.parametrize("name", ["videocore4", "powervr-bxm", "cpu-avx2"])
def test_suppression_on_small_targets(name, tmp_path, apart):
    assert_clean_and_right(*suppression(70, 2, batch=1), tmp_path, name)


@pytest.mark.parametrize(
    "name", ["cpu-avx512", "cpu-neon", "videocore4,shared_cache=1", "powervr-bxm,shared_cache=1", "mali,shared_cache=1"]
)
def test_attention_on_small_targets(name, tmp_path, apart):
    nodes, feeds, weights = attention(np.random.default_rng(0), 19, 53, 16, 12, "keys", batch=(2, 1))
    bundle = assert_clean_and_right(make_model(nodes, feeds, weights=weights), feeds, tmp_path, name)
    assert {launch["algorithm"] for launch in launches(bundle)} == {"attention"}


def test_another_driver_runs_the_links_of_a_cpu_chain(tmp_path):
    model, feeds = mnist()
    bundle = assert_clean_and_right(model, feeds, tmp_path, "cpu-avx2")
    assert "links" in manifest(bundle)["plans"][0]["launches"][-1]
    cmake_build(bundle, tmp_path / "out")
    np.save(tmp_path / "x.npy", feeds["x"])
    command = (
        tmp_path / "out/run",
        "--bundle",
        bundle,
        "--device",
        "oclgrind",
        "--output",
        tmp_path,
        tmp_path / "x.npy",
    )
    runtime = next(Path(shutil.which("oclgrind")).parent.parent.glob("lib/**/liboclgrind-rt.so"))
    result = execute(*command, NNCOMPILER_OPENCL=runtime, NNCOMPILER_CACHE=tmp_path / "cache", OCLGRIND_DATA_RACES="1")
    assert (result.returncode, "race" in result.stderr) == (0, False), result.stderr
    assert_close(np.load(tmp_path / "0.npy"), run_onnxruntime(model, feeds)["y"])


def test_slices_of_launches_in_shared_arenas(tmp_path):
    bundle = assert_clean_and_right(*mobilenet(), tmp_path, "powervr-bxm,max_launch_groups=2")
    assert len(launches(bundle)) > len(manifest(bundle)["kernels"])


def test_the_simulator_enforces_work_groups(tmp_path):
    model, feeds = mnist()
    result = simulate(compile_model(model, tmp_path, target="mali"), feeds, find_target("videocore4", None))
    assert "needs work-groups of 64, and the limit is 12" in result.stderr


def test_the_simulator_sees_a_stray_access(tmp_path, apart):
    def shift(manifest):
        for tensor in manifest["plans"][0]["launches"][1]["tensors"]:
            tensor["offset"] += 128

    model, feeds = mnist()
    bundle = compile_model(model, tmp_path, target="videocore4")
    edit_manifest(bundle, shift)
    assert "Invalid read" in simulate(bundle, feeds, find_target("videocore4", None)).stderr
