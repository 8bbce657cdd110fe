import gc
import os

import pytest

# The workers already fill the cores, so the idle threads of PyTorch and OpenBLAS would spin in their time.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("NNCOMPILER_BUILD_PROCESSES", "1")


def pytest_collection_finish():
    """Spare each full collection the millions of objects that the imports and the tables of cases have made."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test is skipped if it is refused for something that the device really lacks."""
    try:
        return (yield)
    except Exception as error:
        from tests.extensions import lack_behind

        if lack := lack_behind(str(error)):
            pytest.skip(f"the device has no {lack}")
        raise
