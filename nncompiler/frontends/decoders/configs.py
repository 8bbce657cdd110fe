"""What a config.json says of a model, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from ...ir import blame, require
from ..common.limits import require_extents, require_node_count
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
from .rotary import Reach, Rotary, yarn_gain
from .settings import Settings

_FULL, _SLIDING = "full_attention", "sliding_attention"
_NEUTRAL: Mapping[str, Any] = {  # Other keys that nothing here reads mean nothing to transformers either.
    "quantization_config": None,
    "quantization": None,
    "per_layer_config": {},
    "num_experts": 0,
    "num_local_experts": 0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_chunk_size": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "rope_interleaved": False,
}
_ORIGINAL = "original_max_position_embeddings"


def _llama3(plain: Rotary, rope: Settings, longest: int) -> Rotary:
    turns = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    return plain.llama3(rope.positive("factor"), rope.count(_ORIGINAL, longest), *turns)


def _yarn(plain: Rotary, rope: Settings, longest: int) -> Rotary:
    original = rope.count(_ORIGINAL, longest)
    factor, weights = rope.positive("factor", longest / original), ("mscale", "mscale_all_dim")
    above, below = (rope.get(key, float, 0) for key in weights)
    gain = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else yarn_gain(factor)
    turns = rope.positive("beta_slow", 1), rope.positive("beta_fast", 32)
    scaled = plain.yarn(factor, original, *turns, whole=rope.get("truncate", bool, True))
    return replace(scaled, gain=rope.positive("attention_factor", gain))


def _longrope(plain: Rotary, rope: Settings, longest: int) -> Rotary:
    original = rope.count(_ORIGINAL, longest, least=2)
    gain = math.sqrt(1 + math.log(max(rope.positive("factor", longest / original), 1), original))
    short = plain.slowed(rope.get("short_factor", Sequence[float]))
    return replace(short, gain=rope.positive("attention_factor", gain), reach=Reach(original, "longrope"))


_SCALINGS: Mapping[str, Callable[[Rotary, Settings, int], Rotary]] = {
    "default": lambda plain, rope, longest: plain,
    "linear": lambda plain, rope, longest: plain.slowed(rope.positive("factor")),
    "dynamic": lambda plain, rope, longest: replace(plain, reach=Reach(longest, "dynamic")),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _rotary(architecture: Architecture, config: Settings, given: Mapping[str, Any], head_size: int) -> Rotary:
    outer = config.values
    inherited = {key: outer.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = Settings({**inherited, **given, _ORIGINAL: outer.get(_ORIGINAL, given.get(_ORIGINAL))})
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind in ("su", "yarn") and "short_factor" in given:  # As the first Phi-3 models call it.
        kind = "longrope"
    require(kind in _SCALINGS, f"the rotary scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")
    if not architecture.has_partial_rotary:
        rope.accept_only({"partial_rotary_factor": 1})
    channels = int(head_size * rope.positive("partial_rotary_factor", 1))
    with blame(f"{kind} rotary"):
        plain = Rotary.plain(rope.positive("rope_theta", 10_000), channels, head_size)
        rotary = _SCALINGS[kind](plain, rope, config.count("max_position_embeddings"))
        rope.refuse_unread(ignoring=(_ORIGINAL, "factor", "long_factor", "finetuned"))
    return rotary


def _attentions(architecture: Architecture, config: Settings, head_size: int) -> tuple[Attention, ...]:
    count, window = config.count("num_hidden_layers"), config.count("sliding_window", 0, least=0)
    require_node_count(count)
    parameters, scaling = (config.get(key, dict, {}) for key in ("rope_parameters", "rope_scaling"))
    ropes = dict.fromkeys((_FULL, _SLIDING), scaling or parameters)
    match architecture.windows:
        case Windows.NONE:
            config.accept_only({"sliding_window": None})
            slides = [False] * count
        case Windows.ALL:
            slides = [window > 0] * count
        case Windows.LATE:
            window *= config.get("use_sliding_window", bool, False)
            slides = [window > 0 and layer >= config.count("max_window_layers", least=0) for layer in range(count)]
        case Windows.PERIODIC:
            slides = [(layer + 1) % config.count("sliding_window_pattern", PERIOD) > 0 for layer in range(count)]
            nested, local = (
                Settings(parameters, "rope_parameters."),
                config.positive("rope_local_base_freq", LOCAL_BASE),
            )
            ropes[_FULL] = nested.get(_FULL, dict, {}) | scaling
            ropes[_SLIDING] = {"rope_theta": local} | nested.get(_SLIDING, dict, {})
            nested.refuse_unread()
    usual = [_SLIDING if is_sliding else _FULL for is_sliding in slides]
    kinds = config.get("layer_types", Sequence[Literal["full_attention", "sliding_attention"]], usual)
    require(len(kinds) == count, f"'layer_types' has {len(kinds)} entries for {count} layers")
    require(window or _SLIDING not in kinds, "it has sliding layers, but no 'sliding_window'")
    full = _rotary(architecture, config, ropes[_FULL], head_size)
    sliding = full if ropes[_SLIDING] == ropes[_FULL] else _rotary(architecture, config, ropes[_SLIDING], head_size)
    return tuple(Attention(sliding, window) if kind == _SLIDING else Attention(full) for kind in kinds)


def text_config(document: Mapping[str, Any]) -> tuple[Architecture, Settings]:
    """A multimodal Gemma 3 has that of its language model inside its own."""
    outer = Settings(document)
    if outer.get("model_type", str) == "gemma3":
        outer.accept_only(_NEUTRAL)
        shared = {key: outer.values[key] for key in ("eos_token_id", "tie_word_embeddings") if key in outer.values}
        document = outer.get("text_config", dict) | shared | {"model_type": "gemma3_text"}
    architecture = find_architecture(document["model_type"], lambda each: each.model_type)
    return architecture, Settings({**architecture.defaults, **document})


def describe(architecture: Architecture, config: Settings) -> Description:
    config.accept_only(_NEUTRAL)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", width // heads)
    require_extents("a head", [head_size])
    flagged = (role for flag in architecture.bias_flags if config.get(flag, bool, False) for role in BIAS_FLAGS[flag])
    is_gemma = "query_pre_attn_scalar" in architecture.defaults
    return Description(
        architecture,
        vocabulary=config.count("vocab_size"),
        width=width,
        hidden=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        layers=_attentions(architecture, config, head_size),
        score_scale=(config.positive("query_pre_attn_scalar") if is_gemma else head_size) ** -0.5,
        epsilon=config.positive("rms_norm_eps", 1e-6),
        activation=config.get("hidden_activation" if is_gemma else "hidden_act", str, architecture.activation),
        biases=frozenset((*architecture.biases, *flagged)),
        is_tied=config.get("tie_word_embeddings", bool, False),
        trained_context=config.count("max_position_embeddings"),
    )
