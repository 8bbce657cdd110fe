"""Quantised convolutions and matrix products through every algorithm, against NumPy and onnxruntime."""

import numpy as np
import pytest

from nncompiler.ir.ops import IntegerProduct
from tests.compiled import run_compiled
from tests.kernels.contractions import force
from tests.kernels.quantised import FORMS, Product, layer, levels, random_conv, random_matmul
from tests.onnx_models import make_model, node

KINDS = {
    "conv-gemm": ("gemm", random_conv, 9),
    "conv-direct": ("direct", random_conv, 3),
    "depthwise": ("depthwise", lambda random, form: random_conv(random, form, depthwise=True), 6),
    "matmul-gemm": ("gemm", random_matmul, 6),
    "matmul-direct": ("direct", random_matmul, 3),
}


def run_forced(case, algorithm, random, folder, monkeypatch, **options):
    """The outputs, with every product an integer one that `algorithm` computes."""
    taken = force(monkeypatch, random, lambda found: found.name == algorithm)
    outputs = run_compiled(case.model, case.feeds, folder, **options)
    assert taken
    assert all(isinstance(found.node.op, IntegerProduct) for found in taken)
    return outputs


@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind in KINDS for seed in range(KINDS[kind][2])])
def test_random_geometry(kind, seed, tmp_path, monkeypatch):
    algorithm, generate, _ = KINDS[kind]
    random = np.random.default_rng([seed, list(KINDS).index(kind)])
    case = generate(random, FORMS[seed % len(FORMS)])
    case.check(run_forced(case, algorithm, random, tmp_path, monkeypatch))


@pytest.mark.parametrize(
    ("algorithm", "product"),
    [
        ("gemm", Product("MatMul", (5, 40_001), (40_001, 9))),
        ("depthwise", Product("Conv", (1, 40, 5, 9), (16, 20, 5, 5), {"group": 2})),
    ],
)
def test_the_largest_products_over_a_long_sum(algorithm, product, tmp_path, monkeypatch):
    """Two of them overflow 16 bits, and their sum fills the digits of a float, or has more."""
    random = np.random.default_rng(0)
    x, w = np.full(product.x, 255, np.uint8), np.full(product.w, -128, np.int8)
    x.flat[::97], w.flat[::89] = 254, 127
    case = layer(random, product, "integer", x=x, w=w, xz=np.uint8(0), wz=np.int8(0))
    assert case.expected.min() < -(2**23)
    case.check(run_forced(case, algorithm, random, tmp_path, monkeypatch))


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_ties_go_to_even_before_an_odd_zero_point_is_added(op, dtype, tmp_path):
    feeds = {"x": levels(np.random.default_rng(0), dtype, 1, 19, 19)}
    w = np.eye(19, dtype=np.int8).reshape(19, 19, *[1] * (op == "Conv"))
    weights = {"w": w, "one": np.float32(1), "two": np.float32(2), "xz": dtype(0), "wz": np.int8(0), "yz": dtype(3)}
    model = make_model([node(f"QLinear{op}", "x one xz w one wz two yz", "y")], feeds, weights=weights)
    np.testing.assert_array_equal(run_compiled(model, feeds, tmp_path)["y"], np.rint(feeds["x"] / 2) + 3)
