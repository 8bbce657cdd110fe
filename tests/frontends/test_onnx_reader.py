"""Reading a model: its interface, its weights, and cuts through its graph."""

import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from nncompiler.frontends import open_model
from nncompiler.ir import CompileError, Port, ops
from tests.onnx_models import assert_outputs_close, make_model, node, run_interpreter, save

X = np.float32([[1, -2, 3], [-4, 5, -6]])
W, B = np.float32([2, 3, 4]), np.float32([[10], [20]])


def affine_model():
    nodes = [node("Mul", "x w", "scaled", name="scale"), node("Add", "scaled b", "y")]
    return make_model(nodes, {"x": X}, weights={"w": W, "b": B})


def assert_is_affine(path):
    assert_outputs_close(run_interpreter(path, {"x": X}), {"y": X * W + B})


def save_external(folder, **changes):
    """The affine model with both weights in one file. `changes` overwrite the entries that locate the second."""
    folder.mkdir(exist_ok=True)
    model = affine_model()
    (folder / "weights.data").write_bytes(bytes(5) + W.tobytes() + B.tobytes())
    for tensor, entries in zip(
        model.graph.initializer, ({"offset": 5}, {"offset": 17, "length": 8} | changes), strict=True
    ):
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in ({"location": "weights.data"} | entries).items():
            tensor.external_data.add(key=key, value=str(value))
    return save(model, folder)


def test_inputs_and_outputs_are_as_declared(tmp_path):
    model = affine_model()
    model.graph.input.extend(
        [
            helper.make_tensor_value_info("unused", TensorProto.INT64, ["batch", None, -1, "?", 4]),
            helper.make_tensor_value_info("any_rank", TensorProto.BOOL, None),
        ]
    )
    model.graph.output.append(helper.make_tensor_value_info("scaled", TensorProto.FLOAT, ["rows", 3]))
    source = open_model(save(model, tmp_path))
    assert source.inputs == (
        Port("x", np.dtype(np.float32), (2, 3)),
        Port("unused", np.dtype(np.int64), ("batch", None, None, None, 4)),
        Port("any_rank", np.dtype(np.bool_), None),
    )
    assert source.output_shapes == {"scaled": ("rows", 3)}


def test_initializers_listed_as_inputs_are_not_fed(tmp_path):
    model = affine_model()
    model.ir_version = 3
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    assert [port.name for port in open_model(save(model, tmp_path)).inputs] == ["x"]
    assert_is_affine(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "copy", [helper.make_tensor("w", TensorProto.FLOAT, [3], W.tolist()), numpy_helper.from_array(W, "w")]
)
def test_a_weight_may_be_repeated(copy, tmp_path):
    model = affine_model()
    model.graph.initializer.append(copy)
    assert_is_affine(save(model, tmp_path))
    model.graph.node.extend([node("Constant", "", "w", value=copy)] * 2)
    assert_is_affine(save(model, tmp_path))
    del model.graph.initializer[::2]
    assert_is_affine(save(model, tmp_path))


@pytest.mark.parametrize("other", [W + 1, W[np.newaxis], W.astype(np.float64)])
def test_copies_of_a_weight_must_agree(other, tmp_path):
    model = affine_model()
    model.graph.initializer.append(numpy_helper.from_array(other, "w"))
    with pytest.raises(CompileError, match="initializer 'w': it is defined twice, with different values"):
        open_model(save(model, tmp_path))


def test_nodes_carry_the_names_of_their_layers(tmp_path):
    graph = open_model(save(affine_model(), tmp_path)).build({"x": X.shape})
    assert graph.layers_of(graph.nodes) == ("scale", "Add y")


@pytest.mark.parametrize("name", ["MODEL.ONNX", "modèle 1.pb"])
def test_the_format_is_detected(name, tmp_path):
    assert_is_affine(save(affine_model(), tmp_path).rename(tmp_path / name))


def test_builds_share_their_weights(tmp_path):
    source = open_model(save(affine_model(), tmp_path))
    first, second = (
        [x.op.value for x in source.build({"x": shape}).nodes if isinstance(x.op, ops.Constant)]
        for shape in [(2, 3), (1, 3)]
    )
    assert [np.shares_memory(a, b) for a, b in zip(first, second, strict=True)] == [True, True]


def test_weights_in_typed_fields(tmp_path):
    model = affine_model()
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, [3], W.tolist()))
    assert_is_affine(save(model, tmp_path))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("is_initializer", [True, False])
def test_sparse_weights(indices, is_initializer, tmp_path):
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model = make_model([node("Add", "x w", "y")], {"x": X})
    if is_initializer:
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.append(node("Constant", "", "w", sparse_value=sparse))
    expected = X + np.float32([[0, 7, 0], [0, 0, 8]])
    assert_outputs_close(run_interpreter(save(model, tmp_path), {"x": X}), {"y": expected})


def test_external_weights_are_found_beside_the_model(tmp_path, monkeypatch):
    path = save_external(tmp_path / "folder")
    (tmp_path / "weights.data").write_bytes(bytes(99))
    monkeypatch.chdir(tmp_path)
    assert_is_affine(path.relative_to(tmp_path))


def test_external_weights_as_onnx_saves_them(tmp_path):
    onnx.save(affine_model(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert_is_affine(tmp_path / "model.onnx")


def test_external_weights_in_a_download_cache(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.data"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert_is_affine(tmp_path / "snapshot" / "model.onnx")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"location": "gone.data"}, "'gone.data': it is missing"),
        ({"location": ""}, "no location"),
        ({"location": "."}, "not a regular file"),
        ({"location": "../other.data"}, "outside the model's folder"),
        ({"location": "link.data"}, "outside the model's folder"),
        ({"location": "pointer.data"}, "Git LFS pointer"),
        ({"offset": 18}, "8 bytes at offset 18 do not fit in a file of 25"),
        ({"offset": -1}, "at offset -1 do not fit"),
        ({"offset": "soon"}, "damaged"),
        ({"length": 4}, "its length is 4 bytes"),
    ],
)
def test_bad_external_weights(changes, message, tmp_path):
    path = save_external(tmp_path / "folder", **changes)
    (tmp_path / "other.data").write_bytes(bytes(99))
    (path.parent / "link.data").symlink_to(tmp_path / "other.data")
    (path.parent / "pointer.data").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CompileError, match=f"initializer 'b'.*{message}"):
        run_interpreter(path, {"x": X})


def test_an_absolute_location_cannot_leave_the_folder(tmp_path):
    (tmp_path / "other.data").write_bytes(bytes(99))
    with pytest.raises(CompileError, match="outside the model's folder"):
        run_interpreter(save_external(tmp_path / "folder", location=tmp_path / "other.data"), {"x": X})


def test_a_cut_leaves_out_what_it_does_not_need(tmp_path):
    model = affine_model()
    model.graph.input.append(helper.make_tensor_value_info("text", TensorProto.STRING, [1]))
    model.graph.initializer.append(helper.make_tensor("words", TensorProto.STRING, [1], [b"a"]))
    model.graph.node.append(node("Mystery", "y text words", "z", domain="vendor"))
    model.graph.output[0].name = "z"
    path = save(model, tmp_path)
    assert [port.name for port in open_model(path, outputs=["scaled"]).inputs] == ["x"]
    expected = {"y": X * W + B, "scaled": X * W, "w": W, "x": X}
    assert_outputs_close(run_interpreter(path, {"x": X}, outputs=list(expected)), expected)


def test_an_unknown_cut_suggests_names(tmp_path):
    with pytest.raises(CompileError, match=r"no tensor named 'scale'.*did you mean 'scaled'"):
        open_model(save(affine_model(), tmp_path), outputs=["scale"])


def test_import_time_is_linear(tmp_path):
    def seconds(length):
        nodes = [node("Add", [f"t{step}", "w"], [f"t{step + 1}"]) for step in reversed(range(length))]
        path = save(make_model(nodes, {"t0": W}, [f"t{length}"], {"w": W}), tmp_path)
        start = time.process_time()
        assert len(open_model(path).build({"t0": W.shape}).nodes) == length + 2
        return time.process_time() - start

    assert seconds(20_000) < 30 * seconds(2_000)
