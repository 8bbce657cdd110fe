"""Both runners on the steps that the compiler writes for loops and branches."""

import numpy as np
import pytest

import nncompiler
from tests.compiled import compile_model
from tests.frontends.onnx_loop_cases import LOOP_CASES, normal, recurrent
from tests.onnx_models import assert_close, run_onnxruntime
from tests.runner.harness import Both, Refused


@pytest.mark.parametrize("name", ["ragged_lstm", "decoder_that_appends", "branch_in_a_loop", "branch_that_measures"])
def test_both_agree_with_onnxruntime_after_warming_up(name, library, tmp_path):
    case = LOOP_CASES[name]
    with Both(library, compile_model(case.model, tmp_path, **case.options)) as both:
        both.python.warm_up()
        for feeds in case.feeds:
            for actual, expected in zip(
                both(*feeds.values()), run_onnxruntime(case.model, feeds).values(), strict=True
            ):
                assert_close(actual, expected)


def test_both_refuse_to_pass_the_bound(library, tmp_path):
    case = LOOP_CASES["while_small"]
    bundle = compile_model(case.model, tmp_path, **case.options)
    with Both(library, bundle) as both, pytest.raises(Refused, match="--bound"):
        both(np.zeros(3, np.float32))


def test_a_recurrence_goes_on_from_its_state(tmp_path):
    model, x = recurrent("GRU", "steps", 2, "forward", is_ragged=True), normal(45, 2, 4)
    loaded = nncompiler.load(compile_model(model, tmp_path, dim={"steps": range(1, 41)}, state={"h": "h0"}))
    state, pieces = loaded.new_state(), np.split(x, [1, 41])
    streamed = [loaded(piece, np.int32([len(piece)] * 2), state=state) for piece in pieces]
    feeds = {"x": x, "lengths": np.int32([45, 45]), "h0": np.zeros((1, 2, 8), np.float32)}
    assert_close(np.concatenate(streamed), run_onnxruntime(model, feeds)["y"])
