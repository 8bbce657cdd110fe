"""A GGUF file, with the meaning that llama.cpp gives to its keys and tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ...ir import require
from ..common.files import head
from ..common.limits import require_extents, require_node_count
from ..source import Request
from .architectures import (
    BIAS_FLAGS,
    LOCAL_BASE,
    PERIOD,
    Architecture,
    Attention,
    Description,
    Windows,
    find_architecture,
)
from .graph import LanguageModel, language_model
from .rotary import Reach, Rotary, yarn_gain
from .settings import Settings
from .weights import Checkpoint

_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "pooling_type": 0,
    "attention.causal": True,
}
_ORIGINAL = "rope.scaling.original_context_length"
_FACTORS, _SHORT_FACTORS, _LONG_FACTORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
)
_LAYERS_OF_GEMMA_27B = 62  # No key says that it alone scales its scores by the width over the heads.


def recognizes(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".gguf" or head(path).startswith(b"GGUF"))


def _name(role: str, layer: int | None) -> str:
    return role if layer is None else f"blk.{layer}.{role}"


def _rotary(architecture: Architecture, keys: Settings, checkpoint: Checkpoint, head_size: int) -> Rotary:
    if not architecture.has_partial_rotary:
        keys.accept_only({"rope.dimension_count": head_size})
    rotary = Rotary.plain(
        keys.positive("rope.freq_base", 10_000), keys.count("rope.dimension_count", head_size), head_size
    )
    original = keys.count(_ORIGINAL, keys.count("context_length"))
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1
    require(factor > 0, f"the rotary factor must be positive, not {factor}")
    match keys.get("rope.scaling.type", Literal["none", "linear", "yarn", "longrope"], "linear"):
        case "linear" | "longrope":
            rotary = rotary.slowed(factor)
        case "yarn":
            turns = keys.positive("rope.scaling.yarn_beta_slow", 1), keys.positive("rope.scaling.yarn_beta_fast", 32)
            rotary = replace(rotary.yarn(factor, original, *turns, whole=True), gain=yarn_gain(factor))
    if _FACTORS in checkpoint.tensors:
        rotary = rotary.slowed(checkpoint.checked(_FACTORS, rotary.frequencies.shape).floats())
    elif _LONG_FACTORS in checkpoint.tensors or _SHORT_FACTORS in checkpoint.tensors:
        rotary = rotary.slowed(checkpoint.checked(_SHORT_FACTORS, rotary.frequencies.shape).floats())
        rotary = replace(rotary, reach=Reach(original, "longrope"))
    return replace(rotary, gain=rotary.gain * keys.positive("rope.scaling.attn_factor", 1))


def _attentions(architecture: Architecture, keys: Settings, rotary: Rotary, head_size: int) -> tuple[Attention, ...]:
    count = keys.count("block_count")
    require_node_count(count)
    if architecture.windows not in (Windows.ALL, Windows.PERIODIC):
        return (Attention(rotary),) * count
    window = keys.count("attention.sliding_window", 0, least=0)
    if architecture.windows is Windows.ALL:
        return (Attention(rotary, window),) * count
    local = Rotary.plain(keys.positive("rope.freq_base_swa", LOCAL_BASE), head_size, head_size)
    pattern = "attention.sliding_window_pattern"
    if isinstance(keys.values.get(pattern), list):
        slides = keys.get(pattern, Sequence[bool])
        require(len(slides) == count, f"{pattern!r} has {len(slides)} entries for {count} layers")
    else:
        slides = [(layer + 1) % keys.count(pattern, PERIOD) > 0 for layer in range(count)]
    return tuple(Attention(local, window) if window and is_sliding else Attention(rotary) for is_sliding in slides)


def _describe(architecture: Architecture, keys: Settings, checkpoint: Checkpoint) -> Description:
    keys.accept_only(_NEUTRAL)
    tensors, width, heads = checkpoint.tensors, keys.count("embedding_length"), keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", width // heads)
    require_extents("a head", [head_size])
    keys.accept_only({"attention.value_length": head_size})
    layers = _attentions(architecture, keys, _rotary(architecture, keys, checkpoint, head_size), head_size)
    is_gemma_27b = architecture.gguf_name == "gemma3" and len(layers) == _LAYERS_OF_GEMMA_27B
    embeddings = tensors.get("token_embd.weight")
    require(embeddings, "tensor 'token_embd.weight' is missing")
    assert embeddings
    model = Description(
        architecture,
        vocabulary=keys.count("vocab_size", next(iter(embeddings.shape), 1)),
        width=width,
        hidden=keys.count("feed_forward_length"),
        heads=heads,
        kv_heads=keys.count("attention.head_count_kv", heads),
        head_size=head_size,
        layers=layers,
        score_scale=keys.get("attention.scale", float, 0) or (width / heads if is_gemma_27b else head_size) ** -0.5,
        epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
        activation=architecture.activation,
        biases=frozenset(role for roles in BIAS_FLAGS.values() for role in roles if f"blk.0.{role}.bias" in tensors),
        is_tied="output.weight" not in tensors,
        trained_context=keys.count("context_length"),
    )
    keys.refuse_unread(ignoring=["rope.scaling.finetuned"])
    return model


def _under(prefix: str, fields: Mapping[str, Any]) -> Settings:
    return Settings(
        {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}, prefix
    )


def _end_tokens(tokenizer: Settings) -> list[int]:
    """Files often name only one, and leave the end of a turn to be known by its text."""
    named = (token for kind in ("eos", "eot", "eom") for token in tokenizer.get(f"{kind}_token_id", Sequence[int], []))
    tokens = tokenizer.get("tokens", Sequence[Any], [])
    return [*named, *(token for token, text in enumerate(tokens) if text in _ENDS)]


def open_model(path: Path, request: Request) -> LanguageModel:
    from .gguf_headers import read_header  # Only language models wait for the import of gguf.
    from .tokenizers import text_of_gguf

    fields, tensors = read_header(path)
    general = _under("general.", fields)
    architecture = find_architecture(general.get("architecture", str), lambda each: each.gguf_name)
    general.accept_only({"type": "model"})
    checkpoint = Checkpoint(tensors, _name, is_interleaved=architecture.interleaves_in_gguf)
    model = _describe(architecture, _under(f"{architecture.gguf_name}.", fields), checkpoint)
    weights = {name: each for name, each in tensors.items() if name not in (_FACTORS, _SHORT_FACTORS, _LONG_FACTORS)}
    ends = _end_tokens(_under("tokenizer.ggml.", fields))
    return language_model(model, replace(checkpoint, tensors=weights), ends, text_of_gguf(fields), request)
