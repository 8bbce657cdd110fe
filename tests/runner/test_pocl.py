"""Both runners on PoCL: its threads, its linker, its cache and its record of the device."""

import json
import os
import sys

import numpy as np
import pytest

from nncompiler.runtime import devices, pocl
from tests.onnx_models import save
from tests.runner.harness import ROOT, execute, python, small_feeds, small_model

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not pocl.is_pocl_cpu(devices.select_device()), reason="needs PoCL on a CPU, on Linux"
)

# Loads a model with either runner, beside a thread of its own, and prints what that did to the process.
OBSERVE = """
import ctypes, json, os, sys, threading
bundle, library, cpus = sys.argv[1:]
os.sched_setaffinity(0, json.loads(cpus))
threading.Thread(target=threading.Event().wait, daemon=True).start()
if not library:
    import nncompiler, pyopencl
environment = lambda: sorted(os.popen("env -u HWLOC_PLUGINS_PATH"))  # PoCL sets that one itself.
own, before = set(os.listdir("/proc/self/task")), environment()
if library:
    assert not ctypes.CDLL(library).model_create(ctypes.byref(ctypes.c_void_p()), bundle.encode(), b"Portable")
else:
    model = nncompiler.load(bundle, "Portable")
masks = lambda threads: sorted(sorted(os.sched_getaffinity(int(thread))) for thread in threads)
print(json.dumps([environment() == before, masks(own), masks(set(os.listdir("/proc/self/task")) - own)]))
"""
RUN = """
import sys, numpy, nncompiler
try:
    nncompiler.load(sys.argv[1])(numpy.load("x.npy"), numpy.load("n.npy"))
except nncompiler.DeviceError as error:
    sys.exit(str(error))
"""


@pytest.mark.parametrize("runner", ["python", "c"])
@pytest.mark.parametrize(
    ("allowed", "affinity", "workers"),
    [
        ([0, 1], None, [[0], [1]]),
        ([0, 1], None, [[0]] * 4 + [[1]] * 4),
        ([0, 1], None, [[0, 1]]),
        ([1], None, [[1], [1]]),
        ([0, 1], 0, [[0, 1], [0, 1]]),
    ],
    ids=["one each", "more than CPUs", "fewer than CPUs", "confined", "turned off"],
)
def test_only_workers_are_pinned_and_only_where_they_may_run(runner, allowed, affinity, workers, small, library):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    allowed, *workers = ([cpus[number] for number in mask] for mask in (allowed, *workers))
    settings = {"POCL_MAX_PTHREAD_COUNT": len(workers), "POCL_CPU_MAX_CU_COUNT": len(workers)}
    seen = python(OBSERVE, small, library if runner == "c" else "", allowed, POCL_AFFINITY=affinity, **settings)
    is_environment_kept, own, started = json.loads(seen)
    assert is_environment_kept
    assert own == [allowed] * len(own)
    if "PoCL 3.0" in devices.select_device().platform.version:
        assert started == workers
    else:  # Later releases have threads besides their workers, and those stay free.
        assert [x for x in started if x != allowed] == [x for x in workers if x != allowed]


@pytest.fixture(params=["python", "c"])
def start(request, small, tmp_path):
    """Runs the model in a new process, and gives that when it has finished."""
    for name, value in small_feeds(1).items():
        np.save(tmp_path / name, value)
    command = [sys.executable, "-c", RUN, small]
    if request.param == "c":
        command = [request.getfixturevalue("program"), "--bundle", small, "--output", ".", "x.npy", "n.npy"]
    return lambda **changes: execute(*command, cwd=tmp_path, **changes)


def test_a_missing_linker_is_named_and_a_full_cache_needs_none(start, tmp_path):
    refused = start(PATH=tmp_path, POCL_CACHE_DIR=tmp_path / "empty")
    assert refused.returncode == 1 and "needs the linker `ld`" in refused.stderr
    assert start().returncode == 0
    assert start(PATH=tmp_path, NNCOMPILER_CHECK_LINKER=0).returncode == 0


def homeless(folder):
    """Not even root can make a folder under a file."""
    (folder / "file").touch()
    return {"HOME": folder / "file" / "home", "XDG_CACHE_HOME": None, "POCL_CACHE_DIR": None, "NNCOMPILER_CACHE": None}


def test_an_unwritable_home_is_named_and_the_advice_works(start, tmp_path):
    refused = start(**homeless(tmp_path))
    assert refused.returncode == 1
    assert f"PoCL cannot write to its cache, '{tmp_path}/file/home/.cache/pocl/kcache': set POCL_" in refused.stderr
    advised = start(**homeless(tmp_path) | {"POCL_CACHE_DIR": tmp_path / "new" / "cache"})
    assert (advised.returncode, advised.stderr) == (0, "")


def test_an_unwritable_home_does_not_make_the_target_generic(tmp_path):
    command = sys.executable, "-m", "nncompiler.cli.nncompile", save(small_model(), tmp_path), "-o", tmp_path / "out"
    refused = execute(*command, cwd=ROOT, NNCOMPILER_DEVICE=None, **homeless(tmp_path))
    assert refused.returncode == 1 and refused.stderr.startswith("nncompile: PoCL cannot write to its cache")


@pytest.mark.parametrize(("setting", "count"), [("", 1), ("0", 0)])
def test_the_patch_can_be_turned_off(setting, count, monkeypatch):
    renamed = []
    monkeypatch.setattr(pocl, "_rename_cpu", renamed.append)
    monkeypatch.setenv("NNCOMPILER_PATCH_POCL", setting)
    pocl.prepare_pocl.__wrapped__(devices.select_device())
    assert len(renamed) == count
