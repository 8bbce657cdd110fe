import gc
import os

# The workers already fill the cores, so the idle threads of PyTorch and OpenBLAS would spin in their time.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("NNCOMPILER_BUILD_PROCESSES", "1")


def pytest_collection_finish():
    """Spare each full collection the millions of objects that the imports and the tables of cases have made."""
    gc.freeze()
