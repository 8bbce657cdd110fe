"""GGUF files with the shapes of real models and random weights, which llama.cpp loads too.

python -m benchmarks.language.models Llama-3-8B Q4_0 model.gguf
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from nncompiler.ir import Array


@dataclass(frozen=True)
class Shapes:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    is_tied: bool
    rotary_base: float
    context: int = 8192


SHAPES = {
    "Llama-3.2-1B": Shapes(16, 2048, 8192, 32, 8, 128256, True, 500_000, 131072),
    "Llama-3-8B": Shapes(32, 4096, 14336, 32, 8, 128256, False, 500_000),
    "SmolLM2-135M": Shapes(30, 576, 1536, 9, 3, 49152, True, 100_000),
    "SmolLM2-360M": Shapes(32, 960, 2560, 15, 5, 49152, True, 100_000),
}
TYPES = {  # Of most matrices, of the output matrix, and of the values and the down projection in half the layers.
    "F16": (Type.F16, Type.F16, Type.F16),
    "Q8_0": (Type.Q8_0, Type.Q8_0, Type.Q8_0),
    "Q4_0": (Type.Q4_0, Type.Q6_K, Type.Q4_0),
    "Q4_K_M": (Type.Q4_K, Type.Q6_K, Type.Q6_K),
}
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}  # For rows that are not whole blocks.
# Where a block's scales lie, counted in halves, and their proportions. Other types have one, at the start.
_HALVES: dict[Type, dict[int, float]] = {Type.Q4_K: {0: 1, 1: 7.5}, Type.Q6_K: {-1: 1}}
_POOL = 262_139  # Blocks. It is prime, and above any number of rows, so no row of a matrix repeats.


def _tensors(shapes: Shapes, type: str) -> Iterator[tuple[str, Type, tuple[int, ...]]]:
    """With the types that llama-quantize gives them."""
    usual, output, finer = TYPES[type]
    width, keys, count = shapes.width, shapes.width // shapes.heads * shapes.kv_heads, shapes.layers
    yield "token_embd", output if shapes.is_tied else usual, (shapes.vocabulary, width)
    yield "output_norm", Type.F32, (width,)
    if not shapes.is_tied:
        yield "output", output, (shapes.vocabulary, width)
    for layer in range(count):
        is_coarse = count // 8 <= layer < 7 * count // 8 and (layer - count // 8) % 3 != 2
        sensitive = usual if is_coarse else finer
        yield f"blk.{layer}.attn_norm", Type.F32, (width,)
        yield f"blk.{layer}.attn_q", usual, (width, width)
        yield f"blk.{layer}.attn_k", usual, (keys, width)
        yield f"blk.{layer}.attn_v", sensitive, (keys, width)
        yield f"blk.{layer}.attn_output", usual, (width, width)
        yield f"blk.{layer}.ffn_norm", Type.F32, (width,)
        yield f"blk.{layer}.ffn_gate", usual, (shapes.hidden, width)
        yield f"blk.{layer}.ffn_up", usual, (shapes.hidden, width)
        yield f"blk.{layer}.ffn_down", sensitive, (width, shapes.hidden)


def random_blocks(type: Type, count: int, deviation: float, random: np.random.Generator) -> Array:
    """Bytes [count, bytes of a block], whose values have about this standard deviation."""
    if type == Type.F16:
        return random.normal(0, deviation, (count, 1)).astype(np.float16).view(np.uint8)
    blocks = random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[type][1]), np.uint8)
    if type == Type.Q8_0:
        blocks[blocks == 128] = 0  # No quantiser writes -128, and llama.cpp relies on that.
    scales = random.uniform(0.5, 1, count) * random.choice([-1, 1], count)
    halves = _HALVES.get(type, {0: 1})
    for place, proportion in halves.items():
        blocks.view(np.float16)[:, place] = scales * proportion
    blocks.view(np.float16)[:, list(halves)] *= deviation / gguf.dequantize(blocks[:1024], type).std()
    return blocks


def write_gguf(path: Path, shapes: Shapes, type: str, seed: int = 0) -> Path:
    """Each matrix goes round a pool of random blocks from its own start, and keeps the size of activations."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{type}"])
    writer.add_block_count(shapes.layers)
    writer.add_context_length(shapes.context)
    writer.add_embedding_length(shapes.width)
    writer.add_feed_forward_length(shapes.hidden)
    writer.add_head_count(shapes.heads)
    writer.add_head_count_kv(shapes.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(shapes.rotary_base)
    writer.add_vocab_size(shapes.vocabulary)
    writer.add_tokenizer_model("none")

    tensors = []
    for name, wanted, shape in _tensors(shapes, type):
        kind = _FALLBACKS[wanted] if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), prod(stored), kind)
        tensors.append((kind, shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    @cache
    def pool(kind: Type, inputs: int) -> Array:
        return random_blocks(kind, _POOL, inputs**-0.5, random)

    for (kind, shape), start in zip(tensors, random.choice(_POOL, len(tensors), replace=False), strict=True):
        if kind == Type.F32:
            writer.write_tensor_data(random.uniform(0.75, 1.25, shape).astype(np.float32))
        else:
            blocks = np.roll(pool(kind, shape[-1]), start, axis=0)
            writer.write_tensor_data(np.resize(blocks, gguf.quant_shape_to_byte_shape(shape, kind)))
    writer.close()
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("type", choices=TYPES)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    write_gguf(arguments.path, SHAPES[arguments.model], arguments.type)
