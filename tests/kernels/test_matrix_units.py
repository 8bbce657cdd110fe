"""Intel's and AMD's matrix units. The kernels are the real ones, with a stand-in for each built-in function."""

from dataclasses import replace

import numpy as np
import pytest

import nncompiler
from nncompiler.schedule.algorithms.fragment_attention import FragmentAttention
from nncompiler.targets import find_target, shipped_targets
from nncompiler.targets.matrix_units import MATRIX_UNITS
from tests.compiled import compile_model, launches, manifest, run_bundle
from tests.kernels import quantised, test_gates, test_pairs, test_pooling
from tests.kernels.contractions import force, normal, random_product
from tests.kernels.ranged import Ranged
from tests.kernels.test_attention import MASKS, attention
from tests.kernels.test_precision import ONE_PRODUCT, is_tensor
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnx_reference, run_onnxruntime
from tests.sweeps import seeds

UNITS = {name: own.tensor_cores for name, own in shipped_targets().items() if own.matrix_unit and not own.ptx}
TOLERANCES = {"fp16": ONE_PRODUCT, "bf16": 8 * ONE_PRODUCT}  # Three bits fewer.
PLAIN = "half_arithmetic=false,sub_group=0,block_reads=false"


def emulated(name):
    """With room for what the stand-ins exchange, beside the largest tiles."""
    return f"{name},tensor_cores=emulated-{UNITS[name]},tensor_local_memory=81920,{PLAIN}"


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
    """A work-item of `intel-max` has no room for the four rows of a pool."""
    random, fuses = np.random.default_rng(0), name != "intel-max"
    if fuses:
        monkeypatch.setattr(test_pooling.algorithms, "fusion_pays", lambda *nodes, **options: True)
        force(monkeypatch, random, is_tensor)
    feeds, weights = (
        {"x": normal(random, 2, 16, 13, 18)},
        {"w": normal(random, 128, 16, 3, 3), "b": normal(random, 128)},
    )
    kernels = check(test_pooling.block(feeds, weights, [node("Relu", "c", "r")]), feeds, tmp_path, name)
    assert "conv_gemm_tensor" in kernels and ("window" not in kernels) == fuses


@pytest.mark.sweep
@each_unit
@pytest.mark.parametrize("case", range(3))
def test_live_extents(name, case, tmp_path, monkeypatch):
    """The rows and the borders of a convolution, and the k of a product."""
    force(monkeypatch, random := np.random.default_rng([case, *name.encode()]), is_tensor)
    if case % 2:
        ranged = Ranged(
            [node("MatMul", "x w", "y")], {"x": ("m", "k"), "w": ("k", "n")}, dict.fromkeys("mkn", range(1, 200))
        )
    else:
        nodes = [node("Neg", "x", "a"), node("Conv", "a w", "y", pads=[1] * 4, strides=[1 + case // 2] * 2)]
        ranges, weights = dict.fromkeys("hw", range(1, 20)), {"w": normal(random, 40, 24, 3, 3)}
        ranged = Ranged(nodes, {"x": (2, 24, "h", "w")}, ranges, weights)
    ranged.check(tmp_path, random, ONE_PRODUCT, target=emulated(name), precision="fp16")


def test_plans_of_one_row_and_of_many_share_their_weights(tmp_path):
    model, options = test_gates.block(width=512), {"target": emulated("intel-max"), "precision": "fp16"}
    sizes = (test_gates.stored_bytes(compile_model(model, tmp_path, batch=rows, **options)) for rows in (512, [1, 512]))
    assert len(set(sizes)) == 1


def form_taken(target, folder):
    model, feeds = dense(np.random.default_rng(0), 64, 256, 64)
    loaded = nncompiler.load(compile_model(model, folder, target=target, precision="fp16"))
    assert_outputs_close(loaded.run(feeds), run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)
    return loaded.form


@pytest.mark.parametrize(("run", "form"), [(1, "native"), (8, "plain")])
def test_the_runner_finds_a_layout_that_is_described_wrongly(run, form, tmp_path, monkeypatch):
    """The stand-ins follow the vendor, and not the description. A run of 8 is RDNA 4's, and wrong for RDNA 3."""
    unit = replace(MATRIX_UNITS["emulated-wmma-gfx11"], run=run, is_proven=False)
    monkeypatch.setitem(MATRIX_UNITS, f"run-{run}", unit)
    assert form_taken(f"{emulated('amd-rdna3')},tensor_cores=run-{run}", tmp_path) == form


@pytest.mark.parametrize("name", ["intel-arc", "amd-cdna3"])
def test_a_device_without_the_unit_takes_the_plain_form(name, tmp_path):
    has_it = find_target("auto", None).tensor_cores == UNITS[name]
    assert form_taken(name, tmp_path) == ("native" if has_it else "plain")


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
