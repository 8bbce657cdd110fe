"""The graph of a language model, with the ports that `ir/decoder.py` describes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...ir import Graph, Node, Port, Shape, TensorType, build, nn, ops, require
from ...ir.decoder import IDS, LOGITS, PAST, TOKENS, Decoder, Text
from ...ir.sizes import high
from ...ir.types import FLOAT32, INT64
from ..source import Request
from .architectures import ACTIVATIONS, Attention, Description
from .rotary import rotated, waves
from .weights import Checkpoint, Dense, Layer, Norm, Weights, read_weights


def _cache(model: Description) -> list[str]:
    return [f"{layer}.{kind}" for layer in range(len(model.layers)) for kind in ("key", "value")]


def _last(x: Node) -> Node:
    return build.narrow(x, 1, x.shape[1] - 1, 1)


class _Pass:
    """One call of the model, as it is being built. Activations are [1, tokens, channels]."""

    def __init__(self, model: Description, builder: build.GraphBuilder, inputs: Mapping[str, Node]) -> None:
        self.model, self.builder, self.inputs = model, builder, inputs
        self.tokens, self.past = inputs[IDS].shape[1], inputs["past.0.key"].shape[2]
        self.present: dict[str, Node] = {}
        self.waves = {each: self.named("rotary", waves(each, self.past, self.tokens)) for each in model.rotaries}

    def named(self, name: str, x: Node) -> Node:
        self.builder.label(name, [x])
        return x

    def normalised(self, x: Node, norm: Norm | None) -> Node:
        return self.named(norm.name, nn.rms_norm(x, norm.scale, [-1], self.model.epsilon)) if norm else x

    def projected(self, x: Node, products: Sequence[Dense]) -> list[Node]:
        results = []
        for dense in products:
            results += nn.cut(self.named(dense.name, nn.linear(x, dense.matrix, dense.bias)), -1, dense.parts)
        return results

    def embedded(self, table: Dense) -> Node:
        ids = self.inputs[IDS]
        for reach in filter(None, (rotary.reach for rotary in self.waves)):
            ids = build.provided(ids, reach.tokens - self.past - self.tokens, reach.refusal)
        x = build.gather(table.matrix, ids, 0)
        return self.named(
            table.name, x * math.sqrt(self.model.width) if self.model.architecture.scales_embeddings else x
        )

    def appended(self, name: str, new: Node) -> Node:
        """All the keys or the values so far, to broadcast over the query heads that share them."""
        past = self.inputs[f"past.{name}"]
        present = self.present[f"present.{name}"] = build.concat([past, build.transpose(new, (0, 2, 1, 3))], 2)
        return build.unsqueeze(present, [2])

    def attended(self, x: Node, number: int, layer: Layer, attention: Attention) -> Node:
        model, tokens, turns = self.model, self.tokens, self.waves[attention.rotary]
        queries, keys, values = (
            build.reshape(part, (1, tokens, part.shape[-1] // model.head_size, model.head_size))
            for part in self.projected(self.normalised(x, layer.norms["attn_norm"]), layer.qkv)
        )
        queries = self.normalised(queries, layer.norms.get("attn_q_norm"))
        keys = self.normalised(keys, layer.norms.get("attn_k_norm"))
        grouped = (1, tokens, model.kv_heads, model.heads // model.kv_heads, model.head_size)
        queries = build.transpose(build.reshape(rotated(queries, turns), grouped), (0, 2, 3, 1, 4))
        keys, values = self.appended(f"{number}.key", rotated(keys, turns)), self.appended(f"{number}.value", values)

        seen = self.past + tokens
        scores = build.matmul(queries, build.transpose(keys, (0, 1, 2, 4, 3))) * model.score_scale
        band = ops.Band(tokens, seen, attention.window if attention.window < high(seen) else 0)()
        mixed = build.matmul(nn.softmax(build.where(band, scores, -math.inf), [-1]), values)
        joined = build.reshape(build.transpose(mixed, (0, 3, 1, 2, 4)), (1, tokens, model.heads * model.head_size))
        return self.named(layer.attention_name, joined)

    def gated(self, x: Node, layer: Layer) -> Node:
        gate, up = self.projected(self.normalised(x, layer.norms["ffn_norm"]), layer.gate_up)
        return self.named(layer.feed_forward_name, ACTIVATIONS[self.model.activation](gate) * up)

    def added(self, residual: Node, x: Node, dense: Dense, norm: Norm | None) -> Node:
        y = nn.linear(x, dense.matrix, dense.bias)
        if norm is None:
            return self.named(dense.name, residual + y)
        y = nn.rms_norm(self.named(dense.name, y), norm.scale, [-1], self.model.epsilon)
        return self.named(norm.name, residual + y)

    def logits(self, weights: Weights) -> Node:
        x = self.embedded(weights.embeddings)
        for number, (layer, attention) in enumerate(zip(weights.layers, self.model.layers, strict=True)):
            mixed = self.attended(x, number, layer, attention)
            if layer is weights.layers[-1]:  # From here on, nothing reads the other positions.
                x, mixed = _last(x), _last(mixed)
            x = self.added(x, mixed, layer.output, layer.norms.get("post_attention_norm"))
            x = self.added(x, self.gated(x, layer), layer.down, layer.norms.get("post_ffw_norm"))
        (logits,) = self.projected(self.normalised(build.squeeze(x, [1]), weights.output_norm), [weights.output])
        return logits


@dataclass(frozen=True)
class LanguageModel:
    description: Description
    weights: Weights
    decoder: Decoder

    @property
    def inputs(self) -> tuple[Port, ...]:
        model = self.description
        past = (Port(f"past.{name}", FLOAT32, (1, model.kv_heads, PAST, model.head_size)) for name in _cache(model))
        return Port(IDS, INT64, (1, TOKENS)), *past

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        model = self.description
        present = {f"present.{name}": (1, model.kv_heads, None, model.head_size) for name in _cache(model)}
        return {LOGITS: (1, model.vocabulary), **present}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        builder = build.GraphBuilder()
        inputs = {x.name: builder.input(x.name, TensorType(x.dtype, tuple(shapes[x.name]))) for x in self.inputs}
        call = _Pass(self.description, builder, inputs)
        return builder.finish({LOGITS: call.logits(self.weights), **call.present})


def language_model(
    model: Description, checkpoint: Checkpoint, end_tokens: Sequence[int], text: Text | None, request: Request
) -> LanguageModel:
    require(request.outputs is None, "--outputs does not apply to a language model")
    longest = model.trained_context
    for reach in filter(None, (rotary.reach for rotary in model.rotaries)):
        require((request.context or 0) <= reach.tokens, reach.refusal)
        longest = min(longest, reach.tokens)
    ends = tuple(token for token in dict.fromkeys(end_tokens) if 0 <= token < model.vocabulary)
    decoder = Decoder(model.vocabulary, longest, ends, text, model.architecture.needs_range)
    return LanguageModel(model, read_weights(model, checkpoint, request.encode), decoder)
