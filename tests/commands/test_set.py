"""`--set`: inputs that are fixed at compile time."""

import numpy as np
import onnx
import pytest

import nncompiler
from nncompiler import CompileError
from tests.commands.open_models import F32, I64, normal, open_model, voice_detector
from tests.compiled import compile_model, run_bundle
from tests.onnx_models import assert_outputs_close, node, run_onnxruntime, save

VALUES = {"gains": np.float32([[0.5, -2, 1e-3]]), "flag": np.array([True]), "turn": np.int8([[0, 1, 0], [1, 0, -3]])}


def settings():
    nodes = [
        node("Mul", "x gains", "scaled"),
        node("Cast", "turn", "matrix", to=1),
        node("Gemm", "scaled matrix", "turned", transB=1),
        node("Neg", "turned", "negated"),
        node("Where", "flag turned negated", "y"),
    ]
    return open_model(nodes, {"x": ["n", 3], **{name: (x.dtype, x.shape) for name, x in VALUES.items()}})


@pytest.mark.parametrize(("rate", "length"), [(16000, 32), (8000, 8)])
def test_an_if_on_a_setting_is_decided(rate, length, tmp_path):
    """The encoder that is not chosen does not fit the shorter chunk."""
    bundle = compile_model(voice_detector(), tmp_path, constants={"sr": rate}, shape={"input": (2, length)})
    feeds = {"input": normal(2, length), "state": normal(2, 2, 8), "sr": np.array(rate)}
    assert [spec.name for spec in nncompiler.load(bundle).inputs] == ["input", "state"]
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(voice_detector(), feeds))


@pytest.mark.parametrize(("choice", "read"), [(True, "a"), (False, "b")])
def test_a_cut_leaves_out_what_only_the_other_branch_reads(choice, read, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        g (bool c, float[3] a, float[3] b, float[n] other) => (float[3] y, float[n] z) {
            y, z = If(c) <
                then_branch = t () => (float[3] p, float[n] q) { p = Neg(a)  q = Neg(other) },
                else_branch = e () => (float[3] r, float[n] s) { r = Abs(b)  s = Abs(other) }>
        }""")
    bundle = compile_model(model, tmp_path, constants={"c": choice}, outputs=["y"])
    feeds = {"a": normal(3), "b": normal(3), "other": normal(2), "c": np.array(choice)}
    assert [spec.name for spec in nncompiler.load(bundle).inputs] == [read]
    assert_outputs_close(run_bundle(bundle, feeds), {"y": run_onnxruntime(model, feeds)["y"]})


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("turn", ["[[0,1,0], [1,0,-3]]", "FILE"])
def test_each_form_of_value(turn, is_saved, nncompile, tmp_path, out):
    """Saved IR stands for the formats whose inputs are replaced after the import."""
    path = save(settings(), tmp_path)
    if is_saved:
        nncompile(path, "-o", path := tmp_path / "ir", "--emit", "ir", "--batch", "1").succeeded()
    np.save(tmp_path / "a=b.npy", VALUES["turn"])
    flags = "gains=.5,-2,1e-3", "flag=True", f"turn={turn.replace('FILE', str(tmp_path / 'a=b.npy'))}"
    assert "any batch size" in nncompile(path, "-o", out, *(f"--set={flag}" for flag in flags)).succeeded()
    with nncompiler.load(out) as model:
        assert_outputs_close(model.run({"x": normal(5, 3)}), run_onnxruntime(settings(), {"x": normal(5, 3), **VALUES}))


def test_a_value_gives_its_sizes_to_the_named_dimensions(tmp_path):
    source = open_model([node("Add", "x bias", "y")], {"x": ["n", "width"], "bias": ["width"]})
    feeds = {"x": normal(3, 2), "bias": np.float32([1, 2])}
    assert_outputs_close(
        run_bundle(compile_model(source, tmp_path, constants={"bias": [1, 2]}), feeds), run_onnxruntime(source, feeds)
    )


@pytest.mark.parametrize(
    ("constants", "cause"),
    [
        ({"rate": 1}, r"--set names 'rate', but the model's inputs are \['x', 'gains', 'flag', 'turn'\]"),
        ({"gains": 1}, "--set 'gains': the input is 1x3, and the value is scalar"),
        ({"gains": [1, 2]}, "the input is 1x3, and the value is 2"),
        ({"gains": [1, 2, 1e39]}, "float32, which cannot hold 1e"),
        ({"gains": np.ones((1, 3))}, "the input is float32, and the array is float64"),
        ({"gains": np.ones(3, F32)}, "the input is 1x3, and the value is 3"),
        ({"gains": "missing.npy"}, "missing.npy.*No such file"),
        ({"gains": None}, "give a number"),
        ({"flag": 2}, "bool, which cannot hold 2"),
        ({"turn": [0] * 6}, "the input is 2x3, and the value is 6"),
        ({"turn": [[0, 1, 0], [1, 0]]}, "rows of one length"),
        ({"turn": [[0, 1, 0], [1, 0, 128]]}, "int8, which cannot hold 128"),
        ({"turn": [[0, 1, 0], [1, 0, 0.5]]}, "cannot hold 0.5"),
        ({"turn": [[0, 1, 0], [1, 0, float("nan")]]}, "cannot hold nan"),
        ({"turn": np.zeros((2, 3), I64)}, "the array is int64"),
    ],
)
def test_values_that_do_not_fit(constants, cause, tmp_path):
    with pytest.raises(CompileError, match=cause):
        compile_model(settings(), tmp_path, constants=constants)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"--set {text}", "expected NAME=VALUE") for text in ("sr", "sr=", "=1", "sr=fast", "sr=[1,2", "sr=1,,2")),
        ("--set sr=1 --set sr=2", "given twice"),
        ("--set sr=1 --shape sr=1", "--shape cannot give it a shape"),
    ],
)
def test_bad_flags_are_wrong_usage(flags, cause, nncompile, out):
    assert cause in nncompile("model.onnx", "-o", out, *flags.split()).refused(2)
