"""PYTHONMALLOC=malloc python -m tests.runner.growth BUNDLE LIBRARY RUNS CYCLES

Print, as JSON, how many bytes the heap grows by in each runner. BUNDLE is that of `harness.small_model`, and LIBRARY is
its C runner as a shared library.
"""

import ctypes
import gc
import json
import sys

import pyopencl.array as cl_array

import nncompiler
from nncompiler.runtime.memory import finish
from tests.runner.harness import CModel, small_feeds, tensors

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Usage(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS)


mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc's.


def heap_bytes():
    """Python's cache of attribute look-ups keeps a few thousand dead strings, so it is emptied first."""
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    mallinfo2.restype = _Usage
    usage = mallinfo2()
    return usage.uordblks + usage.hblkhd


def growth(step, count):
    """Caches fill during a first round. A driver may later enlarge a pool once, but a leak shows in every round."""
    sizes = []
    for _ in range(3):
        for _ in range(count):
            step()
        sizes.append(heap_bytes())
    return min(sizes[1] - sizes[0], sizes[2] - sizes[1])


def measure(bundle, library, runs, cycles):
    inputs = list(small_feeds(7).values())
    with nncompiler.load(bundle) as model, CModel(library, bundle, model.queue) as c_model:
        arrays = [cl_array.to_device(model.queue, array) for array in 2 * inputs]

        def cycle(fresh):
            with fresh:
                fresh(*inputs)

        def enqueue():
            c_model.call("enqueue", tensors(arrays[:2]), tensors(arrays[2:]))
            finish(model.queue)

        return {
            "python runs": growth(lambda: model(*inputs), runs),
            "python device runs": growth(lambda: (model(*arrays[:2]), finish(model.queue)), runs),
            "python cycles": growth(lambda: cycle(nncompiler.load(bundle)), cycles),
            "c runs": growth(lambda: c_model(*inputs), runs),
            "c device runs": growth(enqueue, runs),
            "c cycles": growth(lambda: cycle(CModel(library, bundle)), cycles),
        }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:3], *map(int, sys.argv[3:]))))
