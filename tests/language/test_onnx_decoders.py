"""Exported decoders with --context, against onnxruntime."""

import json
from itertools import accumulate

import numpy as np
import pytest
from onnx import TensorProto, helper

import nncompiler
from nncompiler.frontends import open_model
from nncompiler.frontends.source import Generates
from nncompiler.ir import CompileError, ops
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.sizes import dimension
from nncompiler.ir.verifier import verify
from tests.language.exports import (
    GENAI_CONFIG,
    HEAD,
    LLAMA,
    LONGEST,
    genai_model,
    merged,
    optimum_model,
    reference_logits,
    without_mask,
    write_export,
)
from tests.onnx_models import assert_close

CALLS = (9, 1, 1, 12, 1)  # The tokens in each.
IDS = np.random.default_rng(1).integers(LLAMA.vocabulary, size=sum(CALLS))
RANGES = {"tokens": range(1, 17), "past": range(32)}


def opened(model, folder):
    return open_model(write_export(model, folder, genai_config=GENAI_CONFIG), context=32)


def live_graph(source):
    extents = {name: dimension(name, values, "").extent for name, values in RANGES.items()}
    graph = source.build({port.name: tuple(extents.get(n, n) for n in port.shape) for port in source.inputs})
    verify(graph)
    return graph


def interpreter(graph):
    cache = {name: np.zeros((1, LLAMA.kv_heads, 0, HEAD), np.float32) for name in graph.inputs if name != "input_ids"}

    def call(ids):
        results = interpret(graph, {"input_ids": ids, **cache})
        cache.update({name: results[name.replace("past", "present")] for name in cache})
        return results["logits"]

    return call


def assert_same_logits(call, model, tolerance=1e-5):
    expected = reference_logits(model, IDS)
    for count, end in zip(CALLS, accumulate(CALLS), strict=True):
        assert_close(call(IDS[None, end - count : end]), expected[None, end - 1], tolerance=tolerance)


def bands(graph):
    return [node.op.window for node in graph.nodes if isinstance(node.op, ops.Band)]


# The model, its equal that onnxruntime runs on a CPU, the window, and the tolerance.
STYLES = {
    "optimum": (optimum_model, None, 0, 1e-5),
    "merged": (lambda: merged(optimum_model()), optimum_model, 0, 1e-5),
    "merged, traced for one token": (lambda: merged(without_mask(optimum_model())), optimum_model, 0, 1e-5),
    "genai": (genai_model, None, 0, 1e-5),
    "half": (lambda: genai_model(dtype=np.float16), None, 0, 5e-3),
    "4 bits": (lambda: genai_model(is_packed=True), None, 0, 1e-5),
    "4 bits and half": (lambda: genai_model(is_packed=True, dtype=np.float16), None, 0, 5e-3),
    "rotary apart": (lambda: genai_model(do_rotary=False), None, 0, 1e-5),
    "interleaved and capped": (lambda: genai_model(rotary_interleaved=1, softcap=2.0), None, 0, 1e-5),
    "norms": (lambda: genai_model(norms="inside"), lambda: genai_model(norms="apart"), 0, 1e-5),
    "two tables of angles": (lambda: genai_model(switch=40), None, 0, 1e-5),
    "window": (lambda: genai_model(local_window_size=5), None, 5, 1e-5),
    "sliding cache": (
        lambda: genai_model(local_window_size=5, sliding_window_cache=1),
        lambda: genai_model(local_window_size=5),
        5,
        1e-5,
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_an_export_becomes_the_graph_of_a_language_model(style, tmp_path):
    make, equal, window, tolerance = STYLES[style]
    graph = live_graph(opened(make(), tmp_path))
    assert_same_logits(interpreter(graph), (equal or make)(), tolerance)

    assert not graph.measures and bands(graph) == [window] * LLAMA.depth
    assert not any(
        isinstance(x.op, ops.Broadcast | ops.Control) or x.dtype == np.float16 for x in graph.nodes if x.inputs
    )
    assert not any(isinstance(x.inputs[1].op, ops.Constant) for x in graph.nodes if isinstance(x.op, ops.MatMul))
    for name in graph.inputs.keys() - {"input_ids"}:
        present = graph.outputs[name.replace("past", "present")]
        assert present.op == ops.Concat(2) and present.inputs[0] is graph.inputs[name]


def test_a_mask_that_is_no_band_is_kept(tmp_path):
    model = optimum_model()
    (comparison,) = (node for node in model.graph.node if node.op_type == "LessOrEqual")
    comparison.op_type = "Equal"
    graph = live_graph(opened(model, tmp_path))
    assert bands(graph) == []
    assert_same_logits(interpreter(graph), model)


def test_heads_that_are_repeated_in_another_order_stay_so(tmp_path):
    model = optimum_model()
    constants = {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    makers = {node.output[0]: node for node in model.graph.node}
    for expand in (node for node in model.graph.node if node.op_type == "Expand"):
        constants[makers[expand.input[0]].input[1]].raw_data = np.array([1], np.int64).tobytes()
        constants[expand.input[1]].raw_data = np.array([1, 2, 1, 1, 1], np.int64).tobytes()
    assert abs(reference_logits(model, IDS) - reference_logits(optimum_model(), IDS)).max() > 1e-2
    assert_same_logits(interpreter(live_graph(opened(model, tmp_path))), model)


@pytest.mark.parametrize("make", [optimum_model, genai_model])
def test_the_bundle_matches_onnxruntime_and_holds_its_weights_once(make, tmp_path):
    path = write_export(make(), tmp_path, genai_config=GENAI_CONFIG)
    nncompiler.compile(path, tmp_path / "bundle", context=32, precision="fp32")
    assert (tmp_path / "bundle/weights.bin").stat().st_size < 1.1 * path.stat().st_size
    model = nncompiler.load(tmp_path / "bundle")
    state = model.new_state()
    assert_same_logits(lambda ids: model(ids, state=state), make())


def test_without_a_context_it_is_an_ordinary_model(tmp_path):
    source = open_model(write_export(optimum_model(), tmp_path))
    assert not isinstance(source, Generates) and "attention_mask" in [port.name for port in source.inputs]


def test_the_files_of_optimum_may_lie_one_folder_up(tmp_path):
    path = write_export(optimum_model(), tmp_path / "onnx")
    documents = {
        "config": {"model_type": "gemma3_text", "max_position_embeddings": 99, "eos_token_id": 1},
        "generation_config": {"eos_token_id": [3, 4, 1000]},
        "tokenizer": {"model": {}},
        "tokenizer_config": {"chat_template": "{{ messages }}"},
    }
    for name, document in documents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document), "utf-8-sig")
    decoder = open_model(path, context=32).decoder
    assert (decoder.vocabulary, decoder.longest_context, decoder.end_tokens) == (LLAMA.vocabulary, 99, (3, 4))
    assert decoder.needs_range and decoder.text.chat_template == "{{ messages }}"


def test_a_model_needs_no_other_files(tmp_path):
    decoder = open_model(write_export(optimum_model(), tmp_path / "onnx"), context=32).decoder
    assert (decoder.longest_context, decoder.end_tokens, decoder.text) == (None, (), None)


def test_the_context_ends_where_the_rotary_angles_change(tmp_path):
    decoder = opened(genai_model(), tmp_path).decoder
    assert (decoder.vocabulary, decoder.longest_context, decoder.end_tokens) == (LLAMA.vocabulary, LONGEST, (2, 5))
    assert opened(genai_model(switch=40), tmp_path).decoder.longest_context == 40
    session = {"provider_options": [{"webgpu": {"multiRotaryCacheConcatOffset": "48"}}]}
    config = {"model": {"decoder": {"head_size": HEAD, "session_options": session}}}
    path = write_export(genai_model(), tmp_path, genai_config=config)
    assert open_model(path, context=32).decoder.longest_context == 48


def with_input(name):
    model = optimum_model()
    model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]))
    return model


def without(kind, prefix):
    model = optimum_model()
    ports = getattr(model.graph, kind)
    for port in [port for port in ports if port.name.startswith(prefix)]:
        ports.remove(port)
    return model


def with_fixed(name, axis):
    model = optimum_model()
    next(port for port in model.graph.input if port.name == name).type.tensor_type.shape.dim[axis].dim_value = 1
    return model


REFUSALS = {
    "nothing feeds its input 'pixel_values'": lambda: with_input("pixel_values"),
    "'encoder_hidden_states', and encoder-decoder models": lambda: with_input("encoder_hidden_states"),
    "no input 'past_key_values.0.key': export it with its cache": lambda: without("input", "past"),
    "no input 'input_ids'": lambda: without("input", "input_ids"),
    "no output 'present.1.key'": lambda: without("output", "present.1"),
    "'input_ids' takes 1 token": lambda: with_fixed("input_ids", 1),
    "'past_key_values.0.key': its shape must be": lambda: with_fixed("past_key_values.0.key", 2),
    "no genai_config.json or config.json beside the model gives the head size": genai_model,
    "its attention has no causal mask": lambda: without_mask(optimum_model()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_generate_is_refused_by_name(message, tmp_path):
    path = write_export(REFUSALS[message](), tmp_path / "onnx")
    with pytest.raises(CompileError, match=message):
        nncompiler.compile(path, tmp_path / "bundle", context=32, target="generic")
