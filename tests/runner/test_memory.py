import json
import sys

import pytest

from tests.runner.growth import mallinfo2
from tests.runner.harness import ROOT, succeed

RUNS, CYCLES = 1000, 10


@pytest.mark.skipif(mallinfo2 is None, reason="measuring the heap needs glibc 2.33")
def test_memory_does_not_grow(small, library):
    """The limits are half of malloc's smallest block for each run, and a quarter of the weights for each cycle.

    Smaller leaks in the C runner's cycles are left to LeakSanitizer, which watches most runs of the `run` program.
    """
    command = sys.executable, "-m", "tests.runner.growth", small, library, RUNS, CYCLES
    grown = json.loads(succeed(*command, cwd=ROOT, PYTHONMALLOC="malloc"))
    for what, size in grown.items():
        assert size < (4096 * CYCLES if "cycles" in what else 16 * RUNS), what
