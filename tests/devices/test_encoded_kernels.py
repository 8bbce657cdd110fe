"""The kernels for encoded weights stay within their buffers under Oclgrind, and build for NVIDIA."""

import numpy as np
import pytest

from nncompiler.ir import build
from nncompiler.targets import find_target
from tests.compiled import needs_oclgrind
from tests.devices import test_ptx
from tests.devices.test_dot_products import assembly, needs_clang
from tests.devices.test_simulated import apart, simulate  # noqa: F401
from tests.kernels.contractions import force, normal
from tests.kernels.encoded import compile_graph, way, weights
from tests.onnx_models import assert_close


def by(w):
    return lambda x: build.matmul(x, build.transpose(w.node, (1, 0)))


@needs_oclgrind
@pytest.mark.usefixtures("apart")
@pytest.mark.parametrize(
    ("name", "target", "block"),
    [
        ("Team", "amd-gcn", (1, 16)),
        ("Simt", "intel-gpu", (5, 1)),
        ("FewRows", "videocore4", (3, 32)),
        ("ManyRows", "cpu-avx512", (1, 32)),
    ],
)
def test_ragged_matrices_under_oclgrind(name, target, block, tmp_path, monkeypatch):
    random, target = np.random.default_rng(0), f"{target},chain_groups=0"
    force(monkeypatch, random, lambda found: way(found) == name)
    w, feeds = weights(random, (37, 333), block), {"x": normal(random, 3, 333)}
    result = simulate(compile_graph(by(w), feeds, tmp_path, target=target), feeds, find_target(target, None))
    assert (result.returncode, result.stderr) == (0, "")
    assert_close(np.load(tmp_path / "outputs.npz")["y"], (feeds["x"] @ w.values.T).astype(np.float32))


@needs_oclgrind
@pytest.mark.usefixtures("apart")
@pytest.mark.parametrize(("name", "target"), [("FewShorts", "cpu-avx2"), ("ManyShorts", "cpu-avx512")])
def test_shorts_under_oclgrind(name, target, tmp_path, monkeypatch):
    random, target = np.random.default_rng(0), f"{target},chain_groups=0"
    force(monkeypatch, random, lambda found: way(found) == name and found.multiply.rows == 3)
    w, feeds = weights(random, (37, 160), (1, 32)), {"x": normal(random, 4, 160)}
    bundle = compile_graph(by(w), feeds, tmp_path, target=target, precision="fp16")
    result = simulate(bundle, feeds, find_target(target, None))
    assert (result.returncode, result.stderr) == (0, "")
    assert_close(np.load(tmp_path / "outputs.npz")["y"], (feeds["x"] @ w.values.T).astype(np.float32))


@needs_clang
@pytest.mark.parametrize("bits", [256, 512])
def test_shorts_use_vnni_where_the_cpu_has_it(bits, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    force(monkeypatch, random, lambda found: way(found) == "FewShorts")
    w, feeds = weights(random, (16, 64), (1, 32)), {"x": normal(random, 1, 64)}
    bundle = compile_graph(by(w), feeds, tmp_path, target="cpu-avx2,chain_groups=0", precision="fp16")
    (source,), flags = bundle.glob("kernels/*matmul.cl"), ("-target", "x86_64", "-march=haswell")
    assert "vpdpwssd" in assembly(source, *flags, f"-DNN_VNNI={bits}")
    assert "vpmaddwd" in assembly(source, *flags)


@test_ptx.pytestmark
@pytest.mark.parametrize(
    ("rows", "precision", "stem", "instruction"),
    [
        (1, "fp32", "matmul_row", "ld.global.cs.v4"),
        (2, "fp32", "matmul_stream", "ld.global.nc.v4.u32"),
        (512, "fp16", "pack", "st.global.v4"),
    ],
)
def test_wide_accesses_on_nvidia(rows, precision, stem, instruction, tmp_path):
    random = np.random.default_rng(0)
    w, feeds = weights(random, (1024, 1024), (1, 32), scales=np.float16), {"x": normal(random, rows, 1024)}
    bundle = compile_graph(by(w), feeds, tmp_path, target=test_ptx.APART, precision=precision)
    built = [test_ptx.assemble(path, "sm_90a", tmp_path) for path in bundle.glob(f"kernels/*{stem}.cl")]
    assert built and all(instruction in ptx for ptx in built)
