"""Every architecture gives transformers' logits, for a prompt and for the steps after it."""

from copy import deepcopy
from functools import cache

import gguf
import ml_dtypes
import numpy as np
import pytest

import nncompiler
from benchmarks.language.models import random_blocks
from nncompiler.frontends import open_model
from tests.language.models import CONFIG, gguf_keys, gguf_tensors, interpreted, write_folder, write_gguf, write_llama

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BLOCKS = (11, 1, 9)
IDS = np.random.default_rng(0).integers(0, CONFIG["vocab_size"], sum(BLOCKS))
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 64}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.7, 2.0, 2.5], "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]}
GEMMA = {"model_type": "gemma3_text", "head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": 5}
PHI = {"model_type": "phi3", "pad_token_id": 0}

# Changes to config.json, as transformers 4 spells them.
VARIANTS = {
    "llama": {},
    "llama-3": {"rope_theta": 500.0, "rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 2.5}, "head_dim": 8, "num_key_value_heads": 4},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "llama-dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "hidden_act": "gelu"},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "mistral-unwindowed": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1, "use_sliding_window": False},
    "qwen2-windows": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1, "use_sliding_window": True},
    "qwen2-yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3-yarn": {
        "model_type": "qwen3",
        "attention_bias": True,
        "rope_scaling": YARN | {"truncate": False, "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "gemma3": GEMMA
    | {"num_hidden_layers": 7, "tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3-pattern": GEMMA | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 9, "rope_local_base_freq": 50.0},
    "phi3": PHI | {"sliding_window": 5},
    "phi3-longrope": PHI
    | {"partial_rotary_factor": 0.75, ORIGINAL: 32, "rope_scaling": {"type": "longrope", **FACTORS}},
}
BEYOND_GGUF = ("llama-dynamic", "qwen2-windows", "qwen3-yarn", "gemma3-pattern")  # No key says what they do.


def randomised(model):
    """Norms and biases too, which start as ones and zeros."""
    generator = torch.Generator().manual_seed(0)
    for x in model.parameters():
        x.data = torch.randn(x.shape, generator=generator) * (x.shape[1] ** -0.5 if x.ndim == 2 else 0.3) + (
            x.data if x.ndim == 1 else 0
        )
    return model.eval()


@cache
def reference(variant):
    config = transformers.AutoConfig.for_model(**deepcopy(CONFIG | VARIANTS[variant]))
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def tensors_of(model):
    return {name: x.detach().numpy() for name, x in model.named_parameters()}


def assert_logits(found, model, tolerance=2e-5):
    with torch.no_grad():
        expected = model(torch.tensor(IDS[None])).logits[0].numpy()[np.cumsum(BLOCKS) - 1]
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max())


def as_gguf(path, variant, **options):
    model, config = reference(variant), CONFIG | VARIANTS[variant]
    architecture = {"mistral": "llama", "gemma3_text": "gemma3"}.get(config["model_type"], config["model_type"])
    keys, tensors = gguf_keys(config), gguf_tensors(architecture, config, tensors_of(model))
    rope = model.config.rope_parameters.get("full_attention", model.config.rope_parameters)
    keys["rope.freq_base"] = rope["rope_theta"]
    if "head_dim" in config:
        keys["attention.key_length"] = keys["attention.value_length"] = config["head_dim"]
    if window := getattr(model.config, "sliding_window", None):
        keys["attention.sliding_window"] = window
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope[ORIGINAL]
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(8) / 8)
        tensors["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy())
    if rope["rope_type"] == "longrope":
        keys |= {"rope.dimension_count": 12, "rope.scaling.attn_factor": model.model.rotary_emb.attention_scaling}
        tensors |= {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("short", "long")}
    return write_gguf(path, architecture, keys, tensors, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_of_transformers_4(variant, tmp_path):
    write_folder(tmp_path, CONFIG | VARIANTS[variant], tensors_of(reference(variant)))
    assert_logits(interpreted(tmp_path, IDS, BLOCKS), reference(variant))


@pytest.mark.parametrize("variant", ["llama-3", "qwen2-windows", "qwen3-yarn", "gemma3", "phi3-longrope"])
def test_a_folder_in_shards_as_transformers_saves_it(variant, tmp_path):
    reference(variant).save_pretrained(tmp_path, max_shard_size="150KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert_logits(interpreted(tmp_path / "config.json", IDS, BLOCKS), reference(variant))


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant not in BEYOND_GGUF])
def test_a_gguf_file(variant, tmp_path):
    assert_logits(interpreted(as_gguf(tmp_path / "model.gguf", variant), IDS, BLOCKS), reference(variant))


def test_a_gguf_file_in_parts(tmp_path):
    as_gguf(tmp_path / "model.gguf", "llama", split_max_tensors=8)
    assert_logits(interpreted(tmp_path / "model-00001-of-00003.gguf", IDS, BLOCKS), reference("llama"))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_folder_of_halves(dtype, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_llama(tmp_path, dtype=dtype), dtype=torch.float32)
    assert_logits(interpreted(tmp_path, IDS, BLOCKS), model)


@pytest.mark.parametrize("has_original_names", [True, False])
def test_the_text_part_of_a_multimodal_gemma(has_original_names, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=CONFIG | GEMMA | {"sliding_window_pattern": 2, "tie_word_embeddings": True},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path, save_original_format=has_original_names)
    assert_logits(interpreted(tmp_path, IDS, BLOCKS), model)
    assert open_model(tmp_path).decoder.needs_range


def test_the_largest_gemma_scales_its_scores_by_the_width_over_the_heads(tmp_path, monkeypatch):
    monkeypatch.setattr("nncompiler.frontends.decoders.gguf_files._LAYERS_OF_GEMMA_27B", 2)
    monkeypatch.setitem(VARIANTS, "27b", GEMMA | {"query_pre_attn_scalar": 16, "num_hidden_layers": 2})
    assert_logits(interpreted(as_gguf(tmp_path / "model.gguf", "27b"), IDS, BLOCKS), reference("27b"))


@pytest.mark.parametrize(("usual", "finer"), [("Q4_0", "Q8_0"), ("Q4_K", "Q6_K"), ("Q5_0", "Q5_0")])
def test_a_quantised_file_is_a_float_model_of_its_dequantised_weights(usual, finer, tmp_path):
    config = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "tie_word_embeddings": True}
    model = randomised(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)))
    random, stored = np.random.default_rng(0), tensors_of(model)
    for name, x in model.named_parameters():
        if x.ndim == 2:
            type = gguf.GGMLQuantizationType[finer if "v_proj" in name or "embed" in name else usual]
            blocks = random_blocks(type, x.numel() // gguf.GGML_QUANT_SIZES[type][0], 1 / 16, random)
            stored[name] = blocks.reshape(len(x), -1)
            x.data = torch.tensor(gguf.dequantize(stored[name], type))
    tensors = gguf_tensors("llama", config, stored)
    types = lambda name: finer if "attn_v" in name or "embd" in name else usual  # noqa: E731
    path = write_gguf(tmp_path / "model.gguf", "llama", gguf_keys(config), tensors, types=types)
    assert_logits(interpreted(path, IDS, BLOCKS), model)


@pytest.mark.parametrize("variant", ["llama-3", "qwen2-windows", "qwen3", "gemma3-pattern", "phi3-longrope"])
def test_kernels(variant, tmp_path):
    write_folder(tmp_path, CONFIG | VARIANTS[variant], tensors_of(reference(variant)))
    nncompiler.compile(tmp_path, tmp_path / "bundle", precision="fp32", context=32)
    with nncompiler.load(tmp_path / "bundle") as model:
        state, blocks = model.new_state(), np.split(IDS, np.cumsum(BLOCKS))[:-1]
        found = [model(ids[None], state=state)[0] for ids in blocks]
    assert_logits(np.stack(found), reference(variant), 1e-4)
