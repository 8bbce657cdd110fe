import shutil
from functools import partial

import pytest

from tests.compiled import compile_model
from tests.runner.harness import SANITIZERS, build, cmake_build, run_program, run_python, small_model


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The bundle of `small_model`. Tests that change it take `copy`."""
    return compile_model(small_model(), tmp_path_factory.mktemp("small"), batch=[1, 4])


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


@pytest.fixture(params=["python", "c"])
def run(request):
    """Each runner, as a function of a bundle and inputs by name that gives the outputs in order."""
    return run_python if request.param == "python" else partial(run_program, request.getfixturevalue("program"))
