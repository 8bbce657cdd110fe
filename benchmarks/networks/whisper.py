"""Hugging Face's WhisperEncoder, with the shapes of whisper-base, on 30 seconds of sound."""

from dataclasses import replace

import numpy as np

from ..graph import Extent, Tensor
from ..layers import Layers
from .bert import BRANCH_GAIN

BANDS, FRAMES = 80, 3000
TOKENS = FRAMES // 2
DEPTH, WIDTH, HEADS = 6, 512, 8
HEAD_SIZE = WIDTH // HEADS
EPSILON = 1e-5


def whisper_encoder(nn: Layers, x: Tensor) -> Tensor:
    batch = nn.extent(x, 0)
    x = nn.gelu(nn.conv("conv1", x, WIDTH, 3, bias=True, axes=1))
    x = nn.gelu(nn.conv("conv2", x, WIDTH, 3, stride=2, bias=True, axes=1))
    x = nn.add(nn.transpose(x, 0, 2, 1), nn.embedding("embed_positions", nn.integers(np.arange(TOKENS)), TOKENS, WIDTH))
    for index in range(DEPTH):
        name = f"layers.{index}"
        y = nn.layer_norm(f"{name}.self_attn_layer_norm", x, EPSILON)
        x = nn.add(x, _attention(nn, f"{name}.self_attn", y, batch))
        y = nn.gelu(nn.project(f"{name}.fc1", nn.layer_norm(f"{name}.final_layer_norm", x, EPSILON), 4 * WIDTH))
        x = nn.add(x, nn.project(f"{name}.fc2", y, WIDTH, BRANCH_GAIN))
    return nn.layer_norm("layer_norm", x, EPSILON)


def _attention(nn: Layers, name: str, x: Tensor, batch: Extent) -> Tensor:
    """The query is scaled before it is split into heads, and the key has no bias."""

    def heads(y: Tensor, *order: int) -> Tensor:
        return nn.transpose(nn.reshape(y, batch, TOKENS, HEADS, HEAD_SIZE), *order)

    query = heads(nn.apply("Mul", nn.project(f"{name}.q_proj", x, WIDTH), nn.constant(HEAD_SIZE**-0.5)), 0, 2, 1, 3)
    key = heads(nn.multiply(f"{name}.k_proj", x, WIDTH), 0, 2, 3, 1)
    value = heads(nn.project(f"{name}.v_proj", x, WIDTH), 0, 2, 1, 3)
    y = nn.reshape(nn.transpose(nn.attention(query, key, value, scale=1), 0, 2, 1, 3), batch, TOKENS, -1)
    return nn.project(f"{name}.out_proj", replace(y, channels=WIDTH), WIDTH, BRANCH_GAIN)
