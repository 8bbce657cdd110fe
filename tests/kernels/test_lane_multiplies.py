"""The multiplies for GPUs with no matrix unit, against onnxruntime: through the cache, by sub-groups, and in half.

Some need an extension of the device. tests/devices/test_intel_cpu.py runs those on a driver that has them all.
"""

import numpy as np
import pytest

from nncompiler.ir import Precision
from nncompiler.schedule import algorithms
from nncompiler.schedule.multiplies.cached import CachedMultiply
from nncompiler.schedule.multiplies.simt import SimtMultiply
from nncompiler.schedule.multiplies.sub_groups import SubGroupMultiply
from tests.compiled import compile_model, has_tensor_cores, launches, run_bundle, run_compiled
from tests.extensions import has_extension
from tests.kernels.contractions import force, normal, random_product, sandwich
from tests.kernels.ranged import Ranged
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.sweeps import seeds

FORMS = {  # The target, the precision, the multiply, and whether it sums in half.
    "cached": ("mali", "fp32", CachedMultiply, False),
    "cached-fp16": ("mali,half_arithmetic=false", "fp16", CachedMultiply, False),
    "cached-bf16": ("mali", "bf16", CachedMultiply, False),
    "simt-fp16": ("nvidia", "fp16", SimtMultiply, False),
    "cached-half": ("mali", "fp16", CachedMultiply, True),
    "simt-half": ("amd-rdna", "fp16", SimtMultiply, True),
    "sub_groups": ("intel-gpu", "fp32", SubGroupMultiply, False),
    "sub_groups-bf16": ("intel-gpu", "bf16", SubGroupMultiply, False),
    "sub_groups-half": ("intel-gpu", "fp16", SubGroupMultiply, True),
}
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 1e-2}


def marks(form):
    return [pytest.mark.extensions] if "half" in form or "sub_groups" in form else []


def cases(sampled, total):
    return [
        pytest.param(*case.values, marks=[*case.marks, *marks(form)])
        for form in FORMS
        for case in seeds(sampled, total, form)
    ]


def half_target(target):
    """NVIDIA's driver has half arithmetic only through PTX."""
    if not (has_tensor_cores() or has_extension("cl_khr_fp16")):
        pytest.skip("the device has no half arithmetic")
    return target + ",dot_product=dp4a" * has_tensor_cores()


def forced(form, monkeypatch, random):
    """The options to compile with."""
    target, precision, kind, in_half = FORMS[form]
    if kind is SubGroupMultiply and not has_extension("cl_intel_subgroups"):
        pytest.skip("the device lacks Intel's sub-groups")

    def accepts(found):
        multiply = getattr(found, "multiply", None)
        return found.name == "gemm" and type(multiply) is kind and multiply.gemm.sums_in_half == in_half

    force(monkeypatch, random, accepts, leniently=True)
    target += ",only_forms=native" * (in_half or kind is SubGroupMultiply)
    return {"target": half_target(target) if in_half else target, "precision": precision}


def whole_product(random, seed):
    """With channels that every form takes, and rows that fill no whole tile."""
    depth, width = random.choice([32, 64, 96, 256]), random.choice([16, 32, 48, 128])
    if seed % 2:
        return sandwich(
            random, "MatMul", normal(random, 2, random.integers(2, 70), depth), normal(random, depth, width)
        )
    x, w = normal(random, 2, 7, 9, 2 * depth), normal(random, 2 * width, depth, 3, 3)
    nodes = [node("Transpose", "x", "a", perm=[0, 3, 1, 2]), node("Conv", "a w", "y", pads=[1, 0, 2, 1], group=2)]
    return make_model(nodes, {"x": x}, weights={"w": w / 32}), {"x": x}


def methods(bundle):
    return "".join(path.read_text() for path in bundle.glob("kernels/**/*.cl"))


@pytest.mark.parametrize(("form", "seed"), cases(2, 12))
def test_whole_channels(form, seed, tmp_path, monkeypatch):
    random = np.random.default_rng([seed, list(FORMS).index(form)])
    options, (model, feeds) = forced(form, monkeypatch, random), whole_product(random, seed)
    bundle = compile_model(model, tmp_path, **options)
    assert ("summed in half" in methods(bundle)) == FORMS[form][3]
    assert ("block_read" in methods(bundle)) == ("sub_groups" in form)
    actual = run_bundle(bundle, feeds)
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=TOLERANCES[options["precision"]])


@pytest.mark.parametrize(("form", "seed"), [case for case in cases(2, 18) if "sub_groups" not in case.values[0]])
def test_random_geometry(form, seed, tmp_path, monkeypatch):
    random = np.random.default_rng([seed, list(FORMS).index(form)])
    options, (model, feeds) = forced(form, monkeypatch, random), random_product(random, seed)
    actual = run_compiled(model, feeds, tmp_path, **options)
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=TOLERANCES[options["precision"]])


@pytest.mark.parametrize(("precision", "splits"), [("fp16", 1), ("bf16", 2)])
def test_a_small_tile_loads_halves_two_steps_ahead(precision, splits, tmp_path, monkeypatch):
    def accepts(found):
        multiply = getattr(found, "multiply", None)
        return type(multiply) is SimtMultiply and (multiply.lead, multiply.splits) == (2, splits)

    random = np.random.default_rng(0)
    model, feeds = sandwich(random, "MatMul", normal(random, 13, 250), normal(random, 250, 72))
    force(monkeypatch, random, accepts)
    actual = run_compiled(model, feeds, tmp_path, target="nvidia", precision=precision)
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=TOLERANCES[precision])


@pytest.mark.parametrize(("form", "seed"), cases(1, 4))
def test_live_extents(form, seed, tmp_path, monkeypatch):
    """The rows of a dense layer, and then the depth of a product of two activations."""
    random = np.random.default_rng([seed, list(FORMS).index(form)])
    nodes = [node("MatMul", "x w", "a"), node("Transpose", "a", "t"), node("MatMul", "t x", "y")]
    ranged = Ranged(nodes, {"x": ("rows", 64)}, {"rows": range(1, 80)}, {"w": normal(random, 64, 32) / 64})
    options = forced(form, monkeypatch, random)
    ranged.check(tmp_path, random, TOLERANCES[options["precision"]], **options)


@pytest.mark.parametrize("form", [pytest.param(form, marks=marks(form)) for form in FORMS if "16" not in form])
def test_pooling_and_nan(form, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, 1, 10, 12, 32)}, {"w": normal(random, 32, 32, 3, 3) / 16}
    nodes = [node("Transpose", "x", "a", perm=[0, 3, 1, 2]), node("Conv", "a w", "c", pads=[1] * 4)]
    model = make_model([*nodes, node("MaxPool", "c", "y", kernel_shape=[2, 2], strides=[2, 2])], feeds, weights=weights)
    monkeypatch.setattr(algorithms, "fusion_pays", lambda *nodes, **options: True)
    options, expected = forced(form, monkeypatch, random), run_onnxruntime(model, feeds)
    feeds["x"][0, 0, 0, 5] = expected["y"][0, :, 0, 0] = np.nan
    actual = run_compiled(model, feeds, tmp_path, **options)
    assert_outputs_close(actual, expected, tolerance=TOLERANCES[options["precision"]])


@pytest.mark.extensions
@pytest.mark.parametrize("form", [form for form in FORMS if "half" in form])
def test_a_long_sum_of_one_sign_is_widened_in_time(form, tmp_path, monkeypatch):
    """In half alone it would stop growing at 2048 terms."""
    random = np.random.default_rng(0)
    x, w = (random.uniform(0.9, 1.1, shape).astype(np.float32) for shape in ((8, 8192), (8192, 32)))
    model = make_model([node("MatMul", "x w", "y")], {"x": x}, weights={"w": w / 64})
    bundle = compile_model(model, tmp_path, **forced(form, monkeypatch, random))
    assert "summed in half" in methods(bundle)
    assert_outputs_close(run_bundle(bundle, {"x": x}), {"y": x @ w / 64}, tolerance=1e-3)


@pytest.mark.parametrize(("scale", "precision"), [(0.05, "half sums"), (0.002, "fp16"), (8.0, "fp16")])
def test_sums_that_would_leave_the_range_of_half_stay_in_float(scale, precision, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 64, 256)}
    model = make_model([node("MatMul", "x w", "y")], feeds, weights={"w": normal(random, 256, 64) * scale})
    allowed, choose = set(), algorithms.choose
    monkeypatch.setattr(algorithms, "choose", lambda *problem: allowed.add(problem[3]) or choose(*problem))
    bundle = compile_model(model, tmp_path, target="mali", precision="fp16")
    assert (Precision.HALF_SUMS in allowed) == (precision == "half sums")
    assert ("cl_khr_fp16" in methods(bundle)) == (precision == "half sums")


@pytest.mark.parametrize(("target", "algorithm"), [("nvidia", "winograd"), ("cpu-avx2", "gemm")])
def test_fp16_keeps_winograd_where_halves_multiply_no_faster(target, algorithm, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 4, 128, 28, 28)}
    weights = {"w": normal(random, 128, 128, 3, 3) / 32}
    model = make_model([node("Conv", "x w", "y", pads=[1] * 4)], feeds, weights=weights)
    bundle = compile_model(model, tmp_path, target=target, precision="fp16")
    assert {launch["algorithm"] for launch in launches(bundle)} == {algorithm}
