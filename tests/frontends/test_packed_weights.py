"""Weights that come in a few bits stay that small, and mean what onnxruntime or NumPy makes of them."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import nncompiler
from nncompiler import CompileError
from nncompiler.driver.stages import simplify
from nncompiler.frontends import open_model
from nncompiler.ir import ops
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.stored import is_weight, stored_bytes
from nncompiler.passes.magnitudes import estimate_peaks
from tests.compiled import compile_model, manifest, run_bundle
from tests.onnx_models import (
    assert_outputs_close,
    make_model,
    node,
    run_interpreter,
    run_onnx_reference,
    run_onnxruntime,
    save,
)

K, N = 256, 192
INT4, UINT4, FLOAT8 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn
_random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return _random.standard_normal(shape).astype(dtype)


def levels(dtype, *shape):
    if "float" in np.dtype(dtype).name:
        return normal(*shape, dtype=dtype)
    limits = ml_dtypes.iinfo(dtype)
    return _random.integers(limits.min, limits.max + 1, shape).astype(dtype)


X, IDS = {"x": normal(3, K)}, {"ids": np.int64([[5, -1, 0]])}


def model_of(nodes, feeds, weights, outputs="y", opset=21):
    model = make_model(nodes, feeds, outputs.split(), weights, opset=opset)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def contrib(*args, **attributes):
    return node(*args, domain="com.microsoft", **attributes)


def to_float(name, result):
    return node("Cast", name, result, to=TensorProto.FLOAT)


def dense(nodes, weights, reference=run_onnxruntime, opset=21):
    """The nodes make `w`."""
    return model_of([*nodes, node("MatMul", "x w", "y")], X, weights, opset=opset), X, reference


def dequantised(dtype, each, *, scale=np.float32, reference=run_onnxruntime, opset=21, **attributes):
    weights = {"q": levels(dtype, K, N), "s": normal(*each).astype(scale)}
    weights |= {} if "float" in np.dtype(dtype).name else {"z": levels(dtype, *each)}
    return dense([node("DequantizeLinear", list(weights), "w", **attributes)], weights, reference, opset)


def n_bits(name, x, result, k=K, n=N, bits=4, zeros="packed", dtype=np.float32):
    blocks = -(-k // 32)
    weights = {f"{name}q": levels(np.uint8, n, blocks, 4 * bits), f"{name}s": normal(n * blocks, dtype=dtype) / 2**bits}
    if zeros:
        packed = levels(np.uint8, n, -(-blocks * bits // 8))
        weights[f"{name}z"] = packed if zeros == "packed" else normal(n, blocks, dtype=dtype) + 7
    return contrib("MatMulNBits", [x, *weights], result, K=k, N=n, bits=bits, block_size=32), weights


def n_bits_case(k=K, dtype=np.float32, **how):
    product, weights = n_bits("", "x", "y", k, dtype=dtype, **how)
    feeds = {"x": normal(3, k, dtype=dtype)}
    return model_of([product], feeds, weights), feeds, run_onnxruntime


def gathered(table, blocks, zeros=None, **attributes):
    weights = {"q": table, "s": normal(*blocks)} | ({} if zeros is None else {"z": zeros})
    pick = contrib("GatherBlockQuantized", ["q", "ids", *list(weights)[1:]], "y", block_size=32, **attributes)
    return model_of([pick], IDS, weights), IDS, run_onnxruntime


def tied_blocks():
    head, weights = n_bits("", "rows", "y", zeros=None)
    weights |= {"s": weights["s"].reshape(N, -1), "shape": np.int64([N, -1])}
    rows = contrib("GatherBlockQuantized", "table ids s", "rows", block_size=32)
    return model_of([node("Reshape", "q shape", "table"), rows, head], IDS, weights), IDS, run_onnxruntime


def tied(first, weights):
    nodes = [node("Gather", "table ids", "rows"), node("Transpose", "table", "w"), node("MatMul", "rows w", "y")]
    return model_of([first, *nodes], IDS, weights), IDS, run_onnxruntime


def convolved(first, weights):
    feeds, norm = {"x": normal(1, 64, 6, 6)}, {name: abs(normal(64)) + 0.5 for name in "gbmv"}
    nodes = [first, node("Conv", "x w", "c", pads=[1] * 4), node("BatchNormalization", "c g b m v", "y")]
    return model_of(nodes, feeds, weights | norm), feeds, run_onnxruntime


BLOCKS = {"each": (K // 32, N), "axis": 0, "block_size": 32}
FLOATS = (np.float16, ml_dtypes.bfloat16, FLOAT8, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz)
KINDS = {
    **{f"n_bits {bits}": n_bits_case(bits=bits) for bits in (2, 4, 8)},
    "n_bits ragged": n_bits_case(k=K - 7, zeros=None),
    "n_bits float zeros": n_bits_case(zeros="float"),
    "n_bits half": n_bits_case(dtype=np.float16),
    **{f"blocks {dtype.__name__}": dequantised(dtype, **BLOCKS) for dtype in (INT4, UINT4, np.int8, np.uint8)},
    "blocks int2": dequantised(ml_dtypes.int2, **BLOCKS, reference=run_onnx_reference, opset=25),
    "blocks across": dequantised(INT4, (K, 4), axis=1, block_size=50),
    "blocks float4": dequantised(
        ml_dtypes.float4_e2m1fn,
        **BLOCKS,
        scale=ml_dtypes.bfloat16,
        output_dtype=TensorProto.FLOAT,
        reference=run_onnx_reference,
        opset=24,
    ),
    **{f"axis {dtype.__name__}": dequantised(dtype, [N]) for dtype in (INT4, np.int8, FLOAT8)},
    "tensor uint4": dequantised(UINT4, []),
    **{f"cast {dtype.__name__}": dense([to_float("q", "w")], {"q": levels(dtype, K, N)}) for dtype in FLOATS},
    "cast and scale": dense(
        [to_float("q", "f"), node("Sub", "f z", "d"), node("Mul", "s d", "w")],
        {"q": levels(np.int8, K, N), "z": np.rint(normal(N) * 9), "s": normal(N)},
    ),
    "cast and scale blocks": dense(
        [to_float("q", "f"), node("Reshape", "f cut", "b"), node("Div", "b s", "d"), node("Reshape", "d whole", "w")],
        {"q": levels(INT4, K, N), "s": normal(8, 1, N), "cut": np.int64([8, 32, N]), "whole": np.int64([K, N])},
        run_onnx_reference,
    ),
    "rows of bytes": gathered(levels(np.uint8, N, K // 2), (N, 8), levels(np.uint8, N, 4)),
    "rows of int4": gathered(levels(INT4, N, K), (N, 8), levels(INT4, N, 8)),
    "columns of uint4": gathered(levels(UINT4, K, N), (8, N), gather_axis=1, quantize_axis=0),
    "tied blocks": tied_blocks(),
    "tied int8": tied(node("DequantizeLinear", "q s", "table", axis=0), {"q": levels(np.int8, N, K), "s": normal(N)}),
    "tied bfloat16": tied(to_float("q", "table"), {"q": levels(ml_dtypes.bfloat16, N, K)}),
    "conv int8": convolved(
        node("DequantizeLinear", "q s", "w", axis=0), {"q": levels(np.int8, 64, 64, 3, 3), "s": normal(64)}
    ),
    "conv bfloat16": convolved(to_float("q", "w"), {"q": levels(ml_dtypes.bfloat16, 64, 64, 3, 3)}),
}
RUN = ("n_bits half", "blocks float4", "rows of int4", "tied bfloat16")


def simplified(model, folder, fuse=True):
    source = open_model(save(model, folder))
    return simplify(source.build({port.name: port.shape for port in source.inputs}), fuse=fuse)


def of_kind(graph, kind):
    return [x for x in graph.nodes if isinstance(x.op, kind)]


def weights_bytes(bundle):
    return (bundle / "weights.bin").stat().st_size


@pytest.mark.parametrize("name", KINDS)
def test_weights_stay_as_small_as_they_came(name, tmp_path):
    model, feeds, reference = KINDS[name]
    expected, tolerance = reference(model, feeds), 2e-3 if "half" in name else 1e-5
    assert_outputs_close(interpret(simplified(model, tmp_path), feeds), expected, tolerance=tolerance)
    bundle = compile_model(model, tmp_path)
    assert weights_bytes(bundle) <= 1.25 * model.ByteSize()
    if name in RUN:
        assert_outputs_close(run_bundle(bundle, feeds), expected, tolerance=tolerance)


@pytest.mark.parametrize("name", ["tied blocks", "tied bfloat16", "blocks int4"])
def test_saved_ir_is_small_and_reads_back(name, tmp_path):
    model, feeds, reference = KINDS[name]
    folder = compile_model(model, tmp_path, emit="ir")
    assert json.loads((folder / "graph.json").read_text())["format_version"] == 2
    assert (folder / "weights.safetensors").stat().st_size <= 1.25 * model.ByteSize()
    assert_outputs_close(run_interpreter(folder, feeds), reference(model, feeds))


def test_saved_ir_that_only_quantises_is_version_2(tmp_path):
    model = model_of([node("QuantizeLinear", "x s", "y")], X, {"s": np.float32(0.1)})
    folder = compile_model(model, tmp_path, emit="ir")
    assert json.loads((folder / "graph.json").read_text())["format_version"] == 2
    assert_outputs_close(run_interpreter(folder, X), run_onnxruntime(model, X))


def test_batch_norm_goes_into_the_scales_that_there_are(tmp_path):
    for name, multiplies in ("conv int8", 0), ("conv bfloat16", 1):
        graph = simplified(KINDS[name][0], tmp_path)
        assert sum(x.op == ops.Elementwise("mul") for x in graph.nodes) == multiplies


def test_other_constant_work_is_done_once_and_small_operands_are_decoded(tmp_path):
    weights = {"q": levels(INT4, K, N), "s": normal(N), "b": levels(np.int8, 1, N), "t": np.float32(0.1)}
    nodes = [
        node("DequantizeLinear", "q s", "w"),
        node("DequantizeLinear", "b t", "bias"),
        node("ReduceL2", "w axes", "norms"),
        node("MatMul", "x w", "p"),
        node("Div", "p norms", "unit"),
        node("Add", "unit bias", "y"),
    ]
    model = model_of(nodes, X, weights | {"axes": np.int64([0])})
    graph = simplified(model, tmp_path)
    assert len(of_kind(graph, ops.Decode)) == 1
    assert not of_kind(graph, ops.Reduce)
    assert_outputs_close(interpret(graph, X), run_onnxruntime(model, X))


@pytest.mark.parametrize(("axis", "count"), [(1, 1), (0, 2)])
def test_weights_are_joined_unless_their_scales_would_multiply(axis, count, tmp_path):
    parts = {f"q{at}": levels(INT4, K // 2, N) if axis == 0 else levels(INT4, K, N) for at in range(2)}
    nodes = [node("DequantizeLinear", f"q{at} s{at}", f"w{at}") for at in range(2)]
    model, *_ = dense([*nodes, node("Concat", "w0 w1", "w", axis=axis)], parts | {"s0": normal(N), "s1": normal(N)})
    graph = simplified(model, tmp_path)
    assert len(of_kind(graph, ops.Decode)) == count
    assert stored_bytes(graph.outputs["y"].inputs[1]) <= 1.25 * model.ByteSize()
    assert_outputs_close(interpret(graph, X), run_onnxruntime(model, X))


def test_siblings_of_one_kind_are_one_product(tmp_path):
    nodes, weights = [], {}
    for name, n, how in ("a", 64, {}), ("b", 24, {"zeros": None}), ("c", 40, {}), ("d", 16, {"bits": 8}):
        product, own = n_bits(name, "x", f"{name}p", n=n, **how)
        nodes += [product, node("Transpose", f"{name}p", name)]
        weights |= own
    model = model_of(nodes, X, weights, "a b c d")
    graph = simplified(model, tmp_path)
    assert sorted(x.shape[-1] for x in of_kind(graph, ops.MatMul)) == [16, 128]
    assert_outputs_close(interpret(graph, X), run_onnxruntime(model, X))


@pytest.mark.parametrize("axis", [0, 1])
def test_only_the_slice_that_is_read_is_computed(axis, tmp_path):
    product, weights = n_bits("", "x", "p")
    model = model_of([product, node("Gather", "p one", "y", axis=axis)], X, weights | {"one": np.int64([1])})
    graph = simplified(model, tmp_path)
    (product,) = of_kind(graph, ops.MatMul)
    assert product.shape[axis] == 1
    assert is_weight(product.inputs[1])
    assert_outputs_close(interpret(graph, X), run_onnxruntime(model, X))


def test_weights_on_the_left_are_multiplied_where_they_lie(tmp_path):
    feeds = {"x": normal(2, K, 3)}
    model = model_of([to_float("q", "w"), node("MatMul", "w x", "y")], feeds, {"q": levels(FLOAT8, N, K)})
    graph = simplified(model, tmp_path)
    assert [is_weight(x.inputs[1]) for x in of_kind(graph, ops.MatMul)] == [True]
    assert_outputs_close(interpret(graph, feeds), run_onnxruntime(model, feeds))


def test_weights_that_are_stretched_to_the_batch_follow_it(tmp_path):
    nodes = [to_float("q", "w"), node("Shape", "x", "shape"), node("Expand", "w shape", "e"), node("Add", "x e", "y")]
    feeds = {"x": normal(3, 4, K)}
    model = make_model(nodes, feeds, weights={"q": levels(np.float16, 1, 4, K)}, batch="n")
    assert_outputs_close(run_bundle(compile_model(model, tmp_path, batch=2), feeds), run_onnxruntime(model, feeds))


def test_a_loop_decodes_only_the_row_of_each_trip(tmp_path):
    kinds = {"step": (TensorProto.INT64, []), "on": (TensorProto.BOOL, []), "a": (TensorProto.FLOAT, [3, N])}
    steps = [node("Gather", "w step", "row"), node("Add", "a row", "b"), node("Identity", "on", "still")]
    inputs = [helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items()]
    body = helper.make_graph(steps, "body", inputs, [helper.make_empty_tensor_value_info(y) for y in ("still", "b")])
    weights, feeds = {"q": levels(FLOAT8, K, N), "n": np.int64(K), "yes": np.array(True)}, {"x": normal(3, N)}
    model = model_of([to_float("q", "w"), node("Loop", "n yes x", "y", body=body)], feeds, weights)
    bundle = compile_model(model, tmp_path)
    assert sum(manifest(bundle)["plans"][0]["arenas"]) < K * N
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


def test_nothing_holds_every_weight_decoded(tmp_path):
    """Weights on the left are reached before the layers that lead to their products."""
    layers, feeds = 24, {"x0": normal(K, 1)}
    nodes = [to_float(f"q{at}", f"w{at}") for at in range(layers)]
    nodes += [node("MatMul", f"w{at} x{at}", f"x{at + 1}") for at in range(layers)]
    weights = {f"q{at}": (normal(K, K) / 16).astype(FLOAT8) for at in range(layers)}
    graph = simplified(model_of(nodes, feeds, weights, f"x{layers}"), tmp_path, fuse=False)
    for work, tensors in (lambda: interpret(graph, feeds), 8), (lambda: estimate_peaks(graph), 2):
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < tensors * 4 * K * K


def changed(name, weights=(), **attributes):
    """One of the kinds, with other weights, or with other attributes on its first node."""
    model = KINDS[name][0]
    model = type(model).FromString(model.SerializeToString())
    first = model.graph.node[0]
    first.name = "culprit"
    kept = [x for x in first.attribute if x.name not in attributes]
    del first.attribute[:]
    first.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in attributes.items())])
    for new in make_model([], {}, weights=dict(weights)).graph.initializer:
        next(x for x in model.graph.initializer if x.name == new.name).CopyFrom(new)
    return model


def with_one(value, *shape):
    array = normal(*shape)
    array.flat[5] = value
    return array


@pytest.mark.parametrize(
    ("name", "weights", "attributes", "message"),
    [
        *(("n_bits 4", {}, {"block_size": size}, f"power of two of at least 16, not {size}") for size in (0, -32, 24)),
        ("n_bits 4", {}, {"block_size": 64}, "packed zero points must be 192x2 for such blocks, not 192x4"),
        ("n_bits 4", {}, {"block_size": 1 << 40}, "packed weights must be"),
        ("n_bits 4", {}, {"bits": 3}, "2, 4 or 8 bits, not 3"),
        ("n_bits 4", {}, {"N": 0}, "must be positive"),
        ("n_bits 4", {}, {"K": 512}, "packed weights must be 192x256"),
        ("n_bits 4", {"s": with_one(np.nan, N, 8)}, {}, "scale of nan"),
        ("n_bits 4", {"s": normal(N, 7)}, {}, "scales must be 192x8 for such blocks, not 192x7"),
        ("n_bits 4", {"s": normal(8, N)}, {}, "scales must be 192x8 for such blocks, not 8x192"),
        ("n_bits 4", {"s": levels(np.int32, N, 8)}, {}, "scale must be floating point"),
        ("n_bits 4", {"z": levels(np.uint8, N, 8)}, {}, "packed zero points must be 192x4"),
        ("n_bits 4", {"z": levels(np.int32, N, 4)}, {}, "packed into uint8, not int32"),
        ("n_bits 4", {"z": with_one(np.inf, N, 8)}, {}, "zero point of inf"),
        ("n_bits 4", {"q": levels(np.int8, N, 8, 16)}, {}, "must be uint8, not int8"),
        ("blocks int4", {}, {"block_size": -1}, "block size cannot be -1"),
        ("blocks int4", {}, {"block_size": 0}, "8x192 does not fit axis 0"),
        ("blocks int4", {}, {"block_size": 64}, "8x192 does not fit 256x192 in blocks of 64"),
        ("blocks int4", {"s": with_one(-np.inf, 8, N)}, {}, "scale of -inf"),
        ("blocks int4", {"z": levels(UINT4, 8, N)}, {}, "zero point is not of type int4"),
        ("blocks int4", {"z": levels(INT4, 4, N)}, {}, "4x192 does not fit"),
        ("blocks int8", {"z": levels(np.uint8, 8, N)}, {}, "zero point of type uint8 does not fit int8"),
        ("rows of bytes", {}, {"block_size": 0}, "power of two"),
        ("rows of bytes", {"z": levels(np.uint8, N, 8)}, {}, "packed zero points must be 192x4"),
        ("rows of bytes", {"q": levels(np.int8, N, K)}, {}, "must be uint8, not int8"),
        ("rows of int4", {}, {"block_size": 128}, "192x8 does not fit 192x256 in blocks of 128"),
        ("rows of int4", {}, {"bits": 8}, "table of 8 bits cannot be of type int4"),
        ("rows of int4", {"z": levels(np.uint8, N, 4)}, {}, "zero point is not of type int4"),
        ("rows of int4", {"s": with_one(np.nan, N, 8)}, {}, "scale of nan"),
    ],
)
def test_refusal(name, weights, attributes, message, tmp_path):
    with pytest.raises(CompileError, match=f"culprit.*{message}"):
        nncompiler.compile(save(changed(name, weights, **attributes), tmp_path), tmp_path / "bundle")


def test_a_scale_of_zero_is_a_block_of_zeros(tmp_path):
    model, (_, feeds, _) = changed("n_bits 4", {"s": with_one(0, N, 8)}), KINDS["n_bits 4"]
    assert_outputs_close(run_interpreter(save(model, tmp_path), feeds), run_onnxruntime(model, feeds))
