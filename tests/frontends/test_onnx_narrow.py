"""Weights of the types that no kernel computes in: bfloat16, and floats and integers of a few bits."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from nncompiler import CompileError
from nncompiler.frontends.onnx.values import WIDER
from tests.compiled import compile_model, run_bundle
from tests.frontends.formats import rand
from tests.onnx_models import (
    assert_outputs_close,
    make_model,
    node,
    run_interpreter,
    run_onnx_reference,
    run_onnxruntime,
    save,
)

BFLOAT16, FLOAT8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
FLOAT8_KINDS = [FLOAT8, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]
W, SCALES = rand(4, 6), abs(rand(4, 3)) + 0.1


def to_float(name, result="y"):
    return node("Cast", name, result, to=TensorProto.FLOAT)


def every_value(dtype):
    """And one more, so that the last byte of a packed type is not full."""
    bits = (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
    return (np.arange(2**bits + 1) % 2**bits).astype(f"u{dtype.itemsize}").view(dtype)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_every_value_is_read_exactly_wherever_it_is_stored(dtype, tmp_path):
    values = every_value(dtype)
    model = make_model([to_float("w")], {}, weights={"w": values}, opset=onnx.defs.onnx_opset_version())
    results = [run_interpreter(save(model, tmp_path), {})]
    model.graph.node.insert(0, node("Constant", "", "w", value=model.graph.initializer.pop()))
    results.append(run_interpreter(save(model, tmp_path), {}))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert model.graph.node[0].attribute[0].t.external_data
    results.append(run_interpreter(tmp_path / "model.onnx", {}))
    for result in results:
        np.testing.assert_array_equal(result["y"], values.astype(np.float32), strict=True)


@pytest.mark.parametrize("code", [TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ])
def test_weights_in_typed_fields(code, tmp_path):
    model = make_model([to_float("w")], {}, opset=21)
    model.graph.initializer.append(helper.make_tensor("w", code, W.shape, W.ravel().tolist()))
    assert_outputs_close(run_interpreter(save(model, tmp_path), {}), run_onnxruntime(model, {}), tolerance=0)


@pytest.mark.parametrize("dtype", FLOAT8_KINDS)
@pytest.mark.parametrize(("scale", "axis"), [(np.float32(0.3), 1), (SCALES[:, 0], 0), (np.float16(0.3), 1)])
def test_dequantised_float8(dtype, scale, axis, tmp_path):
    weights = {"w": W.astype(dtype), "scale": scale, "zero": np.zeros(scale.shape, dtype)}
    model = make_model([node("DequantizeLinear", "w scale zero", "y", axis=axis)], {}, weights=weights, opset=19)
    assert_outputs_close(run_interpreter(save(model, tmp_path), {}), run_onnxruntime(model, {}), tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "attributes"),
    [
        (FLOAT8, BFLOAT16, {}),
        (np.int8, BFLOAT16, {}),
        (ml_dtypes.int4, BFLOAT16, {"output_dtype": TensorProto.FLOAT}),
        (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, {"output_dtype": TensorProto.FLOAT}),
        (FLOAT8, np.float32, {"output_dtype": TensorProto.BFLOAT16}),
    ],
)
def test_blocks_with_narrow_scales_or_results(dtype, scale_dtype, attributes, tmp_path):
    weights = {"w": (W * 2).astype(dtype), "scale": SCALES.astype(scale_dtype)}
    nodes = [node("DequantizeLinear", "w scale", "d", block_size=2, **attributes), to_float("d")]
    model = make_model(nodes, {}, weights=weights, opset=24)
    assert_outputs_close(run_interpreter(save(model, tmp_path), {}), run_onnx_reference(model, {}), tolerance=0)


def test_a_weight_may_be_moved_before_it_is_cast_at_any_batch_size(tmp_path):
    nodes = [
        node("Gather", "table ids", "rows"),
        to_float("rows", "embedded"),
        node("Slice", "table zero two", "head"),
        node("Concat", "table head", "joined", axis=0),
        node("Transpose", "joined", "turned"),
        node("CastLike", "turned embedded", "w"),
        node("MatMul", "embedded w", "y"),
    ]
    feeds, weights = {"ids": np.int64([3, 0, 1])}, {"zero": np.int64([0]), "two": np.int64([2])}
    model = make_model(nodes, feeds, weights={"table": W.astype(BFLOAT16), **weights}, batch="n")
    bundle = compile_model(model, tmp_path, batch=[2])
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (node("Add", "w w", "y"), "its input 'w' cannot be of type bfloat16"),
        (node("CastLike", "x w", "y"), "its input 'w' cannot be of type bfloat16"),
        (node("Concat", "w x", "y", axis=0), "its inputs have different types"),
        (node("Transpose", "w", "y"), "output 'y': .* this is of type bfloat16"),
        (node("DequantizeLinear", "small half half", "y"), "its zero point is not of type float8_e4m3fn"),
        (node("DequantizeLinear", "octets half", "y"), "only weights can be dequantised to bfloat16"),
        (node("ConstantOfShape", "shape", "y", value=numpy_helper.from_array(np.ones(1, BFLOAT16))), "type bfloat16"),
    ],
)
def test_nothing_is_computed_in_a_narrow_type(last, message, tmp_path):
    feeds = {"x": W, "octets": W.astype(np.int8)}
    weights = {"w": W.astype(BFLOAT16), "small": W.astype(FLOAT8), "half": np.array(0.5, BFLOAT16), "shape": [2]}
    with pytest.raises(CompileError, match=message):
        run_interpreter(save(make_model([last], feeds, weights=weights, opset=21), tmp_path), feeds)
