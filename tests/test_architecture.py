"""Imports point one way, and only a few modules touch OpenCL."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "nncompiler"
MAY_IMPORT = {
    "ir": set(),
    "frontends": {"ir"},
    "passes": {"ir"},
    "targets": {"ir", "runtime"},
    "codegen": {"ir", "passes", "targets", "templates"},
    "bundle": {"ir", "codegen", "options", "targets", "templates", "version"},
}
MAY_USE_OPENCL = ("__init__", "check", "cli", "profiling", "targets/discovery", "torch_backend", "tuning")


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for found in ast.walk(ast.parse(path.read_text())):
        if isinstance(found, ast.Import):
            yield from (alias.name for alias in found.names)
        elif isinstance(found, ast.ImportFrom):
            module = resolve_name("." * found.level + (found.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in found.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    names = {name for path in (PACKAGE / layer).rglob("*.py") for name in imports(path)}
    assert {name.split(".")[1] for name in names if name.startswith("nncompiler.")} - {layer} <= MAY_IMPORT[layer]


def test_only_a_few_modules_import_opencl():
    users = [path for path in PACKAGE.rglob("*.py") if any(name.startswith("pyopencl") for name in imports(path))]
    assert [path for path in users if not path.relative_to(PACKAGE).as_posix().startswith(MAY_USE_OPENCL)] == []


def test_compiling_for_a_named_target_never_loads_opencl(tmp_path):
    script = (
        "import sys, nncompiler; nncompiler.compile(*sys.argv[1:], target='generic'); print('pyopencl' in sys.modules)"
    )
    command = [sys.executable, "-c", script, PACKAGE.parent / "tests/models/digits.onnx", tmp_path]
    assert subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True).stdout == "False\n"


def test_only_the_frontend_and_the_backend_for_pytorch_import_it():
    script = "import sys, nncompiler.cli.nncompile, nncompiler.cli.nnprofile; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True) == "False\n"
