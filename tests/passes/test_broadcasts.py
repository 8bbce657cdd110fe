"""Pointwise ops move before a broadcast."""

import numpy as np

from nncompiler.frontends import open_model
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.ops import Pointwise
from nncompiler.passes.broadcasts import sink_broadcasts
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime, save


def test_an_expanded_mask_is_computed_at_its_own_size(tmp_path):
    random = np.random.default_rng(0)
    feeds = {"mask": random.random((2, 1, 1, 5)) < 0.5, "fill": normal(random, 3, 1, 1), "x": normal(random, 4, 1)}
    nodes = [
        *(node("Expand", "mask shape", "wide"), node("Not", "wide", "hidden")),
        *(node("Where", "hidden fill zero", "penalty"), node("Add", "penalty x", "y")),
    ]
    model = make_model(nodes, feeds, ["y", "penalty"], {"shape": np.int64([2, 1, 4, 5]), "zero": np.float32(0)})
    graph = sink_broadcasts(open_model(save(model, tmp_path)).build({name: x.shape for name, x in feeds.items()}))
    assert [x.shape for x in graph.nodes if isinstance(x.op, Pointwise)] == [(2, 1, 1, 5), (2, 3, 1, 5), (2, 3, 4, 5)]
    assert_outputs_close(interpret(graph, feeds), run_onnxruntime(model, feeds))
