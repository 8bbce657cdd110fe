"""The cache of built programs, which both runners share. They skip it on PoCL, so here they are told not to."""

import hashlib
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

from nncompiler.runtime import building, devices
from tests.compiled import compile_model
from tests.onnx_models import make_model, node
from tests.runner.harness import SANITIZERS, cmake_build, edit_manifest, run_program, run_python

FEEDS = {"x": np.arange(8, dtype=np.float32)}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """By the factor that each multiplies by. Their kernels have the same name."""
    models = {2: make_model([node("Add", "x x", "y")], FEEDS), -1: make_model([node("Neg", "x", "y")], FEEDS)}
    return {factor: compile_model(model, tmp_path_factory.mktemp("cached")) for factor, model in models.items()}


@pytest.fixture(scope="module")
def caching_program(bundles, tmp_path_factory):
    folder = shutil.copytree(bundles[2], tmp_path_factory.mktemp("caching") / "bundle")
    before, after = (folder / "model.c").read_text().split("return !is_pocl(device->platform_name);")
    (folder / "model.c").write_text(f"{before}return device != NULL;{after}")
    return cmake_build(folder, folder / "out", SANITIZERS, "-DCMAKE_BUILD_TYPE=Debug") / "run"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The device is named, as choosing among several would build a trial program."""
    monkeypatch.setenv("NNCOMPILER_DEVICE", devices.select_device().name)
    monkeypatch.setattr(building, "uses_binaries", lambda device: True)
    monkeypatch.setenv("NNCOMPILER_CACHE", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


@pytest.fixture
def check(bundles, caching_program, cache):
    def check(runner, factor=2):
        bundle = bundles[factor]
        (y,) = run_python(bundle, FEEDS) if runner == "python" else run_program(caching_program, bundle, FEEDS)
        np.testing.assert_array_equal(y, factor * FEEDS["x"])

    return check


@pytest.mark.parametrize("writer", ["python", "c"])
def test_an_entry_from_one_runner_serves_both(check, cache, writer):
    """A runner that built the program again would replace the entry with a new file."""
    check(writer)
    (entry,) = cache.iterdir()
    (cache.parent / "witness").hardlink_to(entry)
    check("python")
    check("c")
    assert list(cache.iterdir()) == [entry]
    assert entry.samefile(cache.parent / "witness")


def test_both_runners_deal_kernels_into_the_same_programs(caching_program, cache, tmp_path):
    """Comments bring four kernels to sizes at which the first two share a program."""
    nodes = [node(op, "x", op) for op in ("Neg", "Abs", "Floor", "Ceil")]
    bundle = compile_model(make_model(nodes, FEEDS, ["Neg", "Abs", "Floor", "Ceil"]), tmp_path, fuse=False)

    def pad(manifest):
        for launch, size in zip(manifest["plans"][0]["launches"], (4096, 4096, 4096, 4097), strict=True):
            path = bundle / "kernels" / f"{launch['kernel']}.cl"
            path.write_bytes(text := (path.read_bytes() + "// ß".encode()).ljust(size))
            manifest["kernels"][launch["kernel"]] = zlib.crc32(text)

    edit_manifest(bundle, pad)
    run_python(bundle, FEEDS)
    entries = set(cache.iterdir())
    assert len(entries) == 3
    np.testing.assert_array_equal(run_program(caching_program, bundle, FEEDS)[0], -FEEDS["x"])
    assert set(cache.iterdir()) == entries


@pytest.mark.parametrize("runner", ["python", "c"])
def test_the_key_is_that_of_earlier_releases(check, cache, bundles, runner):
    device, (kernel,) = devices.select_device(), bundles[2].glob("kernels/*.cl")
    options = "-w"
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options += " -cl-fp32-correctly-rounded-divide-sqrt -D ROUNDS_CORRECTLY"
    key = [device.platform.name, device.platform.version, device.name, device.driver_version, options]
    digest = hashlib.sha256("\0".join([*key, kernel.read_text()]).encode()).hexdigest()
    check(runner)
    assert [entry.name for entry in cache.iterdir()] == [f"{digest}.bin"]


@pytest.mark.parametrize("runner", ["python", "c"])
def test_a_damaged_entry_is_built_again(check, cache, runner):
    check(runner, -1)
    (other,) = cache.iterdir()
    check(runner)
    (entry,) = set(cache.iterdir()) - {other}
    whole = entry.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[:-1] + bytes([whole[-1] ^ 1]), other.read_bytes()):
        entry.write_bytes(damaged)
        check(runner)
        assert entry.read_bytes() != damaged


@pytest.mark.parametrize("runner", ["python", "c"])
def test_a_cache_that_cannot_be_written_is_done_without(check, cache, runner):
    cache.parent.write_text("a file")
    check(runner)
    assert cache.parent.read_text() == "a file"


def test_processes_fill_the_cache_at_once(check, cache):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, ["c", "c", "python", "c", "c", "python"]))
    (entry,) = cache.iterdir()
    (cache.parent / "witness").hardlink_to(entry)
    check("c")
    assert entry.samefile(cache.parent / "witness")
