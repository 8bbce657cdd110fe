"""Imports point one way and form no cycle, only a few modules touch OpenCL, and the manual says what holds."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from nncompiler.bundle.python import runner_files
from nncompiler.ir import Op

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "nncompiler").rglob("*.py")
}
MANUAL = (ROOT / "docs/architecture.md").read_text()

# The manual's table of packages is the rule.
MAY_IMPORT = {
    package: set(re.findall(r"`(\w+)`", imports))
    for package, imports in re.findall(r"(?m)^\| `(\w+)/` \|[^|]*\|([^|]*)\|$", MANUAL)
}
MAY_USE_OPENCL = (
    "cli",
    "driver.check.bundles",
    "driver.check.culprits",
    "driver.cubins",
    "profiling",
    "runtime",
    "targets.bench",
    "targets.discovery",
    "targets.gpus",
    "targets.rating",
    "targets.vendor_units",
    "targets.timer",
    "torch_backend",
    "tuning",
)


def imports(module):
    """The modules that it imports anywhere, in functions and for type checking too."""
    package = ".".join(MODULES[module].relative_to(ROOT).parts[:-1])
    for found in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(found, ast.Import):
            yield from (alias.name for alias in found.names)
        elif isinstance(found, ast.ImportFrom):
            base = resolve_name("." * found.level + (found.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in MODULES else base for alias in found.names)


def package_of(module):
    return module.partition(".")[2].partition(".")[0] or "nncompiler"


def test_the_top_holds_only_packages_and_the_manual_lists_each():
    assert [path.name for path in (ROOT / "nncompiler").glob("*.py")] == ["__init__.py"]
    assert set(map(package_of, MODULES)) - {"nncompiler"} == set(MAY_IMPORT)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_just_what_the_manual_says(package):
    names = {name for module in MODULES if package_of(module) == package for name in imports(module)}
    assert {package_of(name) for name in names if name in MODULES} - {package} == MAY_IMPORT[package]


def test_no_imports_form_a_cycle():
    TopologicalSorter({module: set(imports(module)) - {module} for module in MODULES}).prepare()
    TopologicalSorter(MAY_IMPORT).prepare()


def test_every_op_is_defined_in_the_ir():
    def descendants(kind):
        return [found for child in kind.__subclasses__() for found in (child, *descendants(child))]

    import nncompiler.driver.check.bundles
    import nncompiler.driver.stages  # noqa: F401

    homes = {kind.__module__ for kind in descendants(Op) if kind.__module__.startswith("nncompiler.")}
    assert "nncompiler.ir.fused" in homes and set(map(package_of, homes)) == {"ir"}


def test_nothing_outside_the_runner_uses_its_private_members():
    def attributes(module):
        found = (node for node in ast.walk(ast.parse(MODULES[module].read_text())) if isinstance(node, ast.Attribute))
        return {(ast.unparse(node.value) in ("self", "cls"), node.attr) for node in found if node.attr[0] == "_"}

    inside = {module for module in MODULES if package_of(module) == "runtime"}
    private = {name for module in inside for is_own, name in attributes(module) if is_own and name[1] != "_"}
    users = [module for module in MODULES.keys() - inside if any("runtime" in name for name in imports(module))]
    assert [
        (module, name) for module in users for is_own, name in attributes(module) if not is_own and name in private
    ] == []


def test_the_files_that_the_manual_names_exist():
    names = set(re.findall(r"`([\w./]+\.(?:py|j2|toml|json))`", MANUAL)) - {"runner.py"}
    folders = [ROOT, ROOT / "nncompiler", ROOT / "templates/kernels"]
    assert names and [name for name in names if not any((folder / name).exists() for folder in folders)] == []


def test_only_a_few_modules_import_opencl():
    users = [module for module in MODULES if any(name.startswith("pyopencl") for name in imports(module))]
    assert [module for module in users if not module.partition(".")[2].startswith(MAY_USE_OPENCL)] == ["nncompiler"]


def test_compiling_onnx_for_a_named_target_loads_neither_opencl_nor_the_readers_of_text(tmp_path):
    script = (
        "import sys, nncompiler; nncompiler.compile(*sys.argv[1:], target='generic');"
        "print(sys.modules.keys() & {'pyopencl', 'bs4', 'jsonyx', 'gguf'})"
    )
    command = [sys.executable, "-c", script, ROOT / "tests/models/digits.onnx", tmp_path]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"


def test_only_the_frontend_and_the_backend_for_pytorch_import_it():
    script = "import sys, nncompiler.cli.nncompile, nncompiler.cli.nnprofile; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"


def test_no_name_is_defined_twice_in_the_joined_runner():
    defined = Counter()
    for statement in ast.parse(dict(runner_files())["runner.py"]).body:
        targets = statement.targets if isinstance(statement, ast.Assign) else ()
        defined.update(part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
        defined.update([statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else ())
    assert [name for name, count in defined.items() if count > 1] == []
