"""Both runners on drivers with faults, and on targets that lack things."""

import re
import sys

import numpy as np
import pytest

from tests.compiled import compile_model
from tests.onnx_models import assert_close, make_model, node
from tests.runner.harness import (
    PIP_LIBRARIES,
    ROOT,
    Refused,
    edit_manifest,
    execute,
    python,
    small_expected,
    small_feeds,
    small_model,
)

FEEDS = small_feeds(1)
RUN = """
import sys, numpy, nncompiler
model = nncompiler.load(*sys.argv[1:])
print("Device:", model.queue.device.name)
numpy.save("0.npy", model(numpy.load("x.npy"), numpy.load("n.npy"))[0])
"""


@pytest.fixture(params=["python", "c"])
def run_with_faults(request, faulty_driver, tmp_path):
    """On two devices of one PoCL, of which "pthread" is the stronger. Gives the finished process."""

    def run(bundle, device="", **faults):
        for name, value in FEEDS.items():
            np.save(tmp_path / name, value)
        command, settings = (sys.executable, "-c", RUN, bundle, device), {"LD_PRELOAD": faulty_driver}
        if request.param == "c":
            program = request.getfixturevalue("program")
            command = (program, "--bundle", bundle, "--output", ".", "--device", device, "x.npy", "n.npy")
            settings = {"NNCOMPILER_OPENCL": faulty_driver}
        settings["OCL_ICD_VENDORS"] = next(PIP_LIBRARIES.glob("libpocl*.so"))
        return execute(*command, cwd=tmp_path, POCL_DEVICES="pthread basic", **settings, **faults)

    return run


def test_a_device_that_builds_nothing_is_skipped_unless_named(run_with_faults, small, tmp_path):
    result = run_with_faults(small, BROKEN_DEVICE="pthread")
    assert result.stdout.startswith("Device: basic"), result.stderr
    assert re.fullmatch(r"Skipped pthread.*, which cannot build a trivial kernel.*\n", result.stderr)
    assert_close(np.load(tmp_path / "0.npy"), small_expected(FEEDS)["y"])
    named = run_with_faults(small, "pthread", BROKEN_DEVICE="pthread")
    assert named.returncode == 1 and "the driver cannot build k0" in named.stderr and "Skipped" not in named.stderr


def test_a_whole_name_beats_a_stronger_device_whose_name_contains_it(run_with_faults, small):
    line = run_with_faults(small, "basic").stdout.splitlines()[0]
    name = line.removeprefix("Device: ").strip()
    assert run_with_faults(small, name.upper(), PTHREAD_NAME=f"{name}+").stdout.splitlines()[0] == line
    assert run_with_faults(small, "basic", PTHREAD_NAME=f"{name}+").stdout.startswith(f"Device: {name}+")


def test_llvmpipe_is_the_last_choice_and_runs_only_on_request(run_with_faults, small):
    chosen = run_with_faults(small, PTHREAD_NAME="llvmpipe")
    assert chosen.stdout.startswith("Device: basic") and not chosen.stderr
    named = run_with_faults(small, "llvmpipe", PTHREAD_NAME="llvmpipe", NNCOMPILER_ALLOW_LLVMPIPE=None)
    assert named.returncode == 1 and "llvmpipe cuts long loops short" in named.stderr
    allowed = run_with_faults(small, "llvmpipe", PTHREAD_NAME="llvmpipe", NNCOMPILER_ALLOW_LLVMPIPE=1)
    assert allowed.stdout.startswith("Device: llvmpipe"), allowed.stderr


def test_the_advice_for_a_low_kernel_limit_works(run_with_faults, tmp_path):
    refused = run_with_faults(compile_model(small_model(), tmp_path, batch=1, target="mali"), KERNEL_LIMIT=24)
    advice = re.search(r"kernel k\w+ needs work-groups of 64, and its limit is 24: add (\S+) to its", refused.stderr)
    result = run_with_faults(
        compile_model(small_model(), tmp_path, batch=1, target=f"mali{advice[1]}"), KERNEL_LIMIT=24
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert_close(np.load(tmp_path / "0.npy"), small_expected(FEEDS)["y"])


@pytest.mark.parametrize(
    ("capability", "least", "refusal"),
    [(None, 80, "8.0"), (75, 80, "8.0"), (86, 89, "8.9"), (80, 80, None), (89, 86, None), (120, 90, None)],
)
def test_ptx_needs_an_nvidia_gpu_that_is_new_enough(run_with_faults, copy, capability, least, refusal):
    """A refusal comes first even on a device that can build nothing."""
    edit_manifest(copy, lambda manifest: manifest["requires"].update(ptx=least))
    result = run_with_faults(copy, "pthread", COMPUTE_CAPABILITY=capability, BROKEN_DEVICE=refusal and "pthread")
    assert result.returncode == bool(refusal), result.stderr
    if refusal:
        assert result.stderr.endswith(f": it needs PTX for an NVIDIA GPU of compute capability {refusal} or later\n")


SERVE = """
import os, sys, nncompiler
from concurrent.futures import ThreadPoolExecutor
from tests.runner.harness import CModel, small_feeds
bundle, library, gate = sys.argv[1:]
model, pool = CModel(library, bundle) if library else nncompiler.load(bundle), ThreadPoolExecutor(2)
serve = lambda rows: len(model(*small_feeds(rows).values())[0])
serve(1)
os.mkfifo(gate)
os.environ["BUILD_GATE"] = gate
large = pool.submit(serve, 4)
with open(gate, "w"):  # It opens when the build has begun.
    del os.environ["BUILD_GATE"]
    print(pool.submit(serve, 1).result(60), large.done())
print(large.result())
"""


@pytest.mark.parametrize("runner", ["python", "c"])
def test_a_plan_that_is_ready_serves_while_another_is_built(runner, faulty_driver, small, library, tmp_path):
    settings = {"NNCOMPILER_OPENCL" if runner == "c" else "LD_PRELOAD": faulty_driver}
    settings["OCL_ICD_VENDORS"] = next(PIP_LIBRARIES.glob("libpocl*.so"))
    printed = python(SERVE, small, library if runner == "c" else "", tmp_path / "gate", cwd=ROOT, **settings)
    assert printed == "1 False\n4\n"


def test_narrowed_inputs_are_held_to_their_range(run, tmp_path):
    x = np.array([[-32768, 5], [32767, -3], [1, 0]])
    model = make_model([node("Mul", "x x", "t"), node("Neg", "t", "y")], {"x": x}, batch="rows")
    bundle = compile_model(model, tmp_path, target="videocore4", batch=2)
    assert_close(run(bundle, {"x": x})[0], -x * x)
    for value in (32768, -32769, 1 << 32):
        x[2, 1] = value
        with pytest.raises(Refused, match="input 'x' must lie between -32768 and 32767"):
            run(bundle, {"x": x})
