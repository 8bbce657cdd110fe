"""Native forms, which a runner checks before it relies on them: those of unproven matrix units, and of images."""

import json
import os
import re
from dataclasses import replace

import numpy as np
import pytest

import nncompiler
from nncompiler.codegen import kernels
from nncompiler.runtime.bundle import forms_in
from nncompiler.targets import shipped_targets
from nncompiler.targets.matrix_units import MATRIX_UNITS
from tests.compiled import manifest
from tests.devices.networks import mnist
from tests.extensions import has_images_over_buffers
from tests.kernels.test_attention import attention
from tests.kernels.tuned import fake_tuning
from tests.onnx_models import assert_close, make_model, node, run_onnxruntime
from tests.runner.forms import FEEDS, compiled
from tests.runner.harness import Both, CModel, Options, Refused, assert_small_outputs

UNITS = {name: own.tensor_cores for name, own in shipped_targets().items() if own.matrix_unit and not own.ptx}
NO_EXTENSIONS = "half_arithmetic=false,sub_group=0,block_reads=false"


@pytest.fixture
def unit_with(monkeypatch):
    """Gives a target with an emulated, unproven unit. Its stand-ins keep the vendor's layout despite `changes`."""

    def target(name="amd-rdna4", **changes):
        unit = replace(MATRIX_UNITS[f"emulated-{UNITS[name]}"], is_proven=False, **changes)
        key = f"unproven-{name}-{unit.run}"  # Caches know a unit by this.
        monkeypatch.setitem(MATRIX_UNITS, key, unit)
        return f"{name},tensor_cores={key},tensor_local_memory=81920,{NO_EXTENSIONS}"

    return target


def product(dtype=np.float32):
    """Of whole numbers, so that every form gives NumPy's result exactly."""
    random = np.random.default_rng(0)
    x, w = random.integers(0, 9, (256, 256)), random.integers(-9, 9, (256, 256))
    op, weights = ("MatMul", w.astype(dtype)) if dtype == np.float32 else ("MatMulInteger", w.astype(np.int8))
    return make_model([node(op, "x w", "y")], {"x": x.astype(dtype)}, weights={"w": weights}), x.astype(dtype), x @ w


def checks_of(bundle):
    return manifest(bundle)["forms"][0]["checks"]


def stems_of(check):
    """Of its products."""
    return [launch["kernel"].partition("_")[2] for launch in check["plans"][0]["launches"] if launch["flops"]]


def outcome(library, bundle, x, expected, caplog):
    """The form and the note, which must be the same in both runners."""
    assert "matmul_tensor" in stems_of(manifest(bundle))
    with Both(library, bundle) as both:
        np.testing.assert_array_equal(both(x)[0], expected)
        assert both.c.library.model_form_name(both.c.handle).decode() == both.python.form
        notes = both.c.library.model_device_note(both.c.handle).decode().splitlines()
        assert [re.sub(r" \(OpenCL error.*", "", note) for note in notes] == caplog.messages
        return both.python.form, "".join(caplog.messages)


def test_a_sound_unit_is_taken(unit_with, library, tmp_path, caplog):
    model, x, expected = product()
    bundle = compiled(tmp_path, unit_with(), model, precision="fp16")
    assert outcome(library, bundle, x, expected, caplog) == ("native", "")


def test_a_mislaid_unit_gives_way(unit_with, library, tmp_path, caplog):
    """RDNA 4, described with the layout of sums that RDNA 3 has."""
    model, x, expected = product()
    bundle = compiled(tmp_path, unit_with(run=1), model, precision="fp16")
    form, note = outcome(library, bundle, x, expected, caplog)
    assert form == "plain"
    assert re.fullmatch("Skipped the form 'native' on .*: a known product came out wrong through .* in fp16", note)


def test_a_unit_that_does_not_build_gives_way(library, tmp_path, caplog):
    model, x, expected = product()
    bundle = compiled(tmp_path, f"amd-rdna4,{NO_EXTENSIONS}", model, precision="bf16")
    form, note = outcome(library, bundle, x, expected, caplog)
    assert form == "plain" and re.search(r"the driver cannot build k\d+_matmul_tensor$", note)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("changes", "form"), [({}, "native"), ({"run": 1}, "plain")])
def test_bytes_of_either_sign_have_their_own_check(dtype, changes, form, unit_with, library, tmp_path, caplog):
    model, x, expected = product(dtype)
    bundle = compiled(tmp_path, unit_with(**changes), model)
    assert [check["subject"] for check in checks_of(bundle)] == [f"its matrix unit, in {np.dtype(dtype)}"]
    assert outcome(library, bundle, x, expected, caplog)[0] == form


def every_use():
    """Attention, and a product of bytes."""
    nodes, feeds, weights = attention(np.random.default_rng(0), 70, 70, 32, 32)
    feeds["left"], weights["right"] = np.ones((64, 64), np.int8), np.ones((64, 64), np.int8)
    return make_model([*nodes, node("MatMulInteger", "left right", "sums")], feeds, ["y", "sums"], weights)


@pytest.mark.parametrize("name", UNITS)
def test_each_check_goes_through_the_unit(name, tmp_path):
    checks = checks_of(compiled(tmp_path, name, every_use(), precision="fp16"))
    assert {check["subject"].partition(" in ")[2]: stems_of(check) for check in checks} == {
        "fp16": ["matmul_tensor"],
        "attention of fp16": ["attention_tensor"],
        "int8": ["matmul_tensor"],
    }


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", UNITS)
def test_each_emulation_passes_its_checks(name, precision, unit_with, tmp_path):
    bundle = compiled(tmp_path, unit_with(name) + ",only_forms=native", every_use(), precision=precision)
    assert len(checks_of(bundle)) == 3
    nncompiler.load(bundle).close()


@pytest.mark.sweep
def test_attention_notices_a_fault_that_products_do_not(unit_with, tmp_path, monkeypatch):
    """The lanes that hold one row fail to exchange their sums."""
    indent = kernels._indent
    monkeypatch.setattr(kernels, "_indent", lambda source: indent(source.replace("thread ^ ", "thread | ")))
    bundle = compiled(tmp_path, unit_with() + ",only_forms=native", every_use(), precision="fp16")
    with pytest.raises(nncompiler.DeviceError, match="came out wrong through its matrix unit, in attention of fp16"):
        nncompiler.load(bundle)


def test_a_faulty_unit_cannot_be_forced(unit_with, library, tmp_path):
    bundle = compiled(tmp_path, unit_with(run=1) + ",only_forms=native", product()[0], precision="fp16")
    with pytest.raises(nncompiler.DeviceError, match=r"cannot run this bundle.*came out wrong"):
        nncompiler.load(bundle)
    with pytest.raises(Refused, match=r"cannot run this bundle.*came out wrong"):
        CModel(library, Options(bundle=os.fsencode(bundle), form=b"native"))


def test_a_model_that_leaves_the_unit_idle_has_one_form(unit_with, tmp_path):
    assert "forms" not in manifest(compiled(tmp_path, unit_with(), product()[0], precision="fp32"))


@pytest.mark.sweep
def test_the_pytorch_back_end_checks_the_unit(unit_with, caplog):
    import torch

    torch.compiler.reset()
    options = {"target": unit_with(run=1), "precision": "fp16"}
    a, b = (torch.randint(-9, 9, shape).float() for shape in ((96, 128), (128, 64)))
    assert torch.equal(torch.compile(torch.matmul, backend="nncompiler", options=options)(a, b), a @ b)
    assert "came out wrong" in caplog.text


def test_the_units_of_other_vendors_are_exact():
    """A check compares bits."""
    unproven = [unit for unit in MATRIX_UNITS.values() if not unit.is_proven]
    assert {own.gain for unit in unproven for own in unit.operands.values()} <= {1}


@pytest.mark.parametrize(
    ("precision", "pixel", "tolerance"),
    [("fp32", 16, 1e-4), ("fp16", 8, 2e-2), pytest.param("bf16", 8, 5e-2, marks=pytest.mark.sweep)],
)
def test_weights_through_images(precision, pixel, tolerance, library, tmp_path):
    if not has_images_over_buffers():
        pytest.skip("the device has no images over buffers")
    model, feeds = mnist()
    bundle = compiled(tmp_path, "adreno,half_arithmetic=false", model, precision=precision)
    native, plain = forms_in(manifest(bundle))
    products = [launch for launch in native["plans"][0]["launches"] if launch["algorithm"] in ("gemm", "winograd")]
    assert any(tensor["space"] == "image" for launch in products for tensor in launch["tensors"])
    assert pixel in [image["pixel"] for image in native["weights"]["images"]] and "images" not in plain["weights"]
    checked = {image["pixel"] for check in native["checks"] for image in check["weights"]["images"]}
    assert checked == {image["pixel"] for image in native["weights"]["images"]}
    assert native["weights"]["extents"] == plain["weights"]["extents"]
    with Both(library, bundle) as both:
        both.c.warm_up()
        assert both.python.form == "native"
        assert_close(both(*feeds.values())[0], run_onnxruntime(model, feeds)["y"], tolerance=tolerance)


def test_buffers_serve_where_images_do_not(choice, tmp_path):
    bundle = compiled(tmp_path, "adreno", batch=64)
    assert choice(bundle) == ("native", "")
    for limit in (0, 1000):
        form, note = choice(bundle, IMAGE_LIMIT=limit)
        assert form == "plain" and note.endswith(f"pixels over a buffer, and the limit is {limit}\n")


@pytest.mark.sweep
def test_the_tuner_times_kernels_that_take_images(tmp_path, monkeypatch):
    fake_tuning(monkeypatch, tmp_path)
    bundle = compiled(tmp_path, "adreno", batch=64, tune=True, check=True, prebuild=True)
    (entry,) = (json.loads(path.read_text()) for path in (tmp_path / "cache").glob("tuning/*/*.json"))
    assert "gemm" in {trial["settings"]["algorithm"] for trial in entry["trials"]} and not entry["search"]["failed"]
    with nncompiler.load(bundle) as model:
        assert model.form == "native"
        assert_small_outputs(model(*FEEDS.values()), FEEDS)
