"""Hugging Face's BertModel, up to its last hidden state: that is, without the pooler."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from ..graph import Extent, Tensor
from ..layers import Layers

TOKENS = 128
VOCABULARY, POSITIONS, TOKEN_TYPES = 30522, 512, 2
WIDTH, MINILM_WIDTH, HEADS = 768, 384, 12
EPSILON = 1e-12

# Random attention averages the tokens. Any stronger, and by the last layer they would all be much the same.
BRANCH_GAIN = 0.25


def bert(nn: Layers, ids: Tensor, mask: Tensor, depth: int, width: int) -> Tensor:
    batch = nn.extent(ids, 0)
    x = _embed(nn, ids, batch, width)
    mask = nn.apply("Unsqueeze", nn.apply("Cast", mask, to=onnx.TensorProto.BOOL), nn.integers([1, 2]))
    mask = nn.expand(mask, batch, 1, TOKENS, TOKENS)
    for index in range(depth):
        name = f"encoder.layer.{index}"
        x = _join(nn, f"{name}.attention.output", _attention(nn, f"{name}.attention.self", x, mask, batch), x)
        x = _join(nn, f"{name}.output", nn.gelu(nn.project(f"{name}.intermediate.dense", x, 4 * width)), x)
    return x


bert_base = partial(bert, depth=12, width=WIDTH)
minilm = partial(bert, depth=6, width=MINILM_WIDTH)


def _embed(nn: Layers, ids: Tensor, batch: Extent, width: int) -> Tensor:
    types = nn.expand(replace(ids, name=nn.integers(np.zeros((1, TOKENS)))), batch, TOKENS)
    positions = nn.integers([np.arange(TOKENS)])
    x = nn.embedding("embeddings.word_embeddings", ids.name, VOCABULARY, width)
    x = nn.add(x, nn.embedding("embeddings.token_type_embeddings", types.name, TOKEN_TYPES, width))
    x = nn.add(x, nn.embedding("embeddings.position_embeddings", positions, POSITIONS, width))
    return nn.layer_norm("embeddings.LayerNorm", x, EPSILON)


def _attention(nn: Layers, name: str, x: Tensor, mask: Tensor, batch: Extent) -> Tensor:
    def heads(role: str, *order: int) -> Tensor:
        y = nn.reshape(nn.project(f"{name}.{role}", x, x.channels), batch, TOKENS, -1, x.channels // HEADS)
        return replace(nn.transpose(y, *order), channels=x.channels // HEADS)

    y = nn.attention(heads("query", 0, 2, 1, 3), heads("key", 0, 2, 3, 1), heads("value", 0, 2, 1, 3), mask)
    return replace(nn.reshape(nn.transpose(y, 0, 2, 1, 3), batch, TOKENS, -1), channels=x.channels)


def _join(nn: Layers, name: str, branch: Tensor, shortcut: Tensor) -> Tensor:
    y = nn.add(nn.project(f"{name}.dense", branch, shortcut.channels, BRANCH_GAIN), shortcut)
    return nn.layer_norm(f"{name}.LayerNorm", y, EPSILON)
