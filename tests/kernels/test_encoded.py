"""Float products by weights that stay encoded, through every multiply."""

import ml_dtypes
import numpy as np
import pytest

import nncompiler
from nncompiler.frontends.decoders.blocks import TYPES, matrix
from nncompiler.ir import TensorType, build, nn
from nncompiler.ir.sizes import dimension
from nncompiler.ir.types import FLOAT32
from nncompiler.schedule import algorithms
from tests.compiled import compile_model, launches, run_bundle
from tests.kernels.contractions import force, normal
from tests.kernels.encoded import Weights, compile_graph, random_rows, stored_bytes, way, weights
from tests.onnx_models import assert_close, assert_outputs_close, make_model, node, run_onnxruntime

WAYS = [
    ("FewRows", "cpu-avx2"),
    ("FewRows", "generic,only_forms=plain"),
    ("ManyRows", "cpu-avx2"),
    ("decode first", "cpu-avx2"),
    ("direct", "cpu-avx2"),
    ("Team", "nvidia-hopper"),
    ("Simt", "nvidia-hopper"),
    ("decode first", "nvidia-hopper"),
    ("FewRows", "cpu-avx512"),
    ("ManyRows", "cpu-neon"),
    ("Team", "adreno"),
]
FORMATS = [  # The shape [n, k], the block, the code, the zero points and the scales' type.
    ((48, 128), (1, 32), "uint4", "whole", np.float32),
    ((37, 75), (1, 16), "int4", "whole", np.float16),
    ((20, 1100), (1, 256), "uint2", "uniform", np.float32),
    ((70, 50), (1, 50), "int8", "uniform", np.float32),
    ((70, 21), (32, 1), "uint4", "whole", np.float32),
    ((33, 100), (1, 48), "uint8", "fractional", np.float32),
    ((18, 40), (4, 8), "int2", "fractional", np.float16),
    ((3, 7), (3, 7), "int8", "whole", np.float32),
]


def check_product(random, x, w, folder, tolerance=1e-5, **options):
    """`x` by the transpose of `w`, with a bias and an activation."""
    bias = normal(random, w.values.shape[-2])

    def layer(x):
        return build.elementwise("max", build.matmul(x, build.move_axis(w.node, -1, -2)) + build.constant(bias), -1)

    bundle = compile_graph(layer, {"x": x}, folder, **options)
    with np.errstate(invalid="ignore"):
        expected = np.maximum(x @ w.values.swapaxes(-1, -2) + bias, -1).astype(np.float32)
    assert_close(run_bundle(bundle, {"x": x})["y"], expected, tolerance=tolerance)
    return bundle


@pytest.mark.parametrize("seed", range(2 * len(FORMATS)))
def test_each_format_and_each_way(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    (name, target), (shape, *rest) = WAYS[seed % len(WAYS)], FORMATS[seed % len(FORMATS)]
    taken = force(monkeypatch, random, lambda found: way(found) == name)
    x = normal(random, random.choice([1 + (name == "decode first"), 3, 14, 45]), shape[1])
    bundle = check_product(random, x, weights(random, shape, *rest), tmp_path, target=target)
    assert taken and any("pack" in launch["kernel"] for launch in launches(bundle)) == (name == "decode first")


@pytest.mark.parametrize(
    ("code", "name", "target"),
    [("bfloat16", *WAYS[0]), ("float8_e4m3fn", *WAYS[2]), ("float4_e2m1fn", *WAYS[5])],
)
def test_codes_that_are_floats(code, name, target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    values, scales = normal(random, 21, 45).astype(getattr(ml_dtypes, code)), normal(random, 21, 1)
    encoded = nn.decode(code, values, scales, np.zeros((1, 1), np.uint8), (1, 45))
    force(monkeypatch, random, lambda found: way(found) == name)
    w = Weights(encoded, values.astype(np.float64) * scales)
    check_product(random, normal(random, 3, 45), w, tmp_path, target=target)


@pytest.mark.parametrize(
    ("kind", "name", "target"),
    [
        *((kind, *WAYS[at]) for at, kind in enumerate(TYPES)),
        *(("Q6_K", *WAYS[at]) for at in (0, 3, 6)),
        *(("Q5_K", *WAYS[at]) for at in (0, 4, 7)),
    ],
)
def test_ggufs_types_as_tied_embeddings(kind, name, target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    force(monkeypatch, random, lambda found: way(found) == name)
    (raw, values), ids = random_rows(kind, 48, 512), random.integers(0, 48, 3, np.int32)
    w = matrix(kind, [raw])

    def layer(ids):
        return build.matmul(build.gather(w, ids, 0), build.transpose(w, (1, 0)))

    bundle = compile_graph(layer, {"ids": ids}, tmp_path, target=target)
    assert_close(run_bundle(bundle, {"ids": ids})["y"], values[ids] @ values.T, tolerance=1e-5)
    assert name == "direct" or stored_bytes(bundle) <= 1.03 * raw.size + 1024


@pytest.mark.parametrize("kind", ["Q5_1", "Q6_K"])
def test_ggufs_types_joined_and_cut(kind, tmp_path):
    """Two layers are merged. The others take words apart, and read with no layout at all."""
    (first, a), (second, b) = (random_rows(kind, 20, 512, seed) for seed in range(2))
    x, v, w = normal(np.random.default_rng(0), 2, 512), matrix(kind, [first]), matrix(kind, [second])

    def layer(x):
        merged = [build.reshape(build.matmul(x, build.transpose(each, (1, 0))), (2, 4, 5)) for each in (v, w)]
        cut = build.matmul(build.narrow(x, 1, 0, 100), build.transpose(build.narrow(v, 1, 16, 100), (1, 0)))
        across = build.matmul(build.narrow(x, 1, 0, 20), w)
        return build.concat([build.reshape(merged[0] * merged[1], (2, 20)), cut, across], 1)

    expected = np.hstack([(x @ a.T) * (x @ b.T), x[:, :100] @ a[:, 16:116].T, x[:, :20] @ b])
    assert_close(run_bundle(compile_graph(layer, {"x": x}, tmp_path), {"x": x})["y"], expected, tolerance=1e-5)


@pytest.mark.parametrize(("name", "target"), [WAYS[0], WAYS[2], WAYS[5]])
def test_a_batch_of_matrices_keeps_nan_and_infinity(name, target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    x = normal(random, 2, 4, 40)
    x[0, 0, 3], x[0, 2, 39], x[1, 1, 17], x[1, 3, 5] = np.nan, np.inf, -np.inf, 1e30
    force(monkeypatch, random, lambda found: way(found) == name)
    check_product(random, x, weights(random, (2, 20, 40), (1, 1, 16)), tmp_path, target=target)


@pytest.mark.parametrize(("name", "precision"), [("decode first", "fp16"), ("Team", "fp16")])
def test_beside_tensor_cores(name, precision, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    force(monkeypatch, random, lambda found: way(found) == name)
    x, w = normal(random, 20, 160), weights(random, (40, 160), (1, 32))
    bundle = check_product(random, x, w, tmp_path, 2e-3, target="nvidia-hopper", precision=precision)
    assert any("tensor" in launch["kernel"] for launch in launches(bundle)) == (name == "decode first")


@pytest.mark.parametrize(("name", "target"), [WAYS[0], WAYS[2], WAYS[5]])
def test_a_live_number_of_rows(name, target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr(algorithms, "_is_safe_bet", lambda found, _: way(found) == name)
    monkeypatch.setattr("nncompiler.driver.regimes._NARROW", 1000)
    force(monkeypatch, random, lambda found: way(found) == name)
    w, rows = weights(random, (130, 1070), (1, 32)), dimension("rows", range(1, 421), "--dim rows")
    types = {"x": TensorType(FLOAT32, (rows.extent, 1070))}
    bundle = compile_graph(lambda x: build.matmul(x, build.transpose(w.node, (1, 0))), types, tmp_path, target=target)
    for count in (1, 7, 420 if name == "ManyRows" else 30):
        x = normal(random, count, 1070)
        assert_close(run_bundle(bundle, {"x": x})["y"], (x @ w.values.T).astype(np.float32), tolerance=1e-5)


@pytest.mark.parametrize("start", [8, 3])
def test_slices_that_cut_blocks(start, tmp_path):
    random = np.random.default_rng(start)
    w, x = weights(random, (150, 5, 64), (1, 1, 32)), normal(random, 2, 200)

    def layer(x):
        part = build.narrow(build.narrow(build.reshape(w.node, (150, 320)), 1, start, 200), 0, 140, 70, -2)
        return build.matmul(x, build.transpose(part, (1, 0)))

    expected = x @ w.values.reshape(150, 320)[140:0:-2, start : start + 200].T
    actual = run_bundle(compile_graph(layer, {"x": x}, tmp_path), {"x": x})["y"]
    assert_close(actual, expected.astype(np.float32), tolerance=1e-5)


@pytest.mark.parametrize(("target", "fuse"), [("cpu-avx2", True), ("nvidia-hopper", False)])
def test_tied_embeddings_are_stored_once_for_every_plan(target, fuse, tmp_path):
    random = np.random.default_rng(0)
    w, ids = weights(random, (512, 128), (1, 32), zeros="uniform"), random.integers(-512, 512, (40,), np.int32)

    def layer(ids):
        return build.matmul(build.gather(w.node, ids, 0), build.transpose(w.node, (1, 0)))

    bundle = compile_graph(layer, {"ids": ids[:1]}, tmp_path, target=target, batch=[1, 40], fuse=fuse)
    assert stored_bytes(bundle) <= 512 * 128 // 2 + 512 * 4 * 4 + 512
    for count in (1, 40):
        expected = (w.values[ids[:count]] @ w.values.T).astype(np.float32)
        assert_close(run_bundle(bundle, {"ids": ids[:count]})["y"], expected, tolerance=1e-5)


def test_weights_that_many_steps_share_are_never_stored_decoded(tmp_path):
    random = np.random.default_rng(0)
    w, x = weights(random, (32, 32), (32, 1)), normal(random, 1, 32)

    def layers(x):
        for _ in range(20):
            x = build.matmul(x, w.node)
        return x

    bundle = compile_graph(layers, {"x": x}, tmp_path, target="cpu-avx2")
    assert len(launches(bundle)) == 20
    assert_close(run_bundle(bundle, {"x": x})["y"], (x @ np.linalg.matrix_power(w.values, 20)).astype(np.float32))


def test_weights_that_no_buffer_could_hold_decoded(tmp_path):
    random = np.random.default_rng(0)
    w, feeds = weights(random, (1024, 2048), (32, 1)), {"x": normal(random, 512, 1024)}
    options = {"target": "nvidia-hopper,chain_groups=0,max_allocation=4194304", "precision": "tf32"}
    bundle = compile_graph(lambda x: build.matmul(x, w.node), feeds, tmp_path, **options)
    assert not any("pack" in launch["kernel"] for launch in launches(bundle))


CONVOLUTIONS = [  # The op, its kernel, the scales' axis, the way and the target.
    ("Conv", 3, 0, "decode first", "cpu-avx2"),
    ("Conv", 3, 1, "Simt", "nvidia-hopper"),
    ("Conv", 3, 0, "winograd", "cpu-avx2"),
    ("Conv", 1, 0, "ManyRows", "cpu-avx2"),
    ("ConvTranspose", 2, 1, "FewRows", "cpu-avx2"),
]


@pytest.mark.parametrize(("op", "kernel", "axis", "name", "target"), CONVOLUTIONS)
def test_convolutions(op, kernel, axis, name, target, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    codes = random.integers(0, 256, (20, 20, kernel, kernel), np.uint8)
    constants = {"q": codes, "s": normal(random, 20) / 100, "z": random.integers(0, 256, 20, np.uint8)}
    attributes = {"pads": [1] * 4, "strides": [1 if op == "Conv" else 2] * 2}
    nodes = [node("DequantizeLinear", "q s z", "w", axis=axis), node(op, "x w", "y", **attributes)]
    feeds = {"x": normal(random, 2, 20, 7, 9)}
    model = make_model(nodes, feeds, weights=constants)
    force(monkeypatch, random, lambda found: way(found) == name)
    bundle = compile_model(model, tmp_path, target=target)
    assert stored_bytes(bundle) < 2 * codes.size + 2048
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("rows", [1, 30])
def test_a_model_in_half(rows, tmp_path):
    random = np.random.default_rng(0)
    w, x = weights(random, (64, 40), (32, 1), scales=np.float16), normal(random, rows, 64).astype(np.float16)
    bundle = compile_graph(lambda x: build.matmul(x, build.cast(w.node, np.float16)), {"x": x}, tmp_path)
    *widening, product = launches(bundle)
    assert "matmul" in product["kernel"] and all("pack" in launch["kernel"] for launch in widening)
    assert all(tensor["space"] != "weights" for launch in widening for tensor in launch["tensors"])
    assert_close(nncompiler.load(bundle).run({"x": x})["y"], (x @ w.values).astype(np.float16), tolerance=1e-3)


def test_a_cpu_multiplies_half_weights_as_floats(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    taken, choose = [], algorithms.choose
    monkeypatch.setattr(algorithms, "choose", lambda *problem: taken.append(choose(*problem)) or taken[-1])
    (raw, values), x = random_rows("F16", 64, 64), normal(random, 500, 64)
    w = build.transpose(matrix("F16", [raw]), (1, 0))
    options = {"target": "cpu-avx2", "precision": "fp16"}
    bundle = compile_graph(lambda x: build.matmul(build.matmul(x, w), w), {"x": x}, tmp_path, **options)
    assert set(map(way, taken)) == {"ManyRows"}
    assert_close(run_bundle(bundle, {"x": x})["y"], x @ values.T @ values.T, tolerance=1e-3)
