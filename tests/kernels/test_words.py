"""Integer products on GPUs with no matrix unit, which multiply words of four bytes, against NumPy and onnxruntime."""

import re

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

import nncompiler
from nncompiler.schedule import algorithms
from nncompiler.schedule.multiplies.cached import CachedMultiply
from nncompiler.schedule.multiplies.simt import SimtMultiply
from nncompiler.schedule.multiplies.stream import StreamMultiply
from nncompiler.schedule.multiplies.vector import VectorMultiply
from tests.compiled import compile_model, launches, manifest, run_bundle, run_compiled
from tests.kernels.contractions import force
from tests.kernels.quantised import FORMS, Product, layer, levels, random_conv, random_matmul
from tests.kernels.ranged import Ranged
from tests.onnx_models import make_model, node

TARGETS = ("nvidia", "generic", "amd-rdna", "mali", "powervr-bxm", "videocore4")
KINDS = {
    "simt": ("nvidia", SimtMultiply),
    "cached": ("mali", CachedMultiply),
    "vector": ("mali", VectorMultiply),
    "stream": ("nvidia", StreamMultiply),
}


def force_multiply(monkeypatch, random, kind, accepts=lambda multiply: True):
    """Returns the target that has such multiplies."""
    target, wanted = KINDS[kind]
    force(monkeypatch, random, lambda one: type(getattr(one, "multiply", None)) is wanted and accepts(one.multiply))
    return target


def plain_product(random, product, x_type=np.uint8, **given):
    """With no zero points, so that the product is all that there is."""
    operands = {"x": levels(random, x_type, *product.x), "w": levels(random, np.int8, *product.w)} | given
    return layer(random, product, "integer", xz=x_type(0), wz=np.int8(0), **operands)


def kernel_text(bundle):
    return "".join(path.read_text() for path in sorted(bundle.glob("kernels/*.cl")))


@pytest.mark.parametrize("seed", range(len(TARGETS)))
def test_random_geometry(seed, tmp_path, monkeypatch):
    generate = random_conv if seed < 4 else random_matmul
    random = np.random.default_rng([seed, *generate.__name__.encode()])
    case = generate(random, FORMS[seed % len(FORMS)])
    force(monkeypatch, random, lambda found: found.name == "gemm")
    case.check(run_compiled(case.model, case.feeds, tmp_path, target=TARGETS[seed]))


@pytest.mark.parametrize(("x_type", "level"), [(np.uint8, 255), (np.int8, -128)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_largest_products_over_a_long_sum(kind, x_type, level, tmp_path, monkeypatch):
    """The sums have more digits than a float, and so have the parts of a split."""
    random, k = np.random.default_rng(0), 40_000 + (level < 0)
    product = Product("MatMul", (1 if kind == "stream" else 5, k), (k, 12))
    x, w = np.full(product.x, level, x_type), np.full(product.w, -128, np.int8)
    w[::89, 1::2] = 127
    case = plain_product(random, product, x_type, x=x, w=w)
    assert case.expected[0, 0] == level * -128 * k
    target = force_multiply(monkeypatch, random, kind, lambda one: kind != "simt" or (one.splits, one.words) == (3, 8))
    case.check(run_compiled(case.model, case.feeds, tmp_path, target=target))


@pytest.mark.parametrize(("depth", "loaded"), [(32, "int4"), (24, "int2"), (20, "int"), (3, None)])
def test_aligned_channels_are_loaded_in_whole_words(depth, loaded, tmp_path, monkeypatch):
    random = np.random.default_rng(depth)
    x, w = levels(random, np.uint8, 2, depth, 7, 6), levels(random, np.int8, 20, depth, 3, 3)
    nodes = [node("Transpose", "x", "a", perm=[0, 3, 1, 2]), node("ConvInteger", "a w", "y", pads=[1] * 4)]
    feeds = {"x": np.ascontiguousarray(x.transpose(0, 2, 3, 1))}
    target = force_multiply(monkeypatch, random, "simt", lambda one: one.splits == 1 and one.rows * one.columns <= 1024)
    bundle = compile_model(make_model(nodes, feeds, weights={"w": w}), tmp_path, target=target)
    expected = Product("Conv", x.shape, w.shape, {"pads": [1] * 4}).sums(x, w, 0, np.int8(0))
    np.testing.assert_array_equal(run_bundle(bundle, feeds)["y"], expected)
    loads = re.findall(r"(?:\*\(global const (int\d)\*\)\()?\(\(global const int\*\)x0\)", kernel_text(bundle))
    assert {vector or "int" for vector in loads} == ({loaded} if loaded else set())


@pytest.mark.parametrize(("kind", "k"), [("simt", 20), ("simt", "k"), ("vector", "k"), ("cached", "k")])
def test_live_batches_of_two_operands_that_arrive_at_run_time(kind, k, tmp_path, monkeypatch):
    random = np.random.default_rng([*f"{kind}{k}".encode()])
    ranges = {"b": range(1, 4), "m": range(1, 40), "n": range(1, 30)} | ({"k": range(1, 70)} if k == "k" else {})
    ranged = Ranged([node("MatMulInteger", "x w", "y")], {"x": ("b", "m", k), "w": ("b", k, "n")}, ranges)
    types = {"x": np.uint8, "w": np.int8}
    for port in ranged.model.graph.input:
        port.type.tensor_type.elem_type = np_dtype_to_tensor_dtype(np.dtype(types[port.name]))
    monkeypatch.setattr(algorithms, "_FINALISTS", 10_000)
    target = force_multiply(monkeypatch, random, kind, lambda one: one.rows <= 32)
    with nncompiler.load(ranged.compile(tmp_path, target=target)) as model:
        for point in ranged.points(random):
            shapes = {name: value.shape for name, value in ranged.feeds(point, random).items()}
            feeds = {name: levels(random, types[name], *shape) for name, shape in shapes.items()}
            np.testing.assert_array_equal(model.run(feeds)["y"], feeds["x"].astype(int) @ feeds["w"])


def test_one_row_is_streamed_from_the_weights_that_a_batch_uses(tmp_path):
    random = np.random.default_rng(0)
    x, w = levels(random, np.uint8, 64, 512), levels(random, np.int8, 512, 512)
    model = make_model([node("MatMulInteger", "x w", "y")], {"x": x[:1]}, weights={"w": w})
    bundle = compile_model(model, tmp_path, target="nvidia", batch=[1, 64])
    assert [launches(bundle, plan)[0]["kernel"][5:] for plan in (0, 1)] == ["matmul_stream", "matmul"]
    assert sum(manifest(bundle)["weights"]["segments"]) == w.size
    for rows in x[:1], x:
        np.testing.assert_array_equal(run_bundle(bundle, {"x": rows})["y"], rows.astype(float) @ w)
