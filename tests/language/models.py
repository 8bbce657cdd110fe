"""A tiny random Llama as a Hugging Face folder, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}


def llama_tensors(config, seed=0):
    random, width, hidden = np.random.default_rng(seed), config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (config["vocab_size"], width)}
    shapes |= {f"model.layers.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer}

    def draw(shape):
        return random.uniform(0.5, 1.5, shape) if len(shape) == 1 else random.normal(0, shape[1] ** -0.5, shape)

    return {f"{name}.weight": draw(shape).astype(np.float32) for name, shape in shapes.items()}


def write_folder(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_llama(folder, *, seed=0, dtype=np.float32, **changes):
    """`changes` are to its config.json. Returns the folder, which transformers can load too."""
    config = CONFIG | changes
    return write_folder(folder, config, {name: x.astype(dtype) for name, x in llama_tensors(config, seed).items()})
