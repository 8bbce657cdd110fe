"""What the readers of folders and GGUF files find besides the numbers, and what they refuse."""

import json
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

from benchmarks.language import models as benchmark
from nncompiler import CompileError
from nncompiler.frontends import open_model
from nncompiler.ir.ops import MatMul
from nncompiler.ir.ops.encoded import is_decode
from tests.language.models import (
    CONFIG,
    gguf_keys,
    gguf_tensors,
    interpreted,
    llama_tensors,
    write_folder,
    write_gguf,
    write_llama,
)

TENSORS = llama_tensors(CONFIG)
IDS = np.arange(3, 8)
LONGROPE = {"type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8, "original_max_position_embeddings": 4}


def llama_gguf(folder, keys=(), tensors=(), architecture="llama", **options):
    """A tensor or a key that is None is left out."""
    keys, tensors = (
        {name: value for name, value in (usual | dict(changes)).items() if value is not None}
        for usual, changes in ((gguf_keys(CONFIG), keys), (gguf_tensors("llama", CONFIG, TENSORS), tensors))
    )
    return write_gguf(folder / "model.gguf", architecture, keys, tensors, **options)


def refusal(path, **request):
    with pytest.raises(CompileError) as caught:
        open_model(path, **request)
    return str(caught.value)


def graph_of(source):
    return source.build({x.name: tuple(3 if isinstance(n, str) else n for n in x.shape) for x in source.inputs})


def test_matrices_are_joined_tied_and_shared_by_every_graph(tmp_path):
    source = open_model(write_llama(tmp_path, tie_word_embeddings=True))
    first, second = ([node for node in graph_of(source).nodes if is_decode(node)] for _ in range(2))
    assert first == second
    assert sorted(node.shape for node in first) == sorted([(96, 64), *[(128, 64), (64, 64), (192, 64), (64, 96)] * 2])


def test_only_neighbours_of_one_type_are_joined_and_layers_have_the_names_of_the_model(tmp_path):
    graph = graph_of(open_model(llama_gguf(tmp_path, types=lambda name: "Q8_0" if "0.attn_v" in name else "F16")))
    names = graph.layers_of(node for node in graph.nodes if isinstance(node.op, MatMul))
    rest = [f"blk.{n}.{name}" for n in (0, 1) for name in ("attn", "attn_output", "ffn_gate+ffn_up", "ffn_down")]
    assert set(names) == {"blk.0.attn_q+attn_k", "blk.0.attn_v", "blk.1.attn_q+attn_k+attn_v", "output", *rest}


def test_the_end_tokens_of_a_folder(tmp_path):
    assert open_model(write_llama(tmp_path)).decoder.end_tokens == (2,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9, 7, 500]}')
    decoder = open_model(tmp_path).decoder
    assert (decoder.end_tokens, decoder.vocabulary, decoder.longest_context) == ((7, 9), 96, 256)


def test_the_end_tokens_of_a_gguf_file(tmp_path):
    tokens = [{20: "<|im_end|>", 21: "<|im_start|>"}.get(n, f"é{n}") for n in range(96)]
    keys = {"eos_token_id": 2, "eot_token_id": 5, "eom_token_id": 6, "bos_token_id": 1, "tokens": tokens}
    path = llama_gguf(tmp_path, fields={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert open_model(path).decoder.end_tokens == (2, 5, 6, 20)


def test_files_as_they_are_really_saved_give_the_same_logits(tmp_path):
    expected = interpreted(write_llama(tmp_path / "clean"), IDS, [5])
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    folder = write_folder(tmp_path / "edited", CONFIG, TENSORS | stale)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=1), "utf-8-sig", newline="\r\n")
    for path in folder, folder / "config.json", llama_gguf(tmp_path).rename(tmp_path / "sha256-0f"):
        np.testing.assert_array_equal(interpreted(path, IDS, [5]), expected)


def test_tied_embeddings_may_be_stored_under_either_name_or_both(tmp_path):
    config, names = CONFIG | {"tie_word_embeddings": True}, ("model.embed_tokens.weight", "lm_head.weight")
    rest, table = {name: x for name, x in TENSORS.items() if name not in names}, TENSORS[names[0]]
    first, *others = (
        interpreted(write_folder(tmp_path, config, rest | {name: table.copy() for name in stored}), IDS, [5])
        for stored in (names[:1], names[1:], names)
    )
    np.testing.assert_array_equal(others, [first, first])
    assert "'lm_head.weight' differ" in refusal(write_folder(tmp_path, config, TENSORS))


def test_longrope_serves_only_the_original_context(tmp_path):
    assert open_model(write_llama(tmp_path, rope_scaling=LONGROPE)).decoder.longest_context == 4
    assert "longrope scaling is supported only within" in refusal(tmp_path, context=5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "architecture 'mixtral' is not supported; these are: gemma3_text, llama, mistral"),
        ({"model_type": None}, "'model_type' is missing"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        ({"hidden_size": "64"}, "'hidden_size': it must be"),
        ({"num_attention_heads": 0}, "'num_attention_heads' must be at least 1"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"num_hidden_layers": 10**9}, "more than 200,000 layers"),
        ({"num_hidden_layers": 3}, "'model.layers.2.input_layernorm.weight' is missing"),
        ({"num_hidden_layers": 1}, "tensors that its architecture lacks: 'model.layers.1."),
        ({"intermediate_size": 32}, "'model.layers.0.mlp.gate_proj.weight': its shape is 96x64, not 32x64"),
        ({"attention_bias": True}, "q_proj.bias' is missing"),
        ({"rms_norm_eps": float("nan")}, "'rms_norm_eps' must be positive"),
        ({"hidden_act": "relu2"}, "activation 'relu2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "'quantization_config' = {'quant_method': 'awq'}"),
        ({"num_local_experts": 8}, "'num_local_experts' = 8"),
        ({"final_logit_softcapping": 30.0}, "'final_logit_softcapping' = 30.0"),
        ({"rope_interleaved": True}, "'rope_interleaved' = True"),
        ({"sliding_window": 8}, "'sliding_window' = 8"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor' = 0.5"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "not 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "no 'sliding_window'"),
        ({"rope_scaling": {"type": "proportional"}}, "rotary scaling 'proportional'"),
        ({"rope_scaling": {"type": "linear"}}, "linear rotary: 'factor' is missing"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "'mrope_section' = [2, 3, 3]"),
        ({"rope_scaling": LONGROPE | {"short_mscale": 1.2}}, "'short_mscale' = 1.2"),
        ({"rope_scaling": LONGROPE | {"short_factor": [1, 2]}}, "2 rotary factors do not fit 8"),
    ],
)
def test_a_config_is_refused_by_name(changes, message, tmp_path):
    assert message in refusal(write_folder(tmp_path, CONFIG | changes, TENSORS))


def test_a_damaged_folder_is_refused(tmp_path):
    levels = {"lm_head.weight": np.zeros((96, 64), np.int8)}
    assert "'lm_head.weight': its type I8" in refusal(write_folder(tmp_path, CONFIG, TENSORS | levels))
    weights = write_llama(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "model.safetensors: it is truncated" in refusal(tmp_path)
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS pointer" in refusal(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    assert "only safetensors are read" in refusal(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "second.safetensors"}}')
    assert "second.safetensors: it is missing" in refusal(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama",')
    assert "config.json: it is not valid JSON" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "gemma2"}, "architecture 'gemma2' is not supported; these are: gemma3, llama, phi3"),
        ({"fields": {"general.type": "adapter"}}, "'general.type' = 'adapter'"),
        ({"keys": {"block_count": None}}, "'llama.block_count' is missing"),
        ({"keys": {"expert_count": 8}}, "'llama.expert_count' = 8"),
        ({"keys": {"attention.causal": False}}, "'llama.attention.causal' = False"),
        ({"keys": {"residual_scale": 0.25}}, "'llama.residual_scale' = 0.25"),
        ({"keys": {"attention.value_length": 8}}, "'llama.attention.value_length' = 8"),
        ({"keys": {"attention.head_count_kv": [2, 1]}}, "'llama.attention.head_count_kv': it must be"),
        ({"keys": {"rope.dimension_count": 8}}, "'llama.rope.dimension_count' = 8"),
        ({"keys": {"rope.scaling.type": "ntk"}}, "not 'ntk'"),
        ({"tensors": {"token_embd.weight": None}}, "'token_embd.weight' is missing"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "'blk.1.ffn_up.weight' is missing"),
        ({"tensors": {"blk.1.attn_q.bias": np.ones(64, np.float32)}}, "lacks: 'blk.1.attn_q.bias'"),
        ({"tensors": {"output_norm.weight": np.ones(63, np.float32)}}, "its shape is 63, not 64"),
        ({"tensors": {"rope_freqs.weight": np.ones(4, np.float32)}}, "its shape is 4, not 8"),
        ({"types": lambda name: "MXFP4"}, "'token_embd.weight': its type MXFP4 is not supported; these are: F32"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_a_gguf_file_is_refused_by_name(changes, message, tmp_path):
    assert message in refusal(llama_gguf(tmp_path, **changes))


def test_a_truncated_or_damaged_gguf_file_is_refused(tmp_path):
    path = llama_gguf(tmp_path, fields={"x.words": ["a", "bc"] * 20, "x.numbers": [1, 2]})
    data = path.read_bytes()
    for length in (*range(4, 2000, 37), len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        assert "truncated" in refusal(path)
    for key in b"x.words", b"x.numbers":
        count = data.index(key) + len(key) + 8
        path.write_bytes(data[:count] + struct.pack("<Q", 1 << 60) + data[count + 8 :])
        assert "damaged" in refusal(path)
    path.write_bytes(b"ggjt" + data[4:])
    assert "not a GGUF file" in refusal(path)


def test_a_gguf_file_in_parts_needs_them_all(tmp_path):
    llama_gguf(tmp_path, split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    assert "name the first" in refusal(second)
    second.unlink()
    assert f"{second.name}: it is missing" in refusal(first)
    assert "must end in -00001-of-00003.gguf" in refusal(first.rename(tmp_path / "model.gguf"))


@pytest.mark.parametrize("type", ["F16", "Q4_K_M"])
def test_the_benchmark_writes_distinct_matrices_that_give_logits_of_ordinary_size(type, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "_POOL", 4099)
    sizes = {"layers": 2, "width": 64, "hidden": 256, "heads": 2, "kv_heads": 1, "vocabulary": 96}
    path = benchmark.write_gguf(tmp_path / "model.gguf", replace(benchmark.SHAPES["Llama-3-8B"], **sizes), type)
    tensors = gguf.GGUFReader(path).tensors
    assert len({x.data.tobytes() for x in tensors}) == len(tensors) == 21
    assert 0.5 < interpreted(path, IDS, [5]).std() < 2
