"""The twins that come from transformers.

A model's own `forward` may read masks or activations on the host, which a CUDA graph cannot hold, and under
torch.compile it writes out a causal mask, which rules out the fastest attention. So these call its layers.
"""

from typing import Any

import torch
from torch import nn

from ..contenders import Unavailable
from ..networks import llama, whisper


class Bert(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any) -> Any:
        x = self.model.embeddings(input_ids=ids)
        bias = (1 - mask[:, None, None, :]).to(x.dtype) * torch.finfo(x.dtype).min
        return self.model.encoder(x, attention_mask=bias)[0]


class Whisper(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Any) -> Any:
        x = nn.functional.gelu(self.model.conv2(nn.functional.gelu(self.model.conv1(features))))
        x = x.transpose(1, 2).contiguous() + self.model.embed_positions.weight
        for layer in self.model.layers:
            x = x + layer.self_attn(hidden_states=layer.self_attn_layer_norm(x))[0]
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.model.layer_norm(x)


class Llama(nn.Module):  # type: ignore[misc]
    """The rotary tables are made at once, since their frequencies would not survive a conversion to fp16."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        like = model.norm.weight
        cosine, sine = model.rotary_emb(like, torch.arange(llama.PROMPT, device=like.device)[None])
        self.register_buffer("cosine", cosine)
        self.register_buffer("sine", sine)

    def forward(self, ids: Any) -> Any:
        x, turns = self.model.embed_tokens(ids), (self.cosine, self.sine)
        for layer in self.model.layers:
            y = layer.input_layernorm(x)
            x = x + layer.self_attn(hidden_states=y, position_embeddings=turns, attention_mask=None)[0]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.norm(x)


def create(name: str) -> Any:
    """The library's model for the network `name`, with arbitrary weights."""
    try:
        return {"bert_base": _bert, "whisper_encoder": _whisper, "llama_0_5b": _llama}[name]()
    except ImportError as error:
        raise Unavailable(f"this network needs transformers ({error})") from error


def capturable(model: Any) -> Any:
    """From a model's inputs to its last hidden state. A module of another library is returned as it is."""
    wrapper = {"BertModel": Bert, "WhisperEncoder": Whisper, "LlamaModel": Llama}.get(type(model).__name__)
    return wrapper(model) if wrapper else model


def _bert() -> Any:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(attn_implementation="sdpa"), add_pooling_layer=False)


def _whisper() -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    config = WhisperConfig(
        d_model=whisper.WIDTH,
        encoder_layers=whisper.DEPTH,
        encoder_attention_heads=whisper.HEADS,
        decoder_attention_heads=whisper.HEADS,
        encoder_ffn_dim=4 * whisper.WIDTH,
        attn_implementation="sdpa",
    )
    return WhisperEncoder(config)


def _llama() -> Any:
    from transformers import LlamaConfig, LlamaModel

    shapes = llama.HALF_BILLION
    config = LlamaConfig(
        vocab_size=shapes.vocabulary,
        hidden_size=shapes.width,
        intermediate_size=shapes.hidden,
        num_hidden_layers=shapes.depth,
        num_attention_heads=shapes.heads,
        num_key_value_heads=shapes.kv_heads,
        rms_norm_eps=llama.EPSILON,
        rope_theta=shapes.rotary_base,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return LlamaModel(config)
