"""Products by encoded weights, as saved IR, with what NumPy makes of the same numbers."""

from dataclasses import dataclass

import gguf
import numpy as np

import nncompiler
from nncompiler.ir import TensorType, build, nn
from nncompiler.ir.saving import save_graph
from nncompiler.schedule.algorithms.decoding import DecodingGemm
from tests.compiled import hopper_target, manifest
from tests.kernels.contractions import normal


@dataclass(frozen=True)
class Weights:
    node: object
    values: np.ndarray


def weights(random, shape, block, code="uint4", zeros="whole", scales=np.float32):
    """`zeros` is "whole", "uniform" or "fractional"."""
    bits, dtype = int(code[-1]), np.uint8 if code[0] == "u" else np.int8
    least = 0 if code[0] == "u" else -(1 << bits - 1)
    counts = [-(-extent // length) for extent, length in zip(shape, block, strict=True)]
    numbers = random.integers(least, least + (1 << bits), shape, dtype)
    steps = (normal(random, *counts) / (1 << bits)).astype(scales)
    origins = random.integers(least, least + (1 << bits), [1] * len(shape) if zeros == "uniform" else counts, dtype)
    origins = origins + normal(random, *counts) if zeros == "fractional" else origins

    def spread(each):
        return np.kron(np.broadcast_to(each, counts).astype(np.float64), np.ones(block))[tuple(map(slice, shape))]

    return Weights(nn.decode(code, numbers, steps, origins, block), (numbers - spread(origins)) * spread(steps))


def compile_graph(function, types, folder, **options):
    """The bundle for a function from inputs of these types to the output `y`."""
    builder = build.GraphBuilder()
    y = function(*(builder.input(name, TensorType(x.dtype, x.shape)) for name, x in types.items()))
    builder.label("layer", [y])
    (folder / "ir").mkdir()
    save_graph(builder.finish({"y": y}), folder / "ir")
    if options.get("target") == "nvidia-hopper":
        options["target"] = hopper_target(folder)
    nncompiler.compile(folder / "ir", folder / "bundle", **options)
    return folder / "bundle"


def way(found):
    """The name of a candidate's multiply if that decodes, and otherwise "decode first" or its algorithm's name."""
    if isinstance(found, DecodingGemm):
        return type(found.multiply).__name__.removesuffix("Multiply")
    return "decode first" if found.name == "gemm" else found.name


def stored_bytes(bundle):
    return sum(manifest(bundle)["weights"]["segments"])


def random_rows(name, rows, k, seed=0):
    """Bytes of a GGUF type, and their values. Some blocks have a `d` of 0."""
    random, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType[name]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    if length == 1:
        raw = gguf.quants.quantize(random.standard_normal((rows, k), np.float32), kind).view(np.uint8)
    else:
        blocks = random.integers(0, 256, (rows, k // length, size), np.uint8)
        start, count = size - 2 if name == "Q6_K" else 0, 1 + (name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K"))
        halves = random.standard_normal((rows, k // length, count)) / length / (16 if name == "Q6_K" else 1)
        halves[::5, 0, 0] = 0
        blocks[..., start : start + 2 * count] = halves.astype(np.float16).view(np.uint8)
        raw = blocks.reshape(rows, -1)
    return raw, gguf.quants.dequantize(raw, kind)
