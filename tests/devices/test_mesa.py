"""Kernels keep clear of the faults of Mesa's compiler."""

import re

import numpy as np
import pytest

from nncompiler.ir import build
from tests.compiled import run_bundle
from tests.kernels.encoded import compile_graph


@pytest.mark.parametrize("channels", [3, 16])
def test_signed_bytes_are_loaded_before_their_padding_is_chosen(channels, tmp_path):
    x, pads = np.random.default_rng(0).integers(-128, 128, (100, channels), np.int8), [(2, 1), (0, 0)]
    bundle = compile_graph(lambda x: build.pad(x, pads, fill=-103), {"x": x}, tmp_path, target="mali")
    np.testing.assert_array_equal(run_bundle(bundle, {"x": x})["y"], np.pad(x, pads, constant_values=-103))
    (kernel,) = bundle.rglob("*.cl")
    (choice,) = (line for line in kernel.read_text().splitlines() if "-103" in line)
    assert re.search(r"\? t\d+ : ", choice), choice
