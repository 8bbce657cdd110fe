"""Give an exported decoder the ports that `ir/decoder.py` describes. Its other inputs follow from their extents."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from ....ir import CompileError, Graph, Node, Port, Shape, TensorType, blame, build, require
from ....ir.decoder import IDS, LOGITS, PAST, TOKENS, Decoder
from ....ir.measuring import Measurer
from ....ir.nn import random
from ....ir.ops import Band
from ....ir.sizes import Extent
from ....ir.types import FLOAT32, INT64, format_shape
from ...source import Request
from ..reader import OnnxSource, read_model
from .attention import group_attention
from .companions import Companions
from .genai import keep_short_angles, keep_whole_cache
from .weights import encode_matrices, trim_tables, widen_halves

_MASK, _POSITIONS, _USES_CACHE = "attention_mask", "position_ids", "use_cache_branch"
_PAST = re.compile(r"past_key_values\.(\d+\.(?:key|value))")
_EXPORT = "export it with its cache, which optimum calls the task text-generation-with-past"


@dataclass(frozen=True)
class OnnxDecoder:
    model: OnnxSource
    cache: Mapping[str, tuple[int, int]]  # The heads and the channels of "0.key" and so on.
    companions: Companions
    reach: int | None  # The longest sequence for which its graph is right, if it shows one.

    @property
    def inputs(self) -> tuple[Port, ...]:
        past = (Port(f"past.{name}", FLOAT32, (1, heads, PAST, size)) for name, (heads, size) in self.cache.items())
        return Port(IDS, INT64, (1, TOKENS)), *past

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        present = {f"present.{name}": (1, heads, None, size) for name, (heads, size) in self.cache.items()}
        return {LOGITS: (1, self.decoder.vocabulary), **present}

    @cached_property
    def decoder(self) -> Decoder:
        *_, vocabulary = self.model.output_shapes.get(LOGITS) or [None]
        if not isinstance(vocabulary, int):
            one = {x.name: tuple(n if isinstance(n, int) else 1 for n in x.shape or ()) for x in self.inputs}
            vocabulary = self.build(one).outputs[LOGITS].shape[1]
        return self.companions.decoder(vocabulary, self.reach)

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        builder, measurer = build.GraphBuilder(), Measurer(self.model.bound)
        given = {x.name: builder.input(x.name, TensorType(x.dtype, tuple(shapes[x.name]))) for x in self.inputs}
        tokens, past = given[IDS].shape[1], given[self.inputs[1].name].shape[2]
        fed = _implied(tokens, past) | {name.replace("past.", "past_key_values."): x for name, x in given.items()}
        results = self.model.lower([build.cast(fed[x.name], x.dtype) for x in self.model.inputs], builder, measurer)

        outputs = {LOGITS: _last_position(results[LOGITS], tokens)}
        for name, (heads, size) in self.cache.items():
            present, shape = results[f"present.{name}"], (1, heads, past + tokens, size)
            mismatch = f"is {format_shape(present.shape)}, and must be the whole cache, {format_shape(shape)}"
            require(present.shape == shape, f"output 'present.{name}' {mismatch}")
            outputs[f"present.{name}"] = present
        graph = builder.finish({name: build.cast(x, FLOAT32) for name, x in outputs.items()}, measurer.checked)
        graph = widen_halves(trim_tables(encode_matrices(graph)))
        # A merged model's branch for a cache was traced for one token, which may have needed no mask.
        is_merged = _USES_CACHE in self.model.body.inputs
        graph = group_attention(graph, is_causal=is_merged)
        is_masked = not is_merged or 2 * sum(isinstance(x.op, Band) for x in graph.nodes) >= len(self.cache)
        require(is_masked, f"its branch for a cache may take only one token: export it without {_USES_CACHE!r}")
        return random.with_key(graph)


def _implied(tokens: Extent, past: Extent) -> dict[str, Node]:
    """One sequence has no padding. A merged model's branch for a cache serves an empty one too."""
    return {
        _MASK: build.broadcast(build.constant(1, INT64), (1, past + tokens)),
        _POSITIONS: build.reshape(build.positions(tokens) + past, (1, tokens)),
        _USES_CACHE: build.constant([True]),
    }


def _last_position(logits: Node, tokens: Extent) -> Node:
    """Some models give no other."""
    fits = logits.dtype.kind == "f" and logits.shape[:-1] in ((1, tokens), (1, 1), (1,))
    require(fits, f"output {LOGITS!r} is {logits.type}, and must have floats for each token")
    rows = build.narrow(logits, -2, logits.shape[-2] - 1, 1)
    return build.reshape(rows, (1, build.fixed(logits.shape[-1], "the size of the vocabulary")))


def _cache_names(model: ModelProto) -> list[str]:
    """Refuses any model that is not such a decoder."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [str(value.name) for value in model.graph.input if value.name not in weights]
    for name in inputs:
        require("encoder" not in name, f"it has the input {name!r}, and encoder-decoder models are not supported")
    cache = [found[1] for name in inputs if (found := _PAST.fullmatch(name))]
    require(any(name.startswith("past") for name in inputs), f"it has no input 'past_key_values.0.key': {_EXPORT}")
    known = IDS, _MASK, _POSITIONS, _USES_CACHE
    for name in inputs:
        supplied = f"{', '.join(known)}, past_key_values.N.key and past_key_values.N.value"
        require(name in known or _PAST.fullmatch(name), f"nothing feeds its input {name!r}; these are fed: {supplied}")
    require(IDS in inputs, f"it has no input {IDS!r}")
    outputs = {value.name for value in model.graph.output}
    for name in LOGITS, *(f"present.{name}" for name in cache):
        require(name in outputs, f"it has no output {name!r}")
    return cache


def _heads_and_channels(past: Port, companions: Companions) -> tuple[int, int]:
    with blame(f"input {past.name!r}"):
        require(past.dtype.kind == "f", f"a cache of {past.dtype} is not supported")
        match past.shape:
            case (_, int(heads), str() | None, size):
                return heads, size if isinstance(size, int) else companions.head_size()
        raise CompileError("its shape must be [batch, heads, past, channels], with fixed heads and an open past")


def read_decoder(model: ModelProto, path: Path, request: Request) -> OnnxDecoder:
    with blame("--context"):
        require(request.outputs is None, "--outputs does not apply to a language model")
        names = _cache_names(model)
    keep_whole_cache(model)
    reach = keep_short_angles(model, path)
    source, companions = read_model(model, path, request), Companions.of(path)
    ports = {x.name: x for x in source.inputs}
    with blame("--context"):
        if isinstance(tokens := (ports[IDS].shape or [None])[-1], int):
            raise CompileError(f"its input {IDS!r} takes {tokens} token(s), and must take any number: {_EXPORT}")
        cache = {name: _heads_and_channels(ports[f"past_key_values.{name}"], companions) for name in names}
    return OnnxDecoder(source, cache, companions, reach)
