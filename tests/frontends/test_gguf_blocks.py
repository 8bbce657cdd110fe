"""GGUF's block types decode as the gguf package decodes them."""

import numpy as np
import pytest

from nncompiler.frontends.decoders.blocks import TYPES, dequantised, matrix
from nncompiler.ir import CompileError
from nncompiler.ir.interpreter import static_value
from nncompiler.ir.stored import Stored, arrays_of, stored_bytes
from tests.kernels.encoded import random_rows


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
