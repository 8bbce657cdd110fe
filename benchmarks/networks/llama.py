"""Hugging Face's Llama: with past keys and values, as optimum exports it, or on one whole prompt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from ..graph import Tensor
from ..layers import Layers
from .inputs import Feeds

OPSET = 21  # The first with 4-bit integers.
EPSILON = 1e-5
BRANCH_GAIN = 0.25
ROLES = ("key", "value")


@dataclass(frozen=True)
class Llama:
    """The defaults are the shapes of SmolLM2-135M. The extents `batch`, `tokens`, `past` and `total` are open."""

    width: int = 576
    depth: int = 30
    heads: int = 9
    kv_heads: int = 3
    hidden: int = 1536
    vocabulary: int = 49152
    rotary_base: float = 100_000.0

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def build(self, name: str) -> onnx.ModelProto:
        """LlamaForCausalLM, with its past."""
        nn = Layers(name, opset=OPSET)
        ids = nn.input("input_ids", "tokens", dtype=np.int64)
        mask = nn.input("attention_mask", "total", dtype=np.int64)
        positions = nn.input("position_ids", "tokens", dtype=np.int64)
        bias, turns = _causal_bias(nn, mask, positions), self._turns(nn, positions)
        x = self._layers(nn, "model.", ids, turns, partial(self._attend_with_past, nn, bias))
        return nn.finish(nn.multiply("lm_head", x, self.vocabulary), "logits", ("tokens", self.vocabulary))

    def prompt(self, nn: Layers, ids: Tensor) -> Tensor:
        """The last hidden state of LlamaModel, which has no cache here."""
        slots = nn.node("Range", nn.integers(0), nn.select(nn.apply("Shape", ids), 0, 1).name, nn.integers(1))
        positions = Tensor(nn.node("Unsqueeze", slots, nn.integers([0])), 0)
        earlier = nn.node("LessOrEqual", slots, nn.node("Unsqueeze", positions.name, nn.integers([1, 3])))
        mask = nn.expand(Tensor(earlier, 0), nn.extent(ids, 0), 1, 1, 1)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            key = nn.transpose(self._repeat(nn, key), 0, 1, 3, 2)
            return nn.attention(query, key, self._repeat(nn, value), mask, scale=self.head_size**-0.5)

        return self._layers(nn, "", ids, self._turns(nn, positions), attend)

    def sample(self, tokens: int, past: int, random: np.random.Generator) -> Feeds:
        """The inputs for one sequence, which goes on by `tokens` after `past`."""
        cache = 1, self.kv_heads, past, self.head_size
        names = (f"past_key_values.{layer}.{role}" for layer in range(self.depth) for role in ROLES)
        return {
            "input_ids": random.integers(self.vocabulary, size=(1, tokens)),
            "attention_mask": np.ones((1, past + tokens), np.int64),
            "position_ids": np.arange(past, past + tokens)[None],
            **{name: random.standard_normal(cache, np.float32) for name in names},
        }

    def _turns(self, nn: Layers, positions: Tensor) -> tuple[str, str]:
        """The cosine and the sine of each channel's angle, as [batch, 1, token, channel]."""
        rates = np.tile(self.rotary_base ** -(np.arange(0, self.head_size, 2) / self.head_size), 2)
        column = nn.node("Unsqueeze", nn.node("Cast", positions.name, to=onnx.TensorProto.FLOAT), nn.integers([1, 3]))
        angles = nn.node("Mul", column, nn.constant(rates))
        return nn.node("Cos", angles), nn.node("Sin", angles)

    def _layers(
        self, nn: Layers, prefix: str, ids: Tensor, turns: tuple[str, str], attend: Callable[..., Tensor]
    ) -> Tensor:
        """`attend` takes a layer's number, and its query, key and value."""
        x = nn.embedding(f"{prefix}embed_tokens", ids.name, self.vocabulary, self.width)
        for layer in range(self.depth):
            scope = f"{prefix}layers.{layer}"
            y = nn.rms_norm(f"{scope}.input_layernorm", x, EPSILON)
            x = nn.add(x, self._attention(nn, f"{scope}.self_attn", y, turns, partial(attend, layer)))
            y = nn.rms_norm(f"{scope}.post_attention_layernorm", x, EPSILON)
            x = nn.add(x, self._feed_forward(nn, f"{scope}.mlp", y))
        return nn.rms_norm(f"{prefix}norm", x, EPSILON)

    def _attention(
        self, nn: Layers, scope: str, x: Tensor, turns: tuple[str, str], attend: Callable[..., Tensor]
    ) -> Tensor:
        def heads(role: str, count: int) -> Tensor:
            y = nn.multiply(f"{scope}.{role}_proj", x, count * self.head_size)
            return nn.transpose(nn.reshape(y, 0, 0, count, self.head_size), 0, 2, 1, 3)

        query = self._rotate(nn, heads("q", self.heads), turns)
        key = self._rotate(nn, heads("k", self.kv_heads), turns)
        y = nn.reshape(nn.transpose(attend(query, key, heads("v", self.kv_heads)), 0, 2, 1, 3), 0, 0, self.width)
        return nn.multiply(f"{scope}.o_proj", replace(y, channels=self.width), self.width, BRANCH_GAIN)

    def _attend_with_past(self, nn: Layers, bias: str, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = self._recall(nn, f"{layer}.key", key), self._recall(nn, f"{layer}.value", value)
        scores = nn.node("MatMul", query.name, nn.transpose(key, 0, 1, 3, 2).name)
        scores = nn.node("Add", nn.node("Mul", scores, nn.constant(self.head_size**-0.5)), bias)
        return Tensor(nn.node("MatMul", nn.node("Softmax", scores, axis=-1), value.name), self.width, 1 / 2)

    def _rotate(self, nn: Layers, x: Tensor, turns: tuple[str, str]) -> Tensor:
        half = self.head_size // 2
        low, high = (nn.node("Slice", x.name, *(nn.integers([n]) for n in (at, at + half, 3))) for at in (0, half))
        across = nn.node("Concat", nn.node("Neg", high), low, axis=3)
        cosine, sine = turns
        return nn.apply("Add", nn.apply("Mul", x, cosine), nn.node("Mul", across, sine))

    def _recall(self, nn: Layers, name: str, new: Tensor) -> Tensor:
        """Append to the past, which makes an output."""
        past = nn.input(f"past_key_values.{name}", self.kv_heads, "past", self.head_size)
        x = nn.apply("Concat", past, new.name, axis=2)
        return self._repeat(nn, nn.output(x, f"present.{name}", (self.kv_heads, "total", self.head_size)))

    def _repeat(self, nn: Layers, x: Tensor) -> Tensor:
        """Each head, once for every query head that shares it."""
        x = nn.expand(nn.apply("Unsqueeze", x, nn.integers([2])), 1, 1, self.heads // self.kv_heads, 1, 1)
        return nn.reshape(x, 0, self.heads, -1, self.head_size)

    def _feed_forward(self, nn: Layers, scope: str, x: Tensor) -> Tensor:
        gate = nn.silu(nn.multiply(f"{scope}.gate_proj", x, self.hidden))
        y = replace(gate, name=nn.node("Mul", gate.name, nn.multiply(f"{scope}.up_proj", x, self.hidden).name))
        return nn.multiply(f"{scope}.down_proj", y, self.width, BRANCH_GAIN)


# The shapes of Qwen2.5-0.5B, but for its vocabulary, with which the model would pass ONNX's limit of 2 GB.
HALF_BILLION = Llama(width=896, depth=24, heads=14, kv_heads=2, hidden=4864, vocabulary=8192, rotary_base=10_000.0)
PROMPT = 2048


def _causal_bias(nn: Layers, mask: Tensor, positions: Tensor) -> str:
    """What to add to scores of [batch, head, token, total]: 0 up to each token's own position, except on padding."""
    total = nn.node("Gather", nn.node("Shape", mask.name), nn.integers(1), axis=0)
    slots = nn.node("Range", nn.integers(0), total, nn.integers(1))
    earlier = nn.node("LessOrEqual", slots, nn.node("Unsqueeze", positions.name, nn.integers([1, 3])))
    present = nn.node("Unsqueeze", nn.node("Cast", mask.name, to=onnx.TensorProto.BOOL), nn.integers([1, 2]))
    return nn.node("Where", nn.node("And", earlier, present), nn.constant(0), nn.constant(np.finfo(np.float32).min))
