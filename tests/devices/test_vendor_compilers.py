"""Kernels build with Intel's and AMD's own compilers, and the tuned ones keep to their registers.

That shows that they are well formed and use the instructions that they mean to, and not that they are right or fast.
"""

import numpy as np
import pytest

from benchmarks import networks
from nncompiler.targets import shipped_targets
from tests.compiled import compile_model, manifest
from tests.devices.test_ptx import classifier
from tests.kernels.contractions import force
from tests.kernels.test_precision import is_tensor
from tests.sweeps import seeds
from tools import main_loops, vendors
from tools.main_loops import CHIPS

pytestmark = pytest.mark.skipif(not vendors.are_installed(), reason=vendors.INSTALL)

TUNED = ("gemm", "winograd", "depthwise", "attention")
WITH_UNITS = [name for name in CHIPS if shipped_targets()[name].matrix_unit]


def assert_built(model, folder, target, **options):
    """The assembly of all the kernels."""
    kernels = vendors.kernels(compile_model(model, folder, target=target, **options))
    built = {kernel: vendors.build(kernel.source, CHIPS[target.partition(",")[0]]) for kernel in kernels}
    assert {
        own.source.name: code.spilled for own, code in built.items() if code.spilled and own.algorithm in TUNED
    } == {}
    return "".join(code.text for code in built.values())


def only_kernel(model, folder, target):
    (kernel,) = vendors.kernels(compile_model(model, folder, target=target))
    return kernel.source


def test_each_target_of_these_vendors_has_a_chip():
    assert set(CHIPS) == {name for name in shipped_targets() if name.startswith(("intel", "amd"))}


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("product", ["Dense, int8", "3x3, fp16", pytest.param("Dense, fp16", marks=pytest.mark.sweep)])
def test_the_main_loop_multiplies_and_does_not_spill(target, product):
    """The floor suits matrix instructions, each of which does the work of dozens of others."""
    loop = main_loops.main_loop(target, product)
    assert loop.spilled == 0
    assert loop.multiplies >= loop.instructions / 8 > 0


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("channels", [64, pytest.param(128, marks=pytest.mark.sweep)])
def test_attention(target, channels, tmp_path, request):
    if (target, channels) == ("amd-rdna", 128):
        request.applymarker(pytest.mark.xfail(reason="it holds a query and its sums, 256 floats", strict=True))
    text = assert_built(main_loops.attention(channels), tmp_path, target, precision="fp16")
    assert bool(vendors.count(main_loops.MATRIX, text.split())) == (target in WITH_UNITS)


@pytest.mark.parametrize("target", CHIPS)
def test_a_product_of_floats(target, tmp_path):
    assert_built(main_loops.dense("f4"), tmp_path, target)


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        pytest.param(target, precision, marks=() if (target, precision) in sample else pytest.mark.sweep)
        for sample in [(("intel-arc", "fp16"), ("amd-rdna3", "bf16"))]
        for target in CHIPS
        for precision in ("fp32", "fp16", "bf16")
    ],
)
def test_a_small_network(target, precision, tmp_path):
    text = assert_built(classifier(np.random.default_rng(0)), tmp_path, target, precision=precision)
    assert bool(vendors.count(main_loops.MATRIX, text.split())) == (target in WITH_UNITS and precision != "fp32")


@pytest.mark.sweep
@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "bert_base"])
def test_a_whole_network(name, target, tmp_path):
    assert_built(networks.build(name), tmp_path, target, precision="fp16", batch=8)


@pytest.mark.parametrize("target", WITH_UNITS)
@pytest.mark.parametrize("seed", seeds(0, 6))
def test_any_tile_fits_its_registers(target, seed, tmp_path, monkeypatch):
    """The tuner may take any."""
    force(monkeypatch, np.random.default_rng([seed, *target.encode()]), is_tensor)
    assert_built(
        main_loops.dense("u1") if seed % 2 else main_loops.convolution(), tmp_path, f"{target},only_forms=native"
    )


@pytest.mark.parametrize(
    ("target", "chip"),
    [
        *(("intel-arc", "tgllp"), ("intel-arc", "pvc")),
        *(("amd-rdna3", "gfx1030"), ("amd-rdna3", "gfx1201"), ("amd-rdna4", "gfx1100"), ("amd-cdna3", "gfx90a")),
    ],
)
def test_a_chip_without_the_unit_refuses_its_kernels(target, chip, tmp_path):
    """For the first of these, ocloc exits 0."""
    with pytest.raises(vendors.BuildError):
        vendors.build(only_kernel(main_loops.dense(), tmp_path, target), chip)


def test_intels_unit_is_required_of_the_device(tmp_path):
    bundle = compile_model(main_loops.attention(), tmp_path, target="intel-max")
    assert "cl_intel_subgroup_matrix_multiply_accumulate" in manifest(bundle)["requires"]["extensions"]


SPILLING = """
__attribute__((reqd_work_group_size(256, 1, 1))) kernel void k(global int* x) {
    int table[1024];
    for (int i = 0; i < x[0]; ++i) table[x[i + get_global_id(0)]] = i;
    x[get_global_id(0)] = table[x[get_global_id(0)]];
}
"""


@pytest.mark.parametrize("chip", ["dg2", "pvc", "gfx1100"])
def test_an_array_in_memory_counts_as_a_spill(chip, tmp_path):
    (tmp_path / "k.cl").write_text(SPILLING)
    assert vendors.build(tmp_path / "k.cl", chip).spilled >= 4096
