"""Ranges in `--dim`, `--shape` and `--batch`, and the open dimensions that have no flag."""

import shlex

import numpy as np
import pytest

import nncompiler
from nncompiler import CompileError, InputError
from tests.commands.open_models import I64, ints, normal, open_model, segmenter, tagger, tagger_feeds
from tests.compiled import compile_model, manifest, run_bundle
from tests.onnx_models import assert_close, assert_outputs_close, node, run_onnxruntime, save


def assert_serves(bundle, model, *all_feeds):
    for feeds in all_feeds:
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def ranges_of(bundle):
    """Those of its last plan, which has the whole of each."""
    dims = manifest(bundle)["plans"][-1].get("dims", ())
    return {dim["name"]: (dim["low"], dim["high"], dim["step"]) for dim in dims}


def is_batched(bundle):
    return all(plan["inputs"][0]["batched"] for plan in manifest(bundle)["plans"])


def test_a_range_and_the_batch_beside_it(nncompile, tmp_path, out):
    summary = nncompile(save(tagger(), tmp_path), "-o", out, "--dim", "seq=1..40").succeeded()
    assert "1..16x1..40x6, 1..16x1..40" in summary and "Serves any batch size, seq=1..40." in summary
    assert ranges_of(out) == {"batch": (1, 16, 1), "seq": (1, 40, 1)}
    assert_serves(out, tagger(), *(tagger_feeds(*sizes) for sizes in ((1, 1), (16, 40), (3, 7), (37, 5))))
    with nncompiler.load(out) as model:
        assert [spec.shape for spec in (*model.inputs, *model.outputs)][1:] == [("batch", "seq"), ("batch", "seq", 5)]
        with pytest.raises(InputError, match=r"40.*--dim seq"):
            model.run(tagger_feeds(1, 41))


@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({"batch": [2, 5]}, (1, 5, 1)),
        ({"batch": range(1, 65)}, (1, 64, 1)),
        ({"dim": {"batch": range(1, 4)}}, (1, 3, 1)),
        ({"dim": {"batch": 2}}, None),
        ({"batch": 1}, None),
    ],
)
def test_flags_for_the_batch_beside_a_range(options, batch, tmp_path):
    dim = {"seq": range(4, 13, 4), **options.get("dim", {})}
    bundle = compile_model(tagger(), tmp_path, **{**options, "dim": dim})
    assert ranges_of(bundle) == {"seq": (4, 12, 4)} | ({"batch": batch} if batch else {})
    assert_serves(bundle, tagger(), tagger_feeds(1, 4), tagger_feeds(7, 12))


def test_lists_keep_a_plan_for_each_size(tmp_path):
    bundle = compile_model(tagger(), tmp_path, dim={"seq": range(8, 9)})
    assert [plan["inputs"][1]["shape"] for plan in manifest(bundle)["plans"]] == [[1, 8], [4, 8], [16, 8]]
    compile_model(segmenter(), tmp_path, dim={"height": [4, 8], "width": range(2, 21, 2)}, batch=1)
    assert sorted({plan["inputs"][0]["bound"][2] for plan in manifest(bundle)["plans"]}) == [4, 8]
    assert_serves(bundle, segmenter(), {"x": normal(1, 3, 4, 20)}, {"x": normal(2, 3, 8, 6)})


def test_a_fixed_model_takes_ranges(nncompile, tmp_path, out):
    model = segmenter((1, 3, 8, 8))
    nncompile(save(model, tmp_path), "-o", out, "--shape", "x=1x3x2..16:2x2..16", "--batch", "1..4").succeeded()
    assert ranges_of(out) == {"batch": (1, 4, 1), "x[2]": (2, 16, 2), "x[3]": (2, 16, 1)}
    assert_serves(out, segmenter(), {"x": normal(1, 3, 2, 16)}, {"x": normal(6, 3, 10, 4)})
    with pytest.raises(InputError, match="cannot join"):
        run_bundle(out, {"x": normal(1, 3, 2, 5)})


def test_a_first_dimension_with_the_only_range_is_a_length(tmp_path):
    model = open_model([node("Neg", "x", "y")], {"x": ["n", 3]})
    with pytest.raises(InputError, match="--dim n"):
        run_bundle(compile_model(model, tmp_path, dim={"n": range(9)}), {"x": normal(9, 3)})
    assert_serves(compile_model(model, tmp_path, batch=range(1, 9)), model, {"x": normal(9, 3)}, {"x": normal(2, 3)})


ROWS_INTERACT = {
    "mean": [node("ReduceMean", "x", "m", axes=[0]), node("Sub", "x m", "y")],
    "size as data": [node("Shape", "x", "n", end=1), node("Cast", "n", "f", to=1), node("Mul", "x f", "y")],
    "size as a place": [node("Shape", "x", "n", end=1), node("Gather", "table n", "f"), node("Mul", "x f", "y")],
    "first 100 rows": [node("Slice", "x zero hundred", "y")],
}


@pytest.mark.parametrize("nodes", ROWS_INTERACT.values(), ids=ROWS_INTERACT)
def test_a_batch_whose_rows_interact_is_not_split(nodes, tmp_path):
    weights = {"zero": ints(0), "hundred": ints(100), "table": normal(20)}
    model = open_model(nodes, {"x": ["batch", "seq"]}, weights=weights)
    bundle = compile_model(model, tmp_path, dim={"seq": range(1, 9)})
    assert not is_batched(bundle)
    assert_serves(bundle, model, {"x": normal(1, 8)}, {"x": normal(16, 3)})
    with pytest.raises(InputError, match="--batch"):
        run_bundle(bundle, {"x": normal(17, 3)})


def test_large_rows_get_a_smaller_batch(tmp_path):
    """A row of the widest tensor takes 128 MiB at the bound."""
    dim = dict.fromkeys(("height", "width"), range(32, 2049, 32))
    assert ranges_of(compile_model(segmenter(), tmp_path, dim=dim, target="generic"))["n"] == (1, 4, 1)
    bundle = compile_model(segmenter(), tmp_path, dim=dim, target="cpu-avx2", batch=range(1, 5))
    assert is_batched(bundle) and "n" not in ranges_of(bundle)
    assert_serves(bundle, segmenter(), {"x": normal(3, 3, 32, 64)})


def test_images_in_and_classes_out(tmp_path):
    dim = dict.fromkeys(("height", "width"), range(2, 13, 2))
    bundle = compile_model(segmenter(), tmp_path, dim=dim, image="x", mean=[1, 2, 3], scale=1 / 64, argmax={"y": 1})
    with nncompiler.load(bundle) as model:
        assert [model.inputs[0].shape, model.outputs[0].shape] == [
            ("n", "height", "width", 3),
            ("n", "height", "width"),
        ]
        for shape in (1, 2, 4, 3), (19, 12, 6, 3):
            pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
            x = ((pixels - np.float32([1, 2, 3])) / 64).transpose(0, 3, 1, 2)
            assert_close(model(pixels), run_onnxruntime(segmenter(), {"x": x})["y"].argmax(1))


def joined(extra):
    """`extra` must be as long as the other two together."""
    nodes = [node("Concat", "a b", "both", axis=1), node("Mul", "both extra", "y")]
    return open_model(nodes, {"extra": ["n", extra], "a": ["n", "p"], "b": ["n", "q"]})


@pytest.mark.parametrize(
    "dim", [{"p": range(9), "q": range(1, 5)}, {"p": [2, 5], "q": range(1, 5)}, {"p": [2, 5], "q": 3}]
)
def test_a_dimension_that_follows_from_others(dim, tmp_path):
    bundle = compile_model(joined("p + 1"), tmp_path, dim=dim)
    for rows, p in (1, 2), (19, 5):
        assert_serves(bundle, joined(None), {"extra": normal(rows, p + 3), "a": normal(rows, p), "b": normal(rows, 3)})
    with pytest.raises(InputError):
        run_bundle(bundle, {"extra": normal(1, 3), "a": normal(1, 2), "b": normal(1, 3)})


def windows():
    """Both sides must be multiples of 4. One equation says so, and equal sides satisfy it."""
    nodes = [
        node("Shape", "x", "shape"),
        node("Div", "shape side", "counts"),
        node("Concat", "counts area", "target", axis=0),
        node("Reshape", "x target", "y"),
    ]
    return open_model(nodes, {"x": [1, "h", "w"]}, weights={"side": ints(1, 4, 4), "area": ints(16)})


def test_a_dimension_that_merely_could_equal_another_needs_its_flag(tmp_path):
    with pytest.raises(CompileError, match=r"\('w'\).*--dim w=4\.\.512:4$"):
        compile_model(windows(), tmp_path, dim={"h": range(4, 33, 4)})


def with_table(length):
    nodes = [node("Shape", "x", "n", start=1), node("Slice", "table zero n", "places"), node("Add", "x places", "y")]
    return open_model(nodes, {"x": ["batch", length]}, weights={"table": normal(77), "zero": ints(0)})


def squeezed():
    return open_model([node("Squeeze", "x", "y")], {"x": [1, "n"]})


def repeated():
    nodes = [node("Gather", "counts zero", "count"), node("Range", "zero count one", "y")]
    return open_model(nodes, {"counts": (I64, [1]), "x": [1, "n"]}, weights={"zero": np.int64(0), "one": np.int64(1)})


SUGGESTIONS = {
    "--dim seq=1..512": (tagger(), tagger_feeds(2, 9)),
    "--dim 'it'\"'\"'s / 2=1..512'": (tagger(length="it's / 2"), tagger_feeds(2, 9)),
    "--shape x=1x1..512x6": (tagger(None, None), tagger_feeds(2, 9)),
    "--dim height=32..1024:32 --dim width=32..1024:32": (segmenter(), {"x": normal(1, 3, 32, 64)}),
    "--shape x=1x3x32..1024:32x32..1024:32": (segmenter(("None", 3, "None", "None")), {"x": normal(2, 3, 32, 64)}),
    "--dim length=1..77": (with_table("length"), {"x": normal(2, 77)}),
    "--dim p=1..512 --dim q=1..512": (joined("all"), {"extra": normal(2, 5), "a": normal(2, 2), "b": normal(2, 3)}),
    "--dim features=700": (
        open_model([node("MatMul", "x w", "y")], {"x": ["n", "features"]}, weights={"w": normal(700, 2)}),
        {"x": normal(2, 700)},
    ),
    "--dim n=256": (squeezed(), {"x": normal(1, 256)}),
    "--dim n=1..512 --bound 4096": (repeated(), {"counts": ints(3), "x": normal(1, 2)}),
}


@pytest.mark.parametrize("flags", SUGGESTIONS)
def test_the_flags_that_are_suggested_work(flags, nncompile, tmp_path, out):
    model, feeds = SUGGESTIONS[flags]
    command = save(model, tmp_path), "-o", out
    assert f"such as: {flags}\n" in nncompile(*command).refused()
    nncompile(*command, *shlex.split(flags)).succeeded()
    assert_serves(out, model, feeds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dim seq=9..2", "reversed: write 2..9"),
        ("--dim seq=1..8:0", "the step of 1..8:0 must be at least 1"),
        ("--dim seq=1..8:2", "end it at 7 or 9"),
        ("--dim seq=-1..8", "expected a range"),
        ("--dim seq=1..", "expected a range"),
        ("--dim seq=1..4,8", "expected a range"),
        ("--dim seq=1..99999999999999999999999", "must lie within 0..2147483647"),
        ("--dim seq=1..8 --dim seq=1..9", "given twice"),
        ("--shape x=1x8..4x6", "reversed"),
        ("--shape x=1x1..3000000000x6", "must lie within"),
        ("--batch 0..4", "the batch must lie within 1.."),
        ("--bound 0", "positive"),
        ("--bound 3000000000", "the bound must be"),
    ],
)
def test_bad_ranges_are_wrong_usage(flags, cause, nncompile, out):
    assert cause in nncompile("model.onnx", "-o", out, *flags.split()).refused(2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dim": {"seq": range(8, 2, -1)}}, "a range that rises"),
        ({"dim": {"seq": range(8, 2)}}, "is not empty"),
        ({"dim": {"seq": range(-1, 2)}}, "must lie within"),
        ({"dim": {"seq": [range(1, 4)]}}, "whole numbers"),
        ({"dim": ["seq"]}, "dim must be a dict"),
        ({"shape": {"x": [1, "a", 6]}}, "or ranges"),
        ({"dim": {"seq": range(1, 9)}, "bound": 2.5}, "the bound must be"),
        ({"dim": {"seq": range(1, 2**31)}}, "too large for 32-bit indices"),
        ({"dim": {"seq": range(1, 9)}, "shape": {"x": [1, range(1, 5), 6]}}, r"1\.\.4, and --dim makes it 1\.\.8"),
        ({"shape": {"x": [1, range(1, 5), 6]}, "dim": {"seq": 4}}, r"1\.\.4, and --dim makes it 4"),
    ],
)
def test_bad_keywords(options, cause, tmp_path):
    with pytest.raises(CompileError, match=cause):
        compile_model(tagger(), tmp_path, **options)
