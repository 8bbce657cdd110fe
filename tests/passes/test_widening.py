"""A ragged hidden layer is padded to whole chunks, and the result stays what it was."""

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.ops import Contraction
from nncompiler.passes.widening import widen_hidden_layers
from tests.compiled import run_compiled
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime, save

RANDOM = np.random.default_rng(0)


def layers(op, outputs=("y",)):
    """Three products, with 10 and 13 channels between them. The reciprocal of a padded channel is infinite."""
    pixels = (1, 1) if op == "Conv" else ()
    shapes = {"u": (16, 10), "v": (10, 13), "w": (13, 8)}
    weights = {name: normal(RANDOM, *shape[:: -1 if pixels else 1], *pixels) / 3 for name, shape in shapes.items()}
    weights["bias"] = 8 + normal(RANDOM, 10, *pixels)
    nodes = [node(op, "x u", "a"), node("Add", "a bias", "b"), node("Reciprocal", "b", "c"), node(op, "c v", "d")]
    nodes += [node("Sigmoid", "d", "e"), node("Mul", "d e", "f"), node(op, "f w", "y")]
    feeds = {"x": normal(RANDOM, 3, 16, *pixels)}
    return make_model(nodes, feeds, outputs, weights), feeds


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
@pytest.mark.parametrize(("outputs", "widths"), [(("y",), [16, 16, 8]), (("y", "b"), [10, 16, 8])])
def test_only_private_layers_are_widened(op, outputs, widths, tmp_path):
    model, feeds = layers(op, outputs)
    graph = widen_hidden_layers(open_model(save(model, tmp_path)).build({"x": feeds["x"].shape}))
    assert [x.shape[1] for x in graph.nodes if isinstance(x.op, Contraction)] == widths
    assert_outputs_close(interpret(graph, feeds), run_onnxruntime(model, feeds))


def test_on_tensor_cores(tmp_path):
    model, feeds = layers("Conv")
    actual = run_compiled(model, feeds, tmp_path, target="nvidia-hopper", precision="fp16")
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=2e-3)
