"""Bundles that are written straight from docs/bundle.md, so that the runners are tested without the compiler."""

import json
import math
import zlib

import numpy as np

from nncompiler.targets import find_target

# For each kernel: its tensors, its scalars and its body. `i` is the work-item.
KERNELS = {
    "shift": ("float x, float y", "by", "y[i] = x[i] + by;"),
    "place": ("float x, float y", "start", "y[start + i] = x[i];"),
    "sum": ("float x, float y", "n", "float s = 0; for (int j = 0; j < n; ++j) s += x[j]; y[0] = s;"),
    "add": ("float x, float h, float y", "", "y[i] = x[i] + h[i];"),
    "positives": (
        "float x, float y, int count",
        "n",
        "int k = 0; for (int j = 0; j < n; ++j) if (x[j] > 0) y[k++] = x[j]; count[0] = k;",
    ),
    "idle": ("float x", "", ""),
    "integer": ("float x, int count", "", "count[0] = x[0];"),
    "step_key": ("uint key, uint next, uint y", "", "y[i] = key[i]; next[i] = key[i] + (i == 2);"),
}


def source(name):
    tensors, scalars, body = KERNELS[name]
    pairs = [tensor.split() for tensor in tensors.split(", ")]
    parameters = [f"global {kind}* {x}, int {x}_at" for kind, x in pairs] + [f"int {x}" for x in scalars.split()]
    offsets = " ".join(f"{x} += {x}_at;" for _, x in pairs)
    return f"kernel void {name}({', '.join(parameters)}) {{ const int i = get_global_id(0); {offsets} {body} }}\n"


def size(register):
    return {"size": register}


def tensor(place):
    """From "input0", or "arena0+64"."""
    name, _, offset = place.partition("+")
    return {"space": name[:-1], "index": int(name[-1]), "offset": int(offset or 0)}


def launch(kernel, items, places, *scalars, **more):
    shape = {"global_size": items, "local_size": 1, "tensors": list(map(tensor, places.split())), "scalars": scalars}
    return {"kernel": kernel, **shape, "algorithm": "loops", "layers": [kernel], "flops": items, "bytes": 0, **more}


def port(*shape, bound=None, batched=False):
    return {"shape": shape, "batched": batched} | ({"bound": bound} if bound else {})


def dim(name, low, high, register, where, step=1, flag=None):
    place = {"size": register, "input": where[0], "axis": where[1]}
    return {"name": name, "low": low, "high": high, "step": step, "flag": flag or f"--dim {name}", **place}


def plan(inputs, outputs, launches, **live):
    sizes = {"sizes": 8, "dims": [], "entry": []} if live else {}
    return (
        {"inputs": inputs, "outputs": outputs, "arenas": [1024], "peak_bytes": 0, "launches": launches} | sizes | live
    )


def write(folder, inputs, outputs, plans, **more):
    """Ports are named as "x", or "key:uint32"."""

    def declared(names, ports):
        pairs = zip((f"{name}:float32".split(":") for name in names.split()), ports, strict=True)
        return [
            {"name": name, "dtype": dtype, "shape": [n if isinstance(n, int) else None for n in own["shape"]]}
            for (name, dtype, *_), own in pairs
        ]

    (folder / "kernels").mkdir(parents=True)
    for name in KERNELS:
        (folder / f"kernels/{name}.cl").write_text(source(name))
    (folder / "weights.bin").write_bytes(b"")
    manifest = {
        "format_version": 2,
        "compiler": "nncompiler 0",
        "target": find_target("generic", None).to_json() | {"has_long": True},
        "requires": {"work_group": 1, "allocation": 1024, "extensions": []},
        "precision": "fp32",
        "inputs": declared(inputs, plans[0]["inputs"]),
        "outputs": declared(outputs, plans[0]["outputs"]),
        "weights": {"segments": [], "crc32": 0},
        "kernels": {name: zlib.crc32(source(name).encode()) for name in KERNELS},
        "plans": plans,
        **more,
    }
    head = json.dumps(manifest)[:-1] + ", "
    (folder / "manifest.json").write_text(f'{head}"checksum": {zlib.crc32(head.encode())}}}')
    return folder


def shifting(by, rows=(1, 4), length=(0, 100), flag=None, **more):
    """y = x + by, on [rows, length]. `rows` is a number, or a range like `length`: (low, high) or (low, high, step)."""
    dims = [dim("length", *length[:2], 1, (0, 1), *length[2:], flag=flag)]
    if not isinstance(rows, int):
        dims.append(dim("rows", *rows[:2], 0, (0, 0), *rows[2:]))
    first, most = (rows, rows) if isinstance(rows, int) else (size(0), rows[1])
    both = [port(first, size(1), bound=[most, length[1]], batched=True)]
    steps = [{"compute": [[2, "mul", first, size(1)]]}, launch("shift", size(2), "input0 output0", by)]
    return plan(both, both, steps, dims=dims, **more)


def decoder(folder):
    """Appends x to a cache, and gives the sum of the cache and the sum of all first elements so far.

    `mask` is as long as the cache will be. In mid-run, a call is refused if x[0] is negative.
    """
    inputs = [port(size(0), bound=[4]), port(size(1), bound=[12]), port(1), port(size(2), bound=[16])]
    steps = [
        launch("place", size(0), "input0 output1", size(1)),
        launch("add", 1, "input0 input2 output3"),
        launch("integer", 1, "input0 arena0+3"),
        {"read": 3, "tensor": tensor("arena0+3")},
        {"check": size(3), "message": ["the first element is ", size(3)]},
        launch("sum", 1, "output1 output0", size(2)),
        launch("shift", 1, "output3 output2", 0),
    ]
    dims = [dim("seq", 1, 4, 0, (0, 0)), dim("past", 0, 12, 1, (1, 0))]
    outputs = [port(1), port(size(2), bound=[16]), port(1), port(1)]
    state = [
        {"input": 1, "output": 1, "bytes": 64, "in_place": True, "is_seed": False},
        {"input": 2, "output": 3, "bytes": 4, "in_place": False, "is_seed": False},
    ]
    described = plan(inputs, outputs, steps, dims=dims, entry=[[2, "add", size(0), size(1)]])
    return write(folder, "x cache h mask", "total present firsts h2", [described], state=state)


def counter(folder):
    """A fixed plan that gives its random key, in which it counts the calls."""
    key = port(4)
    described = plan([key], [key, key], [launch("step_key", 4, "input0 output0 output1")])
    state = [{"input": 0, "output": 0, "bytes": 16, "in_place": False, "is_seed": True}]
    return write(folder, "key:uint32", "next:uint32 y:uint32", [described], state=state)


def selecting(folder, most=6):
    """The positive elements of x, to each of which a loop adds 1 + 2 + ... + their count."""
    body = [launch("shift", size(1), "output0 output0", size(2)), {"compute": [[2, "add", size(2), -1]]}]
    steps = [
        launch("positives", 1, "input0 arena0+64 arena0", size(0)),
        {"read": 1, "tensor": tensor("arena0")},
        {"compute": [[3, "mul", size(1), -1], [3, "add", size(3), most], [2, "max", size(1), 0]]},
        {"check": size(3), "message": ["the count is ", size(1), ", and --bound is ", most]},
        launch("place", size(1), "arena0+64 output0", 0, flops=size(4), costs=[[4, "mul", size(1), 10]]),
        {"while": size(2), "launches": body},
    ]
    inputs, outputs = [port(size(0), bound=[100])], [port(size(1), bound=[most])]
    return write(folder, "x", "y", [plan(inputs, outputs, steps, dims=[dim("n", 0, 100, 0, (0, 0))])])


def rarely_launching(folder):
    """Zeros at the least extent launch only `integer`. x[0] is the length of y, from 3 to 70,000."""
    once = [launch("add", 1, "arena0 arena0 arena0+64"), {"compute": [[4, "add", 0, 0]]}]
    listed = [
        {"compute": [[1, "add", size(0), -50]]},
        launch("idle", size(1), "input0"),
        launch("integer", 1, "input0 arena0"),
        {"read": 2, "tensor": tensor("arena0")},
        {"compute": [[3, "mul", size(2), -1], [3, "add", size(3), 70_000], [5, "add", size(2), -3]]},
        {"check": size(3), "message": ["too many"]},
        {"check": size(5), "message": ["too few"]},
        launch("step_key", 1, "arena0 arena0 arena0"),
        launch("shift", size(2), "output0 output0", 0),
        {"compute": [[4, "div", size(2), 1000]]},
        {"while": size(4), "launches": once},
    ]
    inputs, outputs = [port(size(0), bound=[100])], [port(size(2), bound=[70_000])]
    return write(folder, "x", "y", [plan(inputs, outputs, listed, dims=[dim("n", 1, 100, 0, (0, 0))])])


def elements(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
