"""What `--precision fp16` must keep in float, for its range or for what consumes it, and what it still rounds."""

import numpy as np
import pytest

from nncompiler.frontends import open_model
from nncompiler.ir import Precision
from nncompiler.ir.ops import Reduce
from nncompiler.passes.merge import merge_layers
from nncompiler.schedule.rounding import choose_rounding
from tests.compiled import run_compiled
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime, save

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: normal(RANDOM, 32, 32) / 6 for name in "uvw"} | {
    "huge": normal(RANDOM, 32, 32) * 3000,
    "loud": normal(RANDOM, 32, 32),
    "slopes": np.geomspace(1, 0.1, 8, dtype="f")[:, None],
    "slight": normal(RANDOM, 32, 32) * np.float32(1e-7),
    "bank": np.float32(RANDOM.random((32, 32)) < 0.1) + np.eye(32, dtype="f"),
    "rates": np.geomspace(1, 1e-3, 32, dtype="f")[None],
    "gain": np.ones(32, "f"),
    "heads": np.array([16, 2, 16]),
    "rows": np.array([16, 32]),
    "narrow": normal(RANDOM, 16, 16) / 4,
    "tall": normal(RANDOM, 64, 32) / 8,
    "tiny": np.float32(1e-7),
    "vast": np.float32(1e7),
    "three": np.float32(3),
    "two": np.float32(2),
    "one": np.ones((1, 1), "f"),
}
X, POSITIONS = normal(RANDOM, 16, 32), np.arange(3001, 3017)[:, None]
ATTRIBUTES = {"Cast": {"to": 1}, "Concat": {"axis": -1}}


def model_of(steps, feeds):
    words = [step.split() for step in steps.split(",")]
    nodes = [node(op, names[:-1], names[-1:], **ATTRIBUTES.get(op, {})) for op, *names in words]
    used = {name for step in words for name in step}
    weights = {name: value for name, value in WEIGHTS.items() if name in used}
    return make_model(nodes, feeds, sorted(used & {"y", "z"}), weights, opset=20)


NEED_FLOAT = {
    "angles": ("Cast x p, MatMul p rates a, Cos a c, MatMul c u y", POSITIONS),
    "angles of floats": ("MatMul x u p, MatMul p v a, Sin a c, MatMul c w y", X * 1000),
    "remainder": ("MatMul x bank a, Floor a b, Sub a b c, MatMul c v y", np.rint(X * 8000) / 8),
    "long positions": ("Cast x p, MatMul p rates a, MatMul a u y", POSITIONS * 30),
    "square": ("MatMul x u a, Mul a a b, MatMul b v y", X * 300),
    "cube of an input": ("Pow x three b, MatMul b v y", X * 100),
    "faint square": ("MatMul x u a, Mul a a b, MatMul b v y", X * 1e-4),
    "two factors": ("MatMul x u a, MatMul x v b, Mul a b c, MatMul c w y", X * 300),
    "gram matrix": ("MatMul x u a, Transpose a t, MatMul t a g, MatMul g v y", X * 200),
    "log of power": ("MatMul x u a, Mul a a b, MatMul b bank c, Log c d, MatMul d v y", X * 10000),
    "power of loud audio": ("MatMul x loud a, Mul a a b, MatMul b slight y", X * 10000),
    "magnitude of loud audio": ("MatMul x loud a, Mul a a b, Sqrt b c, MatMul c u y", X * 10000),
    "bias by position": ("Cast x p, Transpose p t, MatMul slopes t a, Softmax a b, MatMul b narrow y", POSITIONS),
    "exponential": ("MatMul x u a, Exp a b, MatMul b v y", X * 4),
    "large weights": ("MatMul x huge a, Relu a b, MatMul b u y", X * 30),
    "small scale": ("MatMul x u a, Relu a b, Mul b tiny c, MatMul c v y", X),
    "part of a join": ("MatMul x u a, Relu a b, Mul b vast c, Relu x d, Concat c d e, MatMul e tall y", X),
    "large sibling": ("MatMul x u a, Reshape a heads b, MatMul b narrow y, MatMul x huge c, Reshape c heads z", X * 30),
    "small sibling": ("MatMul x u a, Reshape a heads b, MatMul b narrow y, MatMul x slight c, Reshape c heads z", X),
    "viewed output": ("MatMul x u a, MatMul a slight y, Transpose a z", X * 20000),
}


@pytest.mark.parametrize("name", NEED_FLOAT)
@pytest.mark.parametrize("fuse", [True, False])
def test_values_that_a_half_would_spoil(name, fuse, tmp_path):
    steps, x = NEED_FLOAT[name]
    model, feeds = model_of(steps, {"x": x}), {"x": x}
    actual = run_compiled(model, feeds, tmp_path, precision="fp16", target="nvidia-hopper", fuse=fuse)
    assert_outputs_close(actual, run_onnxruntime(model, feeds), tolerance=5e-3)


def test_an_output_is_not_rounded_for_the_sake_of_its_sibling(tmp_path):
    steps = "MatMul x u a, Reshape a heads b, MatMul b narrow y, MatMul x bank c, Reshape c heads z"
    feeds = {"x": np.rint(X * 1000)}
    actual = run_compiled(model_of(steps, feeds), feeds, tmp_path, precision="fp16", target="cpu-avx2")
    np.testing.assert_array_equal(actual["z"].reshape(16, 32), feeds["x"] @ WEIGHTS["bank"])


@pytest.mark.parametrize(
    "between",
    [
        *(
            f"{op} a b"
            for op in ("Relu", "Elu", "Selu", "Gelu", "Mish", "Softplus", "Softsign", "HardSwish", "Softmax")
        ),
        "Sigmoid a s, Mul a s b",
        "Exp a e, Add e two f, Log f g, Tanh g h, Mul a h b",
        "LayerNormalization a gain b",
        "LayerNormalization a gain n, MatMul n w g, Gelu g h, Mul h n b",
        "Tanh a t, Sin t b",
        "IsNaN a bad, Where bad two a b",
        "LogSoftmax a b",
    ],
)
def test_ordinary_layers_still_get_halves(between, tmp_path):
    model = model_of(f"MatMul x u a, {between}, MatMul b v y", {"x": X})
    graph = merge_layers(open_model(save(model, tmp_path)).build({"x": X.shape}))
    rounding = choose_rounding(graph, Precision.FP16)
    assert set(rounding.products.values()) == {"fp16"}
    assert graph.outputs["y"].inputs[0] in rounding.halves


@pytest.mark.parametrize(
    ("between", "is_half"),
    [
        ("GlobalAveragePool r m, MatMul m one s, Sigmoid s t, Mul r t b", True),
        ("GlobalAveragePool r m, Sub r m b", False),
        ("GlobalAveragePool r m, MatMul m one s, Sub r m c, Mul c s b", False),
    ],
)
def test_a_pool_reads_halves_unless_its_mean_is_taken_away(between, is_half, tmp_path):
    model = model_of(f"MatMul x u a, Relu a r, {between}, MatMul b v y", {"x": X[None]})
    graph = merge_layers(open_model(save(model, tmp_path)).build({"x": X[None].shape}))
    (pooled,) = (x.inputs[0] for x in graph.nodes if isinstance(x.op, Reduce))
    assert (pooled in choose_rounding(graph, Precision.FP16).halves) == is_half
