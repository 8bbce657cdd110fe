"""Ctrl-C ends a command quietly, however early it comes."""

import sys
import tomllib

import pytest

from tests.runner.harness import ROOT, execute

SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]

# What an installed script does. The interrupt comes as a module is imported, which hides it as NumPy's import does.
START = """
import pkgutil, signal, sys
_, entry, module, disposition, *sys.argv[1:] = sys.argv
signal.signal(signal.SIGINT, getattr(signal, disposition))

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError(module)

sys.addaudithook(interrupt)
sys.exit(pkgutil.resolve_name(entry)())
"""


def interrupted(command, module, *arguments, disposition="default_int_handler"):
    result = execute(sys.executable, "-c", START, SCRIPTS[command], module, disposition, *arguments, cwd=ROOT)
    return result.returncode, result.stderr


@pytest.mark.parametrize("command", SCRIPTS)
def test_during_start_up(command):
    assert interrupted(command, "numpy") == (130, "")


def test_during_a_late_import(tmp_path):
    arguments = ROOT / "tests/models/digits.onnx", "-o", tmp_path / "out", "--check"
    assert interrupted("nncompile", "nncompiler.driver.check.bundles", *arguments) == (130, "")
    assert list(tmp_path.iterdir()) == []


def test_a_background_job_goes_on():
    assert interrupted("nncompile", "numpy", "--list-targets", disposition="SIG_IGN") == (0, "")
