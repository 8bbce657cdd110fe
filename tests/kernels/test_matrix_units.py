"""Intel's and AMD's matrix units. The kernels are the real ones, with a stand-in for each built-in function."""

from dataclasses import replace

import numpy as np
import pytest

from nncompiler.schedule.algorithms.fragment_attention import FragmentAttention
from nncompiler.targets import shipped_targets
from nncompiler.targets.matrix_units import MATRIX_UNITS
from tests.compiled import compile_model, launches, manifest, run_bundle
from tests.kernels import quantised, test_pairs, test_pooling
from tests.kernels.contractions import force, normal, random_product
from tests.kernels.test_attention import MASKS, attention
from tests.kernels.test_precision import ONE_PRODUCT, is_tensor
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnx_reference, run_onnxruntime
from tests.sweeps import seeds

UNITS = {name: own.tensor_cores for name, own in shipped_targets().items() if own.matrix_unit and not own.ptx}
TOLERANCES = {"fp16": ONE_PRODUCT, "bf16": 8 * ONE_PRODUCT}  # Three bits fewer.


def emulated(name):
    """With room for what the stand-ins exchange, beside the largest tiles."""
    return f"{name},tensor_cores=emulated-{UNITS[name]},tensor_local_memory=81920,{PLAIN}"


PLAIN = "half_arithmetic=false,sub_group=0,block_reads=false"
each_unit = pytest.mark.parametrize("name", UNITS)


def by_turns(count):
    """`make test` takes a different one of the cases for each unit."""
    marks = [[() if case == at % count else pytest.mark.sweep for case in range(count)] for at in range(len(UNITS))]
    cases = [pytest.param(name, case, marks=marks[at][case]) for at, name in enumerate(UNITS) for case in range(count)]
    return pytest.mark.parametrize(("name", "case"), cases)


def kernels_of(bundle):
    return [launch["kernel"].partition("_")[2] for launch in launches(bundle)]


def check(model, feeds, folder, name, precision="fp16", reference=run_onnxruntime, **options):
    bundle = compile_model(model, folder, target=emulated(name), precision=precision, **options)
    assert_outputs_close(run_bundle(bundle, feeds), reference(model, feeds), tolerance=TOLERANCES[precision])
    assert manifest(bundle)["requires"]["ptx"] is None
    return kernels_of(bundle)


def dense(random, m, k, n):
    feeds = {"x": normal(random, m, k)}
    return make_model([node("MatMul", "x w", "y")], feeds, weights={"w": normal(random, k, n)}), feeds


def is_largest(found):
    """It has several blocks, warpgroups side by side, and a stage in registers."""
    tile = getattr(found, "multiply", None)
    return is_tensor(found) and tile.blocks > 1 and tile.sides > 1 and (tile.stages, tile.splits) == (2, 1)


@each_unit
def test_the_largest_tiles(name, tmp_path, monkeypatch):
    force(monkeypatch, random := np.random.default_rng(0), is_largest)
    assert "matmul_tensor" in check(*dense(random, 270, 136, 136), tmp_path, name)


@each_unit
@pytest.mark.parametrize("seed", seeds(0, 12))
def test_random_products(name, seed, tmp_path, monkeypatch):
    force(monkeypatch, random := np.random.default_rng([seed, *name.encode()]), is_tensor)
    kernels = check(*random_product(random, seed), tmp_path, name, ("fp16", "bf16")[seed % 2])
    assert any(kernel.endswith("_tensor") for kernel in kernels)


@each_unit
@pytest.mark.parametrize("dtype", [np.uint8, pytest.param(np.int8, marks=pytest.mark.sweep)])
def test_bytes_give_the_exact_sums(name, dtype, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    product = quantised.Product("Conv", (1, 32, 9, 9), (40, 32, 3, 3), {"pads": [1] * 4})
    case = quantised.layer(random, product, "integer", x=quantised.levels(random, dtype, *product.x), xz=dtype(0))
    taken = force(monkeypatch, random, is_tensor)
    case.check(run_bundle(compile_model(case.model, tmp_path, target=emulated(name)), case.feeds))
    assert taken[0].multiply.gemm.is_signed == (dtype == np.int8)


@each_unit
@pytest.mark.parametrize("seed", seeds(0, 6))
def test_random_products_of_bytes(name, seed, tmp_path, monkeypatch):
    force(monkeypatch, random := np.random.default_rng([seed, *name.encode()]), is_tensor)
    generate = (quantised.random_conv, quantised.random_matmul)[seed % 2]
    case = generate(random, quantised.FORMS[seed % len(quantised.FORMS)])
    case.check(run_bundle(compile_model(case.model, tmp_path, target=emulated(name)), case.feeds))


@by_turns(len(MASKS))
def test_attention(name, case, tmp_path, monkeypatch):
    random = np.random.default_rng([case, *name.encode()])
    force(monkeypatch, random, lambda found: isinstance(found, FragmentAttention))
    shape = [(131, 70, 64, 64), (70, 131, 9, 26), (131, 131, 32, 32), (13, 100, 80, 4), (100, 40, 26, 88)][case]
    nodes, feeds, weights = attention(random, *shape, MASKS[case], batch=(1, 2))
    precision = "bf16" if case == 4 else "fp16"
    assert check(make_model(nodes, feeds, weights=weights), feeds, tmp_path, name, precision) == ["attention_tensor"]


@pytest.mark.sweep
@each_unit
@pytest.mark.parametrize("drops_nan", [False, True])
def test_attention_with_masked_rows_nan_and_infinity(name, drops_nan, tmp_path):
    after = [node("IsNaN", "p", "bad"), node("Where", "bad zero p", "w")] * drops_nan
    nodes, feeds, weights = attention(np.random.default_rng(0), 20, 75, 16, 16, "bias", after=after)
    feeds["m"][0, 0, 3] = feeds["m"][0, 1, 5, :70] = -np.inf
    feeds["m"][0, 2, 7, 9], feeds["m"][0, 2, 8, 74], feeds["v"][1, :, 74, 5] = np.nan, np.inf, np.nan
    model = make_model(nodes, feeds, weights=weights)
    assert check(model, feeds, tmp_path, name, reference=run_onnx_reference) == ["attention_tensor"]


@pytest.mark.sweep
@each_unit
def test_a_pooled_convolution(name, tmp_path, monkeypatch):
    monkeypatch.setattr(test_pooling.algorithms, "fusion_pays", lambda *nodes, **options: True)
    force(monkeypatch, random := np.random.default_rng(0), is_tensor)
    feeds, weights = {"x": normal(random, 2, 16, 13, 18)}, {"w": normal(random, 72, 16, 3, 3), "b": normal(random, 72)}
    kernels = check(test_pooling.block(feeds, weights, [node("Relu", "c", "r")]), feeds, tmp_path, name)
    assert "conv_gemm_tensor" in kernels and "window" not in kernels


def test_a_layout_that_is_described_wrongly_gives_wrong_sums(tmp_path, monkeypatch):
    """The stand-ins follow the vendor, and not the description. This one is RDNA 4's, for RDNA 3."""
    monkeypatch.setitem(MATRIX_UNITS, "emulated-wmma-gfx11", replace(MATRIX_UNITS["emulated-wmma-gfx11"], run=8))
    force(monkeypatch, random := np.random.default_rng(0), is_tensor)
    with pytest.raises(AssertionError):
        check(*dense(random, 16, 16, 32), tmp_path, "amd-rdna3")


@each_unit
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_nothing_of_nvidia_is_chosen(name, precision, tmp_path, monkeypatch):
    """Pairs, stems and tf32 are NVIDIA's alone."""
    monkeypatch.setattr(test_pairs.algorithms, "pair_saving", lambda *x: float(bool(test_pairs.algorithms.pairs(*x))))
    model, _ = test_pairs.block(np.random.default_rng(0), (8, 3, 64, 64), (64, 3, 7, 7), 64, strides=[2, 2])
    bundle = compile_model(model, tmp_path, target=emulated(name), precision=precision)
    on_unit = {kernel for kernel in kernels_of(bundle) if kernel.endswith("_tensor")}
    assert on_unit == ({"conv_gemm_tensor"} if precision == "fp16" else set())
    assert manifest(bundle)["requires"]["ptx"] is None
