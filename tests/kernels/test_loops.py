"""Loops and branches that are left to run time."""

import numpy as np
import pytest

import nncompiler
from nncompiler.ir.ops import Elementwise
from tests.compiled import compile_model, hopper_target, manifest, run_bundle
from tests.frontends.onnx_loop_cases import LOOP_CASES, LoopCase, normal, parse, recurrent
from tests.onnx_models import assert_outputs_close, run_onnxruntime, save


def assert_right(bundle, case, tolerance=1e-4):
    for feeds in case.feeds:
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(case.model, feeds), tolerance=tolerance)


def compiled(name, folder, **options):
    return compile_model(LOOP_CASES[name].model, folder, **LOOP_CASES[name].options | options)


def steps_of(bundle):
    return manifest(bundle)["plans"][0]["launches"]


def every_step(steps):
    return [found for step in steps for found in (step, *every_step(step.get("launches", [])))]


@pytest.mark.parametrize("name", LOOP_CASES)
def test_a_case_matches_onnxruntime(name, tmp_path):
    assert_right(compiled(name, tmp_path), LOOP_CASES[name])


@pytest.mark.parametrize("name", ["ragged_gru", "scan", "decoder", "triangle", "diffusion"])
def test_with_the_chains_of_a_gpu(name, tmp_path):
    assert_right(compiled(name, tmp_path, target=hopper_target(tmp_path, chain_groups=4)), LOOP_CASES[name])


@pytest.mark.parametrize("name", ["decoder_that_appends", "while_small", "grows_by_data", "branch_in_a_loop"])
def test_with_no_chains_no_fusion_and_no_long(name, tmp_path):
    assert_right(compiled(name, tmp_path, target="generic,has_long=false", fuse=False), LOOP_CASES[name])


@pytest.mark.parametrize("name", ["scan", "shrinks_by_data", "triangle", "branch_that_measures"])
def test_through_saved_ir_and_the_check(name, tmp_path):
    case = LOOP_CASES[name]
    nncompiler.compile(save(case.model, tmp_path), tmp_path / "ir", emit="ir", **case.options)
    nncompiler.compile(tmp_path / "ir", tmp_path / "bundle", check=True)
    assert_right(tmp_path / "bundle", case)


@pytest.mark.parametrize("target", ["cpu-avx2,chain_groups=1", "nvidia-hopper,chain_groups=4"])
def test_a_long_recurrence_is_one_launch_of_three_links(target, tmp_path):
    short, long = (
        steps_of(compile_model(recurrent("LSTM", steps, 1, "forward"), tmp_path, target=target))
        for steps in (40, 10_000)
    )
    for steps in (short, long):
        assert all("kernel" in step for step in steps) and len(steps) <= 8
        (loop,) = (link for step in steps for link in step.get("links", []) if "while" in link)
        assert sum("kernel" in step for step in loop["launches"]) == 3


def test_the_links_of_a_loop_run_without_its_chain(tmp_path, monkeypatch):
    bundle = compiled("fed_trip_count", tmp_path, target="cpu-avx2,chain_groups=1")
    assert any("links" in step for step in every_step(steps_of(bundle)))
    monkeypatch.setattr("nncompiler.runtime.steps.is_pocl_cpu", lambda device: False)
    assert_right(bundle, LOOP_CASES["fed_trip_count"])


@pytest.mark.parametrize("name", ["while_an_index_is_in_range", "branch_on_a_length", "triangle"])
def test_what_extents_decide_is_never_read_back(name, tmp_path):
    assert not any("read" in step for step in every_step(steps_of(compiled(name, tmp_path))))


@pytest.mark.parametrize(
    ("name", "feeds", "message"),
    [
        ("while_small", {"x": np.float32([0, 1e-6, 0])}, "more than 20 trips: compile with a larger --bound"),
        ("while_small", {"x": np.float32([0, 0, 0])}, "more than 20 trips"),
        ("swap", {"count": np.array(8)}, "more than 7 trips"),
        ("swap", {"count": np.array(2**40)}, "more than 7 trips"),
        ("fed_trip_count", {"count": np.array(10)}, "a slice is out of range"),
        ("grows_by_data", {"x": np.ones((7, 5), np.float32)}, "35, and the bundle allows up to 30: .* --bound"),
    ],
)
def test_a_run_that_would_be_cut_short_is_refused(name, feeds, message, tmp_path):
    case, model = LOOP_CASES[name], nncompiler.load(compiled(name, tmp_path))
    with pytest.raises(nncompiler.InputError, match=message):
        model.run(case.feeds[0] | feeds)
    assert_outputs_close(model.run(case.feeds[1]), run_onnxruntime(case.model, case.feeds[1]))


@pytest.mark.parametrize("name", ["while_small", "swap", "grows_by_data"])
def test_a_missing_bound_is_asked_for(name, tmp_path):
    with pytest.raises(
        nncompiler.CompileError, match=r"'Loop \w+': .* depends on the values of input .* add --bound N"
    ):
        compiled(name, tmp_path, bound=None)


_BATCH_FIRST = """(float[n, {steps}, 4] x) => (float[n, {steps}, 8] y) {{
    steps = Transpose<perm = [1, 0, 2]>(x)  all = GRU<hidden_size = 8>(steps, W, R)
    flat = Squeeze(all, second)  y = Transpose<perm = [1, 0, 2]>(flat) }}"""
_INDEXED = """(float[{rows}, 40, 4] x) => (float[{rows}, 8] y) {{
    top = ReduceMax<keepdims = 0>(x, second)  own = MatMul(top, w)  shared = Slice(start, first, second)
    y = Loop(forty, yes, {begin}) <body = b (int64 i, bool go, h) => (on, next) {{
        row = Gather<axis = 1>(x, i)  a = MatMul(row, w)  c = Add(a, h)  next = Tanh(c)  on = Identity(go) }}> }}"""


@pytest.mark.parametrize(("rows", "begin"), [("n", "own"), (1, "own"), ("n", "shared"), (1, "shared")])
def test_rows_stay_independent_through_a_loop(rows, begin, tmp_path):
    bundle = compile_model(parse(_INDEXED.format(rows=rows, begin=begin)), tmp_path, batch=[2])
    any_batch = parse(_INDEXED.format(rows="n", begin=begin))
    assert_right(bundle, LoopCase(any_batch, [{"x": normal(n, 40, 4)} for n in (1, 5)]))


@pytest.mark.parametrize("steps", [50, "t"])
def test_rows_stay_independent_through_a_recurrence(steps, tmp_path):
    model = parse(_BATCH_FIRST.format(steps=steps), W=normal(1, 24, 4) / 2, R=normal(1, 24, 8) / 3)
    bundle = compile_model(model, tmp_path, **({"batch": [2]} if steps == 50 else {"dim": {"t": range(1, 51)}}))
    assert_right(bundle, LoopCase(model, [{"x": normal(n, 50, 4)} for n in (1, 5, 100)]))


def test_rows_stay_independent_through_a_branch_on_a_flag(tmp_path):
    model = parse(
        """(float[n, 40, 4] x, bool flag) => (float[n, 40, 4] y) {
        y = If(flag) <else_branch = e () => (b) { b = Neg(x) }, then_branch = t () => (a) {
            a = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
                body = c (row) => (out) { out = Softmax(row) }> }> }"""
    )
    feeds = [{"x": normal(n, 40, 4), "flag": np.array(flag)} for n in (1, 5) for flag in (True, False)]
    assert_right(compile_model(model, tmp_path, batch=[2]), LoopCase(model, feeds))


def test_a_loop_that_mixes_rows_serves_only_its_batch(tmp_path):
    text = _INDEXED.replace("next = Tanh(c)", "next = Softmax<axis = 0>(c)").format(rows="n", begin="own")
    model = nncompiler.load(compile_model(parse(text), tmp_path, batch=[2]))
    with pytest.raises(nncompiler.InputError):
        model(normal(3, 40, 4))


def test_a_sum_over_many_trips_limits_its_input_where_there_is_no_long(tmp_path):
    model = parse(
        """(int64[64] x) => (int64 y) {
        y = Scan(zero, x) <num_scan_inputs = 1, body = b (total, term) => (more) { more = Add(total, term) }> }"""
    )
    loaded = nncompiler.load(compile_model(model, tmp_path, target="generic,has_long=false"))
    assert loaded(np.full(64, -(2**25))) == -(2**31)
    with pytest.raises(nncompiler.InputError):
        loaded(np.full(64, 2**25))


def test_what_outgrows_halves_in_later_trips_is_not_rounded_to_them(tmp_path):
    model = parse(
        """(float[2, 8] x) => (float[2, 8] last, float[40, 2, 8] y) {
        last, y = Loop(forty, yes, x) <body = b (int64 i, bool go, h) => (on, next, out) {
            next = Add(h, h)  out = MatMul(h, r)  on = Identity(go) }> }"""
    )
    bundle = compile_model(model, tmp_path, target="nvidia-hopper", precision="fp16")
    assert_right(bundle, LoopCase(model, [{"x": normal(2, 8)}]), tolerance=5e-3)


def test_the_check_names_a_wrong_layer_inside_a_loop(tmp_path, monkeypatch):
    combine = Elementwise.combine
    monkeypatch.setattr(
        Elementwise, "combine", lambda op, *x: combine(Elementwise("cos") if op.function == "sin" else op, *x)
    )
    with pytest.raises(nncompiler.CompileError, match=r"first layer that differs is .*Sin mixed"):
        compiled("branch_in_a_loop", tmp_path, check=True)
