"""Dense layers compute only the slice that is read, and patches become channels. Both against onnxruntime."""

import numpy as np
import pytest

from nncompiler.driver.stages import simplify
from nncompiler.frontends import open_model
from nncompiler.ir.ops import MatMul
from tests.compiled import compile_model, launches, run_bundle
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime, save

BATCH, TOKENS, WIDTH = 2, 12, 8
DENSE_FLOPS = 2 * 2 * BATCH * TOKENS * WIDTH * TOKENS


def product_flops(tail, constants, folder, outputs=("y",)):
    """Of a transformer's last block, whose result "z" goes to `tail`. Its hidden size is also its length."""
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, BATCH, TOKENS, WIDTH)}
    shapes = {"g": [WIDTH], "up": [WIDTH, TOKENS], "down": [TOKENS, WIDTH], "place": [TOKENS, 1]}
    weights = {name: normal(random, *shape) for name, shape in shapes.items()}
    nodes = [
        node("Add", "x place", "r"),
        node("LayerNormalization", "r g", "n"),
        node("MatMul", "n up", "h"),
        node("Tanh", "h", "t"),
        node("MatMul", "t down", "d"),
        node("Add", "d r", "z"),
        *tail,
    ]
    model = make_model(nodes, feeds, list(outputs), weights | {name: np.array(x) for name, x in constants.items()})
    bundle = compile_model(model, folder, shape={"x": feeds["x"].shape})
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))
    graph = simplify(open_model(save(model, folder)).build({"x": feeds["x"].shape}), fuse=True)
    return sum(2 * found.size * found.inputs[0].shape[-1] for found in graph.nodes if isinstance(found.op, MatMul))


def cut(start, stop, axis, step=1):
    return {"start": [start], "stop": [stop], "axis": [axis], "step": [step]}


SLICE = node("Slice", "z start stop axis step", "y")
TOKEN = node("Gather", "z index", "y", axis=1)


@pytest.mark.parametrize(
    ("tail", "constants", "share"),
    [
        ([TOKEN], {"index": 0}, 1 / TOKENS),
        ([TOKEN], {"index": -1}, 1 / TOKENS),
        ([SLICE], cut(9, 0, 1, -3), 3 / TOKENS),
        ([SLICE], cut(1, 2, 0), 1 / BATCH),
        ([SLICE], cut(2, 6, 2), 3 / 4),
        ([node("Transpose", "z", "u", perm=[1, 0, 2]), node("Gather", "u index", "y")], {"index": 3}, 1 / TOKENS),
        ([node("Softmax", "z", "u", axis=1), node("Gather", "u index", "y", axis=1)], {"index": 0}, 1),
    ],
)
def test_only_what_is_read_is_multiplied(tail, constants, share, tmp_path):
    assert product_flops(tail, constants, tmp_path) == share * DENSE_FLOPS


@pytest.mark.parametrize("other", ["z", "second"])
def test_another_reader_keeps_the_whole(other, tmp_path):
    tail = [TOKEN, node("Gather", "z next", "second", axis=1)]
    assert product_flops(tail, {"index": 0, "next": 1}, tmp_path, ["y", other]) == DENSE_FLOPS


@pytest.mark.parametrize(
    ("shape", "kernel", "is_copied"),
    [((2, 3, 16, 24), (8, 8), True), ((2, 2, 4, 16, 8), (2, 8, 4), True), ((2, 3, 17, 24), (8, 8), False)],
)
def test_patches_become_channels(shape, kernel, is_copied, tmp_path):
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, *shape)}, {"w": normal(random, 20, shape[1], *kernel)}
    model = make_model([node("Conv", "x w", "y", strides=list(kernel))], feeds, weights=weights)
    bundle = compile_model(model, tmp_path)
    assert (launches(bundle)[0]["algorithm"] == "copy") == is_copied
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))
