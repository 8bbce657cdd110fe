"""Kernels that Mesa 22 got wrong, or crashed on. They are right under any driver, and keep clear of its fault."""

import re

import numpy as np
import pytest

from nncompiler.ir import CompileError, build
from nncompiler.profiling.measure import Case, time_kernels
from nncompiler.runtime.devices import select_device
from nncompiler.runtime.errors import DeviceError
from nncompiler.targets import timer
from tests.compiled import compile_model, run_bundle
from tests.kernels.encoded import compile_graph
from tests.runner.harness import small_model


@pytest.mark.parametrize(("channels", "start"), [(3, 0), (32, 0), (32, 1)], ids=["scalars", "aligned", "unaligned"])
def test_signed_bytes_are_padded_without_widening_a_char(channels, start, tmp_path):
    x, pads = np.random.default_rng(0).integers(-128, 128, (100, start + channels), np.int8), [(2, 1), (0, 0)]

    def padded(x):
        return build.pad(build.narrow(x, 1, start, channels), pads, fill=-103)

    bundle = compile_graph(padded, {"x": x}, tmp_path, target="mali")
    actual = run_bundle(bundle, {"x": x})["y"]
    np.testing.assert_array_equal(actual, np.pad(x[:, start:], pads, constant_values=-103))
    (kernel,) = bundle.rglob("*.cl")
    assert re.search(r"\? \(uchar\)|>> 24[,;]", kernel.read_text())


def test_a_choice_between_signed_bytes_and_a_constant(tmp_path):
    x = np.arange(-100, 101, dtype=np.int8)[:, None]
    bundle = compile_graph(lambda x: build.where(build.elementwise("lt", x, 7), x, -5), {"x": x}, tmp_path)
    np.testing.assert_array_equal(run_bundle(bundle, {"x": x})["y"], np.where(x < 7, x, -5))


def test_a_driver_with_no_timer_is_neither_tuned_on_nor_profiled_by_kernel(tmp_path, monkeypatch):
    """Rusticl 22 gives every launch one nanosecond."""
    monkeypatch.setattr(timer, "has_timer", lambda device: False)
    monkeypatch.setenv("NNCOMPILER_CACHE", str(tmp_path / "cache"))
    x = np.ones((8, 64), np.float32)
    with pytest.raises(CompileError, match="has no timer"):
        compile_graph(lambda x: build.matmul(x, build.constant(np.eye(64, dtype="f"))), {"x": x}, tmp_path, tune=True)
    with pytest.raises(DeviceError, match="has no timer"):
        time_kernels(Case(compile_model(small_model(), tmp_path, batch=1), {}, 1), select_device(), 0)
