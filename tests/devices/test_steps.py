"""A decoder's step on a GPU: one chain, which builds for NVIDIA, and whose kernels have no race under Oclgrind."""

from dataclasses import replace

import numpy as np
import pytest

import nncompiler
from benchmarks.language.models import SHAPES, write_gguf
from nncompiler.targets import find_target
from tests.compiled import hopper_target, manifest, needs_oclgrind
from tests.devices import test_ptx
from tests.devices.test_simulated import apart, simulate  # noqa: F401
from tests.language.models import interpreted, write_llama
from tests.onnx_models import assert_close

SMALL = replace(SHAPES["Llama-3-8B"], layers=2, width=64, hidden=96, heads=4, kv_heads=2, vocabulary=50)


def enqueued(bundle):
    return [launch["kernel"].split("_", 1)[1] for launch in manifest(bundle)["plans"][0]["launches"]]


@test_ptx.pytestmark
def test_a_step_is_one_wide_chain_that_assembles(tmp_path):
    shapes = replace(SMALL, layers=3, width=256, hidden=512)
    nncompiler.compile(write_gguf(tmp_path / "m.gguf", shapes, "Q4_0"), tmp_path / "out", target="nvidia-hopper")
    assert enqueued(tmp_path / "out") == ["chain"]
    chain = manifest(tmp_path / "out")["plans"][0]["launches"][0]
    assert chain["local_size"] == 512 and len({link["kernel"] for link in chain["links"]}) <= 13
    ptx = test_ptx.assemble(tmp_path / "out" / "kernels" / f"{chain['kernel']}.cl", "sm_90a", tmp_path)
    assert "dp2a.lo" in ptx and "ld.global.cs.v4" in ptx


def test_a_chained_step_is_right(tmp_path):
    path, ids = write_gguf(tmp_path / "m.gguf", SMALL, "Q4_0"), np.arange(3, 33)
    nncompiler.compile(path, tmp_path / "out", context=30, target=hopper_target(tmp_path, chain_groups=4))
    assert enqueued(tmp_path / "out") == ["chain"]
    with nncompiler.load(tmp_path / "out") as model:
        state = model.new_state()
        for token, expected in zip(ids, interpreted(path, ids, [1] * ids.size), strict=True):
            assert_close(model(np.array([[token]]), state=state)[0], np.ravel(expected), tolerance=3e-3)


def test_a_chained_step_of_odd_widths_is_right(tmp_path):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    path = write_llama(tmp_path / "m", num_hidden_layers=1, hidden_size=50, intermediate_size=130, **heads)
    nncompiler.compile(path, tmp_path / "out", context=2, target=hopper_target(tmp_path, chain_groups=4))
    with nncompiler.load(tmp_path / "out") as model:
        assert_close(model([[7]]), interpreted(path, np.array([7]), [1]), tolerance=3e-3)


@needs_oclgrind
@pytest.mark.usefixtures("apart")
def test_a_step_under_oclgrind(tmp_path):
    path, target = (
        write_gguf(tmp_path / "m.gguf", replace(SMALL, layers=1), "Q4_0"),
        "nvidia-hopper,tensor_cores=emulated,chain_groups=0,compute_units=1",
    )
    nncompiler.compile(path, tmp_path / "bundle", context=8, target=target)
    result = simulate(tmp_path / "bundle", {"input_ids": np.array([[7]])}, find_target(target, None))
    assert (result.returncode, result.stderr) == (0, "")
    (expected,) = interpreted(path, np.array([7]), [1])
    assert_close(np.load(tmp_path / "outputs.npz")["logits"][0], np.ravel(expected), tolerance=3e-3)
