"""A bundle with several forms, in both runners: which one they take, and what the forms share."""

import json
import os
import pickle
import re
import shutil

import numpy as np
import pytest

import nncompiler
from nncompiler.cli.nncompile import main
from nncompiler.runtime import bundle as bundle_files
from nncompiler.targets import find_target, forms_of
from nncompiler.tuning import decisions
from tests.compiled import manifest
from tests.kernels.tuned import fake_tuning
from tests.language.models import write_llama
from tests.onnx_models import assert_close, make_model, node, save
from tests.runner.forms import FEEDS, compiled
from tests.runner.harness import (
    Both,
    CModel,
    Options,
    Refused,
    assert_small_outputs,
    edit_manifest,
    small_model,
)


@pytest.fixture
def on_a_cpu():
    if not find_target("auto", None).is_cpu:
        pytest.skip("it expects the form for CPUs")


@pytest.fixture(scope="module")
def generic(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("generic"), "generic", batch=[1, 4], embed=True)


def test_each_kind_of_device_gets_its_form(choice, generic, tmp_path):
    assert choice(generic) == ("cpu", "")
    assert choice(generic, NNCOMPILER_FORM="gpu") == ("gpu", "")
    for_gpus = compiled(tmp_path, "generic,only_forms=gpu+mobile+plain", batch=[1, 4])
    assert choice(for_gpus, GPU_MEMORY=32768) == ("gpu", "")
    for too_little in (0, 16384):
        assert choice(for_gpus, GPU_MEMORY=too_little) == ("mobile", "")
    assert choice(for_gpus) == ("plain", "")


def test_a_form_whose_kernels_the_driver_limits_gives_way(choice, tmp_path):
    form, note = choice(compiled(tmp_path, "generic,only_forms=gpu+plain", batch=4), GPU_MEMORY=32768, KERNEL_LIMIT=24)
    assert form == "plain"
    assert re.fullmatch(r"Skipped the form 'gpu' on .*: kernel k\w+ needs work-groups of \d+, and its limit .*\n", note)


@pytest.mark.parametrize("form", ["cpu", "gpu", "mobile", "plain"])
def test_a_form_can_be_forced(form, generic, library):
    with nncompiler.load(generic, form=form) as model, pickle.loads(pickle.dumps(model)) as twin:
        assert (model.form, twin.form) == (form, form)
        assert_small_outputs(twin(*FEEDS.values()), FEEDS)
    image = np.fromfile(generic / "model.image", np.uint8)
    with CModel(library, Options(image=image.ctypes.data, image_size=image.size, form=form.encode())) as model:
        assert model.library.model_form_name(model.handle).decode() == form
        assert_small_outputs(model(*FEEDS.values()), FEEDS)


def test_an_unknown_form_is_refused(generic, small, library, monkeypatch):
    for bundle, choices in ((generic, "cpu, gpu, mobile, plain"), (small, "only one, with no name")):
        message = f"the bundle has no form called 'npu': it has {choices}$"
        with pytest.raises(nncompiler.BundleError, match=message):
            nncompiler.load(bundle, form="npu")
        with pytest.raises(Refused, match=message):
            CModel(library, Options(bundle=os.fsencode(bundle), form=b"npu"))
    monkeypatch.setenv("NNCOMPILER_FORM", "npu")
    with Both(library, small) as both:  # The variable is not for a bundle with no choice.
        assert both.python.form is None


def test_a_form_is_what_its_target_alone_would_give(generic, tmp_path):
    def weights(bundle, own):
        data = (bundle / "weights.bin").read_bytes()
        return b"".join(data[start:][:size] for start, size in own["weights"].get("extents", [(0, len(data))]))

    def plans(own):
        return re.sub(r'"k\d+_', '"', json.dumps(own["plans"]))

    for form in bundle_files.forms_in(manifest(generic)):
        alone = compiled(tmp_path, f"generic,only_forms={form['name']}", batch=[1, 4])
        assert manifest(alone)["format_version"] == 2 and "forms" not in manifest(alone)
        assert plans(manifest(alone)) == plans(form)
        assert weights(alone, manifest(alone)) == weights(generic, form)


def test_equal_weights_are_stored_once(run, tmp_path):
    """A segment of the second form is then pieced together from the first's weights and its own."""
    forms = [{"name": "panels", "suits": "gpu", "changes": {"work_group": 1}}]
    (tmp_path / "two.json").write_text(json.dumps({"format_version": 1, "name": "two", "forms": forms}))
    random = np.random.default_rng(0)
    weights = {"w": random.standard_normal((64, 64), np.float32), "b": random.standard_normal((4, 64), np.float32)}
    model = make_model([node("MatMul", "x w", "h"), node("Add", "h b", "y")], {"x": FEEDS["x"]}, weights=weights)
    bundle = compiled(tmp_path, tmp_path / "two.json", model)
    first, second = (form["weights"] for form in bundle_files.forms_in(manifest(bundle)))
    assert (bundle / "weights.bin").stat().st_size == 2 * weights["w"].nbytes + weights["b"].nbytes
    assert (len(first["extents"]), len(second["extents"]), len(second["segments"])) == (1, 2, 1)
    assert_close(run(bundle, {"x": FEEDS["x"]})[0], FEEDS["x"] @ weights["w"] + weights["b"])


def test_the_forms_of_generic_for_gpus_share_their_weights(tmp_path):
    weights = {"w": np.random.default_rng(0).standard_normal((256, 256), np.float32)}
    model = make_model([node("MatMul", "x w", "y")], {"x": np.empty((512, 256), np.float32)}, weights=weights)
    bundle = compiled(tmp_path, "generic,only_forms=gpu+mobile+plain", model)
    forms = bundle_files.forms_in(manifest(bundle))
    assert {form["plans"][0]["launches"][0]["algorithm"] for form in forms} == {"gemm"}
    assert (bundle / "weights.bin").stat().st_size == weights["w"].nbytes


def test_damage_to_the_chosen_forms_weights_is_noticed(run, generic, tmp_path, on_a_cpu):
    bundle = shutil.copytree(generic, tmp_path / "bundle")
    data = (bundle / "weights.bin").read_bytes()
    for damaged in (data[:100], b"\xff" * 4 + data[4:]):
        (bundle / "weights.bin").write_bytes(damaged)
        with pytest.raises(Refused, match=r"weights\.bin is damaged"):
            run(bundle, FEEDS)


def test_the_last_form_is_refused_as_a_lone_one_is(run, generic, tmp_path):
    bundle = shutil.copytree(generic, tmp_path / "bundle")

    def ask_too_much(manifest):
        for part in (manifest, *manifest["forms"]):
            part["requires"] = manifest["requires"] | {"extensions": ["cl_none"]}

    edit_manifest(bundle, ask_too_much)
    with pytest.raises(Refused, match=r"cannot run this bundle, .*: it needs cl_none"):
        run(bundle, FEEDS)


def test_an_earlier_runner_refuses_forms(generic, monkeypatch):
    monkeypatch.setattr(bundle_files, "FORMAT_VERSION", 2)
    with pytest.raises(nncompiler.BundleError, match="format version 3, and this runner reads up to 2"):
        nncompiler.load(generic)


def test_the_command_checks_and_prebuilds_the_form_of_the_device(tmp_path, capsys, on_a_cpu):
    flags = "--target", "generic", "--batch", "4", "--check", "--prebuild"
    assert not main([str(save(small_model(), tmp_path)), "-o", str(tmp_path / "bundle"), *flags])
    printed, found = " ".join(capsys.readouterr().out.split()), manifest(tmp_path / "bundle")
    assert re.search("Prebuilt for .*, in the form 'cpu'.* Check passed on .*, in the form 'cpu'", printed)
    launched = {launch["kernel"] for launch in found["forms"][0]["plans"][0]["launches"]}
    assert {kernel for kernels in found["programs"].values() for kernel in kernels} == launched


def test_only_the_form_of_the_device_is_tuned(tmp_path, monkeypatch, on_a_cpu):
    watch = fake_tuning(monkeypatch, tmp_path, lambda candidates: candidates[:1])
    watch.plan = lambda manifest: manifest["target"]["vector_registers"]
    monkeypatch.setattr(decisions, "target_choices", lambda target, own: [("vector_registers", [4])])
    bundle = compiled(tmp_path, "generic", batch=4, tune=True)
    assert [form["target"]["vector_registers"] for form in bundle_files.forms_in(manifest(bundle))] == [4, 32, 16, 16]
    with nncompiler.load(bundle) as model:
        assert_small_outputs(model(*FEEDS.values()), FEEDS)


@pytest.mark.sweep
def test_a_language_model_generates_alike_in_every_form(library, tmp_path, monkeypatch):
    source, bundle = write_llama(tmp_path / "llama", num_hidden_layers=1), tmp_path / "bundle"
    nncompiler.compile(source, bundle, target="generic", context=16, precision="fp32", check=True)
    tokens = []
    for form in ("cpu", "gpu", "mobile", "plain"):
        monkeypatch.setenv("NNCOMPILER_FORM", form)
        with Both(library, bundle) as both:
            state = both.new_state()
            both(np.array([[7, 3]]), state=state)
            both(np.array([[5]]), state=state)
            tokens.append(list(both.python.generate([7, 3], 4, stop=())))
    assert tokens == tokens[:1] * 4


def test_changes_to_a_target_hold_in_every_form():
    targets = [form.target for form in forms_of(find_target("generic,has_long=false,max_work_group=32", None))]
    assert not any(own.has_long for own in targets)
    assert [own.work_group for own in targets] == [1, 32, 32, 0]
    assert not forms_of(find_target("generic,max_launch_groups=9", None))[0].target.chain_groups


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"forms": {}}, "forms has the wrong type"),
        ({"forms": ["cpu"]}, "a form has a name, changes"),
        ({"forms": [{"name": "A b", "changes": {}}]}, "small letters"),
        ({"forms": [{"name": "a", "suits": "npu", "changes": {}}]}, "suits must be cpu or gpu"),
        ({"forms": [{"name": "a", "changes": {"lanes": 2}}]}, r"form 'a': unknown fields \['lanes'\]"),
        ({"forms": [{"name": "a", "changes": {"work_group": 2}}]}, "form 'a': work_group exceeds"),
        ({"forms": [{"name": "a", "changes": {"forms": []}}]}, "forms of its own"),
        ({"forms": [{"name": "plain", "changes": {}}]}, "must differ"),
        ({"only_forms": "gpu"}, "only_forms must join some of plain"),
    ],
)
def test_a_wrong_form_is_refused(fields, message, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"format_version": 1, "name": "t"} | fields))
    with pytest.raises(nncompiler.CompileError, match=message):
        find_target(str(tmp_path / "t.json"), None)
