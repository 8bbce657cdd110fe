"""--prebuild, and how the Python runner uses the programs that it stores."""

import hashlib
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import nncompiler
from nncompiler.driver import cubins
from nncompiler.runtime import building, devices
from nncompiler.runtime.quirks import Mesa
from tests.commands.open_models import tagger, tagger_feeds
from tests.compiled import compile_model, manifest
from tests.language.models import write_llama
from tests.onnx_models import assert_close, run_onnxruntime, save
from tests.runner.harness import edit_manifest, python, run_python, small_expected, small_feeds, small_model, snapshot

OPTIONS = {"batch": [1, 4], "fuse": False}
PRELUDE = """
import sys, numpy as np, nncompiler
from nncompiler.runtime.building import Builder
del Builder.compile
model = nncompiler.load(sys.argv[1])
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return compile_model(small_model(), tmp_path_factory.mktemp("prebuilt"), prebuild=True, **OPTIONS)


@pytest.fixture
def prebuilt(original, tmp_path):
    return shutil.copytree(original, tmp_path / "build")


@pytest.fixture
def compiled(monkeypatch):
    """The sources that have been given to the driver, with no cache to spare it any."""
    sources, compile = [], building.Builder.compile
    monkeypatch.setenv("NNCOMPILER_DEVICE", devices.select_device().name)
    monkeypatch.setattr(building, "uses_binaries", lambda device: False)
    monkeypatch.setattr(building.Builder, "compile", lambda own, source: sources.append(source) or compile(own, source))
    return sources


def without_a_compiler(bundle, code, folder):
    """In a process with empty caches. With no linker on the path, PoCL aborts if it compiles for a launch."""
    caches = {name: folder / name for name in ("NNCOMPILER_CACHE", "POCL_CACHE_DIR", "XDG_CACHE_HOME")}
    return python(PRELUDE + code, bundle, cwd=folder, PATH="", NNCOMPILER_CHECK_LINKER=0, **caches)


def check(bundle, rows=4):
    feeds = small_feeds(rows)
    for actual, expected in zip(run_python(bundle, feeds), small_expected(feeds).values(), strict=True):
        assert_close(actual, expected)


def with_kernels(bundle):
    return [bundle / f"programs/{key}.bin" for key, kernels in manifest(bundle)["programs"].items() if kernels]


def test_a_first_run_compiles_nothing_whichever_plan_comes_first(original, tmp_path):
    for rows in 4, 1:
        np.savez(tmp_path / f"in{rows}.npz", **small_feeds(rows))
    code = "for n in 4, 1: np.savez(f'out{n}.npz', **model.run(dict(np.load(f'in{n}.npz'))))"
    without_a_compiler(original, code, tmp_path)
    for rows in 4, 1:
        for name, expected in small_expected(small_feeds(rows)).items():
            assert_close(np.load(tmp_path / f"out{rows}.npz")[name], expected)


@pytest.mark.sweep
def test_both_ends_of_a_range_are_prebuilt(tmp_path):
    bundle = compile_model(tagger(), tmp_path, batch=range(1, 9), dim={"seq": range(1, 40_001)}, prebuild=True)
    cases = [tagger_feeds(8, 40_000), tagger_feeds(1, 1), tagger_feeds(3, 77)]
    for number, feeds in enumerate(cases):
        np.savez(tmp_path / f"in{number}.npz", **feeds)
    without_a_compiler(
        bundle, "for n in range(3): np.save(f'{n}.npy', model(*np.load(f'in{n}.npz').values()))", tmp_path
    )
    for number, feeds in enumerate(cases):
        assert_close(np.load(tmp_path / f"{number}.npy"), run_onnxruntime(tagger(), feeds)["y"])


@pytest.mark.sweep
def test_a_language_model_and_its_samplers_are_prebuilt(tmp_path):
    source = write_llama(tmp_path / "llama", num_hidden_layers=1)
    nncompiler.compile(source, tmp_path / "plain")
    nncompiler.compile(source, tmp_path / "build", prebuild=True, check=True)
    tokens = "[list(model.generate([5, 6, 7], 4, temperature, seed=1, stop=())) for temperature in (1, 0)]"
    with nncompiler.load(tmp_path / "plain") as model:
        expected = eval(tokens, {"model": model})
    assert without_a_compiler(tmp_path / "build", f"print({tokens})", tmp_path) == f"{expected}\n"


def test_the_files_are_entries_of_the_program_cache(original):
    listed, device = manifest(original)["programs"], devices.select_device()
    identity = building.Builder(devices.shared_context(device), device).identity
    assert sorted(path.name for path in (original / "programs").iterdir()) == sorted(f"{key}.bin" for key in listed)
    assert sorted(name for kernels in listed.values() for name in kernels) == sorted(manifest(original)["kernels"])
    for path in with_kernels(original):
        source = "\n".join((original / f"kernels/{name}.cl").read_text() for name in listed[path.stem])
        key, entry = hashlib.sha256("\0".join([*identity, source]).encode()), path.read_bytes()
        assert (path.stem, entry[:32]) == (key.hexdigest(), hashlib.sha256(key.digest() + entry[32:]).digest())


def test_programs_are_machine_code(original):
    """NVIDIA's driver would take seconds to assemble PTX."""
    if not devices.compute_capability(devices.select_device()):
        pytest.skip("needs an NVIDIA GPU")
    assert all(path.read_bytes()[32:36] == b"\x7fELF" for path in with_kernels(original))


def test_binaries_of_which_no_cubin_is_found_stay_as_they_are():
    binaries = [b"No driver loads this.", b""]
    assert cubins.assembled(binaries, devices.select_device()) == binaries


def test_a_damaged_program_is_built_from_its_source(prebuilt, compiled):
    path, *_, other = with_kernels(prebuilt)
    kernels, whole = manifest(prebuilt)["programs"][path.stem], path.read_bytes()
    refused = building.sealed(path.stem, b"Its digest is right, but no driver loads this.")
    if devices.select_device().platform.name == Mesa.PLATFORM:
        refused = b""  # Rusticl 22 aborts on it.
    for damaged in b"", whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), other.read_bytes(), refused, None:
        path.unlink() if damaged is None else path.write_bytes(damaged)
        compiled.clear()
        check(prebuilt, rows=5)
        built = [name for name in manifest(prebuilt)["kernels"] if any(f" {name}(" in text for text in compiled)]
        assert sorted(built) == sorted(kernels)


def test_the_programs_of_another_driver_are_not_loaded(original, compiled, monkeypatch):
    identity = building._identity
    monkeypatch.setattr(building, "_identity", lambda device: (*identity(device), "a later version"))
    monkeypatch.delattr(building.Builder, "load")
    check(original)
    assert compiled


def test_the_programs_of_a_cpu_with_more_instructions_are_not_loaded(prebuilt, compiled, monkeypatch):
    has_avx2 = "avx2" in building.cpu_flags(devices.select_device())
    assert ("avx2" in manifest(prebuilt).get("programs_need", "").split()) == has_avx2
    edit_manifest(prebuilt, lambda manifest: manifest.update(programs_need="avx2 avx4096"))
    monkeypatch.delattr(building.Builder, "load")
    check(prebuilt)
    assert compiled


def test_the_folder_is_read_only_while_loading(prebuilt, compiled):
    with nncompiler.load(prebuilt) as model:
        shutil.rmtree(prebuilt)
        assert_close(model.run(small_feeds(1))["y"], small_expected(small_feeds(1))["y"])
    assert not compiled


def test_the_device_that_built_the_programs_needs_no_trial(original, monkeypatch):
    own = devices.select_device()
    weaker = SimpleNamespace(name=own.name, type=0, platform=own.platform, max_compute_units=0, max_clock_frequency=0)
    monkeypatch.delenv("NNCOMPILER_DEVICE", raising=False)
    monkeypatch.setattr(devices, "list_devices", lambda: {"0:0": own, "1:0": weaker})
    monkeypatch.setattr(devices, "_builds_kernels", lambda device: False)
    assert devices.select_device() is weaker
    with nncompiler.load(original) as model:
        assert model.queue.device == own


def test_compiling_again_repairs_the_programs_or_removes_them(prebuilt, compiled, tmp_path):
    model = save(small_model(), tmp_path)
    with_kernels(prebuilt)[0].write_bytes(b"damaged")
    nncompiler.compile(model, prebuilt, prebuild=True, **OPTIONS)
    compiled.clear()
    check(prebuilt, rows=5)
    assert not compiled
    for folder in prebuilt, tmp_path / "plain":
        nncompiler.compile(model, folder, **OPTIONS)
    assert snapshot(prebuilt) == snapshot(tmp_path / "plain")


def test_a_driver_that_gives_no_binaries_is_refused(prebuilt, tmp_path, monkeypatch):
    before = snapshot(prebuilt)
    monkeypatch.setattr(building.Builder, "binary", lambda builder, program: b"")
    with pytest.raises(nncompiler.CompileError, match="cannot save programs: leave out --prebuild"):
        nncompiler.compile(save(small_model(), tmp_path), prebuilt, prebuild=True, **OPTIONS)
    assert snapshot(prebuilt) == before


@pytest.mark.parametrize("option", ["embed", "prebuild"])
def test_only_a_bundle_can_be_shipped(option, tmp_path):
    with pytest.raises(nncompiler.CompileError, match=f"there is no bundle to {option} when emitting IR"):
        nncompiler.compile(tmp_path / "model.onnx", tmp_path / "build", emit="ir", **{option: True})
