"""What kernels do for themselves: transcendental functions, and rows of odd length."""

import math
import re

import numpy as np
import pytest

from nncompiler.bundle.kernels import KernelFiles
from nncompiler.targets import find_target
from tests.compiled import compile_model, run_bundle, run_compiled
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

FUNCTIONS = {"Exp": np.exp, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}


@pytest.mark.parametrize("size", [40_000, 40_001])
def test_inline_functions_are_within_a_few_units_in_the_last_place(size, tmp_path):
    """One size runs in vectors and the other in scalars."""
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 10, 8000), np.linspace(0, 110, 7998)])
    x = np.resize(np.float32([*magnitudes, *-magnitudes, np.inf, -np.inf, np.nan]), size)
    model = make_model([node(op, "x", op) for op in FUNCTIONS], {"x": x}, list(FUNCTIONS))
    for op, actual in run_compiled(model, {"x": x}, tmp_path, target="cpu-avx2").items():
        with np.errstate(over="ignore", invalid="ignore"):
            expected = np.float32(FUNCTIONS[op](np.float64(x)))
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        np.testing.assert_array_max_ulp(actual[finite], expected[finite], 6)
        saturated = (op != "Exp") & (np.abs(expected) > 0.99)  # A GELU of a negative number needs these digits.
        np.testing.assert_array_less(
            np.abs(actual - FUNCTIONS[op](np.float64(x.clip(-50, 50))))[saturated], 0.7 * 2**-24
        )


@pytest.mark.parametrize("size", [24_000, 24_001])
def test_functions_that_are_added_to_one_keep_the_accuracy_of_the_sum(size, tmp_path):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 2000), np.linspace(0, 6, 6000), np.linspace(0, 110, 3998)])
    x = np.resize(np.float32([*magnitudes, *-magnitudes, np.inf, -np.inf, np.nan]), size)
    nodes = [step for op in FUNCTIONS for step in (node(op, "x", f"{op}0"), node("Add", f"{op}0 one", op))]
    nodes += [node("Neg", "x", "n"), node("Sigmoid", "n", "s"), node("Mul", "n s", "silu")]
    model = make_model(nodes, {"x": x}, [*FUNCTIONS, "silu"], {"one": np.float32(1)})
    actual, exact = run_compiled(model, {"x": x}, tmp_path, target="cpu-avx2"), np.float64(x)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = {op: function(exact) + 1 for op, function in FUNCTIONS.items()}
        np.testing.assert_allclose(actual["Exp"], np.float32(expected["Exp"]), rtol=4 * 2**-24)
        np.testing.assert_allclose(actual["silu"], -exact / expected["Exp"], rtol=5 * 2**-24, atol=1e-36)
    np.testing.assert_allclose(actual["Tanh"], expected["Tanh"], rtol=5 * 2**-24, atol=1e-15)
    np.testing.assert_allclose(actual["Erf"], expected["Erf"], rtol=0, atol=5e-7)
    np.testing.assert_allclose(actual["Erf"][x < -1.5], expected["Erf"][x < -1.5], rtol=0, atol=1e-7)
    assert not actual["Erf"][x < -20].any()


@pytest.mark.parametrize("length", [37, 197, 1000])
def test_rows_whose_length_is_no_multiple_of_a_vector(length, tmp_path):
    random = np.random.default_rng(length)
    feeds = {"x": random.standard_normal((5, length), np.float32)}
    nodes = [
        node("Softmax", "x", "y"),
        node("LayerNormalization", "x gain", "z"),
        node("ReduceMin", "x", "m", axes=[1]),
    ]
    model = make_model(nodes, feeds, ["y", "z", "m"], {"gain": random.standard_normal(length, np.float32)})
    assert_outputs_close(run_compiled(model, feeds, tmp_path, target="cpu-avx512"), run_onnxruntime(model, feeds))


def logistic(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "gelu": (node("Gelu", "x", "a"), lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2),
    "gelu-tanh": (
        node("Gelu", "x", "a", approximate="tanh"),
        lambda x: x * logistic((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    ),
    "sigmoid": (node("Sigmoid", "x", "a"), logistic),
    "exp": (node("Exp", "x", "a"), np.exp),
    "third": (node("Div", "x three", "a"), lambda x: x / 3),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_approximations_cost_a_half_at_most_its_last_place(name, tmp_path):
    magnitudes = np.concatenate([np.geomspace(1e-9, 1e30, 2000), np.linspace(0, 20, 6000)])
    x = np.float32([*magnitudes, *-magnitudes, np.inf, -np.inf, np.nan, 0])
    activation, function = ACTIVATIONS[name]
    model = make_model(
        [activation, node("Cast", "a", "y", to=10)], {"x": x}, weights={"three": np.float32(3)}, opset=20
    )
    bundle = compile_model(model, tmp_path, target="nvidia-hopper")
    assert not re.search(r"\b(erf|tanh|exp)\(| / ", next(bundle.glob("kernels/*.cl")).read_text().partition("*/")[2])
    with np.errstate(over="ignore", invalid="ignore"):
        expected = np.float16(function(np.float64(x)))
    actual, finite = run_bundle(bundle, {"x": x})["y"], np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_allclose(np.float64(actual[finite]), expected[finite], rtol=2**-10, atol=2**-22)


def test_what_is_cut_to_a_whole_number_is_not_approximated(tmp_path):
    """41 times the float nearest to 1/41 is less than one."""
    x = np.arange(0, 41 * 64, 41, dtype=np.float32)
    nodes = [node("Div", "x step", "a"), node("Floor", "a", "b"), node("Cast", "b", "y", to=10)]
    model = make_model(nodes, {"x": x}, weights={"step": np.float32(41)})
    np.testing.assert_array_equal(run_compiled(model, {"x": x}, tmp_path, target="nvidia-hopper")["y"], np.arange(64))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_signed_integers_wrap(dtype, tmp_path):
    """Each result is tested for a sign that it could not have without wrapping, which a C compiler may assume away."""
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 64, dtype)
    x[:2] = limits.min, limits.max
    steps = [
        *("Mul x x square", "Max square one a", "Add x one next", "Less x next b", "Sub x one last", "Less last x c"),
        *("Abs x size", "Max size one d", "Min x minus low", "Neg low high", "Max high one e"),
        *("Pow x three cube", "Div x minus opposite"),
    ]
    nodes = [node(op, names[:-1], names[-1:]) for op, *names in map(str.split, steps)]
    weights = {"one": dtype(1), "minus": dtype(-1), "three": dtype(3)}
    expected = {"a": np.maximum(x * x, 1), "b": x < x + 1, "c": x - 1 < x, "d": np.maximum(abs(x), 1)}
    expected |= {"e": np.maximum(-np.minimum(x, -1), 1), "cube": x * x * x, "opposite": -x}
    model = make_model(nodes, {"x": x}, list(expected), weights)
    assert_outputs_close(run_compiled(model, {"x": x}, tmp_path), expected)


@pytest.mark.parametrize(("size", "fuse", "ulps"), [(4096, True, -2), (4095, False, 2), (4096, False, 0)])
def test_a_quotient_or_a_root_before_a_step_on_a_device_that_rounds_loosely(size, fuse, ulps, tmp_path, monkeypatch):
    honest = KernelFiles.sources

    def loosened(self):
        for name, text in honest(self):
            text = re.sub(r"= (\w+ / \w+|sqrt\(\w+\));", rf"= (\1) * (1.0f + {ulps} * 0x1p-23f);", text)
            yield name, text.replace("ROUNDS_CORRECTLY", "NEVER")

    monkeypatch.setattr(KernelFiles, "sources", loosened)
    whole, b = np.float32(np.random.default_rng(0).integers(1, 4000, (2, size)))
    a = np.where(np.arange(size) % 2, whole * b, np.nextafter(whole * b, np.float32(0)))
    a[:4], b[2:6] = [0, np.inf, 0, np.nan], [0, 1, np.inf, 0]
    feeds = {"a": a, "b": b, "c": whole * whole}
    steps = ("Div a b q", "Floor q y", "Sqrt c r", "Neg r s", "Ceil s z")
    model = make_model([node(op, names[:-1], names[-1:]) for op, *names in map(str.split, steps)], feeds, ["y", "z"])
    assert_outputs_close(run_compiled(model, feeds, tmp_path, fuse=fuse), run_onnxruntime(model, feeds), tolerance=0)


SPECIAL = np.float32([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 1e-45, 2**23 + 1, 2**24, 3e38, np.inf, -np.inf, np.nan])


def assert_within_units(actual, exact, units):
    """Zeros keep their signs, too."""
    expected = exact.astype(actual.dtype)
    is_ordinary = np.isfinite(expected) & (exact != 0)
    np.testing.assert_array_equal(actual[~is_ordinary], expected[~is_ordinary])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    errors = abs(actual[is_ordinary] - exact[is_ordinary]) / np.spacing(abs(expected[is_ordinary]))
    assert errors.max() <= units


EXACT = {"Abs": np.abs, "Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}
ROUNDED = {"Log": (np.log, 1), "Log1p": (np.log1p, 1), "Expm1": (np.expm1, 2), "Sqrt": (np.sqrt, 3)}


@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-avx2,vector_width=1"])
@np.errstate(all="ignore")
def test_logarithms_and_roundings_over_all_floats(target, tmp_path):
    anything = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    x = np.concatenate([SPECIAL, anything, np.linspace(-2, 3, 100_001), np.linspace(-100, 100, 8001)], dtype=np.float32)
    functions = {op: (function, 0) for op, function in EXACT.items()} | ROUNDED
    model = make_model([node(op, "x", op) for op in functions], {"x": x}, list(functions), opset=29)
    for op, actual in run_compiled(model, {"x": x}, tmp_path, target=target).items():
        assert_within_units(actual, functions[op][0](np.float64(x)), functions[op][1])


@np.errstate(all="ignore")
def test_tanh_of_doubles(tmp_path):
    x = np.concatenate([SPECIAL, np.geomspace(1e-310, 1e3, 4000), np.linspace(-25, 25, 20_001)])
    actual = run_compiled(make_model([node("Tanh", "x", "y")], {"x": x}), {"x": x}, tmp_path, target="cpu-avx2")["y"]
    assert_within_units(actual, np.tanh(np.longdouble(x)), 3)


@pytest.mark.parametrize("target", ["cpu-avx2", "cpu-avx2,vector_width=1"])
@np.errstate(all="ignore")
def test_any_power(target, tmp_path):
    random = np.random.default_rng(0)
    bases = np.float32([*np.exp(random.uniform(-103, 88, 20_000)), *random.uniform(0.5, 2, 20_000)])
    x = np.concatenate([SPECIAL.repeat(SPECIAL.size), bases, -bases])
    exponents = np.float32(random.uniform(-110, 95, bases.size) / np.log(bases))  # Every size of result.
    y = np.concatenate([np.tile(SPECIAL, SPECIAL.size), exponents, np.rint(exponents)])
    model = make_model([node("Pow", "x y", "z")], {"x": x, "y": y}, ["z"])
    actual = run_compiled(model, {"x": x, "y": y}, tmp_path, target=target)["z"]
    own = find_target("auto", None)
    is_ours = own.is_cpu and own.has_double  # Elsewhere it is the driver's, which OpenCL allows 16 units.
    assert_within_units(actual, np.float64(x) ** np.float64(y), 1 if is_ours else 16)


@np.errstate(all="ignore")
def test_small_constant_powers_are_spelled_out(tmp_path):
    x = np.concatenate([SPECIAL, *(sign * np.geomspace(1e-44, 1e38, 4000) for sign in (1, -1))], dtype=np.float32)
    powers = {f"p{number}": np.float32(power) for number, power in enumerate([1, 2, 3, 4, 0.5, -0.5, -1, -2])}
    model = make_model([node("Pow", ["x", p], f"y{p}") for p in powers], {"x": x}, [f"y{p}" for p in powers], powers)
    bundle = compile_model(model, tmp_path)
    assert not any(re.search(r"pow\w*\(", path.read_text().partition("*/")[2]) for path in bundle.glob("kernels/*.cl"))
    for actual, power in zip(run_bundle(bundle, {"x": x}).values(), powers.values(), strict=True):
        assert_within_units(actual, np.float_power(x, np.full(x.shape, power)), 3)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.uint32])
def test_a_widened_integer_keeps_its_order(dtype, tmp_path):
    x = np.array([np.iinfo(dtype).min, -91, -1, 0, 89, 90, 91, np.iinfo(dtype).max]).astype(dtype)
    nodes = [node("Cast", "x", "y", to=7), node("Less", "y bound", "below"), node("Greater", "y bound", "above")]
    expected = {"y": np.int64(x), "below": np.int64(x) < 90, "above": np.int64(x) > 90}
    for name in expected:
        model = make_model(nodes, {"x": x}, [name], {"bound": np.int64(90)})
        np.testing.assert_array_equal(run_compiled(model, {"x": x}, tmp_path)[name], expected[name])
