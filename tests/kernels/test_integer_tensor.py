"""Products of bytes on tensor cores, which are emulated where there are none, against NumPy and onnxruntime."""

import numpy as np
import pytest

from nncompiler.schedule.algorithms.pairs import BackToBack
from tests.compiled import compile_model, hopper_target, launches, run_bundle
from tests.kernels.contractions import force
from tests.kernels.quantised import FORMS, Product, layer, levels, random_conv, random_matmul, run_quantised
from tests.kernels.test_pairs import force_pairs
from tests.kernels.test_precision import is_tensor
from tests.onnx_models import make_model, node

UNITS = ("wgmma", "mma")


def run(model, feeds, folder, unit="wgmma"):
    """The outputs, and the kernels that gave them."""
    bundle = compile_model(model, folder, target=hopper_target(folder, unit))
    return run_bundle(bundle, feeds), [launch["kernel"].partition("_")[2] for launch in launches(bundle)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("generate", [random_conv, random_matmul])
def test_random_geometry(generate, seed, tmp_path, monkeypatch):
    random = np.random.default_rng([seed, generate is random_conv])
    case = generate(random, FORMS[seed % len(FORMS)])
    force(monkeypatch, random, is_tensor)
    case.check(run(case.model, case.feeds, tmp_path, UNITS[seed % 2])[0])


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(("dtype", "level"), [(np.uint8, 255), (np.int8, -128)])
def test_the_largest_products_over_a_long_sum(dtype, level, unit, tmp_path, monkeypatch):
    random, product = np.random.default_rng(0), Product("MatMul", (9, 4112), (4112, 40))
    x, w = np.full(product.x, level, dtype), np.full(product.w, -128, np.int8)
    x.flat[::97], w.flat[::89] = 126, 127
    case = layer(random, product, "integer", x=x, w=w, xz=dtype(0), wz=np.int8(0))
    force(monkeypatch, random, is_tensor)
    case.check(run(case.model, case.feeds, tmp_path, unit)[0])


def convolutions(random, shape, *layers, dtype=np.uint8):
    """A chain of QLinearConv, each given by its filters, its result's zero point and its attributes."""
    nodes, weights = [], {"s0": np.float32(1), "z0": dtype(77)}
    for at, (filters, zero, attributes) in enumerate(layers):
        inputs = f"x{at} s{at} z{at} w{at} ws{at} wz{at} s{at + 1} z{at + 1} b{at}"
        nodes.append(node("QLinearConv", inputs, f"x{at + 1}", **attributes))
        weights |= {
            f"w{at}": levels(random, np.int8, *filters),
            f"ws{at}": np.float32(random.uniform(0.5, 1, filters[0]) / 74 / np.prod(filters[1:]) ** 0.5),
            f"wz{at}": np.int8(0),
            f"b{at}": random.integers(-9000, 9000, filters[0], np.int32),
            f"s{at + 1}": np.float32(1),
            f"z{at + 1}": dtype(zero),
        }
    feeds = {"x": levels(random, dtype, *shape)}
    nodes = [node("BitwiseNot", "x", "x0"), *nodes, node("Transpose", f"x{len(layers)}", "y", perm=[0, 2, 3, 1])]
    return make_model(nodes, feeds, weights=weights, opset=18), feeds


@pytest.mark.parametrize(
    ("middle", "width", "zero", "unit"), [(64, 256, 0, "wgmma"), (48, 70, 101, "mma"), (256, 144, 3, "wgmma")]
)
def test_back_to_back(middle, width, zero, unit, tmp_path, monkeypatch):
    random = np.random.default_rng(middle)
    first, second = ((middle, 32, 3, 3), zero, {"pads": [1] * 4}), ((width, middle, 1, 1), 131, {})
    model, feeds = convolutions(random, (2, 32, 9, 11), first, second)
    force_pairs(monkeypatch, random, BackToBack)
    outputs, kernels = run(model, feeds, tmp_path, unit)
    assert "conv_gemm_gemm_tensor" in kernels
    np.testing.assert_array_equal(outputs["y"], run_quantised(model, feeds)["y"])


@pytest.mark.parametrize(
    ("channels", "kernel", "strides", "pads"), [(3, (7, 7), [2, 2], [3, 3, 3, 3]), (2, (3, 5), [2, 3], [0, 1, 2, 0])]
)
def test_an_image_is_deepened(channels, kernel, strides, pads, tmp_path, monkeypatch):
    random, stem = np.random.default_rng(0), ((64, channels, *kernel), 0, {"strides": strides, "pads": pads})
    model, feeds = convolutions(random, (2, channels, 30, 37), stem)
    force(monkeypatch, random, is_tensor)
    np.testing.assert_array_equal(run(model, feeds, tmp_path)[0]["y"], run_quantised(model, feeds)["y"])
    depth = 16 * np.prod(-(-np.array(kernel) // strides))
    assert any(f"by [{depth} x 64] on int8" in path.read_text() for path in tmp_path.rglob("*.cl"))
