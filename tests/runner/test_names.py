"""A model's names stay text in everything that a bundle holds."""

import numpy as np
import pytest

import nncompiler
from tests.compiled import compile_model
from tests.onnx_models import assert_close, make_model, node, run_onnxruntime
from tests.runner.harness import CModel, Refused, run_program, small_model

NAMES = [
    'a "double" and a \'single\' quote, and """ too',
    "*/ #error out of the comment /*",
    "two\nlines\r\n#error on its own line",
    "ends in a backslash \\",
    "a trigraph ??/",
    "x" * 96 + "*\\\n/" * 30,
    "<b>{{ 1 / 0 }}</b> ${CMAKE_VERSION} %s %n",
    "größe 数 🙂 \x1b[2J \x9b",
    '"checksum": 0',
    "KERNEL_NAME",
]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Each name serves for an input, a layer and, with a suffix, an output."""
    feeds = {name: np.full((1, 4), -number, np.float32) for number, name in enumerate(NAMES)}
    nodes = [node("Abs", [name], [f"{name}!"], name=name) for name in NAMES]
    model = make_model(nodes, feeds, [f"{name}!" for name in NAMES], batch=NAMES[1])
    return compile_model(model, tmp_path_factory.mktemp("names"), batch=1), feeds, run_onnxruntime(model, feeds)


def test_the_kernels_build_and_run(run, case):
    bundle, feeds, expected = case
    for actual, wanted in zip(run(bundle, feeds), expected.values(), strict=True):
        assert_close(actual, wanted)


def test_both_runners_report_the_names_unchanged(case, library):
    bundle, feeds, expected = case
    with nncompiler.load(bundle) as model, CModel(library, bundle) as c_model:
        assert [spec.name for spec in model.inputs + model.outputs] == [*feeds, *expected]
        assert [port.name.decode() for port in c_model.ports("input") + c_model.ports("output")] == [*feeds, *expected]


def test_no_name_reaches_the_python_the_c_or_the_cmake(case, small):
    for name in ("runner.py", "__init__.py", "model.h", "model.c", "main.c", "CMakeLists.txt"):
        assert (case[0] / name).read_bytes() == (small / name).read_bytes()


def test_the_run_program_prints_no_control_characters(case, program):
    bundle, feeds, _ = case
    with pytest.raises(Refused) as refusal:
        run_program(program, bundle, feeds | {NAMES[0]: np.zeros(1, np.float32)})
    assert "größe 数 🙂 \\x1b[2J \\x9b" in str(refusal.value)
    assert "%s %n" in str(refusal.value)


@pytest.mark.parametrize("name", ["", "1st", "_x", "a-b", "../a", "a\n", "größe", "a" * 65, "main", "Main", "stdio"])
def test_unusable_prefixes_are_refused(name, tmp_path):
    with pytest.raises(nncompiler.CompileError, match="--name"):
        compile_model(small_model(), tmp_path, name=name, batch=1, target="generic")
