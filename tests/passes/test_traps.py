"""Graphs on which a careless pass gives wrong numbers without an error. Each runs fused and not."""

import numpy as np
import pytest

from tests.compiled import compile_model, launches, run_bundle
from tests.onnx_models import assert_outputs_close, make_model, node, run_onnxruntime

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


WEIGHTS = {
    "w": normal(4, 4, 3, 3),
    "grouped": normal(4, 2, 3, 3),
    "point": normal(4, 4, 1, 1),
    "bias": normal(4),
    **{f"{name}{n}": normal(4) for name in ("gamma", "beta", "mean") for n in (1, 2)},
    "variance": np.abs(normal(4)) + 0.5,
    "by_pixel": normal(1, 1, 4, 4),
    "with_infinity": np.float32([1, np.inf, 0, -2]).reshape(4, 1, 1),
    "border": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "in_channels": np.int64([0, 1, 0, 0, 0, 1, 0, 0]),
    "wider": normal(4, 6, 3, 3),
    "magic": np.float32(12582912),
    "half": np.float32(0.5),
    "zero": np.int64([0]),
    "one": np.int64([1]),
}
CONV = node("Conv", "x w bias", "c")


def norm(x, y, n=1):
    return node("BatchNormalization", [x, f"gamma{n}", f"beta{n}", f"mean{n}", "variance"], y)


def empty(name):
    return node("Slice", "x zero zero one", name)


TRAPS = {
    "a folded norm is also an output": ([CONV, norm("c", "n"), node("Relu", "n", "y")], "n y"),
    "the conv is also an output": ([CONV, norm("c", "y")], "c y"),
    "the conv has a second reader": ([CONV, norm("c", "y"), node("MaxPool", "c", "p", kernel_shape=[2, 2])], "y p"),
    "two convs share weights": ([CONV, node("Conv", "x w bias", "d"), norm("c", "y"), norm("d", "z", 2)], "y z"),
    "transposed weights are in by out": ([node("ConvTranspose", "x w bias", "c"), norm("c", "y")], "y"),
    "transposed weights in groups": ([node("ConvTranspose", "x grouped", "c", group=2), norm("c", "y")], "y"),
    "a scale that varies by pixel": ([CONV, node("Mul", "c by_pixel", "y")], "y"),
    "a scale that is not finite": ([CONV, node("Mul", "c with_infinity", "y")], "y"),
    "sums that round on purpose": ([node("Add", "x magic", "a"), node("Sub", "a magic", "y")], "y"),
    "zeros take part in a maximum": (
        [node("Pad", "x border", "p"), node("MaxPool", "p", "y", kernel_shape=[2, 2])],
        "y",
    ),
    "zeros count in an average": (
        [node("Pad", "x border", "p"), node("AveragePool", "p", "y", kernel_shape=[3, 3], pads=[1] * 4)],
        "y",
    ),
    "padding that is not zero": ([node("Pad", "x border half", "p"), node("Conv", "p w", "y")], "y"),
    "padding in the channels": ([node("Pad", "x in_channels", "p"), node("Conv", "p wider", "y")], "y"),
    "an empty branch": ([empty("e"), node("Relu", "e", "r"), node("Concat", "r x e", "y", axis=1)], "y r"),
    "a sum of nothing": ([empty("e"), node("ReduceSum", "e one", "s"), node("Add", "x s", "y")], "y"),
    "outputs that nothing computes": ([node("Identity", "x", "y"), node("Identity", "bias", "z")], "x y z"),
    "one tensor is two outputs": ([CONV, node("Identity", "c", "y"), node("Identity", "c", "z")], "y z"),
    "a join of one tensor twice": ([CONV, node("Concat", "c c", "j", axis=1), node("Relu", "j", "y")], "y"),
    "a part of two joins": (
        [CONV, node("Neg", "c", "n"), node("Concat", "c n", "y", axis=1), node("Concat", "n c", "z", axis=3)],
        "y z",
    ),
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", TRAPS)
def test_trap(name, fuse, tmp_path):
    nodes, outputs = TRAPS[name]
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 4, 6, 6), np.float32) - 1}
    used = {key: value for key, value in WEIGHTS.items() if any(key in made.input for made in nodes)}
    model = make_model(nodes, feeds, outputs.split(), used)
    assert_outputs_close(run_bundle(compile_model(model, tmp_path, fuse=fuse), feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("fuse", [True, False])
def test_nan_survives_relu_max_and_pooling(fuse, tmp_path):
    """The reference is NumPy, because onnxruntime's own pooling drops a NaN."""
    x = normal(1, 4, 6, 6)
    x[0, 1, 2, 3] = np.nan
    nodes = [
        *(node("Relu", "x", "relu"), node("Max", "half x", "max"), node("ReduceMax", "x", "reduce", axes=[3])),
        *(node("Conv", "x point", "c"), node("Relu", "c", "conv")),
        node("MaxPool", "x", "pool", kernel_shape=[2, 2], strides=[2, 2]),
    ]
    expected = {
        "relu": np.maximum(x, 0),
        "max": np.maximum(x, 0.5),
        "reduce": x.max(3, keepdims=True),
        "conv": np.maximum(np.einsum("nchw,oc->nohw", x, WEIGHTS["point"][..., 0, 0]), 0),
        "pool": x.reshape(1, 4, 3, 2, 3, 2).max((3, 5)),
    }
    model = make_model(nodes, {"x": x}, list(expected), {name: WEIGHTS[name] for name in ("half", "point")})
    assert_outputs_close(run_bundle(compile_model(model, tmp_path, fuse=fuse), {"x": x}), expected)


@pytest.mark.parametrize("target", ["auto", "nvidia-hopper"])
@pytest.mark.parametrize(("shape", "axes"), [((3_000_017,), [0]), ((2, 90, 70, 5), [1, 2]), ((5000, 6), [0])])
def test_long_sums_stay_accurate(shape, axes, target, tmp_path):
    x = np.random.default_rng(0).random(shape, np.float32) + 100
    bundle = compile_model(make_model([node("ReduceMean", "x", "y", axes=axes)], {"x": x}), tmp_path, target=target)
    assert len(launches(bundle)) > 1
    assert_outputs_close(
        run_bundle(bundle, {"x": x}), {"y": np.float32(x.mean(tuple(axes), np.float64, keepdims=True))}
    )
