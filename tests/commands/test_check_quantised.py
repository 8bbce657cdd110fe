"""`--check` on quantised models: a near-tie may go either way, and nothing else may."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import nncompiler
from benchmarks.layers import Layers
from benchmarks.quantised import quantisers
from nncompiler.driver import stages
from nncompiler.driver.check.layers import check_passes
from nncompiler.driver.compilation import Trial
from nncompiler.frontends import open_model
from nncompiler.ir import build
from nncompiler.ir.expr import Literal, call, literal
from nncompiler.ir.ops import Dequantise, IntegerProduct, Quantise
from nncompiler.ir.transform import transform, with_inputs
from nncompiler.ir.types import FLOAT32
from tests.commands import open_models
from tests.kernels.contractions import normal
from tests.onnx_models import node, save

RANDOM = np.random.default_rng(0)
FORMS = ("qdq", "qop", "dynamic")
IMAGES, ROWS = {"x": normal(RANDOM, 4, 8, 24, 24)}, {"x": normal(RANDOM, 4, 96, 32)}


def residual_network():
    """Its average of four levels is often an exact tie."""
    nn = Layers("residual")
    x = nn.relu(nn.conv("first", nn.input("x", 8, 24, 24), 16, 3, bias=True))
    x = nn.add_relu(nn.conv("second", x, 16, 3, bias=True), x)
    return nn.finish(nn.conv("third", nn.average_pool(x, 2), 16, 1, bias=True), "y", (16, 12, 12))


def with_batch(model, batch):
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = batch
    return model


def dense_network():
    nn = Layers("dense")
    x = nn.input("x", 96, 32)
    x = nn.relu(nn.project("first", replace(x, channels=32), 32))
    return nn.finish(nn.project("third", nn.add(nn.project("second", x, 32), x), 32), "y", (96, 32))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    paths = {form: folder / f"{form}.onnx" for form in FORMS}
    quantisers.qdq(save(residual_network(), folder), paths["qdq"], [IMAGES])
    quantisers.qoperator(save(residual_network(), folder), paths["qop"], [IMAGES])
    quantisers.dynamic(save(dense_network(), folder), paths["dynamic"])
    return paths


def quantise_as(monkeypatch, change, when=lambda zero: True):
    """Kernels quantise `change(x, scale)` in place of `x`. The interpreter stays honest."""
    honest = Quantise.combine

    def combine(op, x, scale, zero):
        return honest(op, change(x, scale) if when(zero) else x, scale, zero)

    monkeypatch.setattr(Quantise, "combine", combine)


def slightly_larger(x, scale):
    return call("mul", x, literal(1 + 4e-5, FLOAT32))


def rounded_down(x, scale):
    return call("sub", x, call("mul", scale, literal(0.5, FLOAT32)))


@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_near_ties_may_go_either_way(form, models, tmp_path, monkeypatch):
    feeds = ROWS if form == "dynamic" else IMAGES
    np.savez(tmp_path / "own.npz", **feeds)
    nncompiler.compile(models[form], tmp_path / "exact", batch=4)
    quantise_as(monkeypatch, slightly_larger)
    nncompiler.compile(models[form], tmp_path / "other", batch=4, check_inputs=tmp_path / "own.npz")
    exact, other = (nncompiler.load(tmp_path / name)(feeds["x"]) for name in ("exact", "other"))
    assert np.linalg.norm(other - exact) > 3e-4 * np.linalg.norm(exact)  # Too far apart to compare as a whole.


@pytest.mark.parametrize("form", ["qop", "dynamic"])
def test_truncation_is_caught(form, models, out, monkeypatch):
    """Dynamic quantisation rounds its zero point too, which is left right here."""
    quantise_as(monkeypatch, rounded_down, lambda zero: form != "dynamic" or not isinstance(zero, Literal))
    with pytest.raises(nncompiler.CompileError, match=r"first layer that differs is '.*x_Quant.*by up to 1$"):
        nncompiler.compile(models[form], out, batch=4, check=True)


def test_integer_outputs_are_held_to_the_same_rule(models, tmp_path, out, monkeypatch):
    (last,) = (x for x in onnx.load(models["qop"]).graph.node if "y" in x.output)
    options = {"batch": 4, "outputs": last.input[0], "check": True}
    quantise_as(monkeypatch, slightly_larger)
    nncompiler.compile(models["qop"], out, **options)
    assert nncompiler.load(out)(IMAGES["x"]).dtype == np.uint8


def in_first_channel(sums, value):
    shape = np.where(np.arange(sums.rank) == (1 if sums.rank == 4 else 2), sums.shape, 1)
    return build.constant(np.eye(1, shape.prod()).reshape(shape) * value, sums.dtype)


def with_ones(product):
    x, w = product.inputs
    return product.op(build.constant(np.ones(x.shape, x.dtype)), w)


# What each does to the sums of a product. None moves a level by more than one.
FAULTS = {
    "scale": lambda sums: sums + sums / 500,
    "bias": lambda sums: sums + in_first_channel(sums, 100),
    "zero point": lambda sums: sums + with_ones(sums),
}


def spoiled(graph, fault):
    second = [x for x in graph.nodes if isinstance(x.op, IntegerProduct)][1]
    return transform(graph, lambda old, inputs: fault(old.op(*inputs)) if old is second else with_inputs(old, inputs))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("form", FORMS)
def test_one_spoiled_layer_is_told_from_near_ties(form, fault, models):
    trial = Trial("own", ROWS if form == "dynamic" else IMAGES)
    imported = open_model(models[form]).build({"x": trial.feeds["x"].shape})
    simplified = stages.simplify(imported, fuse=True)
    check_passes(imported, simplified, trial)
    with pytest.raises(nncompiler.CompileError, match=r"simplifying changed layer '/(second|third)/"):
        check_passes(imported, spoiled(simplified, FAULTS[fault]), trial)


def test_a_wrong_pass_fails_the_check(models, out, monkeypatch):
    honest = stages.simplify
    monkeypatch.setattr(stages, "simplify", lambda graph, fuse: spoiled(honest(graph, fuse=fuse), FAULTS["bias"]))
    with pytest.raises(nncompiler.CompileError, match=r"for normal inputs.*changed layer '/second/.*by up to 1$"):
        nncompiler.compile(save(with_batch(onnx.load(models["qop"]), 4), out.parent), out, check=True)


def test_a_wrong_level_that_is_never_stored_is_caught(models, out, monkeypatch):
    """Only the residual sum dequantises levels with a zero point."""
    honest = Dequantise.combine

    def off_by_one(op, levels, scale, zero):
        is_hit = isinstance(zero, Literal) and zero.value != 0 and zero.dtype.itemsize == 1
        return honest(op, levels, scale, literal(zero.value + 1, zero.dtype) if is_hit else zero)

    monkeypatch.setattr(Dequantise, "combine", off_by_one)
    with pytest.raises(nncompiler.CompileError, match=r"first layer that differs is .*second/Conv"):
        nncompiler.compile(models["qdq"], out, batch=4, check=True)


def test_state_goes_on_from_the_levels_that_the_device_chose(tmp_path, out, monkeypatch):
    nodes = [node("Add", "x held", "sum"), node("QuantizeLinear", "sum scale", "levels")]
    nodes += [node("MatMulInteger", "levels w", "sums"), node("Cast", "sums", "y", to=1), node("Mul", "y tiny", "kept")]
    weights = {"scale": np.float32(0.02), "w": RANDOM.integers(-127, 127, (32, 32), np.int8), "tiny": np.float32(3e-5)}
    model = save(
        open_models.open_model(nodes, {"x": [256, 32], "held": [256, 32]}, ["y", "kept"], weights=weights), tmp_path
    )
    quantise_as(monkeypatch, slightly_larger)
    nncompiler.compile(model, out, state={"kept": "held"}, check=True)


def test_each_trip_of_a_loop_is_checked(tmp_path, out, monkeypatch):
    def port(name, kind, *shape):
        return onnx.helper.make_tensor_value_info(name, kind, shape)

    nodes = [node("QuantizeLinear", "v scale zero", "q"), node("DequantizeLinear", "q scale zero", "real")]
    nodes += [node("DequantizeLinear", "codes step", "w"), node("MatMul", "real w", "m"), node("Tanh", "m", "next")]
    given = [port("trip", 7), port("go", 9), port("v", 1, 64, 32)]
    body = onnx.helper.make_graph(nodes, "body", given, [given[1], port("next", 1, 64, 32), port("real", 1, 64, 32)])
    weights = {"trips": np.int64(8), "scale": np.float32(0.01), "zero": np.int8(3), "step": np.float32(0.004)}
    weights["codes"] = RANDOM.integers(-127, 127, (32, 32), np.int8)
    loop = node("Loop", ["trips", "", "x"], "y stacked", body=body)
    model = save(open_models.open_model([loop], {"x": [64, 32]}, ["y", "stacked"], weights=weights), tmp_path)
    quantise_as(monkeypatch, slightly_larger)
    nncompiler.compile(model, out, check=True)
