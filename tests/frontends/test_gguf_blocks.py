"""GGUF's block types decode as the gguf package decodes them."""

import gguf
import numpy as np
import pytest

from nncompiler.frontends.decoders.blocks import TYPES, dequantised, matrix
from nncompiler.ir import CompileError
from nncompiler.ir.interpreter import static_value
from nncompiler.ir.stored import Stored, arrays_of, stored_bytes


def random_rows(name, rows, k, seed=0):
    """Bytes, and their values. Some blocks have a `d` of 0."""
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


@pytest.mark.parametrize("name", TYPES)
def test_on_the_host(name):
    raw, values = random_rows(name, 700, 1024)
    node = matrix(name, [raw[:3], raw[3:]])
    positions = np.random.default_rng(0).integers(values.size, size=1000)
    np.testing.assert_array_equal(static_value(node), values, strict=True)
    np.testing.assert_array_equal(dequantised(name, raw[1]), values[1], strict=True)
    np.testing.assert_array_equal(node.op.pick(positions, *arrays_of(node)), values.ravel()[positions])
    assert abs(values).max() <= Stored.of(node).largest < 4 * abs(values).max()
    assert stored_bytes(node) < 1.03 * raw.size


def test_a_row_is_whole_blocks():
    with pytest.raises(CompileError, match="not whole blocks of Q4_K"):
        matrix("Q4_K", [np.zeros((2, 18), np.uint8)])
