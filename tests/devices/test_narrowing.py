"""64-bit integers on a target that has none: exact, or refused."""

import re

import numpy as np
import pyopencl.array as cl_array
import pytest
from onnx import TensorProto

import nncompiler
from tests.compiled import compile_model, manifest, run_bundle
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

IDS = np.array([[3, -1, 0, 7], [-8, 2, 2, 5]])
WEIGHTS = {
    "table": np.arange(24, dtype=np.float32).reshape(8, 3),
    "one": np.int64(1),
    "three": np.int64(3),
    "low": np.float32(-5),
    "high": np.float32(1e6),
    "huge": np.int64(1 << 40),
}
# The nodes, the input, and how many bits of it they can take.
CASES = {
    "copy": ([node("Identity", "x", "y")], IDS, 32),
    "unsigned": ([node("Max", "x x", "y")], IDS.astype(np.uint32).astype(np.uint64), 32),
    "gather": ([node("Gather", "table x", "y")], IDS, 32),
    "square": ([node("Mul", "x x", "y")], IDS, 16),
    "cube": ([node("Pow", "x three", "y")], IDS, 11),
    "total": ([node("ReduceSum", "x", "y")], IDS, 29),
    "scan": ([node("CumSum", "x one", "y")], IDS, 30),
    "divide": ([node("Div", "x three", "y")], IDS, 32),
    "widened": ([node("Cast", "x", "t", to=TensorProto.INT64), node("Add", "t t", "y")], IDS.astype(np.int32), 31),
    "clipped": (
        [node("Clip", "x low high", "t"), node("Cast", "t", "y", to=TensorProto.INT64)],
        IDS.astype(np.float32) * 9,
        0,
    ),
}


def model_of(nodes, x):
    return make_model(nodes, {"x": x}, weights=WEIGHTS)


@pytest.mark.parametrize("name", CASES)
def test_results_are_exact_over_the_whole_range(name, tmp_path):
    nodes, x, bits = CASES[name]
    model = model_of(nodes, x)
    bundle = compile_model(model, tmp_path, target="videocore4", check=True)
    assert not any(re.search(r"\bu?long", path.read_text()) for path in (bundle / "kernels").iterdir())
    ends = manifest(bundle)["plans"][0]["inputs"][0].get("range", [])
    assert (ends[1] - ends[0] + 1 if ends else 1) == 1 << bits
    for value in (x, *(np.full_like(x, end) for end in ends if name != "gather")):
        assert_outputs_close(run_bundle(bundle, {"x": value}), run_onnxruntime(model, {"x": value}))


@pytest.mark.parametrize(
    "nodes", [[node("Cast", "x", "y", to=TensorProto.INT64)], [node("ArgMax", "x", "t"), node("Add", "t huge", "y")]]
)
def test_values_with_no_bound_are_refused(nodes, tmp_path):
    with pytest.raises(nncompiler.CompileError, match=r"layer .* int64 values may not fit in 32 bits"):
        compile_model(model_of(nodes, IDS.astype(np.float32)), tmp_path, target="videocore4")


def test_a_device_array_is_checked_too(tmp_path):
    with nncompiler.load(compile_model(model_of(*CASES["square"][:2]), tmp_path, target="videocore4")) as model:
        np.testing.assert_array_equal(model(cl_array.to_device(model.queue, IDS)).get(), IDS * IDS)
        with pytest.raises(nncompiler.InputError, match="must lie between -32768 and 32767"):
            model(cl_array.to_device(model.queue, IDS << 32))
