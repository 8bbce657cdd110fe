"""Saved IR with ranges and state, as a model."""

import numpy as np
import pytest

import nncompiler
from nncompiler import CompileError
from nncompiler.ir import TensorType, build
from nncompiler.ir.saving import save_graph
from nncompiler.ir.types import INT32
from tests.compiled import manifest
from tests.onnx_models import assert_close, make_model, node, run_onnxruntime, save

RANGES = {"seq": range(2, 9, 2), "past": range(13)}


def decoder():
    """Its mask follows from the two lengths."""
    nodes = [
        node("Concat", "cache x", "present", axis=1),
        node("Mul", "present mask", "kept"),
        node("Tanh", "kept", "y"),
    ]
    model = make_model(nodes, feeds(1, 1, 1), ["y", "present"], batch="rows")
    for value, name in zip(model.graph.input, ("seq", "past", "total"), strict=True):
        value.type.tensor_type.shape.dim[1].dim_param = name
    return model


def feeds(rows, seq, past):
    random = np.random.default_rng([rows, seq, past])
    lengths = {"x": seq, "cache": past, "mask": past + seq}
    return {name: random.standard_normal((rows, length), np.float32) for name, length in lengths.items()}


def emitted(model, folder, **options):
    nncompiler.compile(save(model, folder), folder / "ir", emit="ir", **options)
    return folder / "ir"


def loaded(ir, folder, **options):
    nncompiler.compile(ir, folder / "bundle", **options)
    return nncompiler.load(folder / "bundle")


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    return emitted(decoder(), tmp_path_factory.mktemp("ranged"), dim=RANGES, batch=range(1, 5))


@pytest.mark.parametrize(
    ("options", "served", "refused"),
    [
        ({}, [(1, 2, 0), (4, 8, 12), (3, 4, 1)], (1, 3, 0)),
        ({"dim": {"seq": range(4, 9, 4)}, "batch": range(1, 3)}, [(1, 4, 0), (2, 8, 12)], (1, 6, 0)),
        ({"dim": {"seq": [2, 6], "past": 3}, "batch": [1, 2]}, [(1, 2, 3), (2, 6, 3)], (1, 2, 4)),
        ({"shape": {"x": [2, 4]}}, [(2, 4, 0), (2, 4, 7)], (2, 2, 0)),
    ],
)
def test_ranges_are_kept_narrowed_or_fixed(ranged, options, served, refused, tmp_path):
    with loaded(ranged, tmp_path, **options) as model:
        for given in (feeds(*sizes) for sizes in served):
            assert_close(model.run(given)["y"], run_onnxruntime(decoder(), given)["y"])
        with pytest.raises(nncompiler.InputError):
            model.run(feeds(*refused))


def test_dimensions_keep_their_names_and_flags(ranged, tmp_path):
    with loaded(ranged, tmp_path) as model:
        assert [spec.shape for spec in model.inputs[:2]] == [("rows", "seq"), ("rows", "past")]
    dims = manifest(tmp_path / "bundle")["plans"][0]["dims"]
    assert {x["name"]: x["flag"] for x in dims} == {"rows": "--batch", "seq": "--dim seq", "past": "--dim past"}


def test_a_wide_range_of_rows_may_become_a_list_of_batches(tmp_path):
    x = np.arange(15, dtype=np.float32).reshape(5, 3)
    ir = emitted(make_model([node("Neg", "x", "y")], {"x": x}, batch="rows"), tmp_path, dim={"rows": range(1, 1000)})
    with loaded(ir, tmp_path, batch=[1, 4]) as model:
        assert_close(model(x), -x)


def test_emitting_again_changes_nothing(ranged, tmp_path):
    nncompiler.compile(ranged, tmp_path, emit="ir")
    assert (tmp_path / "graph.json").read_text() == (ranged / "graph.json").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": {"seq": 10}}, "serves seq only in 2..8:2"),
        ({"dim": {"seq": 3}}, "serves seq only in 2..8:2"),
        ({"dim": {"seq": range(2, 5)}}, "serves seq only in 2..8:2"),
        ({"batch": range(1, 6)}, "serves rows only in 1..4"),
        ({"shape": {"mask": [1, 5]}}, "fixes input 'mask'"),
    ],
)
def test_a_range_cannot_grow(ranged, options, message, tmp_path):
    with pytest.raises(CompileError, match=message):
        nncompiler.compile(ranged, tmp_path, emit="ir", **options)


def test_a_bound_cannot_change(tmp_path):
    builder = build.GraphBuilder()
    count = build.measure(builder.input("n", TensorType(INT32, ())), "n", 0, 9, "--bound")
    save_graph(builder.finish({"y": build.positions(count)}), tmp_path)
    with loaded(tmp_path, tmp_path, bound=9) as model:
        assert model(np.array(4, np.int32)).tolist() == [0, 1, 2, 3]
    with pytest.raises(CompileError, match="fixes --bound at 9"):
        loaded(tmp_path, tmp_path, bound=10)


@pytest.mark.parametrize("outputs", [None, ["y"]])
def test_state_is_kept(outputs, tmp_path):
    ir, whole = emitted(decoder(), tmp_path, dim=RANGES, batch=1, state={"present": "cache"}), feeds(1, 4, 2)
    with loaded(ir, tmp_path, outputs=outputs) as model:
        state = model.new_state()
        model(whole["cache"], whole["mask"][:, :2], state=state)
        assert_close(model(whole["x"], whole["mask"], state=state), run_onnxruntime(decoder(), whole)["y"])


def test_random_numbers_are_kept_and_a_cut_drops_their_key(tmp_path):
    x = np.ones(9, np.float32)
    model = make_model([node("RandomUniformLike", "x", "y"), node("Neg", "x", "z")], {"x": x}, ["y", "z"])
    ir = emitted(model, tmp_path)
    with loaded(tmp_path / "model.onnx", tmp_path) as direct:
        expected, _ = direct(x, state=direct.new_state(seed=5))
    with loaded(ir, tmp_path, outputs=["y"]) as cut:
        np.testing.assert_array_equal(cut(x, state=cut.new_state(seed=5)), expected)
    loaded(ir, tmp_path, outputs=["z"]).close()
    assert not manifest(tmp_path / "bundle").get("state")
