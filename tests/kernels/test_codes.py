"""Every code decodes exactly, on the host and in kernels."""

import ml_dtypes
import numpy as np
import pytest

import nncompiler
from nncompiler.codegen.opencl import Printer
from nncompiler.ir import build, nn
from nncompiler.ir.codes import CODES, SplitCode
from nncompiler.ir.interpreter import static_value
from nncompiler.ir.saving import save_graph
from nncompiler.ir.types import INT32
from nncompiler.schedule.storage import Symbol
from nncompiler.schedule.vectors import lanes

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def every_value(name):
    """A Decode of them all, or of float32 a spread, and what ml_dtypes makes of them."""
    code = CODES[name]
    dtype = np.dtype(np.uint8 if isinstance(code, SplitCode) else getattr(ml_dtypes, name, name))
    fields = np.arange(34 if code.bits < 5 else min(1 << code.bits, 1 << 16) + 2) * (65537 if code.bits == 32 else 1)
    fields = (fields % (1 << code.bits)).astype(f"u{dtype.itemsize}").reshape(2, -1)
    values = fields.view(dtype).astype(np.float32)
    return nn.decode(name, fields.view(dtype), np.ones((1, 1), np.float32), np.zeros((1, 1), np.uint8), (1, 1)), values


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (actual, expected)))


@pytest.mark.parametrize("name", CODES)
def test_on_the_host(name):
    node, values = every_value(name)
    arrays, positions = [x.op.value for x in node.inputs], np.random.default_rng(0).permutation(values.size)
    assert_same(static_value(node), values)
    assert_same(node.op.pick(positions, *arrays), values.ravel()[positions])
    assert not node.op.largest(*arrays) < np.nanmax(abs(values))


def test_in_kernels(tmp_path):
    builder, cases = build.GraphBuilder(), {name: every_value(name) for name in CODES}
    (tmp_path / "ir").mkdir()
    save_graph(builder.finish({name: node for name, (node, _) in cases.items()}), tmp_path / "ir")
    nncompiler.compile(tmp_path / "ir", tmp_path / "bundle")
    results = nncompiler.load(tmp_path / "bundle").run({})
    for name, result in results.items():
        assert_same(result, cases[name][1])


@pytest.mark.parametrize("name", CODES)
def test_lanes_stay_together(name):
    text = Printer().assign("y", CODES[name].value(Symbol("fields", INT32, lanes(8))), 8)
    assert "fields" in text
    assert "fields.s" not in text
