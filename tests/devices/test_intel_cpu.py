"""Half arithmetic, sub-groups and block reads, on the one driver for CPUs that really runs them all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUNTIME = ROOT / "build/intel-cpu"
FILES = [f"tests/kernels/test_{name}.py" for name in ("lane_multiplies", "sub_group_teams", "dpas")]


@pytest.mark.skipif(not RUNTIME.exists(), reason="needs `make intel-cpu`")
@pytest.mark.parametrize("cases", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
def test_the_kernels_that_need_extensions(cases):
    """The loader of drivers reads its variables once, so they get a process of their own."""
    variables = {"LD_LIBRARY_PATH": str(RUNTIME / "lib"), "OCL_ICD_VENDORS": str(RUNTIME / "etc/OpenCL/vendors")}
    variables["NNCOMPILER_DEVICE"] = "Intel(R) OpenCL"
    command = [sys.executable, "-m", "pytest", *FILES, "-m", f"extensions and {cases}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout.splitlines()[-1]
