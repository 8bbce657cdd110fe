"""How a CPU's loops keep to whole vectors: at odd extents, across borders, through tables and in transposed tiles."""

import numpy as np
import pytest

from tests.compiled import run_compiled
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

TARGETS = ["cpu-avx2", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("cpu-avx512", "cpu-neon"))]
OTHERS = [pytest.param(dtype, marks=pytest.mark.sweep) for dtype in (np.float16, np.int8, np.int32)]


def draw(*shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(-99, 99, shape).astype(dtype)


def check(nodes, feeds, weights, folder, target):
    """Every result that no node reads is an output."""
    read = {name for step in nodes for name in step.input}
    outputs = [name for step in nodes for name in step.output if name not in read]
    model = make_model(nodes, feeds, outputs, weights, opset=19)
    assert_outputs_close(run_compiled(model, feeds, folder, target=target), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, *OTHERS])
def test_transposed_tiles(dtype, target, tmp_path):
    feeds = {"a": draw(35, 3, 50, dtype=dtype), "b": draw(2, 8, 21, dtype=dtype), "c": draw(50, 3, 35, dtype=dtype)}
    nodes = [
        node("Transpose", "a", "t"),
        node("Concat", "t c", "x", axis=1),
        node("Transpose", "a", "y", perm=[1, 2, 0]),
    ]
    nodes += [node("Transpose", "b", "z", perm=[0, 2, 1]), node("Pad", "a pads", "p"), node("Transpose", "p", "w")]
    check(nodes, feeds, {"pads": [2, 0, 9, 1, 1, 3]}, tmp_path, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, *OTHERS[1:]])
def test_borders_and_repeats(dtype, target, tmp_path):
    feeds = {"x": draw(3, 101, dtype=dtype), "short": draw(3, 5, dtype=dtype)}
    weights = {"pads": [0, 3, 1, 9], "repeats": [2, 3], "scales": np.float32([1, 3])}
    weights["skips"] = np.int32([0, 1, 1, 3, *range(4, 101)])  # Its first vector spans eight, but not one by one.
    nodes = [node("Pad", "x pads", mode, mode=mode) for mode in ("constant", "reflect", "edge", "wrap")]
    nodes += [node("Tile", "x repeats", "tiled"), node("Concat", "short x short", "joined", axis=1)]
    nodes += [node("Resize", ["x", "", "scales"], "larger"), node("Gather", "x skips", "picked", axis=1)]
    check(nodes, feeds, weights, tmp_path, target)


@pytest.mark.parametrize("target", TARGETS)
def test_folds_in_blocks_of_columns_and_along_long_lines(target, tmp_path):
    feeds = {"x": draw(19, 1003) / 20, "d": draw(19, 301, dtype=np.float64)}
    nodes = [node(op, "x", f"{op}{axis}", axis=axis) for op in ("Softmax", "ArgMax") for axis in (0, 1)]
    nodes += [node("ReduceSum", "d last", "sum"), node("ReduceMax", "d first", "peak")]
    check(nodes, feeds, {"first": [0], "last": [1]}, tmp_path, target)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_function_of_one_byte_is_a_table(dtype, tmp_path):
    feeds = {"x": np.arange(3 * 256).reshape(3, 256).astype(dtype)}
    nodes = [node("DequantizeLinear", "x scale zero", "a"), node("Tanh", "a", "y")]
    check(nodes, feeds, {"scale": np.float32(0.02), "zero": dtype(7)}, tmp_path, "cpu-avx2")
    assert not any("tanh_float" in path.read_text() for path in tmp_path.glob("bundle/kernels/*.cl"))
