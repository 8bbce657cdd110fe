"""`--precision bf16`: bfloat16 storage on any device, and as the operands of tensor cores."""

import ml_dtypes
import numpy as np
import pytest

from nncompiler import CompileError
from nncompiler.ir import Graph, TensorType, build
from nncompiler.ir.ops import Input
from nncompiler.ir.types import BFLOAT16, FLOAT32
from nncompiler.ir.verifier import verify
from nncompiler.schedule.algorithms.pairs import BackToBack, Separable
from tests.compiled import TARGETS, compile_model, hopper_target, launches, manifest, run_bundle, run_compiled
from tests.devices.networks import mnist, mobilenet
from tests.kernels.contractions import force, normal, random_conv, random_matmul, sandwich
from tests.kernels.test_attention import attention
from tests.kernels.test_halves import NEED_FLOAT, X, model_of
from tests.kernels.test_pairs import block, force_pairs
from tests.kernels.test_precision import is_tensor
from tests.kernels.test_random_graphs import RandomGraph
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

ONE_PRODUCT = 1e-2  # What a few roundings to eight bits can cost.
BF16 = 5e-2


def check(model, feeds, folder, tolerance=ONE_PRODUCT, **options):
    shapes = {name: value.shape for name, value in feeds.items()}
    bundle = compile_model(model, folder, precision="bf16", shape=shapes, **options)
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=tolerance)
    return bundle


def awkward_floats(count):
    """Ties and their neighbours, the largest floats, infinities, and NaNs that a carry would spoil."""
    random = np.random.default_rng(0)
    upper = [0x3F80, 0x3F81, 0x3FFF, 0x0080, 0x7F7F, 0x7F80, 0x7FFF, *random.integers(0x100, 0x7F00, 40)]
    lower = [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    bits = [sign | high << 16 | low for high in upper for low in lower for sign in (0, 1 << 31)]
    return np.resize(np.array(bits, np.uint32), count).view(np.float32)


@pytest.mark.parametrize("target", ["cpu-avx512", "nvidia-hopper"])
@pytest.mark.parametrize("channels", [64, 7])
def test_rounding_is_to_nearest_even(channels, target, tmp_path, monkeypatch):
    """Filters of one tap, which is 1, copy each value by itself through a tensor of bfloat16."""
    x = awkward_floats(channels * 96).reshape(1, channels, 8, 12)
    nodes = [node("Conv", "x w", "a", group=channels), node("Conv", "a w", "y", group=channels)]
    model = make_model(nodes, {"x": x}, weights={"w": np.ones((channels, 1, 1, 1), np.float32)})
    force(monkeypatch, np.random.default_rng(0), lambda found: found.name == "depthwise")
    actual = run_compiled(model, {"x": x}, tmp_path, precision="bf16", target=target, fuse=False)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual["y"], x.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_tensor_cores_round_their_operands_to_nearest_even(tmp_path, monkeypatch):
    x = awkward_floats(64 * 64).reshape(64, 64)
    x = np.where(abs(x) < 1e38, x, np.float32(1))  # Any other would spoil its whole row.
    model = make_model([node("MatMul", "x w", "y")], {"x": x}, weights={"w": np.eye(64, dtype=np.float32)})
    force(monkeypatch, np.random.default_rng(0), is_tensor)
    actual = run_compiled(model, {"x": x}, tmp_path, precision="bf16", target="nvidia-hopper")
    np.testing.assert_array_equal(actual["y"], x.astype(ml_dtypes.bfloat16).astype(np.float32))


def multiplies_by(name):
    return lambda found: found.name == "gemm" and type(found.multiply).__name__ == name


KERNELS = {
    "vector": ("cpu-avx2", multiplies_by("VectorMultiply")),
    "simt": ("nvidia", multiplies_by("SimtMultiply")),
    "wgmma": (None, is_tensor),
    "mma": (None, is_tensor),
    "direct": ("generic", lambda found: found.name == "direct"),
}


@pytest.mark.parametrize("generate", [random_conv, random_matmul])
@pytest.mark.parametrize("kernel", KERNELS)
def test_products(kernel, generate, tmp_path, monkeypatch):
    random, (target, accepts) = np.random.default_rng(list(kernel.encode())), KERNELS[kernel]
    force(monkeypatch, random, accepts)
    check(*generate(random), tmp_path, target=target or hopper_target(tmp_path, kernel))


@pytest.mark.parametrize("target", ["cpu-avx512", "nvidia-hopper"])
@pytest.mark.parametrize("rows", [1, 70])
def test_a_product_of_two_inputs(rows, target, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, rows, 512), "w": normal(random, 512, 128)}
    check(make_model([node("MatMul", "x w", "y")], feeds), feeds, tmp_path, target=target)


def test_one_row_streams_its_weights(tmp_path):
    random = np.random.default_rng(0)
    model, feeds = sandwich(random, "MatMul", normal(random, 1, 256), normal(random, 256, 1000))
    assert any(one["kernel"].endswith("stream") for one in launches(check(model, feeds, tmp_path, target="nvidia")))


@pytest.mark.parametrize("tensor_cores", ["wgmma", "mma"])
@pytest.mark.parametrize("kind", [Separable, BackToBack])
def test_pairs(kind, tensor_cores, tmp_path, monkeypatch):
    random, groups = np.random.default_rng(0), 32 if kind is Separable else 1
    force_pairs(monkeypatch, random, kind)
    model, feeds = block(random, (2, 32, 7, 12), (32, 32 // groups, 3, 3), 24, pads=[1] * 4, group=groups)
    bundle = check(model, feeds, tmp_path, target=hopper_target(tmp_path, tensor_cores))
    assert kind.name in {launch["algorithm"] for launch in launches(bundle)}


@pytest.mark.parametrize("form", ["vector", "wgmma", "mma"])
@pytest.mark.parametrize("is_projected", [False, True])
def test_attention(form, is_projected, tmp_path):
    """Keys and values that a product made are bfloat16 already, and are copied as they are."""
    random = np.random.default_rng(0)
    nodes, feeds, weights = attention(random, 20, 70, 32, 32, "keys", batch=(1, 2))
    for name in "kv" * is_projected:
        feeds[f"{name}0"], weights[f"{name}w"] = feeds.pop(name), normal(random, 32, 32) / 6
        nodes.insert(0, node("MatMul", f"{name}0 {name}w", name))
    target = "cpu-avx2" if form == "vector" else hopper_target(tmp_path, form)
    bundle = check(make_model(nodes, feeds, weights=weights), feeds, tmp_path, target=target)
    assert launches(bundle)[-1]["algorithm"] == "attention"


@pytest.mark.parametrize("seed", range(4))
def test_random_graph(seed, tmp_path):
    graph = RandomGraph(1000 + seed)
    check(graph.model, graph.feeds, tmp_path, BF16, target=TARGETS[seed])


@pytest.mark.parametrize(("network", "target"), [(mnist, "auto"), (mobilenet, "auto"), (mobilenet, "nvidia-hopper")])
def test_networks(network, target, tmp_path):
    assert manifest(check(*network(), tmp_path, BF16, target=target, check=True))["precision"] == "bf16"


@pytest.mark.parametrize("target", ["cpu-avx2", "nvidia-hopper"])
@pytest.mark.parametrize("scale", [1e12, 1e-12])
def test_nothing_stays_float_for_its_range(scale, target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    force(monkeypatch, random, is_tensor if target == "nvidia-hopper" else multiplies_by("VectorMultiply"))
    feeds, weights = {"x": normal(random, 256, 64)}, {name: normal(random, 64, 64) * np.float32(scale) for name in "uv"}
    model = make_model(
        [node("MatMul", "x u", "a"), node("Relu", "a", "b"), node("MatMul", "b v", "y")], feeds, "y", weights
    )
    found = manifest(check(model, feeds, tmp_path, target=target))
    assert sum(found["weights"]["segments"]) == 2 * 2 * 64 * 64
    assert found["plans"][0]["arenas"][0] < 4 * 256 * 64


NEED_DIGITS = {
    **{name: NEED_FLOAT[name] for name in ("angles", "remainder", "bias by position")},
    "short angles": ("MatMul x u a, Sin a c, MatMul c w y", X * 2),
}


@pytest.mark.parametrize("name", NEED_DIGITS)
def test_demands_for_digits_still_hold(name, tmp_path):
    steps, x = NEED_DIGITS[name]
    check(model_of(steps, {"x": x}), {"x": x}, tmp_path, 5e-3, target="nvidia-hopper")


def test_a_graph_cannot_have_the_type():
    x = Input("x", TensorType(FLOAT32, (4,)))()
    with pytest.raises(CompileError, match="tensors of type bfloat16 are not supported"):
        verify(Graph({"x": x}, {"y": build.cast(x, BFLOAT16)}))
