"""nnprofile --self-test, mostly with a few checks of the test's own in place of the long list."""

import getpass
import json
import os
import platform
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from nncompiler.ir import Port
from nncompiler.ir.types import FLOAT32
from nncompiler.profiling.self_test import checks, networks, report
from nncompiler.profiling.self_test.sandbox import Sandbox
from nncompiler.runtime import building, devices
from nncompiler.runtime.errors import DeviceError
from nncompiler.targets import find_target


def step(name, function, *arguments):
    """A check that only makes this call."""
    return SimpleNamespace(name=name, run=partial(call_alone, function, arguments))


def call_alone(function, arguments, *_):
    return function(*arguments)


def abort():
    os.write(2, f"assertion failed in {Path.home()}/driver/queue.c on {platform.node()}".encode())
    os.abort()


def interrupt():
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)


def scaled(layers, x):
    return {"y": x * 2.5}


def sound(target):
    network = networks.Network(scaled, (Port("x", FLOAT32, (3, 8)),))
    return checks.Check("sound", network, target, is_large=True)


def run_miscompiled(factor, check, *arguments):
    building._completed = lambda device, source: source.replace("2.5f", factor)
    return check.run(*arguments)


def miscompiled(name, factor, target):
    return SimpleNamespace(name=name, run=partial(run_miscompiled, factor, sound(target)))


def test_faults_are_recorded_and_lose_nothing_else(nnprofile, monkeypatch, out):
    def few(target):
        return [
            miscompiled("unbuilt", "undeclared", target),
            miscompiled("wrong", "2.501f", target),
            step("aborted", abort),
            sound(target),
            step("stopped", interrupt),
        ]

    monkeypatch.setattr(report, "checks_for", few)
    result = nnprofile("--self-test", "--json", out, "--seconds", 0)
    found = json.loads(out.read_text())
    steps = {step["name"]: step for step in found["steps"]}
    assert (result.status, found["format_version"], found["passed"]) == (130, 1, False)
    assert [step["status"] for step in steps.values()] == [
        *("passed", "passed", "failed", "failed", "crashed", "passed", "unfinished", "not run")
    ]
    assert steps["device"]["result"]["name"] == devices.select_device().name.strip()
    assert steps["target"]["result"] == find_target("auto", None).to_json()
    assert "cannot build" in steps["unbuilt"]["message"] and "undeclared" in steps["unbuilt"]["message"]
    assert steps["wrong"]["message"].startswith("check failed")
    assert steps["aborted"]["message"] == "the process died of SIGABRT"
    assert steps["aborted"]["log"] == "assertion failed in queue.c on HOST"
    assert steps["sound"]["result"]["error"] < 1e-5
    assert steps["sound"]["result"]["timings"][0]["seconds"]["device"]["median"] > 0
    assert "/tmp" not in out.read_text() and "3 passed, 2 failed, 1 crashed, 1 unfinished, 1 not run" in result.out


def test_a_call_that_hangs_is_stopped(tmp_path):
    with Sandbox(tmp_path, patience=120) as sandbox:
        worker = sandbox.call(os.getpid).value
        sandbox._patience = 0.5
        assert sandbox.call(partial(time.sleep, 600)).status == "hung"
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_a_missing_device_still_gets_a_report(nnprofile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "did not pass" in nnprofile("--self-test", "--device", "no such").refused()
    first, second = json.loads(Path("nncompiler-self-test.json").read_text())["steps"]
    assert "no OpenCL device matches" in first["message"] and second["status"] == "not run"


@pytest.mark.parametrize("flags", [["model.onnx"], ["--peak"], ["--precision", "fp16"], ["--html", "x"], ["--tune"]])
def test_flags_that_could_have_no_effect_are_refused(nnprofile, flags):
    assert "--self-test" in nnprofile("--self-test", *flags).refused(2).splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/Ann Lee/lib/x.py", line 3', 'File "x.py", line 3'),
        ("/opt/secret/k.cl:3:5: error", "k.cl:3:5: error"),
        (r"C:\Users\ann\AppData\k.cl(3)", "k.cl(3)"),
        ("ann@lab7.example.org, or lab7", "USER@HOST, or HOST"),
        ("12 GB/s in channel 3/4", "12 GB/s in channel 3/4"),
    ],
)
def test_messages_lose_paths_and_names(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "lab7.example.org")
    assert report.anonymous(text) == expected


@pytest.mark.sweep
def test_it_passes_here(nnprofile, out):
    nnprofile("--self-test", "--json", out, "--seconds", 0).succeeded()
    assert json.loads(out.read_text())["passed"]


def test_a_fault_in_a_targets_extras_is_not_hidden_by_its_plain_form(tmp_path):
    if "cl_intel_subgroup_matrix_multiply_accumulate" in devices.select_device().extensions:
        pytest.skip("needs a device without Intel's matrix unit")
    check = checks.Check("product", networks.product(64, 64), find_target("intel-arc", None), {"precision": "fp16"})
    with pytest.raises(DeviceError, match="cannot run this bundle"):
        check.run(tmp_path, None, 0)
