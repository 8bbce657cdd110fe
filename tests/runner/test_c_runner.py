"""The C runner's interface, its build and its `run` program."""

import ctypes.util
import io
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import nncompiler
from nncompiler.bundle.c import runner_files
from nncompiler.runtime import devices
from nncompiler.runtime.quirks import Pocl
from tests.compiled import compile_model, has_tensor_cores
from tests.kernels.contractions import force
from tests.onnx_models import assert_close, assert_outputs_close, make_model, node, save
from tests.runner.harness import (
    PIP_LIBRARIES,
    ROOT,
    CModel,
    Refused,
    assert_small_outputs,
    cmake_build,
    edit_manifest,
    execute,
    opencl_library,
    run_program,
    small_expected,
    small_feeds,
    small_model,
    succeed,
    tensors,
)

FEEDS = small_feeds(4)


@pytest.fixture(scope="module")
def queue():
    context = cl.Context([devices.select_device()])  # To Intel's runtime, a queue does not keep its context alive.
    yield cl.CommandQueue(context)
    del context


@pytest.fixture(scope="module")
def model(library, small, queue):
    with CModel(library, small, queue) as model:
        yield model


def test_ports(model, queue):
    found = [(port.name, port.dtype, port.shape) for port in model.ports("input") + model.ports("output")]
    assert found == [(b"x", 11, (-1, 64)), (b"n", 4, (-1, 3)), (b"y", 11, (-1, 64)), (b"m", 4, (-1, 3))]
    assert not model.library.model_input(model.handle, ctypes.c_size_t(2))
    assert model.library.model_device_name(model.handle).decode() == queue.device.name.strip()


@pytest.mark.parametrize("rows", [1, 3, 4, 11])
@pytest.mark.parametrize("margin", [0, 1, 64])
def test_enqueue_at_any_offset_writes_only_its_outputs(model, queue, rows, margin):
    feeds = small_feeds(rows)
    values = [*feeds.values(), *(np.full_like(value, 55) for value in feeds.values())]
    wholes = [cl_array.to_device(queue, np.pad(value.ravel(), margin, constant_values=77)) for value in values]
    parts = [whole[margin:][: value.size].reshape(value.shape) for whole, value in zip(wholes, values, strict=True)]
    model.call("enqueue", tensors(parts[:2]), tensors(parts[2:]))
    assert_small_outputs([part.get() for part in parts[2:]], feeds)
    for whole in wholes[2:]:
        np.testing.assert_array_equal(np.roll(whole.get(), margin)[: 2 * margin], 77)
    assert_small_outputs(model(*feeds.values()), feeds)


def test_enqueue_does_not_wait(model, queue):
    inputs = [cl_array.to_device(queue, value) for value in FEEDS.values()]
    outputs, gate = [cl_array.empty_like(array) for array in inputs], cl.UserEvent(queue.context)
    model(*small_feeds(4, seed=1).values())  # A driver may wait while it builds.
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        model.call("enqueue", tensors(inputs), tensors(outputs))
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_small_outputs([array.get() for array in outputs], FEEDS)


ENQUEUE = """
import sys, numpy, pyopencl as cl, pyopencl.array as cl_array, pyopencl.tools as cl_tools
from tests.runner.harness import CModel, tensors
queue = cl.CommandQueue(cl.create_some_context(False))
def array(flags): return cl_array.to_device(queue, numpy.ones((8, 8), "f4"), cl_tools.ImmediateAllocator(queue, flags))
x, y, z = map(array, (cl.mem_flags.WRITE_ONLY, cl.mem_flags.WRITE_ONLY, cl.mem_flags.READ_ONLY))
with CModel(*sys.argv[1:], queue) as model:
    model.call("enqueue", tensors([x]), tensors([y, z]))
print(y.get().mean(), z.get().mean())
"""


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind, which holds kernels to a buffer's flags")
def test_kernels_keep_to_the_access_that_a_buffer_allows(library, tmp_path):
    nodes = [node("MatMul", "x x", "y"), node("MatMul", "y y", "z")]
    model = make_model(nodes, {"x": np.ones((8, 8), np.float32)}, ["y", "z"])
    bundle = compile_model(model, tmp_path, target="generic")
    simulator = succeed("oclgrind", "printenv", "LD_PRELOAD").strip()
    settings = {"NNCOMPILER_OPENCL": simulator, "NNCOMPILER_DEVICE": None, "NNCOMPILER_CACHE": tmp_path}
    result = execute("oclgrind", sys.executable, "-c", ENQUEUE, library, bundle, cwd=ROOT, **settings)
    assert (result.stdout, result.stderr) == ("8.0 512.0\n", "")


def test_unusable_memory_is_refused(model, queue):
    x, n = FEEDS.values()
    y, m = np.empty_like(x), np.empty_like(n)
    dx, dn, dy, dm = (cl_array.to_device(queue, array) for array in (x, n, y, m))
    elsewhere = cl.Context([queue.device])
    foreign = cl_array.to_device(cl.CommandQueue(elsewhere), x)
    cases = [
        ("run", [x, n], [y[:3], m], "output 'y' needs 1024 bytes, and was given 768"),
        ("run", [x, n], [x, m], "output 'y' overlaps input 'x'"),
        ("run", [x, n], [y, y[3]], "output 'm' overlaps output 'y'"),
        ("run", [dx, n], [y, m], "input 'x' needs 1024 bytes, and was given 0"),
        ("enqueue", [x, dn], [dy, dm], "input 'x' needs 1024 bytes, and was given 0"),
        ("enqueue", [dx, dn], [dy[1:], dm], "output 'y' needs 1024 bytes, and was given 768"),
        ("enqueue", [dx, dn], [dx, dm], "output 'y' overlaps input 'x'"),
        ("enqueue", [foreign, dn], [dy, dm], "input 'x' is not in the context"),
    ]
    for function, inputs, outputs, message in cases:
        with pytest.raises(Refused, match=f"status 3: {message}"):
            model.call(function, tensors(inputs), tensors(outputs))
    with pytest.raises(Refused, match="status 3: the array of inputs is NULL"):
        model.call("run", None, tensors([y, m]))
    for extent in (-1, 1 << 62):
        inputs = tensors([x, n])
        inputs[0].extents[0] = extent
        with pytest.raises(Refused, match="status 3: input 'x' has an open or impossible shape"):
            model.call("run", inputs, tensors([y, m]))


def test_failures_have_a_status_and_print_nothing(library, small, queue, tmp_path, capfd):
    with pytest.raises(Refused, match="status 1: cannot read"):
        CModel(library, tmp_path)
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    with pytest.raises(Refused, match="status 2: the queue must be in-order"):
        CModel(library, small, unordered)
    assert capfd.readouterr() == ("", "")


def test_threads_share_a_runner(library, small):
    cases = [small_feeds(1 + seed % 9, seed) for seed in range(24)]
    with CModel(library, small) as model, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feeds: model(*feeds.values()), 20 * cases))
    for actual, expected in zip(results, 20 * [small_expected(feeds) for feeds in cases], strict=True):
        assert_outputs_close(dict(zip("ym", actual, strict=True)), expected)


def test_two_models_link_into_one_cpp_program(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    project = shutil.copytree(Path(__file__).with_name("two_models"), tmp_path / "a project")
    for seed, name in enumerate(["first", "run"]):
        nncompiler.compile(save(small_model(seed), tmp_path), project / name, batch=[1, 4], name=name)
    *rows, forked = succeed(cmake_build(project, tmp_path / "out") / "app", cwd=project).splitlines()
    feeds = {"x": np.arange(64, dtype=np.float32)[None], "n": np.zeros((1, 3), np.int32)}
    for seed, row in zip(range(2), rows, strict=True):
        y = np.array([row.split()], np.float32)
        assert_outputs_close({"y": y}, {"y": small_expected(feeds, seed)["y"]})
    assert "was forked" in forked


def test_no_name_makes_a_public_symbol_clash_with_an_internal_one():
    files = {name: re.sub(r"(?m)^#include .*", "", text) for name, text in runner_files("nn")}
    header, *parts = (
        re.sub(r'(?s)/\*.*?\*/|"(\\.|[^"\\\n])*"', "", files[name]) for name in ("nn.h", "nn.c", "main.c")
    )
    suffixes = tuple(re.findall(r"\b(?:nn|NN)(_\w+)", header))
    internal = re.findall(r"\b(?!nn_|NN_|pthread_)[A-Za-z]\w*", "\n".join(parts))
    assert len(suffixes) > 30
    assert {name for name in internal if name.endswith(suffixes)} == set()


def test_the_systems_loader_is_the_default(program, small, tmp_path):
    changes = {"NNCOMPILER_OPENCL": None, "PYOPENCL_HOME": PIP_LIBRARIES.parent}
    if not ctypes.util.find_library("OpenCL"):
        with pytest.raises(Refused, match=r"no OpenCL library was found.*NNCOMPILER_OPENCL"):
            run_program(program, small, FEEDS, **changes)
    if not ctypes.util.find_library("OpenCL") or devices.select_device().platform.name == Pocl.PLATFORM:
        (tmp_path / "libOpenCL.so.1").symlink_to(opencl_library())  # The system's own would not find pip's PoCL.
        changes["LD_LIBRARY_PATH"] = f"{tmp_path}:{PIP_LIBRARIES}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert_small_outputs(run_program(program, small, FEEDS, **changes), FEEDS)


def test_a_driver_without_a_loader(program, tmp_path):
    drivers = list(PIP_LIBRARIES.glob("libpocl*.so"))
    if not drivers:
        pytest.skip("pip's PoCL is not installed")
    nncompiler.compile(save(small_model(), tmp_path), tmp_path / "bundle", batch=[1, 4], device="cpu")
    feeds = small_feeds(3)
    assert_small_outputs(run_program(program, tmp_path / "bundle", feeds, "cpu", NNCOMPILER_OPENCL=drivers[0]), feeds)


def test_no_usable_opencl(program, small, tmp_path):
    with pytest.raises(Refused, match="cannot load the library that NNCOMPILER_OPENCL names"):
        run_program(program, small, FEEDS, NNCOMPILER_OPENCL=tmp_path / "absent.so")
    with pytest.raises(Refused, match="lacks clGetPlatformIDs"):
        run_program(program, small, FEEDS, NNCOMPILER_OPENCL=ctypes.util.find_library("m"))
    with pytest.raises(Refused, match="no OpenCL device was found"):
        run_program(program, small, FEEDS, PYOPENCL_HOME=tmp_path, OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES=None)


def test_a_static_program_is_told_to_link_dynamically(small, tmp_path):
    linked = execute("cc", "-static", "-pthread", small / "model.c", small / "main.c", "-ldl", "-o", tmp_path / "run")
    if linked.returncode:
        pytest.skip("there is no static C library")
    with pytest.raises(Refused, match="a statically linked program cannot load an OpenCL driver"):
        run_program(tmp_path / "run", small, FEEDS)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["plans"].clear(),
        lambda manifest: manifest["inputs"].pop(),
        lambda manifest: manifest["inputs"][0].update(dtype="complex64"),
        lambda manifest: manifest["plans"][0]["outputs"][0].update(shape=[1] * 65),
        lambda manifest: manifest["plans"][0]["launches"][0].update(kernel="absent"),
        lambda manifest: manifest["plans"][0]["launches"][0]["tensors"][0].update(index=9),
    ],
)
def test_a_manifest_that_contradicts_itself_is_not_followed(program, copy, change):
    edit_manifest(copy, change)
    with pytest.raises(Refused, match=r"manifest\.json is damaged"):
        run_program(program, copy, FEEDS)


def npy(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


@pytest.fixture
def run_on_x(program, small, tmp_path):
    def run(contents, *arguments):
        (tmp_path / "x.npy").write_bytes(contents)
        np.save(tmp_path / "n.npy", FEEDS["n"])
        return execute(program, "x.npy", "n.npy", "--bundle", small, "--output", "out", *arguments, cwd=tmp_path)

    return run


def test_the_program_reports_its_device_and_its_times(run_on_x, tmp_path):
    result = run_on_x(npy(FEEDS["x"], (2, 0)), "--iterations", "3")
    device = re.escape(devices.select_device().name.strip())
    assert re.fullmatch(rf"Device: {device}\n3 runs: mean [\d.]+ ms, best [\d.]+ ms\n", result.stdout)
    assert_small_outputs([np.load(tmp_path / "out" / f"{number}.npy") for number in range(2)], FEEDS)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<html></html>", "it is not a .npy file"),
        (npy(FEEDS["x"])[:-1], "it is truncated"),
        (npy(FEEDS["x"].astype(">f4")), "its elements are not little-endian"),
        (npy(FEEDS["x"]).replace(b"(4, 64), }" + b" " * 18, b"(4000000000000000000, 64), }"), "it is too large"),
    ],
    ids=["html", "truncated", "big-endian", "huge"],
)
def test_the_program_refuses_bad_files(run_on_x, contents, message):
    result = run_on_x(contents)
    assert result.returncode == 1
    assert result.stderr.startswith(f"run: x.npy: {message}")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["n.npy"], 1, "the model takes 2 input(s) (x, n), but it was given 3"),
        (["--output", "x.npy"], 1, "x.npy/0.npy: Not a directory"),
        (["--iterations", "0"], 2, "--iterations: expected a positive number"),
        (["--seed", "-1"], 2, "--seed: expected a number from 0 to 2**64 - 1"),
        (["--seed", str(1 << 64)], 2, "--seed: expected a number from 0 to 2**64 - 1"),
        (["--device"], 2, "--device: expected a value"),
        (["--fast"], 2, "--fast: there is no such option"),
    ],
)
def test_the_program_refuses_bad_arguments(run_on_x, arguments, status, message):
    result = run_on_x(npy(FEEDS["x"]), *arguments)
    assert (result.returncode, result.stderr.splitlines()[0]) == (status, f"run: {message}")


def test_it_finds_the_instructions_that_kernels_hide_for_hopper(program, tmp_path, monkeypatch):
    """A Hopper then runs them. Elsewhere their emulation runs, and only the marker is checked."""
    random = np.random.default_rng(0)
    force(monkeypatch, random, lambda found: found.settings.get("multiply") == "TensorMultiply")
    feeds, w = {"x": random.standard_normal((256, 512), np.float32)}, random.standard_normal((512, 128), np.float32)
    model = make_model([node("MatMul", "x w", "y")], feeds, weights={"w": w})
    bundle = compile_model(model, tmp_path, target="nvidia-hopper", precision="fp16", name="net")
    assert '"//NN_SM90A"' in (bundle / "net.c").read_text()
    (y,) = run_program(program, bundle, feeds, NNCOMPILER_CACHE=tmp_path / "cache")
    assert_close(y, feeds["x"] @ w, tolerance=2e-3)
    assert any(b"sm_90a" in entry.read_bytes() for entry in tmp_path.glob("cache/*")) == has_tensor_cores()
