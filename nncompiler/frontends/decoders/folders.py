"""A Hugging Face folder: config.json, and weights as safetensors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that safetensors asks for by name.
import numpy as np
from safetensors import SafetensorError, safe_open

from ...ir import Array, CompileError, blame, require
from ...ir.types import UINT8
from ..common.files import find_file, head, sidecar
from ..source import Request
from .architectures import Architecture
from .configs import describe, text_config
from .graph import LanguageModel, language_model
from .settings import Settings, read_object
from .weights import Checkpoint, Tensor

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn": "self_attn",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn": "mlp",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")


def recognizes(path: Path) -> bool:
    if path.is_dir():
        return (path / _CONFIG).exists()
    return path.name.lower() == _CONFIG and b'"model_type"' in head(path, 1 << 20)


def _beside(config: Path, name: str) -> Path:
    with blame(name):
        return sidecar(config, name)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise CompileError(f"it is truncated or damaged ({error})") from None


def _rows(path: Path, name: str) -> Array:
    with _opened(path) as file:  # Anew for each tensor, as the pages that it maps stay resident until it is closed.
        return np.atleast_2d(file.get_tensor(name)).view(UINT8)


def _shards(config: Path) -> list[str]:
    if find_file(config.parent, _WEIGHTS, [""]):
        return [_WEIGHTS]
    require(
        find_file(config.parent, _INDEX, [""]), f"it has neither {_WEIGHTS} nor {_INDEX}; only safetensors are read"
    )
    index = Settings(read_object(_beside(config, _INDEX)))
    with blame(_INDEX):
        files = Settings(index.get("weight_map", dict))
        return sorted({files.get(name, str) for name in files.values})


def _tensors(config: Path) -> dict[str, Tensor]:
    """Those of the language model, under the names that it has by itself."""
    tensors: dict[str, Tensor] = {}
    for shard in _shards(config):
        with blame(shard), _opened(path := sidecar(config, shard)) as file:
            for stored in (name for name in file.offset_keys() if not _UNUSED.fullmatch(name)):
                name, entry = stored.replace("language_model.", "", 1), file.get_slice(stored)
                require(name not in tensors, f"tensor {name!r} is stored twice")
                tensors[name] = Tensor(entry.get_dtype(), tuple(entry.get_shape()), partial(_rows, path, stored))
    return tensors


def _name(architecture: Architecture, role: str, layer: int | None) -> str:
    names = dict(_NAMES)
    if architecture.has_post_norms:
        names["ffn_norm"] = "pre_feedforward_layernorm"
    if architecture.has_fused_matrices:
        names["ffn_up"] = "mlp.gate_up_proj"
    return names[role] if layer is None else f"model.layers.{layer}.{names[role]}"


def _tie(checkpoint: Checkpoint, shape: tuple[int, int]) -> Checkpoint:
    """Tied embeddings may be stored under either of their names, or both."""
    names = [f"{_NAMES[role]}.weight" for role in ("token_embd", "output")]
    first, *second = [checkpoint.checked(name, shape) for name in [*filter(checkpoint.tensors.get, names)] or names]
    is_one = all(np.array_equal(first.read(), other.read()) for other in second)
    require(is_one, f"'tie_word_embeddings' is set, but {names[0]!r} and {names[1]!r} differ")
    others = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in names}
    return replace(checkpoint, tensors={names[0]: first, **others})


def open_model(path: Path, request: Request) -> LanguageModel:
    from .tokenizers import text_of_folder  # Only language models wait for the import of gguf.

    file = path / _CONFIG if path.is_dir() else path
    document = read_object(file)
    with blame(file.name):
        architecture, config = text_config(document)
        model, ends = describe(architecture, config), config.get("eos_token_id", Sequence[int], [])
    if file.with_name(_GENERATION).exists():
        generation = Settings(read_object(_beside(file, _GENERATION)))
        with blame(_GENERATION):
            ends = generation.get("eos_token_id", Sequence[int], ends)
    checkpoint = Checkpoint(_tensors(file), partial(_name, architecture), norm_offset=architecture.norm_offset)
    if model.is_tied:
        checkpoint = _tie(checkpoint, (model.vocabulary, model.width))
    return language_model(model, checkpoint, ends, text_of_folder(file.parent), request)
