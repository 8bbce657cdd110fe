"""A convolution's gradients through every algorithm, against sums taken by the definition."""

from itertools import product

import numpy as np
import pytest

import nncompiler
from nncompiler.ir import TensorType, build
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.nn.gradients import conv_data_gradient, conv_filter_gradient
from nncompiler.ir.ops import Sliding
from nncompiler.ir.ops.sliding import slide_shape
from nncompiler.ir.saving import save_graph
from nncompiler.schedule.algorithms import parts
from tests.compiled import TARGETS, hopper_target, run_bundle
from tests.kernels.contractions import CHANNELS, force, normal
from tests.onnx_models import assert_outputs_close

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2}


def by_definition(x, w, dy, window, groups):
    """Each output pixel and tap adds its share to both gradients."""
    x, w, dy = (array.astype(np.float64) for array in (x, w, dy))
    x, dy = (images.reshape(len(images), groups, -1, *images.shape[2:]) for images in (x, dy))
    w = w.reshape(groups, -1, *w.shape[1:])
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    for pixel, tap in product(np.ndindex(dy.shape[3:]), np.ndindex(w.shape[3:])):
        at = [p * axis.stride + t * axis.dilation - axis.before for p, t, axis in zip(pixel, tap, window, strict=True)]
        if all(0 <= position < extent for position, extent in zip(at, x.shape[3:], strict=True)):
            dx[..., *at] += np.einsum("ngo,goc->ngc", dy[..., *pixel], w[..., *tap])
            dw[..., *tap] += np.einsum("ngo,ngc->goc", dy[..., *pixel], x[..., *at])
    return dx.reshape(len(x), -1, *x.shape[3:]).astype(np.float32), dw.reshape(-1, *w.shape[2:]).astype(np.float32)


def check(random, window, groups, depth, width, folder, wanted=("dx", "dw"), target="auto", precision="fp32"):
    pixels = [axis.span + int(random.integers((30, 9, 3)[len(window) - 1])) for axis in window]
    x = normal(random, random.integers(1, 5), groups * depth, *pixels)
    feeds = {"x": x, "w": normal(random, groups * width, depth, *(axis.size for axis in window))}
    feeds["dy"] = normal(random, len(x), groups * width, *slide_shape(window, pixels))
    expected = dict(zip(("dx", "dw"), by_definition(*feeds.values(), window, groups), strict=True))

    builder = build.GraphBuilder()
    x, w, dy = (builder.input(name, TensorType(array.dtype, array.shape)) for name, array in feeds.items())
    x, dy = x * -1, dy * -1  # Tensors that are computed may be laid out as the compiler likes.
    found = {"dx": conv_data_gradient(dy, w * -1, window, groups, x.shape)}
    found["dw"] = conv_filter_gradient(x, dy, window, groups)
    graph, expected = builder.finish({name: found[name] for name in wanted}), {name: expected[name] for name in wanted}
    assert_outputs_close(interpret(graph, feeds), expected)

    (folder / "ir").mkdir()
    save_graph(graph, folder / "ir")
    target = {"nvidia-hopper": hopper_target(folder), "generic": "generic,only_forms=plain"}.get(target, target)
    nncompiler.compile(folder / "ir", folder / "bundle", target=target, precision=precision)
    assert_outputs_close(run_bundle(folder / "bundle", feeds), expected, tolerance=TOLERANCES[precision])


def random_axis(random):
    size, stride, dilation = (int(random.choice(choices)) for choices in ([1, 2, 3, 3], [1, 1, 2, 3], [1, 1, 1, 2]))
    return Sliding(size, stride, dilation, *map(int, random.integers(size + 1, size=2)))


@pytest.mark.parametrize(("algorithm", "seed"), [*product(["gemm"], range(12)), *product(["direct"], range(4))])
def test_random_geometry(algorithm, seed, tmp_path, monkeypatch):
    random = np.random.default_rng([seed, len(algorithm)])
    window = [random_axis(random) for _ in range(random.choice([1, 2, 2, 3]))]
    shape = (6, 1, 1 + seed % 2) if seed % 5 == 1 else (random.choice([1, 1, 2]), *random.choice(CHANNELS, 2))
    monkeypatch.setattr(parts, "_BEST_LENGTH", int(random.choice([8, 30, 1000])))
    taken = force(monkeypatch, random, lambda found: found.name == algorithm)
    check(random, window, *map(int, shape), tmp_path, target=TARGETS[seed % len(TARGETS)])
    assert len(taken) == 2


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_filter_gradients_on_tensor_cores(precision, tmp_path, monkeypatch):
    random, window = np.random.default_rng(0), [Sliding(3, 1, 1, 1, 1)] * 2
    monkeypatch.setattr(parts, "_BEST_LENGTH", 64)
    force(monkeypatch, random, lambda found: found.settings.get("multiply") == "TensorMultiply")
    check(random, window, 1, 16, 32, tmp_path, ["dw"], "nvidia-hopper", precision=precision)


@pytest.mark.parametrize(("seed", "size"), [(0, 3), (1, 3), (2, 5), (3, 3)])
def test_data_gradients_by_winograd(seed, size, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    window = [Sliding(size, 1, 1, *map(int, random.integers(size + 1, size=2))) for _ in "hw"]
    taken = force(monkeypatch, random, lambda found: found.name == "winograd")
    check(random, window, 1, *map(int, random.choice(CHANNELS, 2)), tmp_path, ["dx"], TARGETS[seed])
    assert taken
