"""Building in worker processes. PoCL gets none, so here the runners are told that it has no cache of its own."""

import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import nncompiler
from nncompiler.runtime import building, devices, workers
from nncompiler.tuning.pool import BuildPool
from tests.runner.harness import environment, small_expected, small_feeds, succeed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="They use signals and affinity")

SOURCES = [f"kernel void fill(global int* x) {{ x[0] = {value}; }}" for value in (1, 22, 333)]

# It has no `__main__` guard. Its own build waits until the worker has delivered, so that the worker has a part.
SCRIPT = """
import logging, sys, threading, numpy
sys.modules["nncompiler"] = None
print("started")
from build import Model, runner
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
runner._SOURCE_FOR_EACH, runner._usable_cores, runner.Build.LEAST_SHARE = 1, lambda: 2, 1
advanced, compile = threading.Event(), runner.Builder.compile
runner.Progress.advance = lambda *_: advanced.set()
runner.Builder.compile = lambda *arguments: advanced.wait(300) and compile(*arguments)
run = lambda: numpy.savez("outputs.npz", **Model().run(dict(numpy.load("feeds.npz"))))
threading.Thread(target=run).start()
"""


@pytest.fixture
def builder():
    device = devices.select_device()
    return building.Builder(devices.shared_context(device), device)


@pytest.fixture
def started(monkeypatch):
    """The processes that are started."""
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    return processes


def stand_in(monkeypatch, code):
    """Workers say that they are ready, take a source, and then run `code`."""
    main = "import os, pickle, sys, time\ntake = lambda: pickle.load(sys.stdin.buffer)\n"
    main += "give = lambda reply: os.write(1, pickle.dumps(reply))\ntake(), take(), give(True), take()\n"
    monkeypatch.setattr(workers, "_WORKER_MAIN", main + code)
    monkeypatch.setattr(workers, "Reference", repr)
    asked, ask = threading.Event(), workers._Worker.ask
    monkeypatch.setattr(workers._Worker, "ask", lambda w, *sent: (sent[0] in SOURCES and asked.set(), ask(w, *sent))[1])
    return asked


def test_a_bundle_builds_in_a_worker_from_a_thread_with_no_compiler_and_no_cache(copy):
    runner, folder, feeds = copy / "runner.py", copy.parent, small_feeds(1)
    before, after = runner.read_text().split("return device.platform.name != Pocl.PLATFORM")
    runner.write_text(f"{before}return True{after}")
    (folder / "script.py").write_text(SCRIPT)
    np.savez(folder / "feeds.npz", **feeds)
    settings = {"NNCOMPILER_CACHE": folder / "script.py" / "cache", "NNCOMPILER_BUILD_PROCESSES": None}
    settings["NNCOMPILER_DEVICE"] = devices.select_device().name  # Or its trial would wait for the worker too.
    printed = succeed(sys.executable, "script.py", cwd=folder, **settings)
    assert printed.count("started") == 1
    assert "1 workers built 1 of 2 programs" in printed
    for name, expected in small_expected(feeds).items():
        np.testing.assert_allclose(np.load(folder / "outputs.npz")[name], expected, atol=1e-4)


@pytest.mark.parametrize("fault", ["os.abort()", "give(None)", "os.write(1, b'Welcome\\n' * 9)", "time.sleep(600)"])
def test_the_caller_gets_back_what_a_worker_does_not_deliver(builder, started, monkeypatch, fault):
    asked, counted, given = stand_in(monkeypatch, fault), [], []
    monkeypatch.setattr(workers, "_PATIENCE_SECONDS", 0.1)
    with workers.Workers(builder, 1) as pool:
        for reply in pool.share(SOURCES, counted.append):
            assert asked.wait(300)
            given.append(reply)
    assert sorted(given) == [(source, None) for source in SOURCES]
    assert sorted(counted) == SOURCES
    assert [process.returncode is not None for process in started] == [True]


def test_a_worker_on_another_device_gets_no_source(builder, started):
    builder.identity = ("another", *builder.identity[1:])
    with workers.Workers(builder, 1) as pool:
        given = [reply for reply in pool.share(SOURCES, print) if started[0].wait(300) == -signal.SIGKILL]
    assert given == [(source, None) for source in reversed(SOURCES)]


def test_an_interrupt_ends_the_workers(builder, started, monkeypatch):
    asked = stand_in(monkeypatch, "time.sleep(600)")

    def build():
        with workers.Workers(builder, 2) as pool:
            for _ in pool.share(SOURCES, print):
                assert asked.wait(300)
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build()
    assert [process.returncode for process in started] == [-signal.SIGKILL] * 2


def test_a_worker_ends_in_the_middle_of_a_build_when_its_caller_is_gone(builder):
    main = "import time, sys\nfrom nncompiler.runtime import workers\n"
    main += "workers._build_for_caller = lambda *_: time.sleep(600)\n"
    main += "workers.serve_builds(sys.stdin.buffer, sys.stdout.buffer)"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", main], stdin=pipe, stdout=pipe, env=environment()) as process:
        workers._send(process.stdin, ("0:0", builder.identity))
        workers._send(process.stdin, SOURCES[0])
        assert process.stdout.read(1)
        process.stdin.close()
        assert process.wait(300) == 0


def test_the_tuners_pool_fills_the_cache_and_keeps_its_worker(started, monkeypatch, tmp_path):
    monkeypatch.setenv("NNCOMPILER_CACHE", str(tmp_path))
    monkeypatch.setattr(workers, "most_processes", lambda device: 2)
    monkeypatch.setattr(building, "uses_binaries", lambda device: True)
    asked = stand_in(monkeypatch, "while True: give(b'binary'), take()")
    monkeypatch.setattr(building.Builder, "program", lambda *_: asked.wait(300))
    with BuildPool(devices.select_device()) as pool:
        pool.build(SOURCES[:2])
        pool.build(SOURCES[2:])
        assert [process.poll() for process in started] == [None]
        assert pool._builder.stored(SOURCES[0]) == b"binary"
    assert started[0].returncode is not None


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({}, 15),
        ({"sizes": [500_000, 9_000, 9_000]}, 0),
        ({"sizes": [500_000, 400_000]}, 1),
        ({"sizes": [10_000] * 11}, 4),
        ({"cores": 4}, 3),
        ({"cpu.max": "250000 100000"}, 1),
        ({"cpu.max": "50000 100000"}, 0),
        ({"memory.max": str(5 << 30)}, 2),
        ({"memory": 1 << 30}, 0),
        ({"variable": "1"}, 0),
        ({"variable": "24"}, 23),
        ({"executable": "/opt/app/server"}, 0),
        ({"executable": None}, 0),
        ({"frozen": True}, 0),
    ],
)
def test_how_many_workers_start(monkeypatch, tmp_path, change, count):
    for name in ("cpu.max", "memory.max"):
        (tmp_path / name).write_text(change.get(name, "max"))
    monkeypatch.setattr(workers, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(change.get("cores", 64)))
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 20)
    monkeypatch.setattr(sys, "executable", change.get("executable", "/usr/bin/python3.11"))
    monkeypatch.setattr(sys, "frozen", change.get("frozen", False), raising=False)
    monkeypatch.setenv("NNCOMPILER_BUILD_PROCESSES", change.get("variable", ""))
    builder = SimpleNamespace(uses_binaries=True, device=SimpleNamespace(global_mem_size=change.get("memory", 1 << 40)))
    assert workers.workers_worth_starting(builder, [" " * size for size in change.get("sizes", [30_000] * 50)]) == count


def test_a_count_that_is_no_number_is_refused(builder, monkeypatch):
    monkeypatch.setenv("NNCOMPILER_BUILD_PROCESSES", "many")
    with pytest.raises(nncompiler.DeviceError, match="NNCOMPILER_BUILD_PROCESSES must be a whole number, not 'many'"):
        workers.most_processes(builder.device)
