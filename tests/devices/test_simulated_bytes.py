"""The kernels for bytes under Oclgrind, which sees every stray access and has none of x86's instructions."""

import numpy as np
import pytest

from nncompiler.schedule.algorithms.direct import Direct
from nncompiler.schedule.algorithms.pairs import BackToBack
from nncompiler.targets import find_target
from tests.compiled import compile_model, launches
from tests.devices.test_simulated import apart, pytestmark, simulate  # noqa: F401
from tests.kernels.quantised import run_quantised
from tests.kernels.test_integer_tensor import convolutions
from tests.kernels.test_pairs import force_pairs

LAYERS = (
    ((16, 3, 3, 3), 0, {"strides": [2, 2], "pads": [1] * 4}),
    ((16, 1, 3, 3), 9, {"group": 16, "pads": [1] * 4}),
    ((64, 16, 3, 3), 0, {"pads": [1] * 4}),
    ((37, 64, 1, 1), 131, {}),
    ((5, 37, 1, 1), 3, {}),
)


@pytest.mark.usefixtures("apart")
@pytest.mark.parametrize(
    ("target", "conv", "algorithm"),
    [
        ("cpu-avx2", "winograd", "winograd"),
        ("cpu-avx512,dot_product=vnni", "gemm", "gemm"),
        ("nvidia-hopper,tensor_cores=emulated,tensor_local_memory=49152", "auto", "gemm+gemm"),
    ],
)
def test_a_quantised_network(target, conv, algorithm, tmp_path, monkeypatch):
    random, target = np.random.default_rng(0), f"{target},chain_groups=0"
    model, feeds = convolutions(random, (1, 3, 9, 13), *LAYERS)
    force_pairs(monkeypatch, random, BackToBack)
    monkeypatch.setattr(Direct, "seconds", lambda self, target: 1.0)
    bundle = compile_model(model, tmp_path, target=target, conv=conv)
    assert algorithm in {launch["algorithm"] for launch in launches(bundle)}
    result = simulate(bundle, feeds, find_target(target, None))
    assert (result.returncode, result.stderr) == (0, "")
    np.testing.assert_array_equal(np.load(tmp_path / "outputs.npz")["y"], run_quantised(model, feeds)["y"])
