"""torchvision's Vision Transformer."""

from dataclasses import replace

from ..graph import Extent, Tensor
from ..layers import Layers
from .blocks import BRANCH_GAIN, CLASSES

PATCH, PATCHES = 16, 14 * 14
TOKENS = 1 + PATCHES
DEPTH, WIDTH, HEADS = 12, 768, 12
EPSILON = 1e-6


def vit_b_16(nn: Layers, x: Tensor) -> Tensor:
    batch = nn.extent(x, 0)
    x = _embed(nn, x, batch)
    for index in range(DEPTH):
        name = f"encoder.layers.encoder_layer_{index}"
        x = nn.add(_attention(nn, f"{name}.self_attention", nn.layer_norm(f"{name}.ln_1", x, EPSILON), batch), x)
        y = nn.gelu(nn.project(f"{name}.mlp.0", nn.layer_norm(f"{name}.ln_2", x, EPSILON), 4 * WIDTH))
        x = nn.add(x, nn.project(f"{name}.mlp.3", y, WIDTH, BRANCH_GAIN))
    return nn.linear("heads.head", nn.select(nn.layer_norm("encoder.ln", x, EPSILON), axis=1, index=0), CLASSES)


def _embed(nn: Layers, x: Tensor, batch: Extent) -> Tensor:
    """The class token and then one for each patch, with their positions added."""
    x = nn.conv("conv_proj", x, WIDTH, PATCH, stride=PATCH, padding=0, bias=True)
    x = nn.transpose(nn.reshape(x, batch, WIDTH, PATCHES), 0, 2, 1)
    nn.scope = ""
    first = nn.expand(Tensor(nn.parameter("class_token", (1, 1, WIDTH), -1, 1), WIDTH), batch, 1, 1)
    x = nn.apply("Concat", first, x.name, axis=1)
    return nn.apply("Add", x, nn.parameter("encoder.pos_embedding", (1, TOKENS, WIDTH), -1, 1))


def _attention(nn: Layers, name: str, x: Tensor, batch: Extent) -> Tensor:
    """nn.MultiheadAttention, which puts tokens ahead of the batch, and has one product for query, key and value."""
    packed = nn.project(name, nn.transpose(x, 1, 0, 2), 3 * WIDTH, prefix="in_proj_")
    packed = nn.apply("Unsqueeze", nn.reshape(packed, TOKENS, batch, 3, WIDTH), nn.integers([0]))
    packed = nn.apply("Squeeze", nn.transpose(packed, 3, 1, 2, 0, 4), nn.integers([3]))
    query, key, value = (_heads(nn, nn.select(packed, axis=0, index=index), batch) for index in range(3))
    y = nn.attention(query, nn.transpose(key, 0, 1, 3, 2), value)
    y = replace(nn.reshape(nn.transpose(y, 2, 0, 1, 3), -1, WIDTH), channels=WIDTH)
    return nn.transpose(nn.reshape(nn.linear(f"{name}.out_proj", y, WIDTH), TOKENS, batch, WIDTH), 1, 0, 2)


def _heads(nn: Layers, x: Tensor, batch: Extent) -> Tensor:
    channels = WIDTH // HEADS
    x = nn.transpose(nn.reshape(x, TOKENS, -1, channels), 1, 0, 2)
    return replace(nn.reshape(x, batch, HEADS, TOKENS, channels), channels=channels)
