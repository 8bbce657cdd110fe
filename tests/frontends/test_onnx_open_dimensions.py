"""Models whose open dimensions are easily misread."""

import pytest

from nncompiler import CompileError
from tests.compiled import compile_model, run_bundle
from tests.frontends.formats import rand
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime


def feeds_of(rows):
    return {"x": rand(rows, 3, 5), "other": rand(rows, 1, 1)}


def with_one_name(name):
    model = make_model([node("Add", "x other", "y")], feeds_of(2), batch=name)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = name
    return model


@pytest.mark.parametrize("name", ["None", "?", "n"])
def test_one_name_for_every_open_dimension(name, tmp_path):
    model = with_one_name(name)
    bundle = compile_model(model, tmp_path, shape={"x": (2, 3, 5)})
    for feeds in map(feeds_of, (2, 3)):
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_a_name_that_dim_binds_has_one_size(tmp_path):
    with pytest.raises(CompileError, match="--shape makes dimension 'n' both 2 and 5"):
        compile_model(with_one_name("n"), tmp_path, shape={"x": (2, 3, 5)}, dim={"n": [2]})


def test_an_affine_grid_serves_any_batch_size(tmp_path):
    def feeds_of(rows):
        return {"image": rand(rows, 2, 4, 5), "theta": rand(rows, 2, 3)}

    nodes = [node("Shape", "image", "size"), node("AffineGrid", "theta size", "y")]
    model = make_model(nodes, feeds_of(1), opset=20, batch="n")
    bundle = compile_model(model, tmp_path, batch=[1])
    for feeds in map(feeds_of, (1, 3)):
        assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))
