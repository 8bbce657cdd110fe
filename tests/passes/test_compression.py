"""--quantize: which weights it encodes, how well, and what it says of that."""

import re

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import nncompiler
from nncompiler import CompileError
from nncompiler.cli.nncompile import main
from nncompiler.driver.check.losses import measure_loss
from nncompiler.frontends import open_model
from nncompiler.ir import ops
from nncompiler.ir.decoder import PAST, TOKENS
from nncompiler.ir.interpreter import interpret, static_value
from nncompiler.passes.compression import Compressor
from tests.compiled import compile_model, run_bundle
from tests.language.models import write_llama
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime, save

ERRORS = {"q8": 6e-3, "q4": 9e-2}  # Of normal weights.
_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def relative(actual, expected):
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def compressed(model, folder, format="q4"):
    source, compressor = open_model(save(model, folder)), Compressor(format)
    graph = compressor(source.build({port.name: port.shape for port in source.inputs}))
    return graph, compressor.loss(graph), [x for x in graph.nodes if isinstance(x.op, ops.Decode)]


def dense(w):
    feeds = {"x": normal(4, len(w)).astype(w.dtype)}
    return make_model([node("MatMul", "x w", "y", name="dense")], feeds, weights={"w": w}), feeds


@pytest.mark.parametrize(("format", "half"), [("q8", 128), ("q4", 8)])
def test_scales_err_less_than_the_plain_choice_and_the_error_is_reported(format, half, tmp_path):
    w = normal(128, 96)
    w[:32, 0] = 0
    graph, loss, (decode,) = compressed(dense(w)[0], tmp_path, format)
    assert (decode.op.block, decode.inputs[1].dtype) == ((1, 32), np.float16)
    error = relative(static_value(graph.outputs["y"].inputs[1]), w)
    blocks = w.reshape(4, 32, 96)
    steps = np.maximum(abs(blocks).max(1, keepdims=True), 1e-9) / (half - 1)
    assert error < 0.96 * relative(np.rint(blocks / steps) * steps, blocks)
    assert (loss.weights, loss.worst) == (pytest.approx(error, 1e-3), ("layer 'dense'", pytest.approx(error, 1e-3)))


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e-3, 1e7, 1e30])
@pytest.mark.parametrize("format", ERRORS)
def test_weights_of_any_size_keep_their_accuracy(format, size, tmp_path):
    w = normal(72, 64) * np.float32(size)
    graph, *_ = compressed(dense(w)[0], tmp_path, format)
    assert relative(static_value(graph.outputs["y"].inputs[1]), w) < ERRORS[format]


IMAGE, IDS = {"x": normal(1, 48, 5, 5)}, {"x": np.int64([[3, 1, 60]])}
WIDEN = node("Cast", "w", "f", to=TensorProto.FLOAT)
ENCODED = {
    "conv": ([node("Conv", "x w", "y")], IMAGE, normal(16, 48, 3, 3)),
    "transposed conv": ([node("ConvTranspose", "x w", "y")], IMAGE, normal(48, 16, 3, 3)),
    "gemm": ([node("Gemm", "x w", "y", transB=1)], {"x": normal(3, 70)}, normal(64, 70)),
    "left": ([node("MatMul", "w x", "y")], {"x": normal(70, 3)}, normal(64, 70)),
    "batched": ([node("MatMul", "x w", "y")], {"x": normal(2, 3, 64)}, normal(2, 64, 40)),
    "half": ([node("MatMul", "x w", "y")], {"x": normal(3, 64).astype("f2")}, normal(64, 64).astype("f2")),
    "bfloat16": ([WIDEN, node("MatMul", "x f", "y")], {"x": normal(3, 64)}, normal(64, 64).astype(ml_dtypes.bfloat16)),
    "embedding": ([node("Gather", "w x", "y")], IDS, normal(64, 64)),
}
LEFT_ALONE = {
    "small": ([node("MatMul", "x w", "y")], {"x": normal(3, 32)}, normal(32, 32)),
    "depthwise": ([node("Conv", "x w", "y", group=48)], IMAGE, normal(192, 1, 5, 5)),
    "mask": ([node("Gather", "w x", "y")], IDS, np.triu(np.full((64, 64), -np.inf, np.float32))),
    "rotary": ([node("Gather", "w x", "r"), node("Mul", "q r", "y")], IDS | {"q": normal(64)}, normal(64, 64)),
    "int8": ([WIDEN, node("MatMul", "x f", "y")], {"x": normal(3, 64)}, normal(64, 64).astype(np.int8)),
}


@pytest.mark.parametrize("name", [*ENCODED, *LEFT_ALONE])
def test_which_weights_are_encoded(name, tmp_path):
    nodes, feeds, w = (ENCODED | LEFT_ALONE)[name]
    model = make_model(nodes, feeds, weights={"w": w})
    graph, loss, _ = compressed(model, tmp_path, "q8")
    assert loss.tensors == (name in ENCODED)
    assert_outputs_close(
        interpret(graph, feeds), run_onnxruntime(model, feeds), tolerance=1e-2 if loss.tensors else 1e-6
    )


def tied():
    """As exporters write it, with a transposed copy for the head."""
    table = normal(512, 128)
    nodes = [node("Gather", "table x", "rows", name="embed"), node("MatMul", "rows head", "y")]
    return make_model(nodes, IDS, weights={"table": table, "head": table.T.copy()}, batch="n")


@pytest.mark.parametrize(("format", "bits"), [("q8", 8.5), ("q4", 4.5)])
def test_tied_weights_are_stored_once_for_every_plan(format, bits, tmp_path):
    bundle = compile_model(tied(), tmp_path, quantize=format, batch=[1, 16])
    assert (bundle / "weights.bin").stat().st_size <= 512 * 128 * bits / 8 + 1024


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_language_model_is_encoded_as_it_is_read(is_kept, tmp_path, monkeypatch):
    monkeypatch.setattr("nncompiler.passes.compression._CHUNK", 20)
    monkeypatch.setattr("nncompiler.passes.compression._MOST_KEPT", 1 << 30 if is_kept else 50_000)
    folder, compressor = write_llama(tmp_path, dtype=ml_dtypes.bfloat16), Compressor("q8")
    plain, source = open_model(folder), open_model(folder, encode=compressor.matrix)
    shapes = {port.name: [{TOKENS: 3, PAST: 2}.get(n, n) for n in port.shape] for port in source.inputs}
    graph = source.build(shapes)
    actual, expected = (static_value(each.weights.layers[1].down.matrix) for each in (source, plain))
    assert source.weights.embeddings.matrix.op.code == "int8"
    assert 0 < relative(actual, expected) < ERRORS["q8"]
    loss = measure_loss(graph, compressor)
    assert (loss.tensors, loss.weights) == (10, pytest.approx(relative(actual, expected), 0.1))
    assert 0 < loss.output[1] < 0.05 if is_kept else loss.output is None


def test_the_summary_gives_the_errors_and_the_check_passes(tmp_path, capsys):
    model, bundle = tied(), tmp_path / "bundle"
    assert main([str(save(model, tmp_path)), "-o", str(bundle), "--quantize", "q4", "--batch", "1", "--check"]) == 0
    printed = capsys.readouterr()
    text = " ".join((printed.out + printed.err).split())
    weights = re.search(r"Quantised 1 weight\(s\) to q4: relative error (\S+); at worst \S+ in layer 'embed'", text)
    outputs = re.search(r"seeded input: at worst (\S+), in 'y'", text)
    error = relative(run_bundle(bundle, IDS)["y"], run_onnxruntime(model, IDS)["y"])
    assert 0.07 < float(weights[1]) < ERRORS["q4"]
    assert float(outputs[1]) == pytest.approx(error, rel=0.3)
    assert "Check passed" in text


@pytest.mark.parametrize("value", ["q5", "", True, 4, ["q4"]])
def test_an_unknown_format_is_refused(value, tmp_path):
    with pytest.raises(CompileError, match="quantize must be one of q8, q4, not"):
        nncompiler.compile(tmp_path / "model.onnx", tmp_path / "bundle", quantize=value)
