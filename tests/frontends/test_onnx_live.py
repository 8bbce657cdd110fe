"""With any one dimension live, each operator gives onnxruntime's result throughout the range, or refuses by name."""

import random
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

from nncompiler import CompileError
from nncompiler.frontends import open_model
from nncompiler.ir import ops, sizes
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.live import symbols_in
from tests.frontends import test_onnx_contrib, test_onnx_legacy, test_onnx_ml
from tests.frontends.live_extents import check, variations
from tests.frontends.onnx_cases import CASES, f32, node_case
from tests.frontends.onnx_composite_cases import COMPOSITE_CASES
from tests.frontends.onnx_live_cases import LIVE_CASES
from tests.onnx_models import assert_outputs_close, save

ALL_CASES = {
    **CASES,
    **COMPOSITE_CASES,
    **LIVE_CASES,
    **{f"contrib {name}": case for name, case in test_onnx_contrib.CASES.items()},
    **{f"ml {name}": case for name, case in test_onnx_ml.CASES.items()},
    **{f"legacy {name}": case for name, (case, _) in test_onnx_legacy.CASES.items()},
}
MAY_REFUSE = {
    *("Conv", "ConvTranspose", "DeformConv", "FusedConv", "DFT", "STFT", "GatherND", "ScatterND", "Squeeze"),
    *("GatherBlockQuantized", "SplitToSequence", "Imputer", "Scaler", "LinearClassifier", "LinearRegressor"),
    *("Attention", "GroupQueryAttention", "MultiHeadAttention", "RotaryEmbedding", "Scan"),
}
H, W = (sizes.dimension(name, range(1, 513), "").extent for name in "hw")


def operators(case):
    return {x.op_type for x in case.model.graph.node}


@pytest.mark.parametrize("stride", [pytest.param(3, id="sample"), pytest.param(1, id="all", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ALL_CASES)
def test_case(name, stride, tmp_path):
    """Half of the ranges start at 0. The others let more be decided at compile time."""
    found = variations(ALL_CASES[name])
    random.Random(name).shuffle(found)
    for variation in found[::stride]:
        try:
            check(variation, tmp_path, least=(0, 0, 1, 2)[zlib.crc32(f"{name} {variation}".encode()) % 4])
        except CompileError as error:
            culprit = re.match(r"node '(\w+)", str(error))
            assert culprit and culprit[1] in MAY_REFUSE, f"{variation}: {error}"


@pytest.mark.parametrize("name", [name for name, case in ALL_CASES.items() if not MAY_REFUSE & operators(case)])
def test_every_dimension_at_once(name, tmp_path):
    """Each is a symbol of its own, so no two are known to be equal."""
    case = ALL_CASES[name]
    source = open_model(save(case.model, tmp_path))
    shapes = {
        port: [sizes.dimension(f"{port}{axis}", range(n // 2, n + 3), "").extent for axis, n in enumerate(x.shape)]
        for port, x in case.feeds.items()
    }
    exact = source.build({port: x.shape for port, x in case.feeds.items()})
    assert_outputs_close(interpret(source.build(shapes), case.feeds), interpret(exact, case.feeds))


def test_the_docs_name_every_operator_that_may_refuse():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    table = page.partition("## Operators on ranges")[2].partition("\n## ")[0]
    assert {name for row in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"\w+", row)} == MAY_REFUSE


def lower(name, shapes, folder):
    return open_model(save(ALL_CASES[name].model, folder)).build(shapes)


@pytest.mark.parametrize(
    "name", ["resize_whole_half_pixel", "resize_whole_asymmetric_floor", "upsample_nearest_opset9"]
)
def test_enlarging_by_a_whole_factor_is_a_view(name, tmp_path):
    graph = lower(name, {"x0": (1, 2, H, W)}, tmp_path)
    assert {type(x.op) for x in graph.nodes} == {ops.Input, ops.Reshape, ops.Broadcast}


def test_a_range_of_positions_is_a_slice_that_must_lie_in_its_table(tmp_path):
    graph = lower("position_table", {"x": (H, 3)}, tmp_path)
    assert not any(isinstance(x.op, ops.Gather) for x in graph.nodes)
    with pytest.raises(CompileError, match="out of range"):
        interpret(graph, {"x": np.zeros((8, 3), np.float32)})


def test_an_lstm_of_no_steps_ends_as_it_began(tmp_path):
    case = ALL_CASES["lstm_bidirectional_ragged"]
    feeds = case.feeds | {"x0": case.feeds["x0"][:0], "x4": np.zeros_like(case.feeds["x4"])}
    steps = sizes.dimension("steps", range(9), "").extent
    shapes = {name: x.shape for name, x in feeds.items()} | {"x0": (steps, *feeds["x0"].shape[1:])}
    y, *last = interpret(lower("lstm_bidirectional_ragged", shapes, tmp_path), feeds).values()
    assert not y.size
    np.testing.assert_array_equal(last, [feeds["x5"], feeds["x6"]])


def test_a_pool_that_rounds_up_keeps_a_fixed_window(tmp_path):
    pool = lower("max_pool_partial", {"x0": (1, 2, H, W)}, tmp_path).outputs["y"]
    assert isinstance(pool.op, ops.Window) and not symbols_in(pool.op)


@pytest.mark.parametrize("scale", [0.7, 1 / 3, 0.9, 1.1, 2.2, 1 / 300, 0.21, 0.53])
def test_a_scaled_extent_rounds_as_in_float32_throughout_its_range(scale, tmp_path):
    case = node_case("Resize", np.zeros(1, np.float32), None, f32(scale))
    graph = open_model(save(case.model, tmp_path)).build({"x0": (sizes.dimension("n", range(3, 1537, 3), "").extent,)})
    for extent in range(3, 1537, 3):
        y = interpret(graph, {"x0": np.zeros(extent, np.float32)})["y"]
        assert len(y) == int(np.float32(scale) * np.float32(extent))


def test_a_requirement_that_fails_at_run_time_says_what_is_wrong(tmp_path):
    graph = lower("stft", {"x0": (2, H, 1)}, tmp_path)
    with pytest.raises(CompileError, match="frames of 16, 6 apart, do not fit in h samples: it got 2x15x1"):
        interpret(graph, {"x0": np.zeros((2, 15, 1), np.float32)})
