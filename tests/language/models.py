"""Tiny random language models as Hugging Face folders and GGUF files, written without PyTorch."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from nncompiler.frontends import open_model
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.sizes.symbols import dimension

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


def write_gguf(path, architecture, keys, tensors, *, types=lambda name: "F32", fields=(), **splitting):
    """`keys` lack the architecture's prefix, and `fields` are any others. `types` gives that of each matrix."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in ({f"{architecture}.{key}": value for key, value in keys.items()} | dict(fields)).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in tensors.items():
        type = gguf.GGMLQuantizationType[types(name) if x.ndim == 2 else "F32"]
        writer.add_tensor(name, x if x.dtype == np.uint8 else gguf.quantize(x, type), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_keys(config):
    """Those that every architecture has."""
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }


def gguf_tensors(architecture, config, tensors):
    """Renamed, reordered and offset as llama.cpp's converter does it."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    result = {}
    for source, x in tensors.items():
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            x = np.concatenate(
                [head[np.argsort(np.arange(len(head)) % (len(head) // 2), stable=True)] for head in np.split(x, count)]
            )
        result[name] = x + 1 if architecture == "gemma3" and name.endswith("norm.weight") else x
    return result


def interpreted(path, ids, blocks):
    """The logits after each block of tokens, from one graph with live extents."""
    source = open_model(path)
    ranges = {"tokens": range(1, max(blocks) + 1), "past": range(len(ids))}
    extents = {name: dimension(name, each, "--context").extent for name, each in ranges.items()}
    graph = source.build({port.name: tuple(extents.get(n, n) for n in port.shape) for port in source.inputs})
    cache = {x.name: np.zeros([0 if n == "past" else n for n in x.shape], np.float32) for x in source.inputs[1:]}
    logits = []
    for block in np.split(ids, np.cumsum(blocks))[:-1]:
        outputs = interpret(graph, {"input_ids": block[None], **cache})
        logits.append(outputs.pop("logits")[0])
        cache = {name.replace("present", "past"): value for name, value in outputs.items()}
    return np.stack(logits)
