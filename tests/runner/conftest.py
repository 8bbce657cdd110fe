import shutil
from functools import partial

import pytest

from nncompiler.runtime import devices
from nncompiler.runtime.quirks import Pocl
from tests.compiled import compile_model
from tests.runner.forms import take_form
from tests.runner.harness import (
    ROOT,
    SANITIZERS,
    build,
    cmake_build,
    opencl_library,
    run_program,
    run_python,
    small_model,
    succeed,
)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The bundle of `small_model`. Tests that change it take `copy`."""
    return compile_model(small_model(), tmp_path_factory.mktemp("small"), batch=[1, 4])


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    """The same, with --embed."""
    return compile_model(small_model(), tmp_path_factory.mktemp("embedded"), batch=[1, 4], embed=True)


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small, tmp_path / "build")


@pytest.fixture(scope="session")
def program(small, tmp_path_factory):
    """`run` under AddressSanitizer and UBSan. It runs any bundle."""
    return cmake_build(small, tmp_path_factory.mktemp("sanitized"), SANITIZERS, "-DCMAKE_BUILD_TYPE=Debug") / "run"


@pytest.fixture(scope="session")
def library(small, tmp_path_factory):
    out = cmake_build(small, tmp_path_factory.mktemp("shared"), "", "-DBUILD_SHARED_LIBS=ON")
    return next(out.glob("libmodel.*"))


@pytest.fixture(scope="session")
def counting(small, tmp_path_factory):
    return build(small, "counting.c", tmp_path_factory.mktemp("counting") / "counting.so", "-shared", "-fPIC")


@pytest.fixture(scope="session")
def faulty_driver(tmp_path_factory):
    if not opencl_library() or devices.select_device().platform.name != Pocl.PLATFORM:
        pytest.skip("the faults are given to the PoCL that pip installs")
    path, loader = tmp_path_factory.mktemp("driver") / "faulty.so", opencl_library()
    source, folder = ROOT / "tests/runner/faulty_driver.c", loader.rpartition("/")[0]
    succeed("cc", "-shared", "-fPIC", source, f"-Wl,--no-as-needed,-rpath,{folder}", loader, "-ldl", "-o", path)
    return path


@pytest.fixture(params=["python", "c"])
def run(request):
    """Each runner, as a function of a bundle and inputs by name that gives the outputs in order."""
    return run_python if request.param == "python" else partial(run_program, request.getfixturevalue("program"))


@pytest.fixture(params=["python", "c"])
def choice(request, faulty_driver, tmp_path):
    """`take_form` in each runner, as a function of a bundle and the driver's faults."""
    return partial(take_form, faulty_driver, request.param == "c" and request.getfixturevalue("program"), tmp_path)
