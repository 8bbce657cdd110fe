"""Shapes that depend on data: what is carried, against onnxruntime, and what is refused."""

import numpy as np
import onnx
import pytest

import nncompiler
from nncompiler import CompileError, InputError
from tests.compiled import compile_model, manifest, run_bundle
from tests.frontends.onnx_bounded_cases import CASES, FAULTS, REFUSALS, bounded_feeds, bounded_model
from tests.frontends.onnx_cases import CASES as OPERATOR_CASES
from tests.frontends.onnx_composite_cases import COMPOSITE_CASES
from tests.onnx_models import (
    assert_close,
    assert_outputs_close,
    make_model,
    node,
    run_interpreter,
    run_onnxruntime,
    save,
)

COUNTS = (0, 1, 2, 3, 7, 12)


@pytest.mark.parametrize("name", CASES)
def test_every_count_gives_the_trimmed_result(name, tmp_path):
    body, outputs, fewest = CASES[name]
    model = bounded_model(body, outputs)
    for feeds in (bounded_feeds(count) for count in COUNTS if count >= fewest):
        assert_outputs_close(run_interpreter(save(model, tmp_path), feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("pairs", "auto"),
        ("top of at most", "generic"),
        ("branch on emptiness", "powervr-bxm"),
        ("unique", "auto"),
        ("fractions of a count", "auto"),
    ],
)
def test_kernels_give_the_same(name, target, tmp_path):
    body, outputs, fewest = CASES[name]
    model = bounded_model(body, outputs)
    bundle = compile_model(model, tmp_path, target=target)
    for feeds in (bounded_feeds(count) for count in COUNTS if count >= fewest):
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_be_carried_is_refused(name, tmp_path):
    body, cause = REFUSALS[name]
    with pytest.raises(CompileError, match=f"node '.*': .*{cause}.*--outputs can cut the graph before it$"):
        compile_model(bounded_model(body), tmp_path, target="generic")


def with_open_axis(case, names, axis):
    """The same model, in which those inputs are first picked out of larger ones, from among junk."""
    model, feeds = onnx.ModelProto(), dict(case.feeds)
    model.CopyFrom(case.model)
    graph = model.graph
    for name in names:
        x = feeds.pop(name)
        junk = np.full_like(x, np.nan if x.dtype.kind == "f" else 99)
        feeds[f"all {name}"] = np.concatenate([junk, x, junk], axis)
        feeds[f"keep {name}"] = np.repeat([False, True, False], x.shape[axis])
        graph.node.insert(0, node("Compress", [f"all {name}", f"keep {name}"], [name], axis=axis))
    del graph.input[:]
    graph.input.extend(make_model([], feeds).graph.input)
    return model, feeds


@pytest.mark.sweep
def test_every_operator_is_right_or_refused_along_every_axis(tmp_path):
    carried = 0
    for label, case in (OPERATOR_CASES | COMPOSITE_CASES).items():
        if case.model.opset_import[0].version < 9 or not case.feeds:  # Compress is newer.
            continue
        expected = case.expected()
        for name, x in case.feeds.items():
            for axis in range(x.ndim):
                alike = [other for other, y in case.feeds.items() if y.shape[axis : axis + 1] == (x.shape[axis],)]
                for names in {(name,), tuple(alike)} if name == alike[0] else [(name,)]:
                    model, feeds = with_open_axis(case, names, axis)
                    try:
                        actual = run_interpreter(save(model, tmp_path), feeds)
                    except CompileError as error:
                        assert "--outputs" in str(error), label
                        continue
                    carried += 1
                    for output, value in expected.items():
                        tolerance = 2e-3 if x.dtype == np.float16 else 1e-4
                        assert_close(
                            actual[output], value, tolerance=tolerance, name=f"{label}, axis {axis} of {names}"
                        )
    assert carried > 1000


@pytest.mark.parametrize("name", FAULTS)
def test_a_count_that_does_not_fit_the_model_is_refused_at_run_time(name, tmp_path):
    body, count, cause = FAULTS[name]
    bundle = compile_model(bounded_model(body), tmp_path)
    with pytest.raises(InputError, match=cause):
        run_bundle(bundle, bounded_feeds(count))


def test_padding_to_a_fixed_length_gives_a_fixed_shape(tmp_path):
    body = """goal = Constant<value_ints = [20]>()  rest = Sub(goal, length)
        pads = Concat<axis = 0>(zero, rest)  y = Pad(kept, pads)"""
    bundle = compile_model(bounded_model(body, "y kept"), tmp_path, target="generic")
    assert [port["shape"] for port in manifest(bundle)["outputs"]] == [[20], [None]]


def test_padding_that_may_crop_or_add_nothing_still_gives_a_fixed_shape(tmp_path):
    body = f"""{CASES["pad through floats"][0]}  more = Sub(goal, length)
        amounts = Concat<axis = 0>(zero, more)  z = Pad(kept, amounts)"""
    bundle = compile_model(bounded_model(body, "y z a"), tmp_path, target="generic")
    assert [port["shape"] for port in manifest(bundle)["outputs"]] == [[8], [8], [None]]


def test_saved_ir_keeps_the_counts_and_can_be_cut(tmp_path):
    model, feeds = bounded_model(CASES["pairs"][0], "y z n"), bounded_feeds(7)
    expected = run_onnxruntime(model, feeds)
    nncompiler.compile(save(model, tmp_path), tmp_path / "ir", emit="ir")
    assert_outputs_close(run_interpreter(tmp_path / "ir", feeds), expected)
    for names in (["z", "y"], ["n"]):
        assert_outputs_close(run_interpreter(tmp_path / "ir", feeds, names), {name: expected[name] for name in names})
    nncompiler.compile(tmp_path / "ir", tmp_path / "bundle", outputs=["n", "z"], check=True)
    assert_outputs_close(run_bundle(tmp_path / "bundle", feeds), {name: expected[name] for name in "nz"})


def test_argmax_applies_and_batch_does_not(tmp_path):
    model, feeds = bounded_model("y = Identity(rows)"), bounded_feeds(7)
    bundle = compile_model(model, tmp_path, argmax={"y": 1})
    assert_close(run_bundle(bundle, feeds)["y"], run_onnxruntime(model, feeds)["y"].argmax(1))
    with pytest.raises(CompileError, match="one of its shapes depends on run-time data"):
        compile_model(model, tmp_path, batch=[4], target="generic")
