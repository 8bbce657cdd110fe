"""The families of language models, and the description of one model from which its graph is built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ...ir import Node, nn, require
from .rotary import Rotary

ACTIVATIONS: Mapping[str, Callable[[Node], Node]] = {
    "silu": nn.swish,
    "swish": nn.swish,
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_tanh,
    "gelu_pytorch_tanh": nn.gelu_tanh,
}
QKV = ("attn_q", "attn_k", "attn_v")  # A tensor's role has its name in GGUF.
BIAS_FLAGS = {"attention_bias": (*QKV, "attn_output"), "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}


class Windows(Enum):
    """Which layers attend within a sliding window, if the model has one."""

    NONE = auto()
    ALL = auto()
    LATE = auto()  # Those from some layer on.
    PERIODIC = auto()  # All but the last of every few. They have a rotary of their own.


@dataclass(frozen=True)
class Architecture:
    """How a family differs from Llama."""

    model_type: str  # In config.json.
    gguf_name: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # What transformers assumes where a config is silent.
    activation: str = "silu"
    biases: tuple[str, ...] = ()
    bias_flags: tuple[str, ...] = ()  # Those of BIAS_FLAGS that may give it more.
    windows: Windows = Windows.NONE
    has_head_norms: bool = False  # On each head's queries and keys, before the rotation.
    has_post_norms: bool = False  # On what attention and the feed-forward layers add to the residual.
    has_fused_matrices: bool = False  # Q, K and V are stored as one, and so are gate and up.
    has_partial_rotary: bool = False
    scales_embeddings: bool = False  # By the root of the width.
    norm_offset: float = 0  # What a folder's norms lack. A GGUF file's have it added.
    interleaves_in_gguf: bool = False  # Whether the channels that turn together are neighbours there.
    needs_range: bool = False


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}

ARCHITECTURES = (  # GGUF calls a Mistral a Llama, and gets the first row of that name.
    Architecture(
        "mistral",
        "llama",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096, "eos_token_id": 2},
        windows=Windows.ALL,
        interleaves_in_gguf=True,
    ),
    Architecture(
        "llama",
        "llama",
        {"max_position_embeddings": 2048, "eos_token_id": 2},
        bias_flags=("attention_bias", "mlp_bias"),
        interleaves_in_gguf=True,
    ),
    Architecture("qwen2", "qwen2", _QWEN, biases=QKV, windows=Windows.LATE),
    Architecture(
        "qwen3",
        "qwen3",
        _QWEN | {"head_dim": 128},
        bias_flags=("attention_bias",),
        windows=Windows.LATE,
        has_head_norms=True,
    ),
    Architecture(
        "gemma3_text",
        "gemma3",
        _GEMMA,
        activation="gelu_pytorch_tanh",
        bias_flags=("attention_bias",),
        windows=Windows.PERIODIC,
        has_head_norms=True,
        has_post_norms=True,
        scales_embeddings=True,
        norm_offset=1,
        needs_range=True,
    ),
    Architecture(
        "phi3",
        "phi3",
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "eos_token_id": 32000,
        },
        windows=Windows.ALL,
        has_fused_matrices=True,
        has_partial_rotary=True,
    ),
)
PERIOD, LOCAL_BASE = 6, 10_000.0  # Of periodic windows, unless the model says.


def find_architecture(name: str, name_of: Callable[[Architecture], str]) -> Architecture:
    known = {name_of(each): each for each in reversed(ARCHITECTURES)}
    require(name in known, f"the architecture {name!r} is not supported; these are: {', '.join(sorted(known))}")
    return known[name]


class Attention(NamedTuple):
    """How one layer sees positions."""

    rotary: Rotary
    window: int = 0  # As for a Band.


@dataclass(frozen=True)
class Description:
    """One model, but for its weights."""

    architecture: Architecture
    vocabulary: int
    width: int
    hidden: int  # The width of the feed-forward layers.
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Attention, ...]
    score_scale: float
    epsilon: float
    activation: str
    biases: frozenset[str]  # The roles of the matrices that have one.
    is_tied: bool  # Whether the embeddings are the output matrix too.
    trained_context: int

    def __post_init__(self) -> None:
        require(self.heads % self.kv_heads == 0, f"{self.heads} heads cannot share {self.kv_heads} heads of keys")
        known = ", ".join(ACTIVATIONS)
        require(
            self.activation in ACTIVATIONS, f"the activation {self.activation!r} is not supported; these are: {known}"
        )

    @property
    def rotaries(self) -> list[Rotary]:
        return list(dict.fromkeys(layer.rotary for layer in self.layers))
