"""Rolls and partitions into windows take no launches of their own. Against onnxruntime."""

from functools import partial

import numpy as np
import pytest

from benchmarks.graph import Tensor
from benchmarks.layers import Layers
from nncompiler.driver.stages import simplify
from nncompiler.frontends import open_model
from nncompiler.ir.interpreter import interpret
from nncompiler.passes.shuffles import form_rolls, shuffle_before_norms
from tests.compiled import compile_model, launches, run_bundle
from tests.kernels.contractions import normal
from tests.onnx_models import assert_outputs_close, run_onnxruntime, save

BATCH, SIDE, WINDOW, WIDTH = 2, 6, 3, 24
FORMS = {"cpu": ("cpu-avx2", "fp32", 1e-5), "tensor": ("nvidia-hopper", "fp16", 3e-3), "gpu": ("nvidia", "fp32", 1e-5)}


def windows(nn, x):
    x = nn.reshape(x, -1, SIDE // WINDOW, WINDOW, SIDE // WINDOW, WINDOW, WIDTH)
    return nn.reshape(nn.transpose(x, 0, 1, 3, 2, 4, 5), -1, WINDOW * WINDOW, WIDTH)


def image(nn, x):
    x = nn.reshape(x, -1, SIDE // WINDOW, SIDE // WINDOW, WINDOW, WINDOW, WIDTH)
    return nn.reshape(nn.transpose(x, 0, 1, 3, 2, 4, 5), -1, SIDE, SIDE, WIDTH)


def layer_norm(nn, x):
    return nn.layer_norm("norm", x, 1e-5)


def block(nn, x, norm=layer_norm, shift=2):
    """Swin's, with one dense layer for its attention."""
    y = norm(nn, x)
    y = nn.roll(nn.roll(y, 1, -shift), 2, -1) if shift else y
    y = image(nn, nn.project("dense", windows(nn, y), WIDTH))
    return nn.add(x, nn.roll(nn.roll(y, 1, shift), 2, 1) if shift else y)


def problem(forward):
    nn = Layers("shuffles", opset=18)
    x = Tensor(nn.input("x", SIDE, SIDE, WIDTH).name, WIDTH)
    model = nn.finish(forward(nn, x), "y", ("a", "b", "c"))
    return model, {"x": normal(np.random.default_rng(0), BATCH, SIDE, SIDE, WIDTH)}


def count_launches(forward, folder, form="cpu", **options):
    (target, precision, tolerance), (model, feeds) = FORMS[form], problem(forward)
    bundle = compile_model(model, folder, target=target, precision=precision, **options or {"batch": BATCH})
    assert_outputs_close(run_bundle(bundle, feeds), run_onnxruntime(model, feeds), tolerance=tolerance)
    return len([launch for launch in launches(bundle) if not launch["kernel"].endswith(("split_k_sum", "pack"))])


@pytest.mark.parametrize("form", ["cpu", "tensor"])
def test_a_block_is_a_norm_and_a_product(form, tmp_path):
    assert count_launches(block, tmp_path, form) == 2


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shift", [0, 5])
def test_other_shifts(form, shift, tmp_path):
    assert count_launches(lambda nn, x: block(nn, x, shift=shift), tmp_path, form) == 2


@pytest.mark.sweep
def test_an_rms_norm_too(tmp_path):
    assert count_launches(lambda nn, x: block(nn, x, lambda nn, x: nn.rms_norm("norm", x, 1e-5)), tmp_path) == 2


@pytest.mark.sweep
def test_a_live_batch(tmp_path):
    assert count_launches(block, tmp_path, batch=range(1, 4)) == 2


def scaled_by_pixel(nn, x):
    return nn.apply("Mul", layer_norm(nn, x), nn.parameter("scale", (SIDE, SIDE, 1), 0.5, 2))


def along_another_axis(nn, x):
    return nn.apply("Softmax", x, axis=2)


def with_a_second_reader(nn, x):
    y = layer_norm(nn, x)
    return nn.add(block(nn, x, lambda nn, x: y), y)


def with_channels_rolled(nn, x):
    return nn.project("dense", nn.roll(nn.roll(layer_norm(nn, x), 1, 1), 3, 5), WIDTH)


def with_slices_that_overlap(nn, x):
    y = nn.project("dense", x, WIDTH)
    return nn.apply("Concat", nn.slice(y, 1, 2), nn.slice(y, 1, 1, 3).name, axis=1)


def around_convolutions(nn, x):
    """These lie channels last, so the axes that roll are the vectors' and the rows'."""
    y = nn.roll(nn.roll(nn.conv("first", Tensor(x.name, SIDE), 16, 3), 1, 5), 2, 1)
    return nn.roll(nn.conv("depthwise", nn.relu(y), 16, 3, groups=16), 1, 8)


OTHERS = [
    partial(block, norm=scaled_by_pixel),
    partial(block, norm=along_another_axis),
    with_a_second_reader,
    with_channels_rolled,
    with_slices_that_overlap,
    around_convolutions,
]


@pytest.mark.parametrize("forward", [block, *OTHERS])
def test_the_passes_keep_the_meaning(forward, tmp_path):
    model, feeds = problem(forward)
    graph = simplify(open_model(save(model, tmp_path)).build({"x": feeds["x"].shape}), fuse=True)
    assert_outputs_close(interpret(shuffle_before_norms(form_rolls(graph)), feeds), run_onnxruntime(model, feeds))


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("forward", OTHERS)
def test_kernels_keep_the_meaning(forward, form, tmp_path):
    assert count_launches(forward, tmp_path, form)
