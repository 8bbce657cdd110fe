"""fp16 and tf32: half storage on any device, and the tensor-core multiply, emulated where there is none."""

import numpy as np
import pytest

from nncompiler.schedule.multiplies import tensor
from tests.compiled import TARGETS, compile_model, hopper_target, launches, manifest, run_bundle, run_compiled
from tests.kernels.contractions import force, normal, random_product, sandwich
from tests.kernels.test_random_graphs import RandomGraph
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime
from tests.sweeps import seeds

ONE_PRODUCT = 2e-3  # What a few roundings to eleven bits can cost.
FP16 = 2e-2


def is_tensor(found):
    return isinstance(getattr(found, "multiply", None), tensor.TensorMultiply)


@pytest.mark.parametrize("seed", seeds(12, 24))
def test_tensor_cores_on_random_geometry(seed, tmp_path, monkeypatch):
    random = np.random.default_rng([seed, 100])
    model, feeds = random_product(random, seed)
    force(monkeypatch, random, is_tensor)
    target = hopper_target(tmp_path, ("wgmma", "mma")[seed // 2 % 2])
    actual = run_compiled(model, feeds, tmp_path, target=target, precision=("fp16", "tf32")[seed % 2])
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)


@pytest.mark.parametrize("seed", range(16))
def test_tensor_core_pipelines(seed, tmp_path, monkeypatch):
    """Products deep enough for the ring of stages to wrap, in every shape of work-group."""

    def accepts(found):
        if is_tensor(found):
            tile = found.multiply
            return (tile.warpgroups, tile.blocks) == tensor.SHAPES[seed % 4] and (tile.splits > 1) == (seed % 3 == 0)
        return False

    random = np.random.default_rng([seed, 101])
    x, w = normal(random, 2, 72, 11, 13), normal(random, random.choice([96, 136, 256]), 72, 3, 3)
    model, feeds = sandwich(random, "Conv", x, w, pads=[1] * 4)
    force(monkeypatch, random, accepts)
    target = hopper_target(tmp_path, ("wgmma", "mma")[seed // 8])
    actual = run_compiled(model, feeds, tmp_path, target=target, precision=("fp16", "tf32")[seed // 4 % 2])
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_one_row_and_many_share_their_packed_weights(precision, tmp_path):
    random = np.random.default_rng(0)
    feeds, weights = {"x": normal(random, 17, 256)}, {"w": normal(random, 256, 992)}
    model = make_model([node("MatMul", "x w", "y")], feeds, weights=weights, batch="n")
    bundle = compile_model(model, tmp_path, target="nvidia-hopper", precision=precision, batch=[1, 16])
    assert launches(bundle)[0]["kernel"].endswith("tensor")
    assert (bundle / "weights.bin").stat().st_size == weights["w"].size * (2 if precision == "fp16" else 4)
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)


def chain(random, depth):
    names = ["x", *(f"t{layer}" for layer in range(depth - 1)), "y"]
    nodes, weights = [], {}
    for layer in range(depth):
        weights[f"w{layer}"] = normal(random, 64, 64, 1, 1) / np.float32(32**0.5)
        nodes += [node("Conv", [names[layer], f"w{layer}"], f"c{layer}"), node("Relu", f"c{layer}", names[layer + 1])]
    feeds = {"x": normal(random, 1, 64, 8, 8)}
    return make_model(nodes, feeds, weights=weights), feeds


def test_truncation_to_tf32_does_not_shrink_a_deep_network(tmp_path):
    model, feeds = chain(np.random.default_rng(0), 24)
    actual = run_compiled(model, feeds, tmp_path, target="nvidia-hopper", precision="tf32")
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=5e-3)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_fp16_halves_the_arena_and_the_weights(target, tmp_path):
    model, _ = chain(np.random.default_rng(0), 4)
    full, half = (manifest(compile_model(model, tmp_path, target=target, precision=p)) for p in ("fp32", "fp16"))
    assert sum(full["weights"]["segments"]) == 2 * sum(half["weights"]["segments"])
    assert full["plans"][0]["arenas"][0] == 2 * half["plans"][0]["arenas"][0]


def test_fp32_never_uses_tensor_cores(tmp_path):
    bundle = compile_model(chain(np.random.default_rng(0), 1)[0], tmp_path, target="nvidia-hopper")
    assert not [launch for launch in launches(bundle) if "tensor" in launch["kernel"]]


@pytest.mark.parametrize("seed", range(12))
def test_random_graph_in_fp16(seed, tmp_path):
    graph = RandomGraph(1000 + seed)
    actual = run_compiled(graph.model, graph.feeds, tmp_path, target=TARGETS[seed % 4], precision="fp16")
    assert_outputs_close(actual, run_onnxruntime(graph.model, graph.feeds), tolerance=FP16)


@pytest.mark.parametrize("fuse", [True, False])
def test_squares_and_masks_do_not_overflow_in_fp16(fuse, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": 300 * normal(random, 6, 16), "keep": np.float32(random.random((6, 16)) < 0.5)}
    feeds["keep"][0] = 0
    weights = {name: normal(random, 16, 16) / 4 for name in "uvw"} | {"one": np.float32(1), "low": np.float32(-3e38)}
    steps = [
        *("MatMul x u a", "ReduceMean a mean", "Sub a mean d", "Mul d d square", "ReduceMean square variance"),
        *("Sqrt variance deviation", "Div d deviation normal", "MatMul normal v scores", "Sub one keep drop"),
        *("Mul drop low mask", "Add scores mask masked", "Softmax masked p", "MatMul p w y"),
    ]
    words = [step.split() for step in steps]
    nodes = [node(op, names[:-1], names[-1:], **({"axes": [1]} if op == "ReduceMean" else {})) for op, *names in words]
    model = make_model(nodes, feeds, weights=weights)
    actual = run_compiled(model, feeds, tmp_path, precision="fp16", fuse=fuse)
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=FP16)


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_weights_outside_the_range_of_halves_stay_float(scale, tmp_path):
    random = np.random.default_rng(0)
    feeds = {"x": normal(random, 8, 32)}
    model = make_model([node("MatMul", "x w", "y")], feeds, weights={"w": normal(random, 32, 32) * np.float32(scale)})
    actual = run_compiled(model, feeds, tmp_path, precision="fp16")
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_products_that_count_stay_exact(precision, tmp_path):
    random = np.random.default_rng(0)
    feeds = {
        "a": random.integers(256, size=(9, 200), dtype=np.uint8),
        "mask": np.float32(random.random((1, 16, 20, 20)) < 0.9),
    }
    weights = {"b": random.integers(256, size=(200, 40), dtype=np.uint8), "box": np.ones((16, 16, 3, 3), np.float32)}
    nodes = [node("MatMulInteger", "a b", "y"), node("Conv", "mask box", "sums"), node("Cast", "sums", "z", to=6)]
    model = make_model(nodes, feeds, ["y", "z"], weights)
    actual = run_compiled(model, feeds, tmp_path, target="nvidia-hopper", precision=precision, conv="winograd")
    assert_outputs_close(actual, run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("op", "x", "w"), [("MatMul", (300, 512), (512, 128)), ("Conv", (2, 32, 9, 9), (32, 32, 3, 3))]
)
def test_a_deep_input_is_staged_for_the_tensor_cores(op, x, w, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    force(monkeypatch, random, is_tensor)
    feeds = {"x": normal(random, *x)}
    model = make_model([node(op, "x w", "y")], feeds, weights={"w": normal(random, *w)})
    bundle = compile_model(model, tmp_path, target="nvidia-hopper", precision="fp16", conv="gemm")
    assert launches(bundle)[0]["kernel"].endswith("pack")
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=ONE_PRODUCT)


@pytest.mark.parametrize("activation", ["LeakyRelu c y", "PRelu c slope y", "Elu c y", "Selu c y", "Celu c y"])
@pytest.mark.parametrize(("precision", "kernel"), [("fp32", "winograd_gemm"), ("fp16", "tensor")])
def test_an_activation_that_tests_a_sign_needs_no_exact_product(activation, precision, kernel, tmp_path):
    random, (op, *names) = np.random.default_rng(0), activation.split()
    weights = {"w": normal(random, 64, 64, 3, 3), "b": normal(random, 64), "slope": normal(random, 64, 1, 1)}
    nodes = [node("Conv", "x w b", "c"), node(op, names[:-1], "y")]
    model = make_model(nodes, {"x": normal(random, 8, 64, 58, 58)}, weights=weights)
    bundle = compile_model(model, tmp_path, target="nvidia-hopper", precision=precision)
    assert any(launch["kernel"].endswith(kernel) for launch in launches(bundle))
