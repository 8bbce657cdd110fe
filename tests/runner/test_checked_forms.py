"""Native forms, which a runner checks before it relies on them: those of unproven matrix units, and of images."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest

import nncompiler
from nncompiler import templates
from nncompiler.runtime.bundle import forms_in
from nncompiler.targets.matrix_units import MATRIX_UNITS
from tests.compiled import manifest
from tests.devices.networks import mnist
from tests.kernels.tuned import fake_tuning
from tests.onnx_models import assert_close, make_model, node, run_onnxruntime
from tests.runner.forms import FEEDS, compiled
from tests.runner.harness import Both, CModel, Options, Refused, assert_small_outputs

# What the hardware might do in place of what its description says, as changes to the emulation.
FAULTS = {
    "sound": ("", ""),
    "columns": ("const int column = {{", "const int column = 1 ^ {{"),
    "rows": ("const int row = block * 64 +", "const int row = 8 ^ block * 64 +"),
    "depth": ("shared[%s + row * 8 + (chunk ^", "shared[%s + row * 8 + (1 ^ chunk ^"),
    "unbuilt": ("terms = left * right;", "terms = no_such_instruction(left, right);"),
}


@pytest.fixture
def unit_with(tmp_path, monkeypatch):
    """Gives the target for an emulated unit that is unproven, and has one of the faults."""
    loader, folder = templates.environment().loader, tmp_path / "templates"
    monkeypatch.setattr(loader, "searchpath", [*loader.searchpath, str(folder)])
    (folder / "kernels/instructions").mkdir(parents=True)

    def target(fault):
        text, (old, new) = (templates.ROOT / "kernels/instructions/emulated.cl.j2").read_text(), FAULTS[fault]
        assert old in text
        (folder / f"kernels/instructions/{fault}.cl.j2").write_text(text.replace(old, new))
        monkeypatch.setitem(MATRIX_UNITS, fault, replace(MATRIX_UNITS["emulated"], instructions=fault, is_proven=False))
        return f"amd-rdna,half_arithmetic=false,tensor_cores={fault},tensor_local_memory=49152"

    return target


def product(dtype=np.float32):
    """Of whole numbers, so that every form gives NumPy's result exactly."""
    random = np.random.default_rng(0)
    x, w = random.integers(0, 9, (96, 128)), random.integers(-9, 9, (128, 64))
    op, weights = ("MatMul", w.astype(dtype)) if dtype == np.float32 else ("MatMulInteger", w.astype(np.int8))
    return make_model([node(op, "x w", "y")], {"x": x.astype(dtype)}, weights={"w": weights}), x.astype(dtype), x @ w


def checks_of(bundle):
    return manifest(bundle)["forms"][0]["checks"]


def kernels_of(check):
    return " ".join(launch["kernel"] for launch in check["plans"][0]["launches"])


def outcome(library, bundle, x, expected, caplog):
    """The form and the note, which must be the same in both runners."""
    with Both(library, bundle) as both:
        np.testing.assert_array_equal(both(x)[0], expected)
        assert both.c.library.model_form(both.c.handle).decode() == both.python.form
        notes = both.c.library.model_device_note(both.c.handle).decode().splitlines()
        assert [re.sub(r" \(OpenCL error.*", "", note) for note in notes] == caplog.messages
        return both.python.form, "".join(caplog.messages)


@pytest.mark.parametrize(
    ("fault", "form", "note"),
    [
        ("sound", "native", "^$"),
        ("columns", "plain", "^Skipped the form 'native' on .*: a known product came out wrong .* unit, in fp16$"),
        pytest.param("rows", "plain", "came out wrong", marks=pytest.mark.sweep),
        pytest.param("depth", "plain", "came out wrong", marks=pytest.mark.sweep),
        ("unbuilt", "plain", r"the driver cannot build k\d+_\w+_tensor$"),
    ],
)
def test_a_unit_is_checked(fault, form, note, unit_with, library, tmp_path, caplog):
    model, x, expected = product()
    bundle = compiled(tmp_path, unit_with(fault), model, precision="fp16")
    (check,) = checks_of(bundle)
    assert "_tensor" in kernels_of(check) and "_tensor" in kernels_of(manifest(bundle))
    taken, said = outcome(library, bundle, x, expected, caplog)
    assert taken == form and re.search(note, said)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("fault", "form"), [("sound", "native"), ("depth", "plain")])
def test_bytes_of_either_sign_have_their_own_check(dtype, fault, form, unit_with, library, tmp_path, caplog):
    model, x, expected = product(dtype)
    bundle = compiled(tmp_path, unit_with(fault), model)
    assert all("_tensor" in kernels_of(check) for check in checks_of(bundle))
    assert [check["subject"] for check in checks_of(bundle)] == [f"its matrix unit, in {np.dtype(dtype)}"]
    assert outcome(library, bundle, x, expected, caplog)[0] == form


def test_a_faulty_unit_cannot_be_forced(unit_with, library, tmp_path):
    bundle = compiled(tmp_path, unit_with("columns") + ",only_forms=native", product()[0], precision="fp16")
    with pytest.raises(nncompiler.DeviceError, match=r"cannot run this bundle.*came out wrong"):
        nncompiler.load(bundle)
    with pytest.raises(Refused, match=r"cannot run this bundle.*came out wrong"):
        CModel(library, Options(bundle=os.fsencode(bundle), form=b"native"))


def test_a_model_that_leaves_the_unit_idle_has_one_form(unit_with, tmp_path):
    assert "forms" not in manifest(compiled(tmp_path, unit_with("unbuilt"), product()[0], precision="fp32"))


@pytest.mark.sweep
def test_the_pytorch_back_end_checks_the_unit(unit_with, caplog):
    import torch

    torch.compiler.reset()
    options = {"target": unit_with("columns"), "precision": "fp16"}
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
    bundle = compiled(tmp_path, "adreno", batch=4)
    assert choice(bundle) == ("native", "")
    for limit in (0, 1000):
        form, note = choice(bundle, IMAGE_LIMIT=limit)
        assert form == "plain" and note.endswith(f"pixels over a buffer, and the limit is {limit}\n")


@pytest.mark.sweep
def test_the_tuner_times_kernels_that_take_images(tmp_path, monkeypatch, capsys):
    watch = fake_tuning(monkeypatch, tmp_path)
    bundle = compiled(tmp_path, "adreno", batch=4, tune=True, check=True, prebuild=True)
    entries = [path.read_text() for path in (tmp_path / "cache").glob("*/*.json")]
    assert watch.count and any('"gemm"' in entry and '"failed": []' in entry for entry in entries)
    with nncompiler.load(bundle) as model:
        assert model.form == "native"
        assert_small_outputs(model(*FEEDS.values()), FEEDS)
