"""From the tensors of a file to the nodes that every graph of the model shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ...ir import Array, Node, Shape, blame, build, require
from ...ir.types import format_shape
from ..source import Encode
from . import blocks
from .architectures import QKV, Description

_NAMES_SHOWN = 3


class Tensor(NamedTuple):
    """One that has not been read yet."""

    type: str
    shape: Shape
    read: Callable[[], Array]  # Its rows, as bytes. Nothing else holds them, not even a mapping of the file.

    def floats(self) -> Array:
        return blocks.dequantised(self.type, self.read()).reshape(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    """A model's tensors, and the conventions of their format."""

    tensors: Mapping[str, Tensor]
    name: Callable[[str, int | None], str]  # For a role in a layer, or outside all. It lacks ".weight" or ".bias".
    norm_offset: float = 0
    is_interleaved: bool = False

    def checked(self, name: str, shape: Shape) -> Tensor:
        require(name in self.tensors, f"tensor {name!r} is missing")
        tensor, types = self.tensors[name], ", ".join(blocks.TYPES)
        with blame(f"tensor {name!r}"):
            require(tensor.type in blocks.TYPES, f"its type {tensor.type} is not supported; these are: {types}")
            require(tensor.shape == shape, f"its shape is {format_shape(tensor.shape)}, not {format_shape(shape)}")
        return tensor


class Norm(NamedTuple):
    name: str
    scale: Node


class Dense(NamedTuple):
    """One product, which may stand for several of the model's."""

    name: str
    matrix: Node  # [outputs, inputs]
    bias: Node | None
    parts: Sequence[int]  # How many of its outputs each of those has.


class Layer(NamedTuple):
    attention_name: str
    feed_forward_name: str
    norms: Mapping[str, Norm]  # By role.
    qkv: Sequence[Dense]
    output: Dense
    gate_up: Sequence[Dense]
    down: Dense


class Weights(NamedTuple):
    embeddings: Dense
    output: Dense
    output_norm: Norm
    layers: Sequence[Layer]


class _Matrix(NamedTuple):
    role: str
    parts: Sequence[int]
    inputs: int


def _products(model: Description) -> list[list[_Matrix]]:
    """A layer's matrices, in the order of `Layer`."""
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    qkv = [_Matrix(role, [n], model.width) for role, n in zip(QKV, (queries, keys, keys), strict=True)]
    gate_up = [_Matrix(role, [model.hidden], model.width) for role in ("ffn_gate", "ffn_up")]
    if model.architecture.has_fused_matrices:
        qkv = [_Matrix("attn_qkv", [queries, keys, keys], model.width)]
        gate_up = [_Matrix("ffn_up", [model.hidden] * 2, model.width)]
    output, down = _Matrix("attn_output", [model.width], queries), _Matrix("ffn_down", [model.width], model.hidden)
    return [qkv, [output], gate_up, [down]]


def _norms(model: Description) -> dict[str, int]:
    """The length of each of a layer's norms."""
    roles = ["attn_norm", "ffn_norm", *["post_attention_norm", "post_ffw_norm"] * model.architecture.has_post_norms]
    of_heads = ["attn_q_norm", "attn_k_norm"] * model.architecture.has_head_norms
    return dict.fromkeys(roles, model.width) | dict.fromkeys(of_heads, model.head_size)


@dataclass(frozen=True)
class _Reader:
    model: Description
    checkpoint: Checkpoint
    encode: Encode | None

    def expected(self) -> Iterator[tuple[str, Shape]]:
        model, name = self.model, self.checkpoint.name
        for role in ["token_embd"] if model.is_tied else ["token_embd", "output"]:
            yield f"{name(role, None)}.weight", (model.vocabulary, model.width)
        yield f"{name('output_norm', None)}.weight", (model.width,)
        for layer in range(len(model.layers)):
            for role, length in _norms(model).items():
                yield f"{name(role, layer)}.weight", (length,)
            for role, parts, inputs in (matrix for product in _products(model) for matrix in product):
                yield f"{name(role, layer)}.weight", (sum(parts), inputs)
                if role in model.biases:
                    yield f"{name(role, layer)}.bias", (sum(parts),)

    def tensor(self, role: str, layer: int | None, kind: str = "weight") -> Tensor:
        return self.checkpoint.tensors[f"{self.checkpoint.name(role, layer)}.{kind}"]

    def in_order(self, role: str, rows: Array) -> Array:
        """With the channels of a head that turn together half a head apart."""
        if not (self.checkpoint.is_interleaved and role in QKV[:2]):
            return rows
        return rows.reshape(-1, self.model.head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    def norm(self, role: str, layer: int | None = None) -> Norm:
        scale = self.tensor(role, layer).floats() + self.checkpoint.norm_offset
        return Norm(self.checkpoint.name(role, layer), build.constant(scale))

    def dense(self, matrices: Sequence[_Matrix], layer: int | None = None) -> Dense:
        roles, bias = [matrix.role for matrix in matrices], None
        first, *others = (self.checkpoint.name(role, layer) for role in roles)
        name = "+".join([first, *(other.rpartition(".")[2] for other in others)])
        with blame(f"tensor {name!r}"):
            rows = [self.in_order(role, self.tensor(role, layer).read()) for role in roles]
            weights = blocks.matrix(self.tensor(roles[0], layer).type, rows)
        weights = self.encode(weights, name) if self.encode else weights
        if roles[0] in self.model.biases:
            biases = [self.in_order(role, self.tensor(role, layer, "bias").floats()) for role in roles]
            bias = build.constant(np.concatenate(biases))
        return Dense(name, weights, bias, [n for matrix in matrices for n in matrix.parts])

    def layer(self, layer: int) -> Layer:
        def kind(matrix: _Matrix) -> tuple[str, bool]:
            return self.tensor(matrix.role, layer).type, matrix.role in self.model.biases

        qkv, (output,), gate_up, (down,) = (
            [self.dense(list(run), layer) for _, run in groupby(product, kind)] for product in _products(self.model)
        )
        norms = {role: self.norm(role, layer) for role in _norms(self.model)}
        name = self.checkpoint.name
        return Layer(name("attn", layer), name("ffn", layer), norms, qkv, output, gate_up, down)


def read_weights(model: Description, checkpoint: Checkpoint, encode: Encode | None) -> Weights:
    """Every tensor is checked before any is read. The largest come first, while there is room for their bytes too."""
    reader, extra = _Reader(model, checkpoint, encode), dict(checkpoint.tensors)
    for name, shape in reader.expected():
        checkpoint.checked(name, shape)
        del extra[name]
    more = f" and {len(extra) - _NAMES_SHOWN} more" * (len(extra) > _NAMES_SHOWN)
    require(
        not extra, f"it has tensors that its architecture lacks: {', '.join(map(repr, [*extra][:_NAMES_SHOWN]))}{more}"
    )

    def table(role: str) -> Dense:
        return reader.dense([_Matrix(role, [model.vocabulary], model.width)])

    embeddings = table("token_embd")
    output = embeddings._replace(name=checkpoint.name("output", None)) if model.is_tied else table("output")
    return Weights(embeddings, output, reader.norm("output_norm"), [*map(reader.layer, range(len(model.layers)))])
