"""A constant causal mask becomes a band, however it is spelled, and no other mask does. Against onnxruntime."""

import numpy as np
import pytest

from nncompiler.driver.stages import simplify
from nncompiler.frontends import open_model
from nncompiler.ir.fused import Attention
from nncompiler.ir.interpreter import interpret
from nncompiler.passes.canonical import fold_constants
from nncompiler.passes.fusions import fuse, fuse_attention
from tests.kernels.contractions import normal
from tests.kernels.test_attention import FORMS, check
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime, save

QUERIES, KEYS = 70, 75
CAUSAL = np.tri(QUERIES, KEYS, KEYS - QUERIES, dtype=bool)
SLIDING = CAUSAL & ~np.tri(QUERIES, KEYS, KEYS - QUERIES - 9, dtype=bool)
LOWEST = np.finfo(np.float32).min
SPELLINGS = {
    "added": lambda seen, fill: (node("Add", "s m", "t"), {"m": np.where(seen, 0, fill).astype("f")}),
    "kept": lambda seen, fill: (node("Where", "m s fill", "t"), {"m": seen, "fill": np.float32(fill)}),
    "filled": lambda seen, fill: (node("Where", "m fill s", "t"), {"m": ~seen, "fill": np.float32(fill)}),
}


def attention(masking, weights, after=None):
    random = np.random.default_rng(0)
    shapes = {"q": (QUERIES, 16), "k": (16, KEYS), "v": (KEYS, 16)}
    feeds = {name: normal(random, 2, 2, *shape) / 2 for name, shape in shapes.items()}
    nodes = [node("MatMul", "q k", "s"), masking, after or node("Identity", "t", "u")]
    return [*nodes, node("Softmax", "u", "p", axis=-1), node("MatMul", "p v", "y")], feeds, weights


def window(nodes, feeds, weights, folder):
    model = make_model(nodes, feeds, weights=weights)
    graph = simplify(open_model(save(model, folder)).build({name: x.shape for name, x in feeds.items()}), fuse=True)
    graph = fuse(fold_constants(graph), rule=fuse_attention, accepts=lambda fused: True)
    assert_outputs_close(interpret(graph, feeds), run_onnxruntime(model, feeds))
    (fused,) = (found for found in graph.nodes if isinstance(found.op, Attention))
    assert (len(fused.inputs) == 3) == (fused.op.window is not None)
    return fused.op.window


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("seen", "fill", "expected"),
    [
        (CAUSAL, -np.inf, 0),
        (CAUSAL, LOWEST, 0),
        (SLIDING, -np.inf, 9),
        (np.tile(CAUSAL, (2, 1, 1, 1)), -np.inf, 0),
        (CAUSAL, -3, None),
        (np.tri(QUERIES, KEYS, dtype=bool), -np.inf, None),
        (np.stack([SLIDING, CAUSAL]), -np.inf, None),
        (CAUSAL & (np.arange(KEYS) != 2), -np.inf, None),
        (np.arange(KEYS) > 2, -np.inf, None),
    ],
)
def test_which_masks_are_bands(spelling, seen, fill, expected, tmp_path):
    assert window(*attention(*SPELLINGS[spelling](seen, fill)), tmp_path) == expected


def test_a_mask_with_a_bias_in_it_stays(tmp_path):
    bias = np.where(CAUSAL, np.arange(KEYS) / 8, -np.inf).astype("f")
    assert window(*attention(node("Add", "s m", "t"), {"m": bias}), tmp_path) is None


def test_a_mask_that_a_later_step_undoes_stays(tmp_path):
    assert window(*attention(*SPELLINGS["added"](CAUSAL, LOWEST), node("Tanh", "t", "u")), tmp_path) is None


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seen", [CAUSAL, SLIDING])
def test_kernels_keep_to_the_band(form, seen, tmp_path):
    assert check(*attention(*SPELLINGS["added"](seen, -np.inf)), form, tmp_path) == ["attention"]
