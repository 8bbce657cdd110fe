"""Each operator means what an independent implementation says it does, and lowers to the forms that passes expect."""

import re
from pathlib import Path

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.frontends.onnx.operators import OPERATORS, random
from nncompiler.ir import ops
from tests.frontends.onnx_cases import CASES, i64
from tests.frontends.onnx_composite_cases import COMPOSITE_CASES
from tests.frontends.onnx_live_cases import LIVE_CASES
from tests.onnx_models import (
    assert_close,
    assert_outputs_close,
    make_model,
    node,
    run_interpreter,
    run_onnxruntime,
    save,
)

ALL_CASES = CASES | COMPOSITE_CASES | LIVE_CASES


def lower(name, folder, batch=None):
    case = CASES[name]
    shapes = {key: (batch, *x.shape[1:]) if batch else x.shape for key, x in case.feeds.items()}
    return open_model(save(case.model, folder)).build(shapes)


def kinds(graph):
    """The graph's ops in order, but for its leaves."""
    return [getattr(x.op, "function", type(x.op).__name__) for x in graph.nodes if x.inputs]


def run_node(folder, op_type, x, *weights, opset=21, **attributes):
    named = {f"w{position}": value for position, value in enumerate(weights)}
    model = make_model([node(op_type, ["x", *named], "y", **attributes)], {"x": x}, weights=named, opset=opset)
    return run_interpreter(save(model, folder), {"x": x})["y"]


@pytest.mark.parametrize("name", ALL_CASES)
def test_case(name, tmp_path):
    case = ALL_CASES[name]
    assert_outputs_close(run_interpreter(save(case.model, tmp_path), case.feeds), case.expected())


def test_every_operator_has_a_case():
    """The random ones have no values to compare, and tests of their own."""
    covered = {x.op_type for case in ALL_CASES.values() for x in case.model.graph.node}
    assert covered >= OPERATORS.keys() - random.OPERATORS.keys()


def test_the_docs_list_every_operator():
    page = (Path(__file__).parents[2] / "docs" / "onnx-operators.md").read_text()
    assert set(re.findall(r"`(\w+)` \| lowered", page)) == set(OPERATORS), "run `make conformance`"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conv", ["Conv", "add"]),
        ("batch_norm", ["mul", "add"]),
        ("relu", ["max"]),
        ("clip_attributes", ["max", "min"]),
        ("max_pool_partial", ["Window"]),
        ("average_pool_partial", ["Window", "div"]),
        ("average_pool_whole_image", ["Reduce", "div"]),
        ("global_average_pool", ["Reduce", "div"]),
        ("softmax_opset11", ["Reduce", "sub", "exp", "Reduce", "div"]),
        ("resize_clamps_first_pixel", ["Gather", "Gather"]),
        ("batched_flatten", ["Reshape"]),
    ],
)
def test_lowered_form(name, expected, tmp_path):
    assert kinds(lower(name, tmp_path)) == expected


def test_an_average_divides_by_a_scalar_where_every_window_is_full(tmp_path):
    assert lower("average_pool_valid_stride1", tmp_path).outputs["y"].inputs[1].size == 1


def test_batch_norm_with_fed_parameters_needs_no_float64(tmp_path):
    assert {x.dtype for x in lower("batch_norm_fed", tmp_path).nodes} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("batched_")])
def test_the_batch_changes_neither_structure_nor_constants(name, tmp_path):
    small, huge = lower(name, tmp_path, 3), lower(name, tmp_path, 1_000_003)
    assert kinds(small) == kinds(huge)
    assert huge.outputs["y"].shape[0] == 1_000_003
    for a, b in zip(small.nodes, huge.nodes, strict=True):
        assert a.op == b.op or not isinstance(a.op, ops.Constant)


@pytest.mark.parametrize(
    ("op_type", "weights", "attributes"),
    [
        ("LayerNormalization", [(64,)], {}),
        ("InstanceNormalization", [(4,), (4,)], {}),
        ("GroupNormalization", [(4,), (4,)], {"num_groups": 2}),
        ("GlobalAveragePool", [], {}),
        ("AveragePool", [], {"kernel_shape": [60]}),
        ("LpNormalization", [], {}),
        ("Softmax", [], {}),
    ],
)
def test_half_inputs_are_computed_in_float32(op_type, weights, attributes, tmp_path):
    """Both the sums and the squares of these values overflow a half."""
    x = np.random.default_rng(0).uniform(1000, 3000, (2, 4, 64)).astype(np.float16)
    half = run_node(tmp_path, op_type, x, *(np.ones(shape, np.float16) for shape in weights), **attributes)
    named = {f"w{position}": np.ones(shape, np.float32) for position, shape in enumerate(weights)}
    feeds = {"x": x.astype(np.float32)}
    model = make_model([node(op_type, ["x", *named], "y", **attributes)], feeds, weights=named, opset=21)
    assert_close(half, run_onnxruntime(model, feeds)["y"].astype(np.float16))


def test_a_variance_survives_a_large_mean(tmp_path):
    x = np.float32([[4095, 4097, 4095, 4097]])
    assert_close(run_node(tmp_path, "LayerNormalization", x, np.ones(4, np.float32)), x - 4096)


def test_an_even_lrn_window_reaches_further_up(tmp_path):
    x = np.float32([1, 2, 3]).reshape(1, 3, 1, 1)
    y = run_node(tmp_path, "LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_close(y.ravel(), np.float32([1 / 5, 2 / 13, 3 / 9]))


def test_same_padding_is_never_negative(tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 6)
    y = run_node(tmp_path, "MaxPool", x, kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER")
    assert_close(y.ravel(), np.float32([0, 3]))


def test_a_same_transposed_conv_multiplies_the_extent_by_the_stride(tmp_path):
    x, w = np.float32([[[1, 2]]]), np.float32([[[3]]])
    y = run_node(tmp_path, "ConvTranspose", x, w, strides=[2], auto_pad="SAME_UPPER")
    assert_close(y.ravel(), np.float32([3, 0, 6, 0]))


def test_tiling_zero_times_gives_an_empty_tensor(tmp_path):
    assert run_node(tmp_path, "Tile", np.ones((1, 3), np.float32), i64(0, 0)).shape == (0, 0)
