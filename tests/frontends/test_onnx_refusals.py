"""Whatever cannot be compiled faithfully is refused with its cause and its node, never with a traceback."""

import random

import numpy as np
import pytest
from onnx import TensorProto, defs, helper

from nncompiler.frontends import open_model
from nncompiler.frontends.onnx import binding, layer
from nncompiler.ir import CompileError
from tests.frontends.onnx_cases import CASES, f32, i64
from tests.onnx_models import make_model, node, save

X = np.ones((1, 2, 4, 4), np.float32)
WEIGHTS = {
    "w": np.ones((3, 2, 3, 3), np.float32),
    "c": f32(1, 1),
    "odd": i64(5, -1),
    "s": f32(1, 1, 2, 2),
}
RELU = [node("Relu", "x", "y")]


def refusal(path):
    with pytest.raises(CompileError) as caught:
        source = open_model(path)
        source.build({port.name: port.shape for port in source.inputs})
    return str(caught.value)


def refusal_of(nodes, folder, opset=17):
    return refusal(save(make_model(nodes, {"x": X, "n": i64(2, 16)}, weights=WEIGHTS, opset=opset), folder))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"PK\x03\x04 an archive", "not an ONNX model"),
    ],
)
def test_a_file_that_is_no_model(content, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    message = refusal(tmp_path / "model.onnx")
    assert cause in message and "model.onnx" in message


def test_a_path_that_is_no_model(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for path in (tmp_path / "notes.txt", tmp_path):
        assert "known format" in refusal(path) and "ONNX" in refusal(path)
    assert "no such file" in refusal(tmp_path / "gone.onnx")


def test_every_truncation(tmp_path):
    whole = make_model(RELU, {"x": X}).SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "model.onnx").write_bytes(whole[:length])
        assert "truncated" in refusal(tmp_path / "model.onnx")


def test_unsupported_operators_are_listed_together(tmp_path):
    nodes = [
        node("Det", "x", "a", name="first"),
        node("Det", "a", "b"),
        node("Relu", "b", "d", name="custom", domain="com.example"),
        node("Conv", "d", "e", name="also broken"),
        node("Gelu", "e", "y", name="early"),
    ]
    assert refusal_of(nodes, tmp_path).splitlines()[1:4] == [
        "  Det: 'first', 'Det b'",
        "  Gelu, which does not exist in opset 17: 'early'",
        "  com.example.Relu: 'custom'",
    ]


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes", "opset", "cause"),
    [
        ("Relu", "ghost", "y", {}, 17, "tensor 'ghost', which nothing defines"),
        ("Relu", "y", "y", {}, 17, "cycle"),
        ("Relu", "x", "y w", {}, 17, "tensor 'w' is defined twice"),
        ("Relu", "x x", "y", {}, 17, "cannot take 2 input"),
        ("Relu", "x", "y z", {}, 17, "cannot give 2 output"),
        ("Relu", "x", "y", {"alpha": 0.1}, 17, "attribute 'alpha'"),
        ("LeakyRelu", "x", "y", {"alpha": 1}, 17, "'alpha': its type must be FLOAT"),
        ("LeakyRelu", "n", "y", {}, 17, "'n' cannot be of type int64"),
        ("Add", "x c", "y", {}, 17, "do not broadcast"),
        ("Add", "c odd", "y", {}, 17, "different types"),
        ("Add", ["", "x"], "y", {}, 17, "input 'A' is missing"),
        ("Concat", "x x", "y", {}, 17, "attribute 'axis' is missing"),
        ("Conv", "x w", "y", {"group": 2}, 17, "weights 3x2x3x3 do not fit input 1x2x4x4"),
        ("Conv", "x w", "y", {"kernel_shape": [2, 2]}, 17, "with a 2x2 kernel"),
        ("Conv", "x w c", "y", {}, 17, "does not fit 3 channels"),
        ("Conv", "x w", "y", {"strides": [1]}, 17, "'strides' must have 2"),
        ("Conv", "x w", "y", {"auto_pad": "SAME"}, 17, "auto_pad 'SAME' is not one of"),
        ("Conv", "x w", "y", {"auto_pad": "VALID", "pads": [1] * 4}, 17, "contradict"),
        ("MaxPool", "x", "y", {"kernel_shape": [5, 5]}, 17, "a window of 5 does not fit in 4"),
        ("MaxPool", "x", "y", {"kernel_shape": [2, 2], "ceil_mode": 1}, 9, "attribute 'ceil_mode'"),
        ("BatchNormalization", "x c c c c", "y m v sm sv", {}, 9, "came in opset 14"),
        ("Reshape", "x n", "y", {}, 17, "input 'n', and no bound follows from the graph: add --bound N"),
        ("Reshape", "x odd", "y", {}, 17, "cannot reshape 1x2x4x4"),
        ("Softmax", "x", "y", {"axis": 4}, 17, "axis 4 is out of range"),
        ("Split", "x", "y a b", {"axis": 2}, 17, "does not split"),
        ("Gather", "x odd", "y", {}, 17, "outside an axis of 1"),
        ("PRelu", "c w", "y", {}, 17, "does not broadcast"),
        ("Resize", "x", "y", {}, 17, "either 'scales' or 'sizes'"),
        ("Resize", ["x", "", "s"], "y", {"mode": "area"}, 17, "mode 'area'"),
        ("Resize", ["x", "", "", "odd"], "y", {"axes": [2, 3]}, 18, "an axis of 4 cannot be resized to -1"),
        ("Upsample", "x", "y", {"scales": [1.0, 1.0, 1e-9, 1.0]}, 7, "an axis of 4 cannot be resized to 0"),
        ("AveragePool", "x", "y", {"kernel_shape": [1, 1], "pads": [2**62] * 4}, 17, "too large"),
        ("Cast", "x", "y", {"to": TensorProto.BFLOAT16}, 17, "type bfloat16"),
        ("Cast", "x", "y", {"to": TensorProto.STRING}, 17, "type string"),
        ("Constant", "", "y", {"value_string": "a"}, 17, "'value_string': it is not supported"),
    ],
)
def test_a_bad_node(op_type, inputs, outputs, attributes, opset, cause, tmp_path):
    message = refusal_of([node(op_type, inputs, outputs, name="culprit", **attributes)], tmp_path, opset)
    assert f"node 'culprit' ({op_type}): " in message and cause in message


def test_opsets_out_of_range(tmp_path):
    assert "Relu, which does not exist in opset 0" in refusal_of(RELU, tmp_path, 0)
    assert "the installed onnx package" in refusal_of(RELU, tmp_path, defs.onnx_opset_version() + 1)


def test_an_operator_version_that_is_newer_than_its_lowering(tmp_path, monkeypatch):
    monkeypatch.setitem(binding.NEWEST_OPSETS, "", 13)
    monkeypatch.setattr(layer, "find_operator", binding.find_operator.__wrapped__)
    assert "Relu as of opset 14" in refusal_of(RELU, tmp_path, 14)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        (helper.make_tensor_value_info("x", TensorProto.BFLOAT16, [1]), "input 'x': tensors of type bfloat16"),
        (helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, [1]), "input 'x': only tensors"),
    ],
)
def test_an_unsupported_input_type(declared, cause, tmp_path):
    model = make_model(RELU, {"x": X})
    model.graph.input[0].CopyFrom(declared)
    assert cause in refusal(save(model, tmp_path))


def test_an_output_of_another_type_than_declared(tmp_path):
    model = make_model(RELU, {"x": X})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT32
    assert "output 'y' is declared as int32 but computed as float32" in refusal(save(model, tmp_path))


def test_a_weight_with_too_little_data(tmp_path):
    model = make_model([node("Add", "x w", "y")], {"x": X}, weights={"w": f32(1, 2, 3)})
    model.graph.initializer[0].dims[0] = 4
    assert "initializer 'w': its data is damaged, or does not fit shape 4" in refusal(save(model, tmp_path))


def test_a_batch_that_a_reshape_has_fixed(tmp_path):
    nodes = [node("Reshape", "x to", "y", name="flat")]
    source = open_model(save(make_model(nodes, {"x": X}, weights={"to": i64(1, 32)}, batch="n"), tmp_path))
    assert source.build({"x": X.shape}).outputs["y"].shape == (1, 32)
    with pytest.raises(CompileError, match=r"'flat'.*cannot reshape 2x2x4x4 to 1x32"):
        source.build({"x": (2, 2, 4, 4)})


def test_damaged_files_are_read_or_refused(tmp_path):
    generator, path, outcomes = random.Random(0), tmp_path / "model.onnx", set()
    for case in CASES.values():
        damaged = bytearray(case.model.SerializeToString())
        damaged[generator.randrange(min(len(damaged), 160))] = generator.choice([0, 1, 2, 3, 127, 255])
        path.write_bytes(damaged)
        try:
            source = open_model(path)
            source.build({port.name: case.feeds.get(port.name, X).shape for port in source.inputs})
            outcomes.add("read")
        except CompileError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
