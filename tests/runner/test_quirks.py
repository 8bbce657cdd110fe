"""Both runners draw the same conclusions from runtime/quirks.py."""

import ctypes
import os
import pwd
import re
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

from nncompiler.bundle.c import runner_files
from nncompiler.runtime import building, caches, devices, errors, pocl
from nncompiler.runtime.quirks import Pocl
from tests.runner.harness import ROOT, WARNINGS, succeed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="PoCL is prepared only on Linux")


class Python:
    cpu_name = staticmethod(pocl._better_cpu_name)

    def retarget(self, ptx):
        return (result := building._retarget(ptx.encode())) and result.decode()

    def cache_directory(self):
        return str(caches.cache_directory())

    def cache_fault(self, platform_name):
        return pocl.pocl_cache_fault(SimpleNamespace(name=platform_name))

    def linker_fault(self):
        platform = SimpleNamespace(name=Pocl.PLATFORM)
        device = SimpleNamespace(platform=platform, type=cl.device_type.CPU, version="", max_compute_units=1)
        try:
            return pocl.prepare_pocl.__wrapped__(device)
        except errors.DeviceError as error:
            return str(error)


class C:
    def __init__(self, library):
        self._library = ctypes.CDLL(library)

    def __getattr__(self, name):
        function = getattr(self._library, f"probe_{name}")
        function.restype = ctypes.c_char_p
        return lambda *texts: (result := function(*map(str.encode, texts))) and result.decode()


@pytest.fixture(scope="module", params=["python", "c"])
def runner(request, tmp_path_factory):
    if request.param == "python":
        return Python()
    folder, source = tmp_path_factory.mktemp("probe"), ROOT / "tests/runner/probe.c"
    for name, text in runner_files("model"):
        (folder / name).write_text(text)
    succeed(
        "cc", *WARNINGS.split(), "-shared", "-fPIC", "-I.", source, "-pthread", "-ldl", "-o", "probe.so", cwd=folder
    )
    return C(folder / "probe.so")


AVX2 = "flags\t: fpu avx2 bmi2 f16c fma\n"
AVX512 = AVX2.replace("fpu", "avx512f avx512bw avx512cd avx512dq avx512vl")
MANY_LIBRARIES, ONE_LIBRARY = "PoCL 3.0, SLEEF, DISTRO, POCL_DEBUG", "PoCL 3.0, SLEEF"


@pytest.mark.parametrize(
    ("given", "version", "flags", "expected"),
    [
        ("generic", MANY_LIBRARIES, AVX512, "skylake-avx512"),
        ("generic", ONE_LIBRARY, AVX2, "haswell"),
        ("generic", ONE_LIBRARY, AVX512.replace("avx512f", "avx512fp16"), "haswell"),
        ("generic", ONE_LIBRARY, AVX2.replace("f16c", ""), "x86-64"),
        ("generic", ONE_LIBRARY, AVX2.replace("fma", "fma4"), "x86-64"),
        ("znver1", MANY_LIBRARIES, AVX512, "skylake-avx512"),
        ("znver3", MANY_LIBRARIES, AVX512, "skylake-avx512"),
        ("znver3", MANY_LIBRARIES, AVX2, None),
        ("znver3", ONE_LIBRARY, AVX512, None),
        ("znver4", MANY_LIBRARIES, AVX512, None),
        ("haswell", MANY_LIBRARIES, AVX512, None),
        ("", MANY_LIBRARIES, AVX512, None),
    ],
)
def test_pocl_gets_another_name_only_for_a_cpu_that_it_mistakes(runner, given, version, flags, expected):
    assert runner.cpu_name(given, version, flags) == expected


@pytest.mark.parametrize("rest", ["", ", texmode_independent", " , debug", "\r"])
def test_hidden_instructions_are_uncovered(runner, rest):
    ptx = ".version 8.0\n.target {}\n{mark} wgmma.fence;\n// A comment.\n\t{mark} wgmma.wait_group 0;\n"
    uncovered = runner.retarget(ptx.format(f"sm_90{rest}", mark="//NN_SM90A"))
    assert uncovered == ptx.format(f"sm_90a{rest}", mark=" " * 10)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_900", "sm_100"])
def test_other_ptx_is_left_alone(runner, target):
    assert runner.retarget(f".version 8.0\n.target {target}\n//NN_SM90A wgmma.fence;\n") is None
    assert runner.retarget(".version 8.0\n.target sm_90\nret;\n") is None


@pytest.fixture
def setenv(monkeypatch):
    """Sets variables in an environment that names no home and no cache."""
    for name in ("HOME", "XDG_CACHE_HOME", "NNCOMPILER_CACHE", "POCL_CACHE_DIR", "NNCOMPILER_CHECK_LINKER"):
        monkeypatch.delenv(name, raising=False)
    return lambda name, value: monkeypatch.setenv(name, str(value))


def test_where_programs_are_cached(runner, setenv):
    if homes := [user.pw_dir for user in pwd.getpwall() if user.pw_uid == os.getuid()]:
        assert os.path.normpath(runner.cache_directory()) == os.path.join(homes[0], ".cache/nncompiler")
    for name, value, expected in [
        ("HOME", "", "/.cache/nncompiler"),
        ("HOME", "/home", "/home/.cache/nncompiler"),
        ("XDG_CACHE_HOME", "", "/home/.cache/nncompiler"),
        ("XDG_CACHE_HOME", "/caches", "/caches/nncompiler"),
        ("NNCOMPILER_CACHE", "", "/caches/nncompiler"),
        ("NNCOMPILER_CACHE", "/own", "/own"),
    ]:
        setenv(name, value)
        assert runner.cache_directory() == expected


def test_only_the_cache_that_pocl_uses_is_blamed(runner, setenv, tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setattr(pwd, "getpwuid", lambda user: SimpleNamespace(pw_dir=str(file)))
    assert runner.cache_fault(Pocl.PLATFORM) is None
    for name, value, blamed in [
        ("HOME", file, f"{file}/.cache/pocl/kcache"),
        ("XDG_CACHE_HOME", file, f"{file}/pocl/kcache"),
        ("POCL_CACHE_DIR", "", ""),
    ]:
        setenv(name, value)
        assert runner.cache_fault(Pocl.PLATFORM).startswith(f"PoCL cannot write to its cache, '{blamed}': set POCL_")
        assert runner.cache_fault("NVIDIA CUDA") is None
    setenv("POCL_CACHE_DIR", tmp_path / "new" / "cache")
    assert runner.cache_fault(Pocl.PLATFORM) is None


def test_a_pocl_that_lists_nothing_is_explained_beside_one_that_works(setenv, monkeypatch):
    working, empty = (SimpleNamespace(name=Pocl.PLATFORM, version=version) for version in "63")
    monkeypatch.setattr(devices, "list_devices", lambda: {"0:0": SimpleNamespace(platform=working)})
    setenv("POCL_CACHE_DIR", "")
    for platforms, is_explained in (([working], False), ([working, empty], True)):
        monkeypatch.setattr(cl, "get_platforms", platforms.copy)
        assert bool(devices.driver_fault()) == is_explained


def test_the_linker_is_looked_for_as_a_shell_would(runner, setenv, tmp_path, monkeypatch):
    (tmp_path / "folder" / "ld").mkdir(parents=True)
    (tmp_path / "ld").touch(0o755)
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path, f"folder:{tmp_path}", "folder:", ":folder"):
        setenv("PATH", path)
        assert runner.linker_fault() is None
    for path in ("", "folder", "absent:folder"):
        setenv("PATH", path)
        assert runner.linker_fault() == Pocl.LINKER_FAULT


@pytest.mark.parametrize("name", ["nn", "NN", "net", "pocl", "build"])
def test_the_name_leaves_the_words_of_the_kernels_alone(name, tmp_path):
    files = dict(runner_files(name))
    assert set(re.findall(r'"(?://|#define )\w+_SM90A', files[f"{name}.c"])) == {'"//NN_SM90A', '"#define NN_SM90A'}
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    succeed("cc", *WARNINGS.split(), "-fsyntax-only", f"{name}.c", "main.c", cwd=tmp_path)
